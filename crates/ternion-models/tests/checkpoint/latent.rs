//! The large mixtures: what their caches hold, and the names that they go by.

use serde_json::{Value, json};
use ternion_models::{ModelConfig, RandomFormat, RandomWeights, Result, record};
use ternion_plan::{BLOCK_TOKENS, Rows};

use crate::fixture::{Folder, refused};
use crate::recorded::Recorded;

fn read(keys: Value) -> Result<ModelConfig> {
    ModelConfig::read(&Folder::new(keys, &[]).path("config.json"))
}

#[test]
fn a_cache_holds_only_the_latent_and_the_rotary_key() {
    let weights = RandomWeights::new(RandomFormat::Bf16, RandomFormat::Bf16);
    let plan = record(&ModelConfig::preset("glm-4.7-flash").unwrap(), &weights).unwrap();
    let caches = plan.graph.values().iter().filter(|(value, _)| matches!(value.rows, Rows::Blocks(_)));
    assert_eq!(Vec::from_iter(caches.map(|(value, _)| value.width / BLOCK_TOKENS)), [576; 47]);
    // The stacks with a matrix for each head stay with their layers when experts move.
    assert_eq!(plan.graph.weights().filter(|&weight| plan.graph.is_routed(weight)).count(), 3 * 46);
}

#[test]
fn each_is_found_under_the_names_that_it_was_published_with() {
    let small = json!({"num_hidden_layers": 2, "first_k_dense_replace": 1});
    for (keys, heads) in [
        (json!({"model_type": "kimi_k2", "num_hidden_layers": 2, "num_attention_heads": 64}), [64, 1, 576]),
        (json!({"model_type": "kimi_k25", "text_config": small}), [128, 1, 576]),
        (json!({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}), [32, 1, 320]),
        (json!({"model_type": "minimax", "architectures": ["MiniMaxM2ForCausalLM"]}), [48, 8, 128]),
    ] {
        assert_eq!(Recorded::of(&read(keys).unwrap()).heads, heads);
    }
}

#[test]
fn relatives_with_another_attention_are_refused_by_name() {
    for (model_type, name) in
        [("deepseek_v32", "DeepSeek V3.2"), ("deepseek_v4", "DeepSeek V4"), ("glm_moe_dsa", "GLM-5"), ("minimax", "M1")]
    {
        refused(read(json!({"model_type": model_type})), &[name, "not supported"]);
    }
}

#[test]
fn sizes_that_do_not_fit_are_refused_by_key() {
    for (key, value) in [
        ("qk_rope_head_dim", 63),
        ("kv_lora_rank", 1024),
        ("n_group", 7),
        ("moe_layer_freq", 2),
        ("n_shared_experts", 1000),
    ] {
        refused(read(json!({"model_type": "deepseek_v3", key: value})), &[key]);
    }
}
