//! What the library promises, apart from matching the reference.

use serde_json::json;
use ternion::{ErrorKind, FinishReason, Model, Request};
use ternion_engine::{Limits, Workload};

use crate::support::{Errors, FOX, STORY, backend, builder, copy_of, data, engine, limits, set_key};

fn run(model: &mut Model, request: &Request) -> (Vec<u32>, FinishReason) {
    let mut generation = model.generate(request).unwrap();
    generation.by_ref().for_each(|piece| drop(piece.unwrap()));
    (generation.tokens().to_vec(), generation.finish_reason().unwrap())
}

#[test]
fn a_seed_repeats_a_sample_and_every_filter_can_narrow_it_to_greedy() {
    let mut model = builder(STORY).load().unwrap();
    let fox = || Request::chat(FOX).max_tokens(24);
    let mut tokens = |request: Request| run(&mut model, &request).0;
    let greedy = tokens(fox());
    let sampled = tokens(fox().temperature(1.5).seed(7));
    assert_eq!(sampled, tokens(fox().temperature(1.5).seed(7)));
    assert_ne!(sampled, tokens(fox().temperature(1.5).seed(7 + (1 << 32))));
    assert_ne!(sampled, greedy);
    assert_ne!(tokens(fox().temperature(1.5)), tokens(fox().temperature(1.5)));
    for narrowed in [fox().top_k(1), fox().top_p(0.0), fox().min_p(1.0)] {
        assert_eq!(tokens(narrowed.temperature(1.5).seed(7)), greedy);
    }
}

#[test]
fn first_tokens_are_drawn_with_the_models_probabilities() {
    const DRAWS: u64 = 3000;
    let mut model = builder(data("llama-biased-f32")).load().unwrap();
    let mut counts = [0.0; 40];
    for seed in 0..DRAWS {
        let (tokens, _) = run(&mut model, &Request::raw("the").temperature(1.0).top_k(0).max_tokens(1).seed(seed));
        tokens.iter().for_each(|&token| counts[token as usize] += 1.0);
    }
    let deviation = |(letter, count): (char, f64)| {
        let expected = DRAWS as f64 * f64::from(model.score(&format!("the{letter}")).unwrap().logprobs[2]).exp();
        (count - expected).powi(2) / expected
    };
    let chi_squared: f64 = ('a'..='z').zip(counts).map(deviation).sum();
    // The 99.9th percentile for 26 degrees of freedom.
    assert!(chi_squared < 54.1, "{chi_squared}");
}

#[test]
fn penalties_steer_greedy_output_and_the_checkpoint_sets_the_default() {
    let fox = || Request::chat(FOX).max_tokens(32);
    let mut model = builder(STORY).load().unwrap();
    let mut tokens = |request: Request| run(&mut model, &request).0;
    let plain = tokens(fox());
    let penalized = tokens(fox().repetition_penalty(3.0));
    assert_ne!(plain, penalized);
    assert_ne!(plain, tokens(fox().frequency_penalty(2.0)));
    assert_ne!(plain, tokens(fox().presence_penalty(-2.0)));
    assert_eq!(tokens(fox().logit_bias([(500, 100.0)])), [500; 32]);
    assert!(!tokens(fox().logit_bias([(plain[0], f32::NEG_INFINITY)])).contains(&plain[0]));

    let copy = copy_of(STORY);
    set_key(copy.path().join("generation_config.json"), "repetition_penalty", json!(3.0));
    let mut model = builder(&copy).load().unwrap();
    assert_eq!([fox(), fox().repetition_penalty(1.0)].map(|request| run(&mut model, &request).0), [penalized, plain]);
}

#[test]
fn a_logit_bias_that_bans_everything_or_is_too_long_is_refused() {
    let mut model = builder(data("llama-ternary")).load().unwrap();
    for (tokens, cause) in [(40, "bans every token"), (1025, "the limit is 1024")] {
        let request = Request::raw("the").logit_bias((0..tokens).map(|token| (token, f32::NEG_INFINITY)));
        let refusal = model.generate(&request).err().unwrap();
        assert!(refusal.kind() == ErrorKind::InvalidInput && refusal.to_string().contains(cause), "{refusal}");
    }
}

#[test]
fn a_token_that_the_checkpoint_suppresses_is_banned_unless_the_request_biases_it() {
    let fox = || Request::chat(FOX).max_tokens(4);
    let mut model = builder(STORY).load().unwrap();
    let (usual, _) = run(&mut model, &fox());
    let (banned, _) = run(&mut model, &fox().logit_bias([(usual[0], f32::NEG_INFINITY)]));
    assert_ne!(banned, usual);

    let copy = copy_of(STORY);
    set_key(copy.path().join("generation_config.json"), "suppress_tokens", json!([usual[0], 1 << 20]));
    let mut model = builder(&copy).load().unwrap();
    assert_eq!(run(&mut model, &fox()).0, banned);
    assert_eq!(run(&mut model, &fox().logit_bias([(usual[0], 0.0)])).0, usual);
}

#[test]
fn a_stop_id_ends_the_output_wherever_the_checkpoint_names_it() {
    let fox = Request::chat(FOX).max_tokens(12);
    let (tokens, _) = run(&mut builder(STORY).load().unwrap(), &fox);
    let places = [
        ("config.json", "eos_token_id", json!(tokens[3])),
        ("generation_config.json", "eos_token_id", json!([1, 2, tokens[3]])),
        ("tokenizer_config.json", "eos_token", json!("Ġtime")),
    ];
    for (file, key, value) in places {
        let copy = copy_of(STORY);
        set_key(copy.path().join(file), key, value);
        assert_eq!(
            run(&mut builder(&copy).load().unwrap(), &fox),
            (tokens[..3].to_vec(), FinishReason::Stop),
            "{file}"
        );
    }
}

#[test]
fn output_ends_at_the_end_of_the_context() {
    let mut model = builder(STORY).context_size(40).load().unwrap();
    let (tokens, reason) = run(&mut model, &Request::chat(FOX));
    assert_eq!((tokens.len(), reason), (40 - 16, FinishReason::Length));
}

#[test]
fn an_abandoned_or_refused_request_leaves_no_trace() {
    let mut model = builder(STORY).context_size(64).load().unwrap();
    let fox = Request::chat(FOX).max_tokens(30);
    let fresh = run(&mut model, &fox);
    assert_eq!(model.generate(&Request::raw("One day")).unwrap().take(5).count(), 5);
    model.score("The cat sat on the mat.").unwrap();
    let refusal = model.generate(&Request::raw("fox ".repeat(64))).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    std::mem::forget(model.generate(&Request::raw("Never dropped")).unwrap());
    model.score("The cat sat on the mat.").unwrap();
    assert_eq!(std::thread::spawn(move || run(&mut model, &fox)).join().unwrap(), fresh);
}

#[test]
fn no_recurrent_state_outlives_its_request() {
    for name in ["mamba2", "qwen3-next"] {
        let mut model = builder(data(name)).context_size(64).load().unwrap();
        let fresh = model.score("the cat sat").unwrap().logprobs;
        // The first 29 ids are letters, so every token is a piece.
        let letters = Request::raw("one day").logit_bias((29..40).map(|token| (token, f32::NEG_INFINITY)));
        assert_eq!(model.generate(&letters).unwrap().take(5).count(), 5);
        assert_eq!(model.score("the cat sat").unwrap().logprobs, fresh, "{name}");
    }
}

#[test]
fn a_long_text_is_scored_in_windows_that_overlap_by_half() {
    let text = "a long text, of one token for each letter, that goes on for more than two whole windows.";
    let mut model = builder(data("llama3-rope-f16")).context_size(32).load().unwrap();
    let whole = model.score_in_chunks(text, 11).unwrap();
    assert_eq!((whole.logprobs.len(), whole.top_tokens.len()), (text.len() - 1, text.len() - 1));
    for start in (0..text.len() - 17).step_by(16) {
        let window = model.score(&text[start..text.len().min(start + 33)]).unwrap().logprobs;
        let repeated = if start == 0 { 0 } else { 16 };
        let expected: Vec<f64> = window[repeated..].iter().map(|&logprob| logprob.into()).collect();
        let errors = Errors::between(&whole.logprobs[start + repeated..][..expected.len()], &expected);
        assert!(errors.are_within(Errors::with_mean(3e-3)), "from {start}: {errors:?}");
    }
}

#[test]
fn the_screened_head_tells_the_same_stories() {
    let mut models = ["", "head"].map(|no_fuse| builder(STORY).no_fuse(no_fuse).load().unwrap());
    let fox = || Request::chat(FOX).max_tokens(80).seed(3);
    for request in [
        fox().temperature(0.0),
        fox().temperature(0.0).repetition_penalty(1.4).frequency_penalty(0.5),
        fox().temperature(1.2).top_k(0),
        fox().temperature(1.2).top_k(0).min_p(0.05),
        fox().temperature(1.5).top_k(12).top_p(0.9),
    ] {
        let [screened, full] = models.each_mut().map(|model| run(model, &request));
        assert_eq!(screened, full);
    }
}

#[test]
fn the_default_context_shrinks_to_the_budget_and_an_explicit_one_is_refused() {
    let roomy = engine(STORY, backend(), limits(Workload::Batch(1), 4096, Limits::STEP_TOKENS)).0.memory();
    let budget = roomy.total() - roomy.cache / 2;
    let shrunk = builder(STORY).max_memory(budget).load().unwrap().context_size();
    assert!((1024..4096).contains(&shrunk), "{shrunk}");
    let refusal = builder(STORY).max_memory(budget).context_size(4096).load().err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
    assert!(refusal.to_string().contains(&format!("context size of {shrunk} would fit")), "{refusal}");
}

#[test]
fn weights_that_are_not_numbers_fail_the_request() {
    for name in ["llama-ternary", "llama3-rope-f16"] {
        let copy = copy_of(data(name));
        let shard = copy.path().join("model-00002-of-00002.safetensors");
        let mut bytes = std::fs::read(&shard).unwrap();
        let data_start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let header: serde_json::Value = serde_json::from_slice(&bytes[8..data_start]).unwrap();
        let offset = header["model.layers.0.input_layernorm.weight"]["data_offsets"][0].as_u64().unwrap() as usize;
        bytes[data_start + offset..][..2].copy_from_slice(&[0xff, 0x7f]);
        std::fs::write(shard, bytes).unwrap();
        let outcome = builder(&copy).load().and_then(|mut model| model.generate(&Request::raw("the"))?.next().unwrap());
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Model, "{name}");
    }
}

#[test]
fn loading_is_followed_to_its_last_byte() {
    let (sender, reports) = std::sync::mpsc::channel();
    builder(STORY).on_load(move |done, total| sender.send((done, total)).unwrap()).load().unwrap();
    let reports = Vec::from_iter(reports.try_iter());
    assert!(reports.len() > 30 && reports.iter().any(|(done, total)| done == total), "{:?}", reports.last());
}
