//! Mistral 4: DeepSeek V3 with a softmax for its router, and queries that grow with their position as in Ministral 3.

use super::deepseek_v3::{self, DeepSeek};
use super::prelude::*;

pub const FAMILY: Family = Family {
    claims: Some(|file| Ok(file.text_part()?.string("model_type")? == Some("mistral4"))),
    stop_token: Some(2),
    safetensors: deepseek_v3::SAFETENSORS,
    gguf: Some(GgufForm {
        keys: deepseek_v3::GGUF_KEYS,
        // llama.cpp's converter leaves the growth out.
        ..GgufForm::new(&["mistral4"], |file| deepseek_v3::from_gguf_with(file, Some(USUAL_GROWTH)))
    }),
    ..Family::new(&["mistral4", "mistral3"], defaults, from_config)
};

const USUAL_GROWTH: f32 = 0.1;

fn defaults() -> Json {
    let rope = json!({"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8192,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": USUAL_GROWTH});
    let own = json!({"vocab_size": 131_072, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36,
        "num_attention_heads": 32, "n_routed_experts": 128, "routed_scaling_factor": 1.0, "kv_lora_rank": 256,
        "q_lora_rank": 1024, "qk_nope_head_dim": 64, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 4,
        "first_k_dense_replace": 0, "max_position_embeddings": 1 << 20, "rope_parameters": rope});
    inherit(own, deepseek_v3::defaults())
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let mixture = deepseek_v3::softmax_mixture(json)?;
    if deepseek_v3::groups(json, &mixture.experts)?.is_some() {
        return Err(json.error("topk_group", "must equal `n_group` in this architecture"));
    }
    let mut model = DeepSeek::read(json, mixture, |_, _| {})?;
    let rope = config::rope_parameters(json)?.ok_or_else(|| json.missing("rope_parameters"))?;
    let growth = rope.require::<Correction>("llama_4_scaling_beta")?.0 as f32;
    model.attention.growth = Some((growth, rope.require::<Context>("original_max_position_embeddings")?.0));
    Ok(Box::new(model))
}
