//! Maple: Qwen3-MoE with clamped gates, and with a window and partial RoPE in most layers. The others have no RoPE.
//!
//! Its weights are ternary with a scale for each row, but its inputs are floats, so they run as affine codes.

use super::prelude::*;
use super::qwen2_moe::{self, Mlp};
use super::{llama, qwen3};

const GGUF_KEYS: &[&str] = &["attention.sliding_window", "attention.sliding_window_pattern", "swiglu_clamp_exp"];

pub const FAMILY: Family = Family {
    class: Some("MapleForCausalLM"),
    safetensors: folder::TensorMap {
        prefixes: &[("model.embed_tokens.", "model.word_embeddings.")],
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm { keys: GGUF_KEYS, ..GgufForm::new(&["maple"], from_gguf) }),
    ..Family::new(&["maple"], defaults, from_config)
};

/// The makers' code has this limit, and `config.json` no key for it.
const LIMIT: f32 = 7.0;

fn defaults() -> Json {
    json!({"vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16,
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "partial_rotary_factor": 0.5,
        "max_position_embeddings": 131_072, "sliding_window": 512})
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    sliding_window: Context,
}

#[derive(Debug)]
struct Maple {
    decoder: Decoder,
    attention: Attention,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    block: Mlp,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    refuse_variants(json)?;
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let windows = mixers::windows(json, decoder.layers, Some(config.sliding_window.0), |_| Ok(false))?;
    let attention = config::attention(json, &mut decoder, Rotary::Partial)?.with_head_norms(decoder.eps);
    let block = block(config::experts(json, "moe_intermediate_size", Activation::Silu)?, LIMIT);
    Ok(Box::new(Maple { decoder, attention, windows, block }))
}

/// The makers' code for PyTorch and for MLX disagree on what other values of these keys mean.
fn refuse_variants(json: &Object) -> Result<()> {
    config::expect_silu(json, "hidden_act")?;
    let published = json!({"use_qk_norm": true, "nope_on_global_attention": true, "norm_topk_prob": true,
        "use_bias": false, "moe_router_enable_expert_bias": false, "first_k_dense_replace": 0, "num_shared_experts": 0});
    for (key, usual) in published.as_object().into_iter().flatten() {
        if let Some(stated) = json.get(key).filter(|&stated| stated != usual) {
            return Err(json.error(key, format_args!("is {stated}, but only {usual} is supported")));
        }
    }
    Ok(())
}

fn block(experts: Experts, limit: f32) -> Mlp {
    let activation = Activation::ClampedSwish { limit, slope: 1.0, offset: 0.0 };
    Mlp::Sparse { experts: Experts { activation, renormalize: true, ..experts }, shared: None }
}

impl Network for Maple {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, windows, block } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for (layer, &window) in windows.iter().enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let h = attention.forward(net, "self_attn", h, rope.filter(|_| window.is_some()), window)?;
            x = net.plan.add(x, h);

            x = block.residual(net, decoder, layer, x)?;
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.lacks("architecture", true);
        Ok(())
    }
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    config::expect_silu(file.entries, &file.key("hidden_activation"))?;
    let mut decoder = file.decoder()?;
    let attention = file.attention(&mut decoder, Rotary::Partial)?.with_head_norms(decoder.eps);
    let tensors = llama::tensors(file, &decoder, &attention);
    let tensors = tensors.with_names("", qwen3::GGUF_NAMES).with_names("", qwen2_moe::GGUF_NAMES);
    let block = block(file.experts(&decoder)?, file.require::<Multiplier>("swiglu_clamp_exp")?.0);
    Ok((Box::new(Maple { windows: file.windows(&decoder, 4)?, decoder, attention, block }), tensors))
}
