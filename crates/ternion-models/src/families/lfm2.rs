//! LFM2: Qwen3 with a gated short convolution in place of attention in most layers.
//!
//! Its mixture has experts in all but the first layers, and chooses them by a sigmoid and a bias. The gate, the up and the
//! down are called `w1`, `w3` and `w2`.

use ternion_plan::AttentionSpec;

use super::prelude::*;
use crate::layers::ShortConvolution;

pub const FAMILY: Family = Family {
    stop_token: Some(2),
    safetensors: folder::TensorMap { aliases: PARTS, atypical_modules: &[".w2"], ..folder::TensorMap::USUAL },
    gguf: Some(GgufForm { keys: GGUF_KEYS, ..GgufForm::new(&["lfm2", "lfm2moe"], from_gguf) }),
    ..Family::new(&["lfm2"], defaults, |json| from_config(json, false))
};

pub const WITH_EXPERTS: Family = Family {
    model_types: &["lfm2_moe"],
    defaults: || {
        let own = json!({"hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792,
            "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4, "use_expert_bias": true,
            "routed_scaling_factor": 1.0, "norm_topk_prob": true});
        inherit(own, defaults())
    },
    from_config: |json| from_config(json, true),
    gguf: None,
    ..FAMILY
};

const PARTS: &[(&str, &str)] = &[(".gate_proj.", ".w1."), (".up_proj.", ".w3."), (".down_proj.", ".w2.")];

fn defaults() -> Json {
    json!({"vocab_size": 65_536, "hidden_size": 2560, "intermediate_size": 12_288, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128_000, "norm_eps": 1e-5,
        "rope_theta": 1e6, "tie_word_embeddings": true, "conv_L_cache": 3, "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": true})
}

#[derive(Debug)]
struct Lfm2 {
    decoder: Decoder,
    mixers: Mixers<ShortConvolution>,
    mlp: FeedForward,
    mixture: Option<Mixture>,
}

#[derive(Debug)]
struct Mixture {
    /// The layers before this one are dense.
    first_layer: usize,
    experts: Experts,
    /// Whether a bias joins the scores that they are chosen by.
    has_bias: bool,
}

fn from_config(json: &Object, has_experts: bool) -> Result<Box<dyn Network>> {
    let plain = config::decoder(json, json.require("norm_eps")?)?;
    let mut decoder = plain;
    let attending = json.field::<LayerList>("full_attn_idxs")?;
    let recurs =
        mixers::recurrent(json, plain.layers, |layer| Ok(attending.as_ref().is_some_and(|it| !it.0.contains(&layer))))?;
    let convolution =
        || Ok(ShortConvolution { taps: json.require::<Taps>("conv_L_cache")?.0, bias: json.is_set("conv_bias")? });
    let mixers = Mixers::new(recurs, || config::attention(json, &mut decoder, Rotary::Whole), convolution)?;
    let width = if has_experts { json.require::<Width>("intermediate_size")?.0 } else { adjusted_width(json)? };
    let mixture = has_experts.then(|| mixture(json)).transpose()?;
    Ok(Box::new(Lfm2 { decoder, mixers, mlp: FeedForward::new(width, Activation::Silu), mixture }))
}

/// The dense family states the width that its block would have with no gate.
fn adjusted_width(json: &Object) -> Result<usize> {
    let key = if json.get("block_ff_dim").is_some() { "block_ff_dim" } else { "intermediate_size" };
    let stated = json.require::<Width>(key)?.0;
    let width = match (json.is_set("block_auto_adjust_ff_dim")?, json.number("block_ffn_dim_multiplier", 1e-3..=64.0)?)
    {
        (false, _) => stated,
        (true, None) => 2 * stated / 3,
        (true, Some(factor)) => ((factor * (2 * stated / 3) as f64) as usize)
            .next_multiple_of(json.require::<Width>("block_multiple_of")?.0),
    };
    if !(1..=Width::MAX).contains(&width) {
        return Err(json.error(key, format_args!("gives a width of {width}, which is not from 1 to {}", Width::MAX)));
    }
    Ok(width)
}

fn mixture(json: &Object) -> Result<Mixture> {
    let experts = Experts {
        renormalize: json.is_set("norm_topk_prob")?,
        output_scale: json.require::<Multiplier>("routed_scaling_factor")?.0,
        ..config::experts(json, "moe_intermediate_size", Activation::Silu)?
    };
    let first_layer = json.require::<Size<{ Layers::MAX }, 0>>("num_dense_layers")?.0;
    Ok(Mixture { first_layer, experts, has_bias: json.is_set("use_expert_bias")? })
}

impl Network for Lfm2 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let decoder = &self.decoder;
        let (table, mut x) = decoder.embed(net)?;
        let rope = self.mixers.attention().and_then(|attention| attention.rotations(net));
        for (layer, mixer) in self.mixers.iter().enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("operator_norm", x, decoder.eps)?;
            let h = match mixer {
                Mixer::Attention(attention) => attend(net, attention, decoder.eps, h, rope)?,
                Mixer::Recurrence(convolution) => convolution.forward(net, "conv", h)?,
            };
            x = net.plan.add(x, h);

            let h = match self.mixture.as_ref().filter(|mixture| layer >= mixture.first_layer) {
                Some(Mixture { experts, has_bias, .. }) => {
                    let h = net.rms_norm("ffn_norm", x, decoder.eps)?;
                    let logits = experts.route(net, "feed_forward.gate", h)?;
                    let bias = has_bias.then(|| net.vector("feed_forward.expert_bias", experts.count)).transpose()?;
                    let router = experts.sigmoid(net, logits, bias, None);
                    experts.mix_by(net, "feed_forward", h, router, None)?
                }
                None => {
                    x = decoder.needed_rows(net, layer, x);
                    let h = net.rms_norm("ffn_norm", x, decoder.eps)?;
                    self.mlp.forward(net, "feed_forward", h)?
                }
            };
            x = net.plan.add(x, h);
        }
        net.leave_layers();
        let x = net.outputs(x);
        let x = net.rms_norm("model.embedding_norm", x, decoder.eps)?;
        decoder.logits(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let kinds = self.mixers.iter().map(|mixer| if mixer.attends() { "full_attention" } else { "conv" });
        mlx.set(json!({"layer_types": Vec::from_iter(kinds), "block_dim": self.decoder.hidden_size,
            "conv_bias": self.mixers.recurrence().is_some_and(|it| it.bias)}));
        mlx.lacks("head of its own", !mlx.model.tied_head);
        match &self.mixture {
            Some(mixture) => mlx.expert_count(mixture.experts.count),
            None => mlx.renames = PARTS,
        }
        let Some(attention) = self.mixers.attention() else { return Ok(()) };
        mlx.lacks_head_size(attention);
        mlx.lacks_rope_scaling(attention);
        mlx.attention(attention, Rotary::Whole)
    }
}

/// Qwen3's attention, under other names.
fn attend(net: &mut Net<'_>, attention: &Attention, eps: f32, x: Value, rotations: Option<Value>) -> Recorded {
    let Attention { head_dim, scale, .. } = *attention;
    let qkv = attention.query_key_value(net, "self_attn", x)?;
    let norms =
        Some([net.norm("self_attn.q_layernorm", head_dim, eps)?, net.norm("self_attn.k_layernorm", head_dim, eps)?]);
    let (h, _) = net.plan.attention(qkv, AttentionSpec { norms, rotations, ..AttentionSpec::new(head_dim, scale) });
    net.linear("self_attn.out_proj", h, x.width, false)
}

const GGUF_KEYS: &[&str] =
    &["expert_gating_func", "expert_weights_scale", "leading_dense_block_count", "shortconv.l_cache"];

const GGUF_NAMES: gguf::Names = &[
    ("operator_norm", "attn_norm"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    ("self_attn.out_proj", "attn_output"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.conv", "shortconv.conv"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("ffn_norm", "ffn_norm"),
    ("feed_forward", "ffn"),
    ("feed_forward.gate", "ffn_gate_inp"),
    ("feed_forward.expert_bias", "exp_probs_b.bias"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    /// llama.cpp's number for it.
    const SIGMOID: usize = 2;
    config::expect(file.entries, &file.key("expert_gating_func"), &SIGMOID.into())?;
    let plain = file.decoder()?;
    let mut decoder = plain;
    let recurs = (0..plain.layers).map(|layer| file.has(layer, "shortconv.conv.weight")).collect();
    let convolution = || {
        Ok(ShortConvolution {
            taps: file.require::<Taps>("shortconv.l_cache")?.0,
            bias: file.has_anywhere("shortconv.conv.bias"),
        })
    };
    let mixers = Mixers::new(recurs, || file.attention(&mut decoder, Rotary::Whole), convolution)?;
    let mixture = || -> Result<Mixture> {
        let first_layer = file.get::<Layers>("leading_dense_block_count")?.map_or(0, |count| count.0);
        Ok(Mixture { first_layer, experts: file.experts(&plain)?, has_bias: file.has_anywhere("exp_probs_b.bias") })
    };
    let mixture = file.has_experts()?.then(mixture).transpose()?;

    let mut tensors = file.tensor_map(&decoder).with_names("", super::llama::GGUF_NAMES).with_names("", GGUF_NAMES);
    tensors.fused.extend(mixers.attention().map(|it| Metadata::fused_qkv(it, it.heads * it.head_dim)));
    // The second is Ollama's name.
    tensors.outer.extend(["token_embd_norm", "output_norm"].map(|name| ("model.embedding_norm".into(), name)));
    Ok((Box::new(Lfm2 { mlp: file.feed_forward(&decoder)?, decoder, mixers, mixture }), tensors))
}
