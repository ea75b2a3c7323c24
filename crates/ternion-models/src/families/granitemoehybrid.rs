//! Granite 4: GraniteMoe with Mamba2 in place of attention in most layers, and a shared expert.
//!
//! The attention may have no position encoding, and the shared expert may be the only one. So every other Granite is a
//! special case of this one, and all of their GGUF files are read here. Their queries and keys are permuted as Llama's.

use ternion_plan::SharedExpert;

use super::granite::Constants;
use super::prelude::*;
use super::{granitemoe, llama, mamba2};
use crate::layers::Mamba2;

pub const FAMILY: Family = Family {
    stop_token: Some(2),
    safetensors: folder::TensorMap {
        // mlx-lm makes an ordinary block of it if there are no experts.
        fused_feed_forward: Some(folder::FusedFeedForward {
            block: ".shared_mlp",
            split: ".mlp",
            gate_up: "input_linear",
            down: "output_linear",
        }),
        ..granitemoe::SAFETENSORS
    },
    gguf: Some(GgufForm {
        keys: &["attention.scale", "embedding_scale", "logit_scale", "residual_scale"],
        ..GgufForm::new(&["granite", "granitehybrid", "granitemoe"], from_gguf)
    }),
    ..Family::new(&["granitemoehybrid"], defaults, from_config)
};

fn defaults() -> Json {
    let own = json!({"shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1,
        "mamba_d_state": 256, "mamba_d_head": "auto", "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true});
    inherit(own, granitemoe::defaults())
}

#[derive(Deserialize)]
struct Config {
    shared_intermediate_size: Option<WidthOrZero>,
    hidden_act: HiddenAct,
}

/// Only read if some layer has Mamba2.
#[derive(Deserialize)]
struct MambaConfig {
    mamba_n_heads: Heads,
    mamba_expand: Expansion,
    mamba_d_head: OrAuto<HeadDim>,
    mamba_n_groups: Heads,
    mamba_d_state: StateSize,
    mamba_d_conv: Taps,
    mamba_conv_bias: Flag,
    mamba_proj_bias: Flag,
    time_step_limit: StepLimits,
}

#[derive(Debug)]
struct GraniteMoeHybrid {
    decoder: Decoder,
    mixers: Mixers<Mamba2>,
    block: Mlp,
}

/// What follows every layer's mixer.
#[derive(Debug)]
enum Mlp {
    Dense(FeedForward),
    Sparse { experts: Experts, shared: Option<FeedForward> },
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let constants: Constants = json.parse()?;
    let mut decoder = constants.decoder(json)?;
    let Decoder { layers, hidden_size, eps, .. } = decoder;
    let output_scale = constants.residual_multiplier.0;

    let attention = || {
        let rotary = json.typed("position_embedding_type", "`rope` or `nope`", |value| {
            (value == "rope").then_some(Rotary::Whole).or((value == "nope").then_some(Rotary::None))
        })?;
        constants.attention(json, &mut decoder, rotary.unwrap_or(Rotary::None))
    };
    let mamba = || Ok(Mamba2 { output_scale, ..mamba_from_config(json, hidden_size, eps)? });
    let mixers = Mixers::new(mixers::recurrent(json, layers, |_| Ok(true))?, attention, mamba)?;

    let mlp = |width| FeedForward { output_scale, ..FeedForward::new(width, config.hidden_act.0) };
    let block = match config::optional_experts(json, "intermediate_size", config.hidden_act.0)? {
        None => Mlp::Dense(mlp(json.require::<Width>("shared_intermediate_size")?.0)),
        Some(experts) => Mlp::Sparse {
            experts: Experts { output_scale, ..experts },
            shared: config.shared_intermediate_size.filter(|width| width.0 > 0).map(|width| mlp(width.0)),
        },
    };
    Ok(Box::new(GraniteMoeHybrid { decoder, mixers, block }))
}

fn mamba_from_config(json: &Object, hidden_size: usize, eps: f32) -> Result<Mamba2> {
    let config: MambaConfig = json.parse()?;
    config::expect_silu(json, "hidden_act")?;
    let heads = ("mamba_n_heads", config.mamba_n_heads);
    let expand = ("mamba_expand", config.mamba_expand);
    let head_dim = config::mamba_head_dim(json, heads, expand, config.mamba_d_head, hidden_size)?;
    let groups = ("mamba_n_groups", config.mamba_n_groups);
    let shape = config::check_scan(json, heads, groups, config.mamba_d_state, head_dim)?;
    Ok(Mamba2 {
        convolution_bias: config.mamba_conv_bias.0,
        bias: config.mamba_proj_bias.0,
        step_limits: config.time_step_limit.0,
        ..Mamba2::new(shape, config.mamba_d_conv.0, eps)
    })
}

impl Network for GraniteMoeHybrid {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, mixers, block } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = mixers.attention().and_then(|attention| attention.rotations(net));
        for (layer, mixer) in mixers.iter().enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let h = match mixer {
                Mixer::Attention(attention) => attention.forward(net, "self_attn", h, rope, None),
                Mixer::Recurrence(mamba) => mamba.forward(net, "mamba", h),
            }?;
            x = net.plan.add(x, h);

            if let Mlp::Dense(_) = block {
                x = decoder.needed_rows(net, layer, x);
            }
            let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
            let h = match block {
                Mlp::Dense(mlp) => mlp.forward(net, "shared_mlp", h),
                Mlp::Sparse { experts, shared } => {
                    let logits = experts.route(net, "block_sparse_moe.router.layer", h)?;
                    let product = shared.map(|mlp| mlp.forward(net, "shared_mlp", h)).transpose()?;
                    let shared = product.map(|product| SharedExpert { product, gate: None });
                    experts.mix(net, "block_sparse_moe", h, logits, shared)
                }
            }?;
            x = net.plan.add(x, h);
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let attention = self.mixers.attention();
        if let Some(attention) = attention {
            mlx.lacks_rope_scaling(attention);
            mlx.attention(attention, Rotary::Whole)?;
            mlx.lacks_head_size(attention);
        }
        match &self.block {
            Mlp::Dense(_) => mlx.expert_count(0),
            Mlp::Sparse { experts, shared } => {
                mlx.expert_count(experts.count);
                mlx.lacks("experts without a shared one", shared.is_none());
                mlx.keeps_fused = true;
            }
        }
        let kinds = Vec::from_iter(self.mixers.iter().map(|mixer| if mixer.attends() { "attention" } else { "mamba" }));
        let positions = if attention.is_some_and(|attention| attention.rope.is_some()) { "rope" } else { "nope" };
        mlx.set(json!({"layer_types": kinds, "position_embedding_type": positions}));
        if let Some(mamba) = self.mixers.recurrence() {
            mlx.set(json!({"mamba_d_head": mamba.shape.value_dim, "mamba_proj_bias": mamba.bias}));
            mamba2::export_mixer(mlx, mamba);
        }
        Ok(())
    }
}

const GGUF_NAMES: gguf::Names = &[("block_sparse_moe.router.layer", "ffn_gate_inp"), ("shared_mlp", "ffn")];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let factor = |key| file.get::<Multiplier>(key).map(|factor| factor.map_or(1.0, |factor| factor.0));
    let output_scale = factor("residual_scale")?;
    let plain = file.decoder()?;
    let mut decoder =
        Decoder { embedding_scale: factor("embedding_scale")?, logit_scale: factor("logit_scale")?.recip(), ..plain };

    let attention = || {
        // The converter says with this key whether there is RoPE at all.
        let has_rope = file.get::<Flag>("rope.scaling.finetuned")?.is_none_or(|flag| flag.0);
        let attention = file.attention(&mut decoder, if has_rope { Rotary::Whole } else { Rotary::None })?;
        let usual_scale = (attention.head_dim as f64).sqrt().recip() as f32;
        let scale = file.get::<Multiplier>("attention.scale")?.map_or(usual_scale, |scale| scale.0);
        Ok(Attention { scale, output_scale, ..attention })
    };
    let mamba = || Ok(Mamba2 { output_scale, ..mamba2::mixer_from_gguf(file, &plain)? });
    let mixers = Mixers::new(file.recurrent_layers(&plain), attention, mamba)?;

    let activation = file.activation()?;
    let mlp = |Size(width)| FeedForward { output_scale, ..FeedForward::new(width, activation) };
    let shared = file.inner_width(decoder.layers, "ffn_down_shexp")?.or(file.inner_width(decoder.layers, "ffn_down")?);
    let block = match file.has_experts()? {
        true => Mlp::Sparse { experts: Experts { output_scale, ..file.experts(&decoder)? }, shared: shared.map(mlp) },
        false => Mlp::Dense(mlp(shared.map_or_else(|| file.require("feed_forward_length"), Ok)?)),
    };

    let tensors = match mixers.attention() {
        Some(attention) => llama::permuted_tensors(file, &decoder, attention),
        None => file.tensor_map(&decoder).with_names("", llama::GGUF_NAMES),
    };
    let tensors = tensors.with_names("", GGUF_NAMES).with_names("mamba.", mamba2::GGUF_NAMES);
    Ok((Box::new(GraniteMoeHybrid { decoder, mixers, block }), tensors))
}
