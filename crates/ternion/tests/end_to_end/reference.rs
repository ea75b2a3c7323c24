//! Ternion's answers against those that transformers gave in f32.

use ternion::Request;

use crate::support::{Errors, STORY, builder, data, ids, json, numbers};

#[test]
fn the_story_model_generates_the_references_tokens_up_to_a_near_tie() {
    let expected = &json(data("story-bitnet.json"))["generate"];
    let tokens = ids(&expected["tokens"]);
    let lead = numbers(&expected["lead"]);
    for no_fuse in ["", "all"] {
        let mut model = builder(STORY).no_fuse(no_fuse).load().unwrap();
        let request = Request::chat(expected["prompt"].as_str().unwrap()).temperature(0.0).max_tokens(tokens.len());
        let mut generation = model.generate(&request).unwrap();
        let text: String = generation.by_ref().map(Result::unwrap).collect();
        assert_eq!(generation.prompt_tokens(), ids(&expected["prompt_tokens"]));
        match (0..tokens.len()).find(|&step| generation.tokens().get(step) != Some(&tokens[step])) {
            Some(step) => assert!(lead[step] < 0.5, "step {step} differs: {text}"),
            None => assert_eq!(text, expected["text"]),
        }
    }
}

#[test]
fn the_story_model_scores_as_the_reference_does_in_any_chunks() {
    let expected = &json(data("story-bitnet.json"))["score"];
    let best = ids(&expected["top_tokens"]);
    let lead = numbers(&expected["lead"]);
    for (no_fuse, chunks) in [("", &[512, 37, 5, 1][..]), ("all", &[512, 1]), ("bitlinear", &[37])] {
        let mut model = builder(STORY).no_fuse(no_fuse).load().unwrap();
        for &chunk in chunks {
            let score = model.score_in_chunks(expected["text"].as_str().unwrap(), chunk).unwrap();
            assert_eq!(score.tokens, ids(&expected["tokens"]));
            let errors = Errors::between(&score.logprobs, &numbers(&expected["logprobs"]));
            assert!(
                errors.are_within(Errors::with_mean(expected["tolerance"].as_f64().unwrap())),
                "{errors:?} in chunks of {chunk}"
            );
            assert!((0..best.len()).all(|at| score.top_tokens[at] == best[at] || lead[at] < 1.0));
        }
    }
}

#[test]
fn every_kind_of_checkpoint_scores_as_the_reference_does() {
    // Float models differ by the f16 cache. In ternary ones that also flips some int8 roundings, each by 1/127.
    for (name, tolerance) in
        [("llama3-rope-f16", 0.003), ("llama-biased-f32", 0.003), ("llama-ternary", 0.04), ("bitnet-biased", 0.04)]
    {
        let expected = json(data(name).join("expected.json"));
        for (no_fuse, chunk) in [("bf16", 512), ("", 7), ("", 1), ("all", 20)] {
            let mut model = builder(data(name)).no_fuse(no_fuse).load().unwrap();
            let score = model.score_in_chunks(expected["text"].as_str().unwrap(), chunk).unwrap();
            let errors = Errors::between(&score.logprobs, &numbers(&expected["logprobs"]));
            assert!(errors.are_within(Errors::with_mean(tolerance)), "{name}: {errors:?} in chunks of {chunk}");
        }
    }
}
