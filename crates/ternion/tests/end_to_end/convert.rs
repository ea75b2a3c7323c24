//! `ternion convert`. `tools/check_convert.py` holds its results to mlx-lm itself.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;
use ternion::Quantization;
use ternion_models::{Bits, Checkpoint, Conversion};

use crate::commands::{Ran, ternion};
use crate::support::{STORY, builder, copy_of, data, json, set_key, spoiled};

const FLOAT_FIXTURES: &[&str] = &[
    "gemma2",
    "gemma4",
    "gemma4-e",
    "gemma4-moe",
    "gemma4-unified",
    "glm4",
    "gpt-oss",
    "lfm2",
    "lfm2-moe",
    "maple",
    "ministral3",
    "mistral3-vision",
    "muse-glimmer",
    "deepseek-v2",
    "deepseek-v3",
    "glm4-moe",
    "glm4-moe-lite",
    "minimax-m2",
    "mistral4",
    "nemotron-h",
    "nemotron-h-latent",
    "nemotron-h-moe",
    "olmo2",
    "olmo3",
    "phi3-long",
    "smollm3",
    "gemma3",
    "gemma3-vision",
    "gpt2",
    "granite",
    "granitehybrid",
    "granitehybrid-moe",
    "granitemoe",
    "llama3-rope-f16",
    "mamba2",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2-moe",
    "qwen3",
    "qwen3-moe",
    "qwen3-next",
    "qwen3.5-moe",
    "qwen3.5-vision",
    "qwen4",
    "qwen4-exp",
    "qwen4-moe",
    "inkling",
];

fn convert(source: &Path, target: &Path, more: &[&str]) -> Ran {
    let [source, target] = [source, target].map(|path| path.to_str().unwrap());
    let format = if more.contains(&"--quantize") { &[][..] } else { &["--quantize", "4bit"] };
    ternion(&[&["convert", "-m", source, "-o", target], format, more].concat(), b"")
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().display().to_string()).collect();
    names.sort();
    names
}

/// The safetensors header of a model, and where its data starts.
fn header(folder: &Path) -> (BTreeMap<String, Value>, usize) {
    let bytes = fs::read(folder.join("model.safetensors")).unwrap();
    let start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    (serde_json::from_slice(&bytes[8..start]).unwrap(), start)
}

#[test]
fn the_result_gives_the_same_bits_as_quantizing_while_loading() {
    let formats = [("4bit", Quantization::FourBit), ("6bit", Quantization::SixBit), ("8bit", Quantization::EightBit)];
    for (name, (flag, format)) in FLOAT_FIXTURES.iter().zip(formats.into_iter().cycle()) {
        let source = data(name);
        let target = TempDir::new().unwrap();
        let ran = convert(&source, target.path(), &["--quantize", flag, "--shard-size", "20kB"]);
        assert_eq!(ran.status, 0, "{name}: {}", ran.stderr);
        let [before, after] = [&source, target.path()].map(|folder| Checkpoint::open(folder).unwrap());
        // mlx-lm knows the unified Gemma 4's language model by the usual name.
        let config = format!("{:?}", before.config).replace("gemma4_unified_text", "gemma4_text");
        assert_eq!(config, format!("{:?}", after.config), "{name}");
        assert_eq!(before.generation, after.generation, "{name}");

        let expected = json(source.join("expected.json"));
        let [before, after] = [builder(&source).quantize(format), builder(&target)]
            .map(|builder| builder.context_size(64).load().unwrap().score(&expected["text"].as_str().unwrap()[..60]));
        assert_eq!(before.unwrap().logprobs, after.unwrap().logprobs, "{name}");
    }
}

#[test]
fn tensors_have_the_names_and_shapes_that_mlx_lm_gives_them() {
    // In 4 bits, only the experts' gates and ups have the width that mlx-lm gives them.
    for (name, format, part) in [("qwen3", "8bit", ""), ("qwen3-moe", "4bit", "switch_mlp.up_proj")] {
        let target = TempDir::new().unwrap();
        assert_eq!(convert(&data(name), target.path(), &["--quantize", format]).status, 0);
        let [ours, theirs] = [target.path(), &data(&format!("mlx-{name}"))].map(|folder| {
            let tensors = header(folder).0.into_iter().filter(|(name, _)| name.contains(part));
            tensors.map(|(name, it)| (name, it["dtype"].clone(), it["shape"].clone())).collect::<Vec<_>>()
        });
        assert!(ours == theirs && !ours.is_empty(), "{ours:?}");
    }
}

#[test]
fn tables_and_nested_models_are_named_as_in_mlx_lm() {
    for name in ["gemma3", "mamba2", "qwen3.5-moe", "qwen3.5-vision"] {
        let target = TempDir::new().unwrap();
        assert_eq!(convert(&data(name), target.path(), &[]).status, 0);
        let [ours, theirs] = [target.path(), &data(&format!("mlx-{name}"))].map(|folder| header(folder).0);
        assert_eq!(theirs.keys().find(|&tensor| !ours.contains_key(tensor)), None, "{name}");
    }
}

#[test]
fn nemotrons_routers_stay_floats_as_mlx_lm_needs_them() {
    let target = TempDir::new().unwrap();
    assert_eq!(convert(&data("nemotron-h-moe"), target.path(), &[]).status, 0);
    let tensors = header(target.path()).0;
    let has = |name: &str| tensors.contains_key(&format!("backbone.layers.1.mixer.{name}"));
    assert_eq!(["gate.weight", "gate.scales", "switch_mlp.fc1.scales"].map(has), [true, false, true]);
}

#[test]
fn a_dense_model_tells_mlx_lm_of_no_experts() {
    let target = TempDir::new().unwrap();
    assert_eq!(convert(&data("qwen3.5-vision"), target.path(), &[]).status, 0);
    assert_eq!(json(target.path().join("config.json"))["text_config"]["num_experts"], 0);
}

#[test]
fn the_folder_is_complete_and_says_how_each_module_is_packed() {
    let source = copy_of(data("qwen3.5-moe"));
    let parent = TempDir::new().unwrap();
    fs::write(source.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    fs::write(source.path().join("chat_template.json"), r#"{"chat_template": "older"}"#).unwrap();
    fs::write(source.path().join("generation_config.json"), "\u{feff}{}").unwrap();
    let target = parent.path().join("new/modèle 4 bits");
    let ran = convert(source.path(), &target, &["--json"]);
    assert_eq!((ran.status, ran.stderr.as_str()), (0, ""));

    let files = "chat_template.jinja chat_template.json config.json generation_config.json model.safetensors \
                 tokenizer.json";
    assert_eq!((names_in(&target).join(" "), names_in(target.parent().unwrap()).len()), (files.into(), 1));
    assert_eq!(fs::read_to_string(target.join("generation_config.json")).unwrap(), "{}");
    let bytes = fs::metadata(target.join("model.safetensors")).unwrap().len() - header(&target).1 as u64;
    assert_eq!(serde_json::from_str::<Value>(&ran.stdout).unwrap(), json!({"path": target, "weight_bytes": bytes}));

    let block = &json(target.join("config.json"))["quantization"];
    let packing = |module: &str| {
        let own = &block[format!("language_model.model.layers.0.mlp.{module}")];
        (own["bits"].as_u64(), own["group_size"].as_u64())
    };
    assert_eq!([&block["bits"], &block["group_size"]], [4, 64]);
    let expected = [(Some(8), Some(64)), (Some(5), Some(32)), (None, None)];
    assert_eq!(["gate", "switch_mlp.down_proj", "switch_mlp.up_proj"].map(packing), expected);
}

#[test]
fn what_mlx_lm_would_run_otherwise_is_named() {
    let tied = copy_of(data("qwen2-moe"));
    set_key(tied.path().join("config.json"), "tie_word_embeddings", json!(true));
    let mut weights = fs::read(tied.path().join("model.safetensors")).unwrap();
    // A head that is stored would win, so this hides it.
    let head = weights.windows(7).position(|name| name == b"lm_head").unwrap();
    weights[head] = b'_';
    fs::write(tied.path().join("model.safetensors"), weights).unwrap();
    for (source, feature) in [
        (&*data("mamba2"), "norm by groups"),
        (&data("mistral"), "YaRN with `truncate` off"),
        (tied.path(), "tied head"),
    ] {
        let ran = convert(source, TempDir::new().unwrap().path(), &[]);
        assert!(ran.status == 0 && ran.stderr.contains(&format!("lacks this model's {feature}")), "{}", ran.stderr);
    }
}

#[test]
fn an_attention_factor_is_also_spelled_as_mlx_lm_reads_it() {
    for stated in [0.8, 1.0, 1.3] {
        let source = copy_of(data("qwen3"));
        let target = TempDir::new().unwrap();
        let yarn = json!({"rope_type": "yarn", "factor": 4, "attention_factor": stated});
        set_key(source.path().join("config.json"), "rope_scaling", yarn);
        assert_eq!(convert(source.path(), target.path(), &[]).status, 0);
        let written = &json(target.path().join("config.json"))["rope_scaling"];
        let growth = |key| 1.0 + 0.1 * written[key].as_f64().unwrap() * 4f64.ln();
        assert!((growth("mscale") / growth("mscale_all_dim") - stated).abs() < 1e-12, "{written}");
    }
}

#[test]
fn a_refusal_or_a_failure_leaves_nothing() {
    let damaged = spoiled("qwen3", "model.layers.1.mlp.up_proj.weight");
    let gguf = damaged.path().join("model.gguf");
    fs::write(&gguf, "GGUF").unwrap();
    let undeclared = copy_of(data("nvfp4-modelopt"));
    set_key(undeclared.path().join("config.json"), "quantization_config", Value::Null);

    for (source, cause) in [
        (Path::new(STORY), "ternary"),
        (&data("llama-ternary"), "ternary"),
        (&data("mlx-qwen3"), "already quantized"),
        (&data("awq"), "already quantized"),
        (&data("gpt-oss-mxfp4"), "already quantized"),
        (undeclared.path(), "is nvfp4, and not floats"),
        (&gguf, "a GGUF file runs as it is"),
        (damaged.path(), "not finite"),
    ] {
        let parent = TempDir::new().unwrap();
        let ran = convert(source, &parent.path().join("new/too/out"), &[]);
        assert!(ran.status == 1 && ran.stderr.contains(cause), "{}", ran.stderr);
        assert_eq!(names_in(parent.path()), [""; 0]);
    }
}

#[test]
fn nothing_is_overwritten() {
    let source = copy_of(data("qwen3"));
    let before = names_in(source.path());
    for target in [source.path(), &source.path().join("config.json")] {
        let ran = convert(source.path(), target, &[]);
        assert!(ran.status == 1 && ran.stderr.contains("exists already"), "{}", ran.stderr);
    }
    assert_eq!(names_in(source.path()), before);
}

#[test]
#[cfg(unix)]
fn an_empty_folder_is_filled_and_not_replaced() {
    use std::os::unix::fs::MetadataExt;

    use crate::commands::command;
    let target = TempDir::new().unwrap();
    let inode = || target.path().metadata().unwrap().ino();
    let before = inode();
    let source = data("qwen3");
    // As a killed run leaves it.
    fs::create_dir_all(target.path().join(".incomplete/files/stale")).unwrap();
    let mut convert = command(&["convert", "-m", source.to_str().unwrap(), "--quantize", "8bit", "-o", "."]);
    assert!(convert.current_dir(&target).output().unwrap().status.success());
    assert_eq!(names_in(target.path()), ["config.json", "model.safetensors", "tokenizer.json"]);
    assert_eq!(inode(), before);
}

#[test]
fn the_target_appears_only_at_the_end_and_only_if_still_free() {
    let conversion = Conversion::plan(&data("qwen3"), Bits::Four).unwrap();
    let parent = TempDir::new().unwrap();
    let target = parent.path().join("out");
    let mut left = conversion.bytes();
    let interrupted = conversion.write(&target, 1, &mut |bytes| {
        assert!(!target.exists());
        left -= bytes;
        if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert!(interrupted.unwrap_err().to_string().contains("interrupted"));
    assert_eq!(names_in(parent.path()), [""; 0]);

    let overtaken = conversion.write(&target, u64::MAX, &mut |_| {
        fs::create_dir_all(target.join("mine")).unwrap();
        ControlFlow::Continue(())
    });
    assert!(overtaken.unwrap_err().to_string().contains("exists already"));
    assert_eq!([names_in(parent.path()), names_in(&target)], [["out"], ["mine"]]);
}

#[test]
fn what_a_killed_run_left_is_cleared_but_a_live_one_is_left_alone() {
    let parent = TempDir::new().unwrap();
    let target = parent.path().join("out");
    let workplace = parent.path().join(".out.incomplete");
    fs::create_dir_all(workplace.join("files/stale")).unwrap();
    let lock = File::create(workplace.join("lock")).unwrap();
    lock.lock().unwrap();
    let ran = convert(&data("qwen3"), &target, &[]);
    assert!(ran.stderr.contains("another conversion") && workplace.join("files/stale").exists(), "{}", ran.stderr);

    lock.unlock().unwrap();
    assert_eq!(convert(&data("qwen3"), &target, &[]).status, 0);
    assert_eq!(names_in(parent.path()), ["out"]);
    assert_eq!(names_in(&target), ["config.json", "model.safetensors", "tokenizer.json"]);
}
