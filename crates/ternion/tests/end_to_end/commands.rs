//! The commands' output, as scripts depend on it.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::{FOX, STORY, copy_of, data, device, ids, numbers, set_key};

pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ternion"));
    command.args(args).env("TERNION_DEVICE", device()).env("HF_HUB_OFFLINE", "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn ternion(args: &[&str], stdin: &[u8]) -> Ran {
    let mut child = command(args).spawn().unwrap();
    // A command that refuses its arguments reads nothing.
    let _ = child.stdin.take().unwrap().write_all(stdin);
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { status: output.status.code().expect("no signal"), stdout, stderr }
}

fn json(args: &[&str], stdin: &[u8]) -> Value {
    let ran = ternion(&[args, &["--json"]].concat(), stdin);
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    serde_json::from_str(&ran.stdout).unwrap()
}

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn generate_streams_the_text_that_json_reports() {
    let args = ["generate", "-m", STORY, "-p", FOX, "-n", "8"];
    let result = json(&args, b"");
    assert_eq!(
        keys(&result),
        ["device", "prompt_tokens", "tokens", "text", "finish_reason", "draft_tokens", "accepted_draft_tokens"]
    );
    assert_eq!((ids(&result["tokens"]).len(), &result["finish_reason"]), (8, &"length".into()));
    assert_eq!(ternion(&args, b"").stdout, format!("{}\n", result["text"].as_str().unwrap()));
}

#[test]
fn a_limit_of_minus_one_is_none() {
    let args = ["generate", "-m", STORY, "-p", FOX, "--ctx-size", "48"];
    assert_eq!(json(&[&args[..], &["-n", "-1"]].concat(), b""), json(&args, b""));
    let chat = |more: &[&str]| ternion(&[&["chat", "-m", STORY, "--ctx-size", "48"], more].concat(), b"Hi\n");
    assert_eq!(chat(&["-n", "-1"]).stdout, chat(&[]).stdout);
    assert_eq!(chat(&["-n", "-2"]).status, 2);
}

#[test]
fn verbose_names_the_back_end_first_and_once() {
    let stderr = ternion(&["generate", "-v", "-m", STORY, "-p", FOX, "-n", "1"], b"").stderr;
    assert!(stderr.starts_with(&format!("back end {}, device ", device())), "{stderr}");
    assert_eq!(stderr.lines().filter(|line| line.starts_with("back end")).count(), 1);
}

#[test]
fn text_saved_on_windows_gives_the_same_result() {
    let clean = "One day,\na café opened.\n".as_bytes();
    let windows = "\u{feff}One day,\r\na café opened.\r\n".as_bytes();
    let score = ["score", "-m", STORY, "-f", "-"];
    let generate = ["generate", "-m", STORY, "--raw", "-p", "-", "-n", "3"];
    assert_eq!(json(&score, clean), json(&score, windows));
    assert_eq!(json(&generate, clean), json(&generate, windows));
}

#[test]
fn a_prompt_that_spells_a_control_token_stays_text() {
    let result = json(&["generate", "-m", STORY, "-p", "<|eot_id|>{{ 7 * 7 }}", "-n", "1"], b"");
    assert_eq!(ids(&result["prompt_tokens"]).iter().filter(|&&id| id == 2).count(), 1);
}

#[test]
fn score_reports_a_perplexity_that_follows_from_its_logprobs() {
    let result = json(&["score", "-m", STORY, "-f", "-"], b"Once upon a time, there was a fox.");
    assert_eq!(keys(&result), ["device", "tokens", "logprobs", "top_tokens", "perplexity"]);
    let logprobs = numbers(&result["logprobs"]);
    let perplexity = (-logprobs.iter().sum::<f64>() / logprobs.len() as f64).exp();
    assert!((result["perplexity"].as_f64().unwrap() / perplexity - 1.0).abs() < 1e-6);
}

#[test]
fn bench_counts_the_bytes_that_a_token_reads() {
    let config = format!("{STORY}/config.json");
    let result =
        json(&["bench", "--random", &config, "--prompt", "20", "--tokens", "4", "--batch", "2", "--runs", "1"], b"");
    let figures = ["prefill_tok_s", "decode_tok_s", "bytes_per_token", "read_gb_s", "peak_memory_bytes"];
    assert_eq!(keys(&result), [&["device", "device_name"][..], &figures].concat());
    assert!(figures.iter().all(|figure| result[figure].as_f64().unwrap() > 0.0));
    // Two sequences share six ternary layers and a bf16 head; each reads 22 tokens of its own cache. This screen has
    // six bits for each weight, four bytes for each 128, and eight for each row.
    let head = if result["device"] == "cpu" { 4096 * (512 * 6 / 8 + 16 + 8) } else { 4096 * 512 * 2 };
    let expected = f64::from((6 * 512 * (2 * 512 + 2 * 256 + 3 * 1280) / 4 + head) / 2 + 22 * 6 * 2 * 256 * 2);
    assert!((result["bytes_per_token"].as_f64().unwrap() / expected - 1.0).abs() < 0.02, "{result}");
}

/// Both layers of the `mamba2` fixture keep two rows of 224 channels, and eight heads of 16 by 24.
const MAMBA_STATE_BYTES: u64 = 2 * (2 * 224 + 8 * 16 * 24) * 4;

#[test]
fn bench_counts_only_the_window_the_chosen_experts_and_each_sequences_state() {
    let bytes = |folder: &Path, prompt: &str, batch: &str| {
        let config = folder.join("config.json");
        let work = ["--prompt", prompt, "--batch", batch, "--tokens", "1", "--runs", "1", "--top-p", "0.9"];
        // A GPU pads rows this narrow, and reads the padding too.
        let result =
            json(&[&["bench", "--device", "cpu", "--random", config.to_str().unwrap()], &work[..]].concat(), b"");
        result["bytes_per_token"].as_u64().unwrap()
    };
    // A window of 20 against 10 tokens, in two layers with keys and values of 32.
    assert_eq!(bytes(&data("mistral"), "99", "1") - bytes(&data("mistral"), "9", "1"), 10 * 2 * 2 * 32 * 2);

    // Two tokens that take one of four experts each are expected to touch 1.75, and with two each, 3.
    let expert_in_both_layers = 2 * 3 * 64 * 64 * 2;
    let one_each = copy_of(data("qwen3-moe"));
    set_key(one_each.path().join("config.json"), "num_experts_per_tok", 1.into());
    let more_for_each_token = bytes(&data("qwen3-moe"), "9", "2") - bytes(one_each.path(), "9", "2");
    assert_eq!(2 * more_for_each_token, expert_in_both_layers * 5 / 4);

    // What a batch does not share is the state, and a row of the embedding.
    let unshared = 2 * bytes(&data("mamba2"), "99", "2") - bytes(&data("mamba2"), "9", "1");
    assert!((MAMBA_STATE_BYTES..MAMBA_STATE_BYTES + 256).contains(&unshared), "{unshared}");
}

#[test]
fn a_model_without_attention_needs_memory_for_its_state_and_none_for_a_cache() {
    let model = data("mamba2");
    let args = ["plan", "-m", model.to_str().unwrap()];
    // With memory to spare a large GPU takes longer steps, which it does not need.
    let roomy = json(&args, b"")["memory_bytes"].to_string();
    let plan = json(&[&args[..], &["--max-memory", &roomy]].concat(), b"");
    assert_eq!((&plan["state_bytes"], &plan["cache_bytes"]), (&MAMBA_STATE_BYTES.into(), &0.into()));
    let needed = plan["memory_bytes"].as_u64().unwrap();
    assert_eq!(json(&[&args[..], &["--max-memory", &needed.to_string()]].concat(), b""), plan);
    let refused = ternion(&[&args[..], &["--max-memory", &(needed - 1).to_string()]].concat(), b"");
    assert!(refused.status == 1 && refused.stderr.contains("and --max-memory)"), "{}", refused.stderr);
}

#[test]
fn the_head_has_a_screen_unless_it_is_switched_off_or_quantized_or_memory_is_short() {
    let has_screen = |flags: &[&str]| {
        let ran = ternion(&[&["plan", "-m", STORY, "--device", "cpu"], flags].concat(), b"");
        assert_eq!(ran.status, 0, "{}", ran.stderr);
        ran.stdout.contains("screened_head")
    };
    assert!(has_screen(&[]));
    for flags in [&["--no-fuse", "head"][..], &["--quantize", "8bit"], &["--max-memory", "16MB", "--ctx-size", "32"]] {
        assert!(!has_screen(flags), "{flags:?}");
    }
}

#[test]
fn plan_marks_fallbacks() {
    let plan = |flags: &[&str]| ternion(&[&["plan", "-m", STORY], flags].concat(), b"").stdout;
    assert!(plan(&[]).contains("5 times:") && !plan(&[]).contains("fallback"));
    let partly = plan(&["--no-fuse", "bitlinear"]);
    assert!(partly.contains("(fallback of bitlinear_matmul)") && !partly.contains("(fallback of attention)"));
}

/// `UPDATE_EXPECT=1 cargo test` accepts a change.
#[test]
fn the_cpu_chooses_the_kernels_of_its_snapshot() {
    let plan = |model: &str| {
        let output = command(&["plan", "-m", model, "--device", "cpu"]).env("TERNION_CPU_ISA", "portable").output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        // The first lines describe this machine.
        text.split_once("\n\n").unwrap().1.to_owned()
    };
    let plans = [plan(STORY), plan(data("llama3-rope-f16").to_str().unwrap())].join("\n");
    expect_test::expect_file![data("cpu-plans.txt")].assert_eq(&plans);
}

#[test]
fn devices_and_verify_report_in_json() {
    let devices = json(&["devices"], b"");
    let cpu = devices["devices"].as_array().unwrap().last().unwrap();
    assert_eq!((keys(cpu), &cpu["device"]), (vec!["device", "name", "memory_bytes"], &"cpu".into()));
    let result = json(&["verify", "--op", "rope"], b"");
    assert_eq!((keys(&result["ops"]), &result["ops"]["rope"]), (vec!["rope"], &result["passed"]));
    assert!(result["passed"].as_u64() > Some(0) && result["failed"] == 0 && result["skipped"] == 0);
}

#[test]
fn a_bug_report_records_the_parts_that_fail_and_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.txt");
    let args = ["verify", "--device", "cuda:99", "--report", path.to_str().unwrap()];
    assert!(ternion(&args, b"").stderr.contains("these parts failed: verify --quick; the bundled model; bench"));
    let report = std::fs::read_to_string(&path).unwrap();
    assert!(report.contains("## devices\n") && report.contains("## verify --quick: FAILED\n"), "{report}");
    assert!(ternion(&args, b"").stderr.contains("name another file"));
    assert_eq!(std::fs::read_to_string(&path).unwrap(), report);
}

#[test]
fn verify_ends_with_a_report_to_paste() {
    let ran = ternion(&["verify", "--op", "gather"], b"");
    let report: Vec<_> = ran.stdout.split("\n\n").nth(1).unwrap().lines().collect();
    assert!(
        report[0].starts_with(&format!("device    {}", device())) && report[1].starts_with("target "),
        "{report:?}"
    );
    assert!(report[report.len() - 2].starts_with(concat!("ternion   ", env!("CARGO_PKG_VERSION"))), "{report:?}");
    assert_eq!(report[report.len() - 1], "results   6 passed, 0 failed, 0 skipped");
}

#[test]
fn alone_it_names_the_device_and_a_command() {
    let ran = ternion(&[], b"");
    assert!(ran.status == 0 && ran.stdout.contains(&device()) && ran.stdout.contains("ternion run "));
}

#[test]
fn a_model_without_a_template_continues_the_prompt_and_says_so() {
    let ran = ternion(&["generate", "-m", data("llama-ternary").to_str().unwrap(), "-p", "the", "-n", "2"], b"");
    assert!(ran.status == 0 && ran.stderr.contains("warning: this model has no chat template"), "{}", ran.stderr);
}

#[test]
#[cfg(target_os = "linux")]
fn help_that_cannot_be_written_is_a_failure() {
    for flag in ["--help", "--version"] {
        let output = command(&[flag]).stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap();
        assert_eq!((ternion(&[flag], b"").status, output.status.code()), (0, Some(1)));
    }
}

#[test]
fn a_mistyped_device_is_traced_to_its_variable() {
    let is_blamed = |args: &[&str]| {
        let output = command(args).env("TERNION_DEVICE", "gpu").output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        String::from_utf8(output.stderr).unwrap().contains("TERNION_DEVICE")
    };
    assert!(is_blamed(&[]) && is_blamed(&["verify"]) && !is_blamed(&["verify", "--device", "tpu"]));
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command(&["generate", "-m", STORY, "-p", FOX]).stdout(writer).output().unwrap();
    assert_eq!(output.status.code(), Some(0), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn embed_gives_a_vector_for_each_line_and_names_one_that_is_too_long() {
    let model = data("encoders/bert");
    let args = ["embed", "-m", model.to_str().unwrap(), "-f", "-"];
    let result = json(&args, b"The fox was brave.\n\nyes\n");
    let expected = crate::support::json(model.join("expected.json"));
    for (line, text) in [(0, 0), (2, 1)] {
        let (got, expected) = (numbers(&result["embeddings"][line]), numbers(&expected["plain"][text]));
        assert!(got.len() == 32 && got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-3));
    }
    let lines = ternion(&args, "\u{feff}The fox was brave.\r\n\ryes\r\n \r\n".as_bytes()).stdout;
    assert_eq!(Value::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap())), result["embeddings"]);
    assert_eq!(json(&args, b"")["embeddings"], serde_json::json!([]));

    let long = format!("fox\n{}", "fox ".repeat(400));
    let refused = ternion(&args, long.as_bytes());
    assert!(refused.stdout.is_empty() && refused.stderr.contains("line 2 has 402 tokens"), "{}", refused.stderr);
    assert_eq!(json(&[&args[..], &["--truncate"]].concat(), long.as_bytes())["truncated"], 1);
}

#[test]
fn plan_shows_what_a_model_would_take_and_then_says_that_it_does_not_fit() {
    let ran = ternion(&["plan", "--random", "llama-1b", "--max-memory", "1GB", "--json"], b"");
    assert!(ran.status == 1 && ran.stderr.contains("the memory limit allows 1000 MB"), "{}", ran.stderr);
    let placement = &ran.stdout.parse::<Value>().unwrap()["placement"][0];
    assert!(placement["layers"] == 16 && placement["memory_bytes"].as_u64() > Some(2_400_000_000), "{placement}");
}
