//! Speculative decoding with real models. The sampled distribution is tested in `sampling`.

use ternion::ErrorKind;
use ternion_engine::{Blueprint, Engine, Event, Limits, Penalties, Request, Speculation, Workload};
use ternion_models::{Checkpoint, DraftHead};
use ternion_plan::{Backend, Builder, DType, Plan};

use crate::commands::ternion;
use crate::limited::Limited;
use crate::support::{FOX, STORY, backend, builder, copy_of, data, edited, engine, json, limits, outcomes};

/// In log-probability. A step of several rows may round otherwise than a step of one.
const NEAR_TIE: f32 = 0.05;

/// As a draft model, the head within the main one.
pub const OWN_HEAD: &str = "";

/// The plans of `name`, and of any draft model or head for it.
pub fn record(name: &str, draft: Option<&str>) -> (Plan, Option<Plan>) {
    record_of(&Checkpoint::open(&data(name)).unwrap(), draft)
}

pub fn record_of(main: &Checkpoint, draft: Option<&str>) -> (Plan, Option<Plan>) {
    let head = draft.and_then(|draft| match draft {
        OWN_HEAD => Some(DraftHead::within(&main.config, &*main.weights).unwrap()),
        _ => DraftHead::open(&data(draft), main).unwrap(),
    });
    if let Some(head) = head {
        let model = (Builder::default(), &main.config, &*main.weights as _);
        let weights = head.weights.as_deref().unwrap_or(&*main.weights);
        let [plan, head] = head.record(model, |plan| Builder::beside(plan), weights).unwrap();
        return (plan, Some(head));
    }
    let plan = ternion_models::record(&main.config, &*main.weights).unwrap();
    let draft = draft.map(|draft| Checkpoint::open(&data(draft)).unwrap());
    let draft = draft.map(|it| ternion_models::record_on(Builder::beside(&plan), &it.config, &*it.weights).unwrap());
    (plan, draft)
}

/// `name` with a draft model, or else with look-up.
pub fn speculating(name: &str, draft: Option<&str>, backend: Box<dyn Backend>, limits: Limits) -> Engine {
    let (plan, draft_model) = record(name, draft);
    let speculation = Speculation { prompt_lookup: draft.is_none(), draft_model, draft_tokens: Some(4) };
    let blueprint = Blueprint::speculating(plan, speculation, &*backend, limits).unwrap();
    Engine::load(backend, blueprint).unwrap()
}

/// They share a prefix, and end at a limit, at a stop token if it comes, and at the context's end.
fn requests() -> [Request; 4] {
    let request = |seed: u32, max_tokens| {
        let prompt = (0..40 + seed).map(|at| if at < 35 { at * at % 29 } else { seed }).collect();
        Request { prompt, max_tokens, logprobs: Some(5), ..Request::default() }
    };
    let penalties = Penalties { repetition: 1.2, frequency: 0.05, ..Penalties::default() };
    [
        request(1, 61),
        Request { penalties, ..request(2, 70) },
        Request { stop_tokens: vec![7], ..request(3, 50) },
        request(4, usize::MAX),
    ]
}

/// Returns how many tokens were the same, before any near tie parted the two.
fn assert_same(got: &[Event], expected: &[Event]) -> usize {
    for (index, pair) in got.iter().zip(expected).enumerate().skip(1) {
        let (Event::Token(token, Some(logprobs)), Event::Token(wanted, Some(wanted_logprobs))) = pair else {
            assert_eq!(pair.0, pair.1);
            continue;
        };
        if token != wanted {
            // More than two tokens may be in a near tie.
            let is_tied = |&(other, its): &(u32, f32)| other == *token && wanted_logprobs.top[0].1 - its < NEAR_TIE;
            assert!(wanted_logprobs.top.iter().any(is_tied), "{pair:?}");
            return index;
        }
        assert!((logprobs.logprob - wanted_logprobs.logprob).abs() < NEAR_TIE, "{pair:?}");
    }
    assert_eq!(got.len(), expected.len());
    got.len()
}

#[test]
fn greedy_answers_are_those_without_it_also_when_preempted_and_cached() {
    let narrow = [("qwen3", None), ("mistral", Some("mistral")), ("qwen3", Some("qwen2"))];
    let wide = [("gpt2", Some("gpt2")), ("gemma3-vision", Some("gemma3-vision")), ("gemma3", Some("gemma3"))];
    for (name, draft) in narrow.into_iter().chain(wide) {
        assert_answers_stay(name, draft);
    }
}

#[test]
fn recurrent_models_take_guesses_back_and_can_guess() {
    let own = ["mamba2", "granitehybrid", "qwen3.5-vision", "lfm2"].map(|name| (name, Some(name)));
    let others = [("nemotron-h", None), ("granitehybrid", Some("granite")), ("granite", Some("granitehybrid"))];
    own.into_iter().chain(others).for_each(|(name, draft)| assert_answers_stay(name, draft));
}

#[test]
fn so_it_is_with_each_kind_of_head() {
    let heads = [("mtp", OWN_HEAD), ("assistant", "heads/assistant/head"), ("eagle3", "heads/eagle3/nested")];
    for (name, head) in heads {
        // A GPU rounds several rows to the weights' type. In bf16, that alone moves these models by more than a near tie.
        let in_f16 = edited(&format!("heads/{name}"), |header, bytes| {
            let dtypes = header.values_mut().filter_map(|tensor| tensor.get_mut("dtype"));
            dtypes.for_each(|dtype| *dtype = "F16".into());
            bytes.copy_from_slice(&DType::F16.encode(&DType::BF16.decode(bytes)));
        });
        assert_answers_stay(in_f16.path().to_str().unwrap(), Some(head));
    }
}

fn assert_answers_stay(name: &str, draft: Option<&str>) {
    let service = limits(Workload::Service { sequences: Some(3) }, 128, 64);
    let backends: [fn() -> Box<dyn Backend>; 2] = [backend, || Box::new(Limited::new(|_| true))];
    let expected = outcomes(&mut engine(data(name), backend(), limits(Workload::Batch(1), 128, 64)).0, requests());
    for backend in backends {
        let roomy = speculating(name, draft, backend(), service).memory();
        let max_memory = Some(roomy.total() - roomy.cache / 2);
        let engine = &mut speculating(name, draft, backend(), Limits { max_memory, ..service });
        let got = outcomes(engine, requests());
        let same: usize = got.iter().zip(&expected).map(|(got, expected)| assert_same(got, expected)).sum();
        let it = engine.activity();
        assert!(same > 100 && it.cached_tokens > 0 && it.drafted_tokens > 50, "{name}: {same} {it:?}");
        // Mistral's layers all have a short window, and Mamba's have no cache, so their sequences stop growing.
        assert!(it.preemptions > 0 || ["mistral", "mamba2"].contains(&name), "{name}: {it:?}");
        // Only a model's own drafts are nearly all right, and random weights seldom agree.
        assert_eq!(it.accepted_tokens > it.drafted_tokens * 3 / 4, draft == Some(name), "{it:?}");
        assert!(it.accepted_tokens > 0 || draft == Some("heads/assistant/head"), "{name}: {it:?}");
    }
}

#[test]
fn a_draft_model_counts_in_the_budget() {
    let limits = limits(Workload::Batch(1), 128, 64);
    let [alone, doubled] = [None, Some("qwen3")].map(|draft| speculating("qwen3", draft, backend(), limits).memory());
    assert_eq!((doubled.weights, doubled.cache), (2 * alone.weights, 2 * alone.cache));
}

#[test]
fn generate_gives_the_same_story_and_says_what_was_accepted() {
    let generate = |options: &[&str]| {
        let args = ["generate", "-m", STORY, "-p", FOX, "-n", "40", "--temp", "0.7", "--seed", "3"];
        let ran = ternion(&[&args, options].concat(), b"");
        assert_eq!(ran.status, 0, "{}", ran.stderr);
        ran
    };
    let plain = generate(&[]);
    let drafted = generate(&["--draft-model", STORY, "--draft-tokens", "3"]);
    assert_eq!([&drafted.stdout, &generate(&["--prompt-lookup"]).stdout], [&plain.stdout; 2]);
    assert!(drafted.stderr.contains("guesses accepted") && !drafted.stderr.contains(" 0 of "));
    assert!(generate(&["--draft-model", STORY]).stderr.contains("too slow beside this one"));
    assert_eq!(ternion(&["generate", "-m", STORY, "-p", FOX, "--draft-tokens", "3"], b"").status, 2);
}

#[test]
fn a_draft_model_with_another_vocabulary_is_refused() {
    let shuffled = copy_of(STORY);
    let path = shuffled.path().join("tokenizer.json");
    let mut tokenizer = json(&path);
    let ids = tokenizer["model"]["vocab"].as_object_mut().unwrap().values_mut();
    let mut ids: Vec<_> = ids.filter(|id| id.as_u64() > Some(300)).collect();
    ids.as_chunks_mut().0.iter_mut().for_each(|[a, b]| std::mem::swap(*a, *b));
    std::fs::write(path, tokenizer.to_string()).unwrap();
    for (draft, words) in [(&*data("qwen3"), "and the main model has 4096"), (shuffled.path(), "its token")] {
        let refusal = builder(STORY).draft_model(draft.to_str().unwrap()).load_shared().err().unwrap();
        assert!(refusal.kind() == ErrorKind::InvalidInput && refusal.to_string().contains(words), "{refusal}");
    }
}
