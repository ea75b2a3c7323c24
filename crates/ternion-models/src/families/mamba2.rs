//! Mamba2: no attention and no feed-forward block. Each layer is a short convolution and a selective scan, gated.
//!
//! Its tensors are under `backbone`. It has no positions, so its context is only a limit of ours.

use super::prelude::*;
use crate::layers::Mamba2;

pub const FAMILY: Family = Family {
    stop_token: Some(2),
    safetensors: folder::TensorMap {
        prefixes: &[
            ("model.embed_tokens.", "backbone.embeddings."),
            ("model.norm.", "backbone.norm_f."),
            ("model.", "backbone."),
        ],
        root: "backbone.",
        aliases: &[(".embeddings.", ".embedding.")],
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm::new(&["mamba2"], from_gguf)),
    ..Family::new(&["mamba2"], defaults, from_config)
};

fn defaults() -> Json {
    json!({"vocab_size": 32_768, "hidden_size": 4096, "num_hidden_layers": 64, "num_heads": 128, "head_dim": 64,
        "state_size": 128, "n_groups": 8, "expand": 2, "conv_kernel": 4, "use_conv_bias": true,
        "layer_norm_epsilon": 1e-5, "max_position_embeddings": 1 << 20})
}

#[derive(Deserialize)]
struct Config {
    layer_norm_epsilon: Epsilon,
    num_heads: Heads,
    expand: Expansion,
    head_dim: OrAuto<HeadDim>,
    n_groups: Heads,
    state_size: StateSize,
    conv_kernel: Taps,
    use_conv_bias: Flag,
    use_bias: Flag,
    time_step_limit: StepLimits,
}

#[derive(Debug)]
struct Mamba2Model {
    decoder: Decoder,
    mixer: Mamba2,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let decoder = config::decoder(json, config.layer_norm_epsilon)?;
    mixers::expect_all_recur(json, decoder.layers)?;
    config::expect_silu(json, "hidden_act")?;
    let heads = ("num_heads", config.num_heads);
    let head_dim =
        config::mamba_head_dim(json, heads, ("expand", config.expand), config.head_dim, decoder.hidden_size)?;
    let shape = config::check_scan(json, heads, ("n_groups", config.n_groups), config.state_size, head_dim)?;
    let mixer = Mamba2 {
        convolution_bias: config.use_conv_bias.0,
        bias: config.use_bias.0,
        step_limits: config.time_step_limit.0,
        ..Mamba2::new(shape, config.conv_kernel.0, decoder.eps)
    };
    Ok(Box::new(Mamba2Model { decoder, mixer }))
}

impl Network for Mamba2Model {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, mixer } = self;
        let (table, mut x) = decoder.embed(net)?;
        for layer in 0..decoder.layers {
            net.enter_layer(layer, x);
            let h = net.rms_norm("norm", x, decoder.eps)?;
            let h = mixer.forward(net, "mixer", h)?;
            x = net.plan.add(x, h);
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let Mamba2 { shape, bias, .. } = self.mixer;
        mlx.set(json!({"intermediate_size": shape.heads * shape.value_dim, "use_bias": bias}));
        export_mixer(mlx, &self.mixer);
        mlx.set(json!({"time_step_rank": "auto"}));
        Ok(())
    }
}

/// What holds for Mamba2 in any family.
pub fn export_mixer(mlx: &mut Export<'_>, mixer: &Mamba2) {
    mlx.set(json!({"time_step_limit": finite_step_limits(mixer)}));
    mlx.lacks("norm by groups in Mamba2", mixer.shape.key_heads > 1);
}

pub fn finite_step_limits(mixer: &Mamba2) -> [f64; 2] {
    /// JSON has no infinity that every version reads, but this rounds to one.
    const BEYOND_F32: f64 = 1e39;
    mixer.step_limits.map(|limit| f64::from(limit).min(BEYOND_F32))
}

/// Within the mixer's block.
pub const GGUF_NAMES: gguf::Names = &[
    ("in_proj", "ssm_in"),
    ("conv1d", "ssm_conv1d"),
    ("dt_bias", "ssm_dt.bias"),
    ("dt_bias", "ssm_dt"),
    ("A_log", "ssm_a"),
    ("D", "ssm_d"),
    ("norm", "ssm_norm"),
    ("out_proj", "ssm_out"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let decoder = file.decoder()?;
    let tensors = file.tensor_map(&decoder).with_names("", &[("norm", "attn_norm")]).with_names("mixer.", GGUF_NAMES);
    Ok((Box::new(Mamba2Model { decoder, mixer: mixer_from_gguf(file, &decoder)? }), tensors))
}

pub fn mixer_from_gguf(file: &Metadata<'_>, decoder: &Decoder) -> Result<Mamba2> {
    let (shape, taps) = file.scan()?;
    Ok(Mamba2 { convolution_bias: file.has_anywhere("ssm_conv1d.bias"), ..Mamba2::new(shape, taps, decoder.eps) })
}
