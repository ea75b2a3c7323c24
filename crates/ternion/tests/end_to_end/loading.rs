//! The options that change what is loaded.

use std::path::Path;

use serde_json::{Value, json};
use ternion_engine::{Blueprint, Limits, Workload};
use ternion_models::Checkpoint;
use ternion_plan::Ending;

use crate::commands::{command, ternion};
use crate::limited::Limited;
use crate::support::{STORY, copy_of, data, limits, set_key};

fn warnings(model: &Path) -> String {
    let ran = ternion(&["score", "-m", model.to_str().unwrap(), "-f", "-", "--ctx-size", "32"], b"the");
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    ran.stderr
}

#[test]
fn the_environment_can_unfuse_the_experts() {
    let model = data("mlx-qwen3-moe");
    let plan = |fused: &str, flags: &[&str]| {
        let mut command = command(&[&["plan", "--json", "-m", model.to_str().unwrap()], flags].concat());
        let output = command.env("TERNION_FUSED_MOE", fused).output().unwrap();
        output.status.success().then_some(output.stdout).ok_or(String::from_utf8(output.stderr).unwrap())
    };
    assert_ne!(plan("0", &[]).unwrap(), plan("1", &[]).unwrap());
    assert_eq!(plan("0", &[]), plan("1", &["--no-fuse", "moe"]));
    assert_eq!(plan("0", &["--no-fuse", "gate"]), plan("", &["--no-fuse", "gate,moe"]));
    assert!(plan("off", &[]).unwrap_err().contains("TERNION_FUSED_MOE must be 0 or 1"));
}

#[test]
fn a_plan_shows_the_reordering_that_act_order_takes() {
    let reorders = |name| ternion(&["plan", "-m", data(name).to_str().unwrap()], b"").stdout.contains("change_basis");
    assert_eq!(["gptq-act-order", "gptq-v2"].map(reorders), [true, false]);
}

#[test]
fn quantizing_says_what_it_leaves_alone() {
    for (name, warning) in [
        ("qwen3", None),
        ("mlx-mixed", Some("22 of the 23 matrices are already quantized")),
        ("llama-biased-f32", Some("15 of the 15 matrices stay in floats")),
    ] {
        let ran = ternion(&["plan", "--quantize", "4bit", "-m", data(name).to_str().unwrap()], b"");
        assert_eq!(ran.status, 0, "{}", ran.stderr);
        assert!(warning.map_or(ran.stderr.is_empty(), |warning| ran.stderr.contains(warning)), "{}", ran.stderr);
    }
}

#[test]
fn weights_that_the_config_leaves_out_are_named() {
    for (name, key, value, count, first) in [
        ("mamba2", "use_bias", json!(false), 4, "backbone.layers.0.mixer.in_proj.bias"),
        ("mistral", "num_hidden_layers", json!(1), 9, "model.layers.1.input_layernorm.weight"),
        (
            "qwen2-moe",
            "shared_expert_intermediate_size",
            json!(0),
            8,
            "model.layers.0.mlp.shared_expert.down_proj.weight",
        ),
    ] {
        let copy = copy_of(data(name));
        set_key(copy.path().join("config.json"), key, value);
        let warning = warnings(copy.path());
        assert!(warning.contains(&format!("{count} of the tensors unused, such as `{first}`")), "{warning}");
    }
    for name in ["qwen3.5-vision", "mlx-qwen3.5-vision", "mlx-granitehybrid", "mixtral", "llama-ternary"] {
        assert_eq!(warnings(&data(name)), "", "{name}");
    }
}

#[test]
fn any_config_is_a_shape_for_random_weights() {
    for name in ["mamba2", "granitehybrid-moe", "qwen3-next", "mlx-qwen3.5-moe"] {
        let config = data(name).join("config.json");
        let bytes = ["4bit", "8bit", "bf16"].map(|format| {
            let work = ["bench", "--json", "--prompt", "20", "--tokens", "2", "--runs", "1", "--threads", "2"];
            let weights = ["--random", config.to_str().unwrap(), "--weights", format, "--head", format];
            let ran = ternion(&[&work[..], &weights].concat(), b"");
            assert_eq!(ran.status, 0, "{name}: {}", ran.stderr);
            serde_json::from_str::<Value>(&ran.stdout).unwrap()["bytes_per_token"].as_u64().unwrap()
        });
        assert!(bytes[0] < bytes[1] && bytes[1] < bytes[2], "{name} reads {bytes:?}");
    }
}

#[test]
fn a_larger_budget_never_gives_a_smaller_cache_context_or_batch() {
    let mut backend = Limited::new(|_| true);
    backend.available_memory = Some(1 << 30);
    let duties = [Workload::Service { sequences: None }, Workload::Service { sequences: Some(16) }, Workload::Batch(1)];
    for folder in [STORY.into(), data("granitehybrid"), data("mamba2")] {
        let checkpoint = Checkpoint::open(&folder).unwrap();
        for (workload, context) in duties.into_iter().flat_map(|workload| [(workload, None), (workload, Some(2000))]) {
            let fit = |budget| {
                let plan = ternion_models::record(&checkpoint.config, &*checkpoint.weights).unwrap();
                let limits = Limits { max_memory: Some(budget), context, ..limits(workload, 4096, 2048) };
                let Ok(blueprint) = Blueprint::new(plan, &backend, limits) else { return [0; 3] };
                assert!(blueprint.memory.total() <= budget.min(1 << 30));
                [blueprint.memory.cache, blueprint.context as u64, blueprint.max_batch() as u64]
            };
            // From too little for any of them, to more than there is.
            let budgets = std::iter::successors(Some(100_000u64), |budget| Some(budget + budget / 14));
            let budgets = budgets.take_while(|&budget| budget < 2 << 30).chain([900 << 30]);
            let fits: Vec<_> = budgets.map(|budget| (budget, fit(budget))).collect();
            assert!(fits[0].1 == [0; 3] && fits[fits.len() - 1].1[1] == context.unwrap_or(4096) as u64);
            for pair in fits.windows(2) {
                let grows = pair[0].1.iter().zip(pair[1].1).all(|(&smaller, larger)| smaller <= larger);
                assert!(grows, "{folder:?}, {workload:?}, {context:?}: {pair:?}");
            }
        }
    }
}

#[test]
fn penalty_records_do_not_take_the_whole_vocabulary_for_each_sequence() {
    let mut backend = Limited::new(|_| true);
    backend.available_memory = Some(80 << 30);
    let checkpoint = Checkpoint::open(&data("qwen3")).unwrap();
    let working = |context| {
        let mut plan = ternion_models::record(&checkpoint.config, &*checkpoint.weights).unwrap();
        let Ending::Logits(mask) = &mut plan.ending else { unreachable!() };
        mask.logits.width = 128_256;
        let limits = limits(Workload::Service { sequences: Some(256) }, context, 512);
        Blueprint::new(plan, &backend, limits).unwrap().memory.working
    };
    let growth = working(131_072) - working(1024);
    assert!(growth < 20_000_000, "{growth}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_server_commits_its_cache_only_as_it_is_used() {
    use std::io::{BufRead, BufReader};

    let mut command = command(&["serve", "-m", STORY, "--device", "cpu", "--port", "0"]);
    let options = ["--max-batch", "32", "--max-memory", "1GB"];
    let mut server = command.args(options).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
    let planned = lines.find_map(|line| line.strip_suffix(" MB")?.rsplit(' ').next()?.parse::<u64>().ok());
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id()));
    server.kill().and_then(|()| server.wait()).unwrap();
    let kilobytes = |line: &str| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<u64>().ok();
    let resident = status.unwrap().lines().find_map(kilobytes).unwrap() / 1000;
    assert!(resident < planned.unwrap() / 4, "{resident} of {planned:?} MB");
}
