//! GLM-4.5 to 4.7: Llama with DeepSeek V3's mixture. RoPE turns half of each head, and queries and keys may have norms.

use super::deepseek_v3::{self, Mlp};
use super::prelude::*;
use super::{glm4, llama, qwen3};
use crate::heads::Head;
use crate::heads::next_layer::{self, NextLayer};

pub const FAMILY: Family = Family {
    safetensors: deepseek_v3::SAFETENSORS,
    gguf: Some(GgufForm {
        keys: deepseek_v3::MIXTURE_GGUF_KEYS,
        has_draft_head: true,
        repair: glm4::repair,
        ..GgufForm::new(&["glm4moe"], from_gguf)
    }),
    ..Family::new(&["glm4_moe"], defaults, from_config)
};

fn defaults() -> Json {
    json!({"vocab_size": 151_552, "hidden_size": 4096, "intermediate_size": 10_944, "num_hidden_layers": 46,
        "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 1408, "num_experts_per_tok": 8, "n_shared_experts": 1, "n_routed_experts": 128,
        "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "norm_topk_prob": true,
        "rope_theta": 1e4, "partial_rotary_factor": 0.5})
}

#[derive(Debug)]
struct Glm4Moe {
    decoder: Decoder,
    attention: Attention,
    /// Each layer's.
    blocks: Vec<Mlp>,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let mut decoder = config::decoder(json, json.require("rms_norm_eps")?)?;
    let attention = Attention {
        qkv_bias: json.is_set("attention_bias")?,
        head_norm_eps: json.is_set("use_qk_norm")?.then_some(decoder.eps),
        ..config::attention(json, &mut decoder, Rotary::Partial)?
    };
    let blocks = deepseek_v3::blocks(json, decoder.layers, deepseek_v3::sigmoid_mixture(json)?)?;
    Ok(Box::new(Glm4Moe { decoder, attention, blocks }))
}

impl Network for Glm4Moe {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, blocks } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for (layer, block) in blocks.iter().enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let h = attention.forward(net, "self_attn", h, rope, None)?;
            x = net.plan.add(x, h);

            x = block.residual(net, decoder, layer, x)?;
        }
        decoder.head(net, table, x)
    }

    fn own_head(&self) -> Option<Box<dyn Head>> {
        let attention = next_layer::Attending::Grouped(self.attention.clone());
        Some(Box::new(NextLayer { decoder: self.decoder, attention, block: *self.blocks.last()? }))
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.keeps_draft_head = true;
        mlx.set(json!({"use_qk_norm": self.attention.head_norm_eps.is_some()}));
        mlx.lacks("tied head", mlx.model.tied_head);
        mlx.lacks_rope_scaling(&self.attention);
        deepseek_v3::export_blocks(mlx, &self.blocks);
        mlx.attention(&self.attention, Rotary::Partial)
    }
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let head_norm_eps = file.has_anywhere("attn_q_norm.weight").then_some(decoder.eps);
    let attention = Attention { head_norm_eps, ..file.attention(&mut decoder, Rotary::Partial)? };
    let tensors = (llama::tensors(file, &decoder, &attention).with_names("", qwen3::GGUF_NAMES))
        .with_names("", &[("post_attention_layernorm", "post_attention_norm")])
        .with_names("", deepseek_v3::MIXTURE_GGUF_NAMES)
        .with_names("", next_layer::GGUF_NAMES);
    let blocks = deepseek_v3::blocks_from_gguf(file, &decoder)?;
    Ok((Box::new(Glm4Moe { decoder, attention, blocks }), tensors))
}
