//! Qwen3.5, with or without experts: Qwen3-Next with a projection for each input of the gated delta rule.
//!
//! Its RoPE has three position axes for images. For text they are equal, which is plain RoPE.
//! In GGUF, the value heads take the key heads in turn.
//! Ternary Bonsai 2 is this family with rotated weights, which are a matter of its files.

use ternion_plan::{Projection, ScanShape, Value};

use super::prelude::*;
use super::qwen2_moe::{self, Mlp};
use super::qwen3_next::{self, SAFETENSORS};
use crate::heads::Head;
use crate::layers::GatedDelta;

pub const FAMILY: Family = Family {
    safetensors: SAFETENSORS,
    gguf: Some(GgufForm { keys: qwen2_moe::GGUF_KEYS, has_draft_head: true, ..GgufForm::new(&["qwen35"], from_gguf) }),
    ..Family::new(&["qwen3_5", "qwen3_5_text", "prism_hadamard_qwen35"], dense_defaults, dense_from_config)
};

pub const WITH_EXPERTS: Family = Family {
    safetensors: SAFETENSORS,
    gguf: Some(GgufForm {
        // Newer files of Qwen3-Next keep the delta rule's inputs apart too.
        claims: Some(|file| Ok(file.architecture != NEXT || !file.has_anywhere("ssm_in.weight"))),
        keys: qwen2_moe::GGUF_KEYS,
        has_draft_head: true,
        ..GgufForm::new(&["qwen35moe", NEXT], from_gguf)
    }),
    ..Family::new(&["qwen3_5_moe", "qwen3_5_moe_text"], sparse_defaults, sparse_from_config)
};

pub fn dense_defaults() -> Json {
    let own = json!({"vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288,
        "num_hidden_layers": 32, "num_key_value_heads": 4});
    inherit(own, qwen3_next::defaults())
}

pub fn sparse_defaults() -> Json {
    let own = json!({"vocab_size": 248_320, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8});
    inherit(own, qwen3_next::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct Qwen35 {
    decoder: Decoder,
    mixers: Mixers<GatedDelta>,
    /// Each layer's.
    blocks: Vec<Mlp>,
}

fn dense_from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mlp = FeedForward::new(json.require::<Width>("intermediate_size")?.0, config.hidden_act.0);
    from_config(json, config, Mlp::Dense(mlp))
}

fn sparse_from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let experts = config::experts(json, "moe_intermediate_size", config.hidden_act.0)?;
    let shared = qwen2_moe::shared_expert(json, config.hidden_act.0)?;
    from_config(json, config, Mlp::Sparse { experts, shared })
}

/// Every layer has the same block, whatever `mlp_only_layers` says.
fn from_config(json: &Object, config: Config, block: Mlp) -> Result<Box<dyn Network>> {
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let mixers = qwen3_next::mixers_from_config(json, &mut decoder)?;
    Ok(Box::new(Qwen35 { decoder, mixers, blocks: vec![block; decoder.layers] }))
}

impl Network for Qwen35 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        qwen3_next::forward(net, &self.decoder, &self.mixers, &self.blocks, delta_inputs)
    }

    fn own_head(&self) -> Option<Box<dyn Head>> {
        qwen3_next::own_head(&self.decoder, &self.mixers, &self.blocks)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.nest();
        mlx.keeps_draft_head = true;
        // From convolutions in PyTorch's order, mlx-lm knows to add the one to the norms. Adding it here takes f32 to
        // be exact, and mlx-lm would then run the whole model in f32.
        if self.mixers.recurrence().is_some() {
            mlx.has_pytorch_convolutions = true;
            mlx.centred_norms = Some(qwen3_next::is_centred_norm);
        }
        qwen3_next::export_layers(mlx, &self.mixers, &self.blocks)
    }
}

pub fn delta_inputs(net: &Net<'_>, shape: ScanShape, x: Value) -> Recorded<[Projection; 4]> {
    Ok([
        net.load("linear_attn.in_proj_qkv", x, shape.input_width(), false)?,
        net.load("linear_attn.in_proj_z", x, shape.heads * shape.value_dim, false)?,
        net.load("linear_attn.in_proj_b", x, shape.heads, false)?,
        net.load("linear_attn.in_proj_a", x, shape.heads, false)?,
    ])
}

const NEXT: &str = "qwen3next";
const GGUF_NAMES: gguf::Names =
    &[("in_proj_qkv", "attn_qkv"), ("in_proj_z", "attn_gate"), ("in_proj_b", "ssm_beta"), ("in_proj_a", "ssm_alpha")];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let (mixers, tensors) = mixers_from_gguf(file, &mut decoder, Activation::Silu)?;
    let blocks = qwen2_moe::blocks_from_gguf(file, &decoder, true)?;
    Ok((Box::new(Qwen35 { decoder, mixers, blocks }), tensors))
}

/// `activation` is that of the delta rule's gate.
pub fn mixers_from_gguf(
    file: &Metadata<'_>,
    decoder: &mut Decoder,
    activation: Activation,
) -> Result<(Mixers<GatedDelta>, gguf::TensorMap)> {
    let (mixers, mut tensors) = qwen3_next::mixers_from_gguf(file, decoder, file.architecture != NEXT, activation)?;
    if let Some(&GatedDelta { shape, .. }) = mixers.recurrence() {
        // In Qwen3-Next's files, each key head has the betas of its value heads, and then their steps.
        let sharing = shape.heads / shape.key_heads;
        let parts = vec![("ssm_beta", sharing), ("ssm_alpha", sharing)];
        tensors.tiled_heads = Some(shape).filter(|_| shape.alternating && sharing > 1);
        tensors.fused.push(gguf::Fused { name: "ssm_ba", runs: shape.key_heads, parts });
    }
    Ok((mixers, tensors.with_names("linear_attn.", GGUF_NAMES)))
}
