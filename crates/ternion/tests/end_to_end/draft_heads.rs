//! Draft heads. A wrong one still gives the right text, so these look at its logits, its guesses and how many are accepted.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};
use ternion_engine::{Guide, Request, Workload};
use ternion_plan::reference::Reference;
use ternion_plan::{DType, Ending, Plan, Rows, Stage};

use crate::commands::ternion;
use crate::interpreter::{feed, with_room_for};
use crate::speculation::{OWN_HEAD, record, speculating};
use crate::support::{FOX, backend, copy_of, data, device, edited, ids, json, limits, outcomes, set_key, spoiled};

/// A model, its head, and the file with the reference's rounds of guesses.
const HEADS: [[&str; 3]; 15] = [
    ["heads/mtp", OWN_HEAD, "heads/mtp/expected.json"],
    ["heads/mtp-moe", OWN_HEAD, "heads/mtp-moe/expected.json"],
    ["heads/mtp-moe/whole.gguf", OWN_HEAD, "heads/mtp-moe/expected.json"],
    ["heads/mtp-moe/part-BF16.gguf", "heads/mtp-moe/mtp-part-BF16.gguf", "heads/mtp-moe/expected.json"],
    ["heads/mtp-streams", OWN_HEAD, "heads/mtp-streams/expected.json"],
    ["heads/next-layer", OWN_HEAD, "heads/next-layer/expected.json"],
    ["heads/next-layer/whole.gguf", OWN_HEAD, "heads/next-layer/expected.json"],
    ["heads/next-layer-latent", OWN_HEAD, "heads/next-layer-latent/expected.json"],
    ["heads/next-layer-latent/whole.gguf", OWN_HEAD, "heads/next-layer-latent/expected.json"],
    ["heads/assistant", "heads/assistant/head", "heads/assistant/expected.json"],
    ["heads/assistant", "heads/assistant/head.gguf", "heads/assistant/expected.json"],
    ["heads/eagle3", "heads/eagle3/plain", "heads/eagle3/plain.json"],
    ["heads/eagle3", "heads/eagle3/plain.gguf", "heads/eagle3/plain.json"],
    ["heads/eagle3", "heads/eagle3/nested", "heads/eagle3/nested.json"],
    ["heads/eagle3", "heads/eagle3/nested.gguf", "heads/eagle3/nested.json"],
];
/// What the f16 cache explains in a logit, as in a model's own log-probabilities.
const CACHE_ERROR: f64 = 0.016;
const TRAINED: &str = "heads/story-gated-delta-4bit";

fn rounds(file: &str) -> Vec<Value> {
    json(data(file))["rounds"].as_array().unwrap().clone()
}

fn run(values: &mut Reference, plan: &Plan, stages: &[Stage]) {
    stages.iter().flat_map(|&stage| &plan.stages[stage as usize]).for_each(|op| values.run(op));
}

#[test]
fn logits_are_those_of_the_references() {
    for [name, draft, file] in HEADS {
        let (model, Some(head)) = record(name, Some(draft)) else { unreachable!() };
        let Ending::Logits(ending) = head.ending else { unreachable!() };
        let mut written = head.stages[Stage::Follow as usize].iter().flat_map(|op| op.operands().writes);
        let has_cache = written.any(|value| matches!(value.rows, Rows::Blocks(_)));
        for round in rounds(file) {
            let [prompt, tokens] = ["prompt", "tokens"].map(|key| ids(&round[key]));
            let last = prompt.len() as u32 - 1;
            let values = &mut with_room_for(&head, prompt.len() + tokens.len());
            feed(values, &model, &prompt, 0);
            values.set(head.ports.next_tokens, prompt[1..].iter().chain(&tokens[..1]).map(|&it| it.into()).collect());
            run(values, &model, &[Stage::Body]);
            run(values, &head, &[Stage::Follow]);
            for (depth, expected) in (0..).zip(round["logits"].as_array().unwrap()) {
                feed(values, &head, &[tokens[depth as usize]], if has_cache { last + depth } else { last });
                values.set(head.ports.state_rows, vec![if depth == 0 { last.into() } else { 0.0 }]);
                run(values, &head, &[Stage::Body, Stage::Head]);
                let expected = expected.as_array().unwrap().iter().map(|it| it.as_f64().unwrap_or(f64::NEG_INFINITY));
                let (got, expected) = (values.get(ending.logits), Vec::from_iter(expected));
                let is_close = |(got, expected): (&f64, &f64)| got == expected || (got - expected).abs() <= CACHE_ERROR;
                assert_eq!(got.len(), expected.len());
                assert!(
                    got.iter().zip(&expected).all(is_close),
                    "{name} {draft} at {last}+{depth}: {got:.3?} {expected:.3?}"
                );
            }
        }
    }
}

/// Allows everything, and notes each token that it or a fork is shown: those of the drafts too.
#[derive(Clone, Debug, Default)]
struct Witness(Arc<Mutex<Vec<u32>>>);

impl Guide for Witness {
    fn allow(&mut self, _: &mut [u32]) -> Result<bool, String> {
        Ok(false)
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0.lock().unwrap().push(token);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}

#[test]
fn the_engine_makes_the_references_guesses() {
    for [name, draft, file] in HEADS {
        let engine = &mut speculating(name, Some(draft), backend(), limits(Workload::Batch(1), 128, 16));
        for round in rounds(file) {
            let witness = Witness::default();
            let guide = Some(witness.fork());
            outcomes(engine, [Request { prompt: ids(&round["prompt"]), max_tokens: 5, guide, ..Request::default() }]);
            assert_eq!(witness.0.lock().unwrap()[..4], ids(&round["tokens"]), "{name} {draft} {}", round["prompt"]);
        }
    }
}

/// The JSON of `generate`, and what it said.
fn generate(model: &std::path::Path, options: &[&str]) -> (Value, String) {
    let args = ["generate", "-m", model.to_str().unwrap(), "--device", &device(), "--json"];
    let ran = ternion(&[&args, options].concat(), b"");
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    (serde_json::from_str(&ran.stdout).unwrap(), ran.stderr)
}

fn share_accepted(result: &Value) -> f64 {
    result["accepted_draft_tokens"].as_f64().unwrap() / result["draft_tokens"].as_f64().unwrap()
}

#[test]
fn a_trained_head_is_mostly_right_and_leaves_the_tokens_as_they_are() {
    let story = |options: &[&str]| generate(&data(TRAINED), &[&["-p", FOX, "-n", "150"], options].concat()).0;
    let plain = story(&["--temp", "0", "--no-draft-head"]);
    let drafted = story(&["--temp", "0", "--draft-tokens", "1"]);
    assert_eq!((&plain["draft_tokens"], &plain["tokens"]), (&json!(0), &drafted["tokens"]));
    // A state that is a token late gives 44%, and no cache 36%.
    assert!(share_accepted(&drafted) >= 0.8, "{drafted}");
    assert!(story(&[])["draft_tokens"] != 0 || device() != "cpu");

    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, r#"{"type": "array", "items": {"type": "string", "minLength": 60}, "minItems": 2}"#).unwrap();
    let schema = file.path().to_str().unwrap();
    for options in [
        &["--temp", "0.8", "--top-p", "0.9"][..],
        &["--temp", "0", "--repeat-penalty", "1.3"],
        &["--temp", "0", "--json-schema", schema],
    ] {
        let [plain, drafted] = [&["--no-draft-head"][..], &["--draft-tokens", "3"]]
            .map(|it| story(&[&["--seed", "5"], options, it].concat()));
        assert!(
            plain["tokens"] == drafted["tokens"] && share_accepted(&drafted) > 0.2,
            "{options:?}: {plain} {drafted}"
        );
    }
}

fn guesses_with(model: &std::path::Path, more: &[&str]) -> u64 {
    let options = [&["--raw", "-p", "abab", "-n", "6", "--draft-tokens", "2"], more].concat();
    generate(model, &options).0["draft_tokens"].as_u64().unwrap()
}

#[test]
fn a_head_is_found_within_a_gguf_file_or_beside_it_and_convert_keeps_it() {
    let converted = TempDir::new().unwrap();
    let source = data("heads/mtp-moe");
    let [from, to] = [&source, converted.path()].map(|path| path.to_str().unwrap());
    assert_eq!(ternion(&["convert", "-m", from, "-o", to, "--quantize", "8bit"], b"").status, 0);
    for model in [source.join("whole.gguf"), source.join("part-BF16.gguf"), converted.path().into()] {
        assert!(guesses_with(&model, &[]) > 0, "{model:?}");
    }
    let head = data("heads/eagle3/plain");
    assert!(guesses_with(&data("heads/eagle3"), &["--draft-model", head.to_str().unwrap(), "--quantize", "8bit"]) > 0);
}

#[test]
fn other_converters_nest_a_head_and_leave_its_norms_centred() {
    let copy = edited(TRAINED, |header, bytes| {
        for (name, mut tensor) in std::mem::take(header) {
            let is_of_head = name.starts_with("mtp.");
            if name.ends_with("conv1d.weight") {
                tensor["shape"].as_array_mut().unwrap().swap(1, 2);
            } else if !is_of_head && name.ends_with("norm.weight") && !name.contains("linear_attn") {
                let [start, end] = [0, 1].map(|at| tensor["data_offsets"][at].as_u64().unwrap() as usize);
                let whole = Vec::from_iter(DType::BF16.decode(&bytes[start..end]).iter().map(|weight| weight + 1.0));
                bytes[start..end].copy_from_slice(&DType::BF16.encode(&whole));
            }
            header.insert(if is_of_head { format!("language_model.{name}") } else { name }, tensor);
        }
    });
    let (result, _) = generate(copy.path(), &["-p", FOX, "-n", "150", "--temp", "0", "--draft-tokens", "1"]);
    // Rounding the norms again makes it another story. With the wrong ones, no guess is right.
    assert!(share_accepted(&result) >= 0.7, "{result}");
}

#[test]
fn a_model_whose_head_is_incomplete_runs_and_converts_without_it() {
    let copy = edited("heads/mtp", |header, _| {
        let tensor = header.remove("mtp.norm.weight").unwrap();
        header.insert("mtp.other.weight".into(), tensor);
    });
    let (result, said) = generate(copy.path(), &["--raw", "-p", "abab", "-n", "3"]);
    assert!(result["draft_tokens"] == 0 && said.contains("`mtp.norm.weight` is missing"), "{said}");
    let target = TempDir::new().unwrap();
    let [from, to] = [&copy, &target].map(|folder| folder.path().to_str().unwrap());
    let ran = ternion(&["convert", "-m", from, "-o", to, "--quantize", "8bit"], b"");
    assert!(ran.status == 0 && ran.stderr.contains("the draft head is left out"), "{}", ran.stderr);
}

#[test]
fn convert_counts_each_matrix_of_a_model_and_its_head_once() {
    // Each feed-forward block is cut from 64 to 48 wide, so that its last matrix cannot be quantized.
    let copy = edited("heads/mtp", |header, _| {
        for (name, mut tensor) in header.clone().into_iter().filter(|(name, _)| name.contains(".mlp.")) {
            let [start, end] = [0, 1].map(|at| tensor["data_offsets"][at].as_u64().unwrap());
            let cut = start + (end - start) * 3 / 4;
            tensor["shape"][usize::from(name.contains("down_proj"))] = json!(48);
            tensor["data_offsets"][1] = json!(cut);
            let rest = json!({"dtype": "U8", "shape": [end - cut], "data_offsets": [cut, end]});
            header.extend([(name, tensor), (format!("mtp.rest{cut}"), rest)]);
        }
    });
    set_key(copy.path().join("config.json"), "intermediate_size", json!(48));
    let target = TempDir::new().unwrap();
    let [from, to] = [&copy, &target].map(|folder| folder.path().to_str().unwrap());
    let ran = ternion(&["convert", "-m", from, "-o", to, "--quantize", "8bit"], b"");
    assert!(ran.status == 0 && ran.stderr.contains(" 3 of the "), "{}", ran.stderr);
}

#[test]
fn a_head_that_would_cost_context_is_left_out() {
    let model = data(TRAINED);
    let plan = |options: &[&str]| {
        let ran =
            ternion(&[&["plan", "-m", model.to_str().unwrap(), "--device", "cpu", "--json"], options].concat(), b"");
        (serde_json::from_str::<Value>(&ran.stdout).unwrap(), ran.stderr)
    };
    let [(with, _), (without, _)] = [plan(&[]), plan(&["--no-draft-head"])];
    assert!(with["weight_bytes"].as_u64() > without["weight_bytes"].as_u64() && with["context"] == without["context"]);
    let (tight, said) = plan(&["--max-memory", &without["memory_bytes"].to_string()]);
    assert_eq!([&tight["weight_bytes"], &tight["context"]], [&without["weight_bytes"], &without["context"]]);
    assert!(said.contains("the draft head is left out"), "{said}");
}

#[test]
fn a_head_that_cannot_be_quantized_is_left_out() {
    let (model, room) = (spoiled("heads/mtp", "mtp.fc.weight"), TempDir::new().unwrap());
    let converted = room.path().join("converted");
    let [model, converted] = [model.path(), &converted].map(|path| path.to_str().unwrap());
    let generate = ["generate", "-m", model, "--quantize", "4bit", "--device", "cpu", "--raw", "-p", "a", "-n", "8"];
    let without = ternion(&[&generate[..], &["--no-draft-head"]].concat(), b"");
    let ran =
        [&generate[..], &["convert", "-m", model, "--quantize", "4bit", "-o", converted]].map(|it| ternion(it, b""));
    for ran in &ran {
        let is_explained =
            ran.stderr.contains("the draft head is left out") && ran.stderr.contains("`mtp.fc` has a weight");
        assert!(ran.status == 0 && is_explained, "{}", ran.stderr);
    }
    assert_eq!(ran[0].stdout, without.stdout);

    let needed = ternion(&[&generate[..], &["--draft-tokens", "2"]].concat(), b"");
    assert!(needed.status == 1 && needed.stderr.contains("not finite"), "{}", needed.stderr);
}

#[test]
fn a_head_for_another_model_or_of_another_kind_is_refused() {
    let medusa = copy_of(data("heads/eagle3/nested"));
    set_key(medusa.path().join("config.json"), "speculators_model_type", "medusa".into());
    for (model, head, words) in [
        ("qwen3", data("heads/eagle3/plain"), "was made for a model whose hidden size is 32"),
        ("heads/eagle3", data("heads/assistant/head"), "the draft head was not made for this model"),
        ("qwen3", data("heads/mtp-moe/mtp-part-BF16.gguf"), "MTP layers only with their model's GGUF"),
        ("heads/eagle3", medusa.path().into(), "another kind of draft head"),
    ] {
        let model = data(model);
        let [model, head] = [&model, &head].map(|path| path.to_str().unwrap());
        let ran = ternion(&["generate", "-m", model, "--draft-model", head, "--raw", "-p", "a"], b"");
        assert!(ran.status == 1 && ran.stderr.contains(words), "{}", ran.stderr);
    }
    let ran = ternion(&["generate", "-m", data("heads/eagle3/plain").to_str().unwrap(), "-p", "a"], b"");
    assert!(ran.status == 1 && ran.stderr.contains("--draft-model"), "{}", ran.stderr);
}

#[test]
fn bench_times_a_random_heads_step() {
    let config = data("heads/mtp/config.json");
    let work = ["--prompt", "8", "--tokens", "4", "--runs", "1", "--draft-tokens", "3", "--json"];
    let ran =
        ternion(&[&["bench", "--random", config.to_str().unwrap(), "--device", &device()][..], &work].concat(), b"");
    let result: Value = serde_json::from_str(&ran.stdout).expect(&ran.stderr);
    assert!(result["draft_step_cost"].as_f64().unwrap() > 0.0);
}
