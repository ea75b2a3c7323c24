//! DeepSeek V2: V3 with a softmax for its router. Groups count by their best expert, and shares are never renormalized.
//!
//! GGUF calls both `deepseek2`.

use ternion_plan::ExpertGroups;

use super::deepseek_v3::{self, DeepSeek, Mixture};
use super::prelude::*;

pub const FAMILY: Family = Family {
    stop_token: Some(2),
    safetensors: deepseek_v3::SAFETENSORS,
    ..Family::new(&["deepseek_v2"], defaults, from_config)
};

fn defaults() -> Json {
    let own = json!({"vocab_size": 102_400, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048, "first_k_dense_replace": 0, "n_routed_experts": 64,
        "n_shared_experts": 2, "routed_scaling_factor": 1.0, "moe_intermediate_size": 1407, "topk_method": "greedy",
        "n_group": 1, "topk_group": 1, "num_experts_per_tok": null});
    inherit(own, deepseek_v3::defaults())
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    config::expect(json, "scoring_func", &json!("softmax"))?;
    config::expect(json, "mlp_bias", &json!(false))?;
    let plain = deepseek_v3::softmax_mixture(json)?;
    let groups = match json.string("topk_method")? {
        Some("greedy") => None,
        Some("group_limited_greedy") => deepseek_v3::groups(json, &plain.experts)?,
        _ => return Err(json.error("topk_method", "must be `greedy` or `group_limited_greedy`")),
    };
    let mixture = Mixture {
        experts: Experts { renormalize: false, ..plain.experts },
        groups: groups.map(|groups| ExpertGroups { sums_best_two: false, ..groups }),
        ..plain
    };
    let mut model = DeepSeek::read(json, mixture, |_, _| {})?;
    model.attention.is_interleaved = true;
    model.attention.has_joined_maps = true;
    Ok(Box::new(model))
}
