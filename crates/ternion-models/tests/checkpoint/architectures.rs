//! What config.json means in each architecture. The expected values are those of transformers' classes.

use serde_json::{Value, json};
use ternion_models::{ModelConfig, Result};
use ternion_plan::Rule;

use crate::fixture::{Folder, refused};
use crate::recorded::Recorded;

fn read(model_type: &str, mut keys: Value) -> Result<ModelConfig> {
    keys["model_type"] = model_type.into();
    ModelConfig::read(&Folder::new(keys, &[]).path("config.json"))
}

/// A letter for each of four layers: full attention, a window or a recurrence, as a capital if it has experts.
fn layers(model_type: &str, mut keys: Value) -> String {
    keys["num_hidden_layers"] = 4.into();
    Recorded::of(&read(model_type, keys).unwrap()).layers
}

#[test]
fn absent_keys_take_the_defaults_of_their_class() {
    // The vocabulary, hidden and dense widths and layers; attention's heads; and the experts.
    for (model_type, sizes, heads, experts) in [
        ("mistral", [32000, 4096, 14336, 32], [32, 8, 128], [0; 4]),
        ("mixtral", [32000, 4096, 0, 32], [32, 8, 128], [8, 2, 14336, 0]),
        ("qwen2", [151936, 4096, 22016, 32], [32, 32, 128], [0; 4]),
        ("qwen2_moe", [151936, 2048, 0, 24], [16, 16, 128], [60, 4, 1408, 5632]),
        ("qwen3", [151936, 4096, 22016, 32], [32, 32, 128], [0; 4]),
        ("qwen3_moe", [151936, 2048, 0, 24], [32, 4, 64], [128, 8, 768, 0]),
        ("qwen3_next", [151936, 2048, 0, 48], [16, 2, 256], [512, 10, 512, 512]),
        ("qwen3_5", [248320, 4096, 12288, 32], [16, 4, 256], [0; 4]),
        ("qwen3_5_moe", [248320, 2048, 0, 40], [16, 2, 256], [256, 8, 512, 512]),
        ("granite", [32000, 4096, 11008, 32], [32, 32, 128], [0; 4]),
        ("granitemoe", [32000, 4096, 0, 32], [32, 32, 128], [8, 2, 11008, 0]),
        ("granitemoehybrid", [32000, 4096, 0, 32], [0; 3], [8, 2, 11008, 1024]),
        ("mamba2", [32768, 4096, 0, 64], [0; 3], [0; 4]),
    ] {
        let found = Recorded::of(&read(model_type, json!({})).unwrap());
        assert_eq!((found.sizes, found.heads, found.experts), (sizes, heads, experts), "{model_type}");
    }
    for (model_type, expected) in
        [("mamba2", [128, 8, 128, 64]), ("granitemoehybrid", [128, 1, 256, 64]), ("qwen3_5", [32, 16, 128, 128])]
    {
        let shape = Recorded::of(&read(model_type, json!({})).unwrap()).scan.unwrap().shape;
        assert_eq!([shape.heads, shape.key_heads, shape.key_dim, shape.value_dim], expected);
    }
}

#[test]
fn each_layer_gets_its_blocks() {
    let windowed = json!({"use_sliding_window": true, "max_window_layers": 3});
    let listed = json!(["sliding_attention", "full_attention", "full_attention", "sliding_attention"]);
    let hybrid = json!(["mamba", "attention", "linear_attention", "full_attention"]);
    for (model_type, keys, expected) in [
        ("llama", json!({"sliding_window": 8}), "aaaa"),
        ("mistral", json!({}), "wwww"),
        ("mistral", json!({"sliding_window": null}), "aaaa"),
        ("mistral", json!({"layer_types": listed}), "waaw"),
        ("mixtral", json!({}), "AAAA"),
        ("mixtral", json!({"sliding_window": 8}), "WWWW"),
        ("qwen2", json!({"sliding_window": 8, "max_window_layers": 0}), "aaaa"),
        ("qwen2", windowed.clone(), "aaaw"),
        ("qwen3", json!({"use_sliding_window": true, "layer_types": listed}), "waaw"),
        ("qwen2_moe", windowed.clone(), "WAWA"),
        ("qwen2_moe", json!({"sliding_window": 0, "decoder_sparse_step": 2}), "aAaA"),
        ("qwen3_moe", windowed, "WWWW"),
        ("qwen3_moe", json!({"mlp_only_layers": [0, 2, 9]}), "aAaA"),
        ("qwen3_moe", json!({"num_local_experts": 0}), "aaaa"),
        ("qwen3_next", json!({"mlp_only_layers": [1]}), "RrRA"),
        ("qwen3_5", json!({"full_attention_interval": 2}), "rara"),
        ("qwen3_5_moe", json!({"mlp_only_layers": [1]}), "RRRA"),
        ("granitemoehybrid", json!({}), "RRRR"),
        ("granitemoehybrid", json!({"layers_block_type": hybrid, "num_local_experts": 0}), "rara"),
    ] {
        assert_eq!(layers(model_type, keys.clone()), expected, "{model_type} with {keys}");
    }
}

#[test]
fn the_text_part_of_a_vision_model_is_read() {
    let keys = json!({"model_type": "qwen3_5", "tie_word_embeddings": true, "hidden_size": 8,
        "text_config": {"hidden_size": 1024, "tie_word_embeddings": false, "eos_token_id": 7}});
    let checkpoint = Folder::new(keys, &[]).open().unwrap();
    assert_eq!((Recorded::of(&checkpoint.config).sizes[1], checkpoint.config.tied_head), (1024, true));
    assert_eq!(checkpoint.generation.stop_tokens, [7]);
    refused(read("qwen3_5", json!({"text_config": {"head_dim": 0}})), &["`text_config.head_dim` must be"]);
    let packed = json!({"text_config": {}, "quantization_config": {"quant_method": "hqq"}});
    refused(read("qwen3_5", packed), &["`quantization_config.quant_method` is `hqq`"]);
}

#[test]
fn infinity_is_read_in_either_spelling() {
    for infinity in ["Infinity", r#"{"__float__": "Infinity"}"#] {
        let text = format!(r#"{{"model_type": "mamba2", "time_step_limit": [0.5, {infinity}]}}"#);
        let config = ModelConfig::read(&Folder::empty().write("config.json", text).path("config.json"));
        let rule = Recorded::of(&config.unwrap()).scan.unwrap().rule;
        assert!(matches!(rule, Rule::Selective { step_limits: [0.5, f32::INFINITY], .. }), "{rule:?}");
    }
}

#[test]
fn absurd_sizes_are_refused_by_key() {
    for (model_type, keys) in [
        ("mistral", "sliding_window"),
        ("qwen3_next", "num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size"),
        ("qwen3_next", "decoder_sparse_step full_attention_interval partial_rotary_factor linear_conv_kernel_dim"),
        ("qwen3_5", "linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim"),
        ("mamba2", "num_heads head_dim state_size n_groups expand conv_kernel layer_norm_epsilon time_step_limit"),
        ("granitemoehybrid", "num_local_experts mamba_n_heads mamba_d_head mamba_d_state mamba_d_conv"),
        ("granite", "embedding_multiplier attention_multiplier residual_multiplier logits_scaling"),
    ] {
        for key in keys.split(' ') {
            for value in [json!(-4), json!("64"), json!([64]), json!(true), json!(u64::MAX), json!(1e300)] {
                refused(read(model_type, json!({key: value})), &[&format!("`{key}` must be")]);
            }
        }
    }
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    let one_layer = |kind: &str| json!({"num_hidden_layers": 1, "layer_types": [kind]});
    let mut learned_positions = one_layer("attention");
    learned_positions["position_embedding_type"] = "absolute".into();
    for (model_type, keys, message) in [
        ("qwen3", json!({"layer_types": ["full_attention"]}), "has 1 entries, but `num_hidden_layers` is 32"),
        ("qwen3", one_layer("sliding_attention"), "no `sliding_window` is in use"),
        ("qwen3", one_layer("linear_attention"), "`layer_types` has `linear_attention`"),
        ("mamba2", one_layer("full_attention"), "`layer_types` has `full_attention`"),
        ("granitemoehybrid", learned_positions, "`position_embedding_type` must be `rope` or `nope`"),
        ("mixtral", json!({"num_local_experts": 0}), "`num_local_experts` must be"),
        ("mixtral", json!({"num_experts_per_tok": 9}), "`num_experts_per_tok` must be a whole number from 1 to 8"),
        ("mamba2", json!({"num_heads": 64}), "must fill `expand` * `hidden_size` (8192)"),
        ("mamba2", json!({"n_groups": 3}), "not a multiple of `n_groups` (3)"),
        ("mamba2", json!({"n_groups": 128, "state_size": 1024}), "more than 65536 channels"),
        ("mamba2", json!({"time_step_limit": [2, 1]}), "`time_step_limit` must be"),
        ("mamba2", json!({"hidden_act": "relu2"}), "`hidden_act` is `relu2`"),
        ("qwen3_5", json!({"partial_rotary_factor": 0.1}), "turns whole pairs"),
        ("qwen3_5", json!({"attn_output_gate": false}), "`attn_output_gate` must be true"),
        ("granite", json!({"logits_scaling": null}), "`logits_scaling` is missing"),
        ("qwen2", json!({"is_causal": false}), "`is_causal` must be true"),
        ("qwen2", json!({"rope_scaling": {"type": "linear"}}), "`rope_scaling.factor` is missing"),
    ] {
        refused(read(model_type, keys), &["config.json", message]);
    }
}

#[test]
fn the_keys_of_a_block_that_no_layer_has_are_not_checked() {
    let attends = json!(["attention", "attention"]);
    for (model_type, mut keys) in [
        ("qwen2", json!({"sliding_window": -1})),
        ("qwen3_moe", json!({"intermediate_size": null})),
        ("qwen3_moe", json!({"num_experts": 0, "moe_intermediate_size": 0, "num_experts_per_tok": 0})),
        ("qwen3_5", json!({"layer_types": attends, "full_attention_interval": 0, "linear_key_head_dim": 0})),
        ("granitemoehybrid", json!({"num_attention_heads": 0, "attention_multiplier": null})),
        ("granitemoehybrid", json!({"layer_types": attends, "mamba_n_heads": null, "hidden_act": "relu2"})),
    ] {
        keys["num_hidden_layers"] = 2.into();
        read(model_type, keys).unwrap();
    }
}
