//! Qwen3-Next: Qwen2-MoE's experts, after the gated delta rule in most layers and gated attention in the rest.
//!
//! RoPE turns only the start of each head. Norms multiply by one more than their stored weights, except the one
//! inside the delta rule; GGUF and mlx-lm's files have the one added already.

use ternion_formats::rows::{of_part, select_rows};
use ternion_plan::{Projection, ScanShape};

use super::prelude::*;
use super::qwen2_moe::{self, Mlp};
use super::{llama, mamba2, qwen2, qwen3};
use crate::heads::Head;
use crate::heads::mtp::{self, Mtp};
use crate::layers::GatedDelta;

pub const FAMILY: Family = Family {
    safetensors: SAFETENSORS,
    gguf: Some(GgufForm {
        keys: qwen2_moe::GGUF_KEYS,
        has_draft_head: true,
        ..GgufForm::new(&["qwen3next"], from_gguf)
    }),
    ..Family::new(&["qwen3_next"], defaults, from_config)
};

pub const SAFETENSORS: folder::TensorMap = folder::TensorMap {
    aliases: &[("mtp.", "language_model.mtp."), ("mtp.", "model.language_model.mtp.")],
    centred_norms: Some(folder::CentredNorms { is_one: is_centred_norm, are_in: |it| !is_converted_by_mlx(it) }),
    ..qwen2_moe::SAFETENSORS
};

pub fn is_centred_norm(name: &str) -> bool {
    name.ends_with("norm.weight") && !name.contains(".linear_attn.") || name.starts_with("mtp.pre_fc_norm_")
}

/// mlx-lm adds the one to the norms as it turns the convolutions, and only its other changes show that it has.
pub fn is_converted_by_mlx(tensors: &folder::Tensors) -> bool {
    match tensors.iter().find(|tensor| tensor.name.ends_with(".conv1d.weight")) {
        Some(convolution) => convolution.shape.ends_with(&[1]),
        None => {
            let signs = [".switch_mlp.", ".scales", "language_model.model."];
            tensors.iter().any(|tensor| signs.iter().any(|sign| tensor.name.contains(sign)))
        }
    }
}

pub fn defaults() -> Json {
    let own = json!({"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512});
    inherit(own, qwen2::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    hidden_act: HiddenAct,
}

/// Only read if some layer has the delta rule.
#[derive(Deserialize)]
struct DeltaConfig {
    linear_num_value_heads: Heads,
    linear_num_key_heads: Heads,
    linear_key_head_dim: StateSize,
    linear_value_head_dim: HeadDim,
    linear_conv_kernel_dim: Taps,
}

#[derive(Debug)]
struct Qwen3Next {
    decoder: Decoder,
    mixers: Mixers<GatedDelta>,
    /// Each layer's.
    blocks: Vec<Mlp>,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let Config { rms_norm_eps, hidden_act: HiddenAct(activation) } = json.parse()?;
    let mut decoder = config::decoder(json, rms_norm_eps)?;
    let mixers = mixers_from_config(json, &mut decoder)?;
    let blocks = qwen2_moe::blocks(json, decoder.layers, activation, qwen2_moe::shared_expert(json, activation)?)?;
    Ok(Box::new(Qwen3Next { decoder, mixers, blocks }))
}

pub fn mixers_from_config(json: &Object, decoder: &mut Decoder) -> Result<Mixers<GatedDelta>> {
    mixers_with(json, decoder, &[], Activation::Silu)
}

/// For a relative with other `names` for the layers that attend, and another `activation` in the delta rule's gate.
pub fn mixers_with(
    json: &Object,
    decoder: &mut Decoder,
    names: &'static [&'static str],
    activation: Activation,
) -> Result<Mixers<GatedDelta>> {
    let eps = decoder.eps;
    let recurs = |layer: usize| Ok(!(layer + 1).is_multiple_of(json.require::<Layers>("full_attention_interval")?.0));
    let pattern = mixers::recurrent_beside(json, decoder.layers, names, recurs)?;
    let attention = || {
        let attention = config::attention(json, decoder, Rotary::Partial)?;
        Ok(attention.with_bias(json.is_set("attention_bias")?).with_head_norms(eps))
    };
    Mixers::new(pattern, attention, || {
        let config: DeltaConfig = json.parse()?;
        config::expect_silu(json, "hidden_act")?;
        let heads = ("linear_num_value_heads", config.linear_num_value_heads);
        let key_heads = ("linear_num_key_heads", config.linear_num_key_heads);
        let shape =
            config::check_scan(json, heads, key_heads, config.linear_key_head_dim, config.linear_value_head_dim)?;
        Ok(GatedDelta { shape, taps: config.linear_conv_kernel_dim.0, eps, activation })
    })
}

impl Network for Qwen3Next {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        forward(net, &self.decoder, &self.mixers, &self.blocks, delta_inputs)
    }

    fn own_head(&self) -> Option<Box<dyn Head>> {
        own_head(&self.decoder, &self.mixers, &self.blocks)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        export_layers(mlx, &self.mixers, &self.blocks)
    }
}

/// Its layer is like the model's last one that attends.
pub fn own_head(decoder: &Decoder, mixers: &Mixers<GatedDelta>, blocks: &[Mlp]) -> Option<Box<dyn Head>> {
    Some(Box::new(Mtp { decoder: *decoder, attention: mixers.attention()?.clone(), block: *blocks.last()? }))
}

/// Loads the projections into a gated delta layer, which checkpoints fuse in different ways.
pub type DeltaInputs = fn(&Net<'_>, ScanShape, Value) -> Recorded<[Projection; 4]>;

pub fn forward(
    net: &mut Net<'_>,
    decoder: &Decoder,
    mixers: &Mixers<GatedDelta>,
    blocks: &[Mlp],
    delta_inputs: DeltaInputs,
) -> Recorded {
    let (table, mut x) = decoder.embed(net)?;
    let rope = mixers.attention().and_then(|attention| attention.rotations(net));
    for (layer, (mixer, block)) in mixers.iter().zip(blocks).enumerate() {
        net.enter_layer(layer, x);
        let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
        let h = match mixer {
            Mixer::Attention(attention) => gated_attention(net, attention, h, rope),
            Mixer::Recurrence(delta) => delta.forward(net, "linear_attn", h, delta_inputs(net, delta.shape, h)?),
        }?;
        x = net.plan.add(x, h);

        x = block.residual(net, decoder, layer, x)?;
    }
    decoder.head(net, table, x)
}

/// Qwen3's attention, times a sigmoid.
fn gated_attention(net: &mut Net<'_>, attention: &Attention, x: Value, rope: Option<Value>) -> Recorded {
    let [q, k, v, gate] = net.project(x, attention_inputs(net, attention, x)?);
    let h = attention.attend(net, "self_attn", [q, k, v], rope, None)?;
    gated_output(net, attention, gate, h)
}

/// The projections to the queries, the keys, the values, and the gate, whose logits follow each head's query.
pub fn attention_inputs(net: &Net<'_>, attention: &Attention, x: Value) -> Recorded<[Projection; 4]> {
    let [q, gate] = query_and_gate(net, attention, x)?;
    let [k, v] = attention.load_key_value(net, "self_attn", x)?;
    Ok([q, k, v, gate])
}

/// Two of those.
pub fn query_and_gate(net: &Net<'_>, attention: &Attention, x: Value) -> Recorded<[Projection; 2]> {
    net.load_split("self_attn.q_proj", x, (attention.heads, [attention.head_dim; 2]), attention.qkv_bias)
}

/// From the results `h` of the heads to that of the block.
pub fn gated_output(net: &mut Net<'_>, attention: &Attention, gate: Value, h: Value) -> Recorded {
    let h = net.plan.gate(Activation::Sigmoid, gate, h);
    attention.output(net, "self_attn", h)
}

/// They are stored key head by key head, each with the value heads that share it.
fn delta_inputs(net: &Net<'_>, shape: ScanShape, x: Value) -> Recorded<[Projection; 4]> {
    let ScanShape { heads, key_heads, key_dim, value_dim, .. } = shape;
    let sharing = heads / key_heads;
    let widths = [key_dim, key_dim, sharing * value_dim, sharing * value_dim];
    let whole = net.load("linear_attn.in_proj_qkvz", x, key_heads * widths.iter().sum::<usize>(), false)?;
    let [q, k, v, gate] = [0, 1, 2, 3].map(|part| of_part(key_heads, &widths, part));
    let [qkv, gate] = [[q, k, v].concat(), gate].map(|rows| select_rows(&whole, &rows));
    let [beta, steps] = net.load_split("linear_attn.in_proj_ba", x, (key_heads, [sharing; 2]), false)?;
    Ok([qkv, gate, beta, steps])
}

pub fn export_layers(mlx: &mut Export<'_>, mixers: &Mixers<GatedDelta>, blocks: &[Mlp]) -> Result<()> {
    if let Some(attention) = mixers.attention() {
        mlx.attention(attention, Rotary::Partial)?;
    }
    qwen2_moe::export_blocks(mlx, blocks);
    mlx.lacks("experts without a shared one", blocks.iter().any(Mlp::lacks_shared_expert));

    // mlx-lm takes no list of layers, but only the period with which they attend.
    let attends = || mixers.iter().map(Mixer::attends);
    let is_period = |&period: &usize| (1usize..).zip(attends()).all(|(count, it)| it == count.is_multiple_of(period));
    let period = attends().position(|attends| attends).map(|first| first + 1).filter(is_period);
    if let Some(period) = period {
        mlx.set(json!({"full_attention_interval": period}));
    }
    mlx.lacks("order of layers", period.is_none());
    Ok(())
}

const GGUF_NAMES: gguf::Names = &[("in_proj_qkvz", "ssm_in"), ("in_proj_ba", "ssm_ba")];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let (mixers, tensors) = mixers_from_gguf(file, &mut decoder, false, Activation::Silu)?;
    let blocks = qwen2_moe::blocks_from_gguf(file, &decoder, true)?;
    Ok((Box::new(Qwen3Next { decoder, mixers, blocks }), tensors.with_names("linear_attn.", GGUF_NAMES)))
}

/// The map has all but the delta rule's inputs. See [`ScanShape`] for `alternating`.
pub fn mixers_from_gguf(
    file: &Metadata<'_>,
    decoder: &mut Decoder,
    alternating: bool,
    activation: Activation,
) -> Result<(Mixers<GatedDelta>, gguf::TensorMap)> {
    let eps = decoder.eps;
    let pattern = file.recurrent_layers(decoder);
    let attention = || Ok(file.attention(decoder, Rotary::Partial)?.with_head_norms(eps));
    let delta = || {
        file.scan().map(|(shape, taps)| GatedDelta { shape: ScanShape { alternating, ..shape }, taps, eps, activation })
    };
    let mixers = Mixers::new(pattern, attention, delta)?;

    let mut tensors = (file.tensor_map(decoder).with_names("", llama::GGUF_NAMES))
        .with_names("", qwen3::GGUF_NAMES)
        .with_names("", qwen2_moe::GGUF_NAMES)
        .with_names("", &[("post_attention_layernorm", "post_attention_norm")])
        .with_names("", mtp::GGUF_NAMES)
        .with_names("linear_attn.", mamba2::GGUF_NAMES);
    // The queries are twice as wide, for their gates.
    tensors.fused.extend(mixers.attention().map(|it| Metadata::fused_qkv(it, 2 * it.heads * it.head_dim)));
    Ok((mixers, tensors))
}
