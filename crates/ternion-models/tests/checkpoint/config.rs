//! What config.json means.

use serde_json::{Value, json};
use ternion_models::{ModelConfig, Result};
use ternion_plan::Activation;

use crate::fixture::{Folder, refused};
use crate::recorded::{Recorded, plain_rope};

fn read(keys: Value) -> Result<ModelConfig> {
    ModelConfig::read(&Folder::new(keys, &[]).path("config.json"))
}

fn llama3(factor: f64) -> Value {
    json!({"rope_type": "llama3", "factor": factor, "low_freq_factor": 1, "high_freq_factor": 4.0,
           "original_max_position_embeddings": 8192})
}

#[test]
fn absent_keys_take_the_defaults_of_their_class() {
    let llama = [32000, 4096, 11008, 32];
    for (keys, is_ternary, sizes, heads, eps, activation, theta) in [
        (json!({}), false, llama, [32, 32, 128], 1e-6, Activation::Silu, 1e4),
        (json!({"model_type": "bitnet"}), true, [128256, 2560, 6912, 30], [20, 5, 128], 1e-5, Activation::Relu2, 5e5),
        (json!({"architectures": ["BitnetForCausalLM"]}), true, llama, [32, 32, 128], 1e-6, Activation::Silu, 1e4),
    ] {
        let config = read(keys).unwrap();
        assert_eq!((config.is_ternary(), config.context, config.tied_head), (is_ternary, 2048, false));
        let found = Recorded::of(&config);
        assert_eq!((found.sizes, found.heads, found.eps, found.activation), (sizes, heads, eps, Some(activation)));
        assert_eq!(found.rope, plain_rope(theta, 128));
    }
}

#[test]
fn heads_are_derived_unless_given() {
    let heads = |keys| {
        let [_, kv_heads, head_dim] = Recorded::of(&read(keys).unwrap()).heads;
        (kv_heads, head_dim)
    };
    assert_eq!(heads(json!({"num_attention_heads": 16})), (16, 256));
    assert_eq!(heads(json!({"head_dim": null, "num_key_value_heads": null})), (32, 128));
    assert_eq!(heads(json!({"head_dim": 80, "num_key_value_heads": 4})), (4, 80));
    assert_eq!(heads(json!({"model_type": "bitnet", "num_attention_heads": 10})), (5, 256));
    assert_eq!(heads(json!({"model_type": "bitnet", "num_key_value_heads": null})), (20, 128));
}

#[test]
fn only_llama_has_feed_forward_biases() {
    for (model_type, mlp_bias) in [("llama", true), ("bitnet", false)] {
        let config = read(json!({"model_type": model_type, "attention_bias": true, "mlp_bias": true})).unwrap();
        assert_eq!(Recorded::of(&config).biases, [true, mlp_bias]);
    }
}

#[test]
fn presets_have_the_published_parameter_counts() {
    let count = |name: &&str| Recorded::of(&ModelConfig::preset(name).unwrap()).parameters;
    let (rounded, others): (Vec<&str>, Vec<&str>) = ModelConfig::PRESETS
        .iter()
        .partition(|name| ["gemma", "inkling", "qwen3."].iter().any(|it| name.starts_with(it)));
    let counts = Vec::from_iter(others.iter().map(count));
    assert_eq!(counts, [2_412_820_480, 29_943_393_920, 20_914_757_184, 1_235_814_400, 8_030_261_248, 30_532_122_624]);
    // These plans also have constants of their own, such as ones for the norms that lack weights.
    let millions = Vec::from_iter(rounded.iter().map(|name| count(name) / 1_000_000));
    assert_eq!(millions, [25_233, 30_697, 26_068, 4205, 26_895, 34_660, 125_743]);
    assert!(ModelConfig::preset("llama-2b").is_none());
}

#[test]
fn absurd_sizes_are_refused_by_key() {
    let keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads \
                head_dim max_position_embeddings rms_norm_eps rope_theta";
    for key in keys.split(' ') {
        for value in [json!(0), json!(-4), json!("64"), json!([64]), json!(true), json!(u64::MAX), json!(1e300)] {
            refused(read(json!({key: value})), &["config.json", &format!("`{key}` must be")]);
        }
    }
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    let ternary = |key: &str, value: Value| {
        let block = json!({"quant_method": "bitnet", "linear_class": "autobitlinear", key: value});
        json!({"quantization_config": block})
    };
    for (keys, message) in [
        (json!({"model_type": "bloom"}), "`model_type` is `bloom`"),
        (json!({"model_type": null}), "`model_type` is missing"),
        (json!({"architectures": ["BitnetForCausalLM"], "input_bits": 4}), "`input_bits` must be 8"),
        (json!({"num_key_value_heads": 5}), "not a multiple of `num_key_value_heads` (5)"),
        (json!({"hidden_size": 100}), "`hidden_size` is 100"),
        (json!({"hidden_size": 96}), "`head_dim` must be even"),
        (json!({"head_dim": 63}), "`head_dim` must be even"),
        (json!({"hidden_act": "mish"}), "`hidden_act` is `mish`"),
        (json!({"tie_word_embeddings": "yes"}), "`tie_word_embeddings` must be true or false"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` must be 1"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "`rope_parameters.partial_rotary_factor`"),
        (json!({"rope_parameters": {"full_attention": {}}}), "`rope_parameters.full_attention`"),
        (json!({"rope_scaling": {"type": "dynamic"}}), "`rope_scaling.type` is `dynamic`"),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), "`rope_scaling.low_freq_factor` is missing"),
        (json!({"rope_scaling": llama3(0.0)}), "`rope_scaling.factor` must be"),
        (json!({"quantization": {"bits": 4, "mode": "mxfp6"}}), "`quantization.mode` is `mxfp6`"),
        (ternary("quantization_mode", json!("lazy")), "must be `offline` or `online`"),
        (ternary("use_rms_norm", json!(1)), "use_rms_norm"),
        (ternary("linear_class", json!("linear")), "linear_class"),
        (ternary("modules_to_not_convert", json!(["mlp["])), "malformed pattern, `mlp[`"),
        (ternary("modules_to_not_convert", json!([r"\w{5000}"])), "malformed pattern"),
        (ternary("modules_to_not_convert", json!(vec!["mlp"; 1025])), "more than 1024 entries"),
    ] {
        refused(read(keys), &["config.json", message]);
    }
}

#[test]
fn other_quantization_methods_are_refused_by_name() {
    for method in ["auto-round", "hqq", "bitsandbytes", "quark"] {
        let block = json!({"quant_method": method, "bits": 4, "group_size": 128});
        refused(read(json!({"quantization_config": block})), &[&format!("quant_method` is `{method}`"), "release"]);
    }
    let older = json!({"load_in_4bit": false, "load_in_8bit": true});
    refused(read(json!({"quantization_config": older})), &["load_in_8bit` is for bitsandbytes"]);
}

#[test]
fn a_shape_is_read_whatever_its_weight_format() {
    let folder = Folder::new(json!({"vocab_size": 7, "quantization_config": {"quant_method": "hqq"}}), &[]);
    assert_eq!(ModelConfig::read_shape(&folder.path("config.json")).unwrap().vocab_size, 7);
}

#[test]
fn json_is_read_as_editors_and_python_write_it() {
    let folder = Folder::empty();
    let read = |bytes: &[u8]| ModelConfig::read(&folder.write("config.json", bytes).path("config.json"));
    let text = "{\r\n\"model_type\": \"llama\", \"limit\": [-Infinity, \"\\\" NaN\"],\r\n\"vocab_size\": 7}\r\n";
    assert_eq!(read(format!("\u{feff}{text}").as_bytes()).unwrap().vocab_size, 7);
    refused(read(br#"{"model_type": "llama", "rope_theta": NaN}"#), &["`rope_theta` must be", "NaN"]);

    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    refused(read(&utf16), &["config.json", "save it as UTF-8"]);
    refused(read(&text.as_bytes()[..20]), &["config.json", "JSON", "line 2"]);
    refused(read(b"[]"), &["config.json", "object"]);
}
