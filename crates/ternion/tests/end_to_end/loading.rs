//! The options that change what is loaded.

use std::path::Path;

use serde_json::{Value, json};

use crate::commands::{command, ternion};
use crate::support::{copy_of, data, set_key};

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
