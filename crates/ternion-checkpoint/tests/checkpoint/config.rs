//! What config.json means.

use serde_json::{Value, json};
use ternion_checkpoint::{Architecture, ModelConfig, Result, Rope, RopeScaling};
use ternion_plan::Activation;

use crate::fixture::{Folder, refused};

fn read(keys: Value) -> Result<ModelConfig> {
    ModelConfig::read(&Folder::new(keys, &[]).path("config.json"))
}

fn llama3(factor: f64) -> Value {
    json!({"rope_type": "llama3", "factor": factor, "low_freq_factor": 1, "high_freq_factor": 4.0,
           "original_max_position_embeddings": 8192})
}

#[test]
fn absent_keys_take_the_defaults_of_their_class() {
    let summary = |c: ModelConfig| {
        let a = c.attention;
        let sizes = [c.vocab_size, c.hidden_size, c.intermediate_size, c.layers.len(), a.heads, a.kv_heads, c.context];
        (c.architecture, sizes, c.rms_norm_eps, c.activation, a.rope.unwrap().theta, c.tied_head)
    };
    assert_eq!(
        summary(read(json!({})).unwrap()),
        (Architecture::Llama, [32000, 4096, 11008, 32, 32, 32, 2048], 1e-6, Activation::Silu, 1e4, false)
    );
    assert_eq!(
        summary(read(json!({"model_type": "bitnet"})).unwrap()),
        (Architecture::BitNet, [128256, 2560, 6912, 30, 20, 5, 2048], 1e-5, Activation::Relu2, 5e5, false)
    );
    assert_eq!(
        summary(read(json!({"architectures": ["BitnetForCausalLM"]})).unwrap()),
        (Architecture::BitNetLlama, [32000, 4096, 11008, 32, 32, 32, 2048], 1e-6, Activation::Silu, 1e4, false)
    );
}

#[test]
fn heads_are_derived_unless_given() {
    let heads = |keys| read(keys).map(|config| (config.attention.kv_heads, config.attention.head_dim)).unwrap();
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
        assert_eq!((config.attention.bias, config.mlp_bias), (true, mlp_bias));
    }
}

#[test]
fn rope_is_read_in_either_spelling() {
    let rope = |keys| read(keys).unwrap().attention.rope.unwrap();
    let plain = |theta| Rope { width: 128, theta, scaling: RopeScaling::None };
    let scaled = |theta, original_context| Rope {
        width: 128,
        theta,
        scaling: RopeScaling::Llama3 { factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_context },
    };
    assert_eq!(rope(json!({"rope_theta": 100000, "rope_scaling": null})), plain(1e5));
    assert_eq!(rope(json!({"rope_theta": 2, "rope_scaling": {}, "rope_parameters": {"rope_theta": 3}})), plain(3.0));
    assert_eq!(rope(json!({"rope_theta": 5e5, "rope_parameters": llama3(8.0)})), scaled(5e5, 8192));
    assert_eq!(rope(json!({"rope_scaling": llama3(8.0), "rope_parameters": {"rope_theta": 3}})), scaled(1e4, 8192));
    assert_eq!(rope(json!({"rope_scaling": llama3(8.0), "original_max_position_embeddings": 64})), scaled(1e4, 64));
    let old = json!({"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4});
    assert_eq!(rope(json!({"rope_scaling": old, "max_position_embeddings": 512})), scaled(1e4, 512));
}

#[test]
fn presets_have_the_published_parameter_counts() {
    let count = |name: &&str| {
        let c = ModelConfig::preset(name).unwrap();
        let (a, e) = (c.attention, c.experts);
        let projections =
            2 * (a.heads + a.kv_heads) * a.head_dim + 3 * c.intermediate_size + e.count * (3 * e.width + 1);
        let head_norms = usize::from(c.architecture == Architecture::Qwen3Moe) * 2 * a.head_dim;
        let sub_norms = usize::from(c.architecture == Architecture::BitNet) * (c.hidden_size + c.intermediate_size);
        let tables = if c.tied_head { 1 } else { 2 };
        c.layers.len() * ((projections + 2) * c.hidden_size + sub_norms + head_norms)
            + (tables * c.vocab_size + 1) * c.hidden_size
    };
    let counts: Vec<_> = ModelConfig::PRESETS.iter().map(count).collect();
    assert_eq!(counts, [2_412_820_480, 1_235_814_400, 8_030_261_248, 30_532_122_624]);
    assert_eq!(ModelConfig::preset("llama-2b"), None);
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
        (json!({"model_type": "gpt2"}), "`model_type` is `gpt2`"),
        (json!({"model_type": null}), "`model_type` is missing"),
        (json!({"architectures": ["BitnetForCausalLM"], "input_bits": 4}), "`input_bits` must be 8"),
        (json!({"num_key_value_heads": 5}), "not a multiple of `num_key_value_heads` (5)"),
        (json!({"hidden_size": 100}), "`hidden_size` is 100"),
        (json!({"hidden_size": 96}), "`head_dim` must be even"),
        (json!({"head_dim": 63}), "`head_dim` must be even"),
        (json!({"hidden_act": "gelu"}), "`hidden_act` is `gelu`"),
        (json!({"tie_word_embeddings": "yes"}), "`tie_word_embeddings` must be true or false"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` must be 1"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "`rope_parameters.partial_rotary_factor`"),
        (json!({"rope_parameters": {"full_attention": {}}}), "`rope_parameters.full_attention`"),
        (json!({"rope_scaling": {"type": "dynamic"}}), "`rope_scaling.type` is `dynamic`"),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), "`rope_scaling.low_freq_factor` is missing"),
        (json!({"rope_scaling": llama3(0.0)}), "`rope_scaling.factor` must be"),
        (json!({"quantization": {"bits": 4, "mode": "mxfp8"}}), "`quantization.mode` is `mxfp8`"),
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
    for method in ["gptq", "awq", "fp8", "bitsandbytes", "compressed-tensors"] {
        let block = json!({"quant_method": method, "bits": 4, "group_size": 128});
        refused(read(json!({"quantization_config": block})), &[&format!("quant_method` is `{method}`"), "release"]);
    }
    let older = json!({"load_in_4bit": false, "load_in_8bit": true});
    refused(read(json!({"quantization_config": older})), &["load_in_8bit` is for bitsandbytes"]);
}

#[test]
fn a_shape_is_read_whatever_its_weight_format() {
    let folder = Folder::new(json!({"vocab_size": 7, "quantization_config": {"quant_method": "awq"}}), &[]);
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
