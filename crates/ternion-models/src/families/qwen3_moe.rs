//! Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one. A window applies to every layer.

use super::prelude::*;
use super::qwen2_moe::{self, Mlp};
use super::{llama, qwen2, qwen3};

pub const FAMILY: Family = Family {
    gguf: Some(GgufForm { keys: qwen2_moe::GGUF_KEYS, ..GgufForm::new(&["qwen3moe"], from_gguf) }),
    ..Family::new(&["qwen3_moe"], defaults, from_config)
};

/// The language model of Qwen3-VL's mixtures, whose routers always renormalize.
pub const BESIDE_TOWER: Family = Family {
    // `convert` writes it as Qwen3-MoE if its tower is missing.
    claims: Some(|json| Ok(json.string("model_type")? != Some("qwen3_moe"))),
    safetensors: folder::TensorMap { may_transpose_experts: true, ..folder::TensorMap::USUAL },
    gguf: Some(GgufForm { keys: qwen2_moe::GGUF_KEYS, ..GgufForm::new(&["qwen3vlmoe"], from_gguf) }),
    ..Family::new(&["qwen3_moe", "qwen3_vl_moe", "qwen3_vl_moe_text"], beside_tower_defaults, |json| {
        from_config(&json.clone().with("norm_topk_prob", true.into()))
    })
};

fn beside_tower_defaults() -> Json {
    let own = json!({"intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "norm_topk_prob": true, "rope_theta": 5e5,
        "max_position_embeddings": 128_000});
    inherit(own, defaults())
}

fn defaults() -> Json {
    let own = json!({"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768});
    inherit(own, qwen2::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct Qwen3Moe {
    decoder: Decoder,
    attention: Attention,
    window: Option<usize>,
    /// Each layer's.
    blocks: Vec<Mlp>,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let window = qwen2::window(json)?;
    mixers::expect_all_attend(json, decoder.layers, window)?;
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?;
    let attention = attention.with_bias(config.attention_bias.0).with_head_norms(decoder.eps);
    let blocks = qwen2_moe::blocks(json, decoder.layers, config.hidden_act.0, None)?;
    Ok(Box::new(Qwen3Moe { decoder, attention, window, blocks }))
}

impl Network for Qwen3Moe {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, window, blocks } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for (layer, block) in blocks.iter().enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let h = attention.forward(net, "self_attn", h, rope, *window)?;
            x = net.plan.add(x, h);

            x = block.residual(net, decoder, layer, x)?;
            x = net.with_deep_features(layer, x)?;
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.lacks("sliding window", self.window.is_some());
        mlx.lacks_rope_scaling(&self.attention);
        mlx.attention(&self.attention, Rotary::Whole)?;
        mlx.lacks("attention biases", self.attention.qkv_bias);
        qwen2_moe::export_blocks(mlx, &self.blocks);
        Ok(())
    }
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let attention = file.attention(&mut decoder, Rotary::Whole)?.with_head_norms(decoder.eps);
    let tensors = llama::tensors(file, &decoder, &attention);
    let tensors = tensors.with_names("", qwen3::GGUF_NAMES).with_names("", qwen2_moe::GGUF_NAMES);
    let blocks = qwen2_moe::blocks_from_gguf(file, &decoder, true)?;
    Ok((Box::new(Qwen3Moe { decoder, attention, window: None, blocks }), tensors))
}
