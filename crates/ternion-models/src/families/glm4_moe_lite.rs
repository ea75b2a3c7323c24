//! GLM-4.7-Flash: DeepSeek V3 with wider heads, and a list of the layers that have experts. GGUF calls it `deepseek2`.

use super::deepseek_v3::{self, DeepSeek, Mlp};
use super::prelude::*;

pub const FAMILY: Family = Family {
    stop_token: Some(1),
    safetensors: deepseek_v3::SAFETENSORS,
    ..Family::new(&["glm4_moe_lite"], defaults, from_config)
};

fn defaults() -> Json {
    let own = json!({"vocab_size": 154_880, "hidden_size": 2048, "intermediate_size": 10_240, "moe_intermediate_size": 1536,
        "num_hidden_layers": 47, "num_attention_heads": 20, "n_routed_experts": 64, "routed_scaling_factor": 1.8,
        "q_lora_rank": 768, "v_head_dim": 256, "qk_nope_head_dim": 192, "n_group": 1, "topk_group": 1,
        "num_experts_per_tok": 4, "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5});
    inherit(own, deepseek_v3::defaults())
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    // Without the list, transformers has one dense layer whatever this key says.
    let json = &json.clone().with("first_k_dense_replace", 1.into());
    let mixture = deepseek_v3::sigmoid_mixture(json)?;
    let mut model = DeepSeek::read(json, mixture, |_, mlx| mlx.keeps_draft_head = true)?;
    let (dense, layers) = (Mlp::Dense(deepseek_v3::dense_block(json)?), model.decoder.layers);
    let block = |kind: &Json| match kind.as_str()? {
        "dense" => Some(dense),
        "sparse" => Some(Mlp::Sparse(mixture)),
        _ => None,
    };
    let expected = format_args!("`dense` or `sparse` for each of the {layers} layers");
    let listed =
        json.typed("mlp_layer_types", expected, |list| list.as_array()?.get(..layers)?.iter().map(block).collect())?;
    model.blocks = listed.unwrap_or(model.blocks);
    Ok(Box::new(model))
}
