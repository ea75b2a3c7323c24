//! Muse Glimmer's language model: Gemma 2 with SiLU, a gate on attention's result, and norms without weights on the
//! embeddings, the queries and the keys.
//!
//! Layers with no window usually have no RoPE. Only the layers' norms multiply by one more than their weights. GGUF
//! permutes the queries and keys, and has the queries' factor as the weights of their norm. A vision tower is not loaded.

use ternion_plan::AttentionSpec;

use super::prelude::*;
use super::{gemma2, llama, qwen3};

pub const FAMILY: Family = Family {
    stop_token: Some(200_001),
    safetensors: folder::TensorMap {
        centred_norms: Some(folder::CentredNorms { is_one: is_layer_norm, are_in: |_| true }),
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm {
        keys: &[
            "attention.sliding_window",
            "attention.sliding_window_pattern",
            "final_logit_softcapping",
            "logit_scale",
        ],
        ..GgufForm::new(&["muse-glimmer"], from_gguf)
    }),
    ..Family::new(&["muse_glimmer", "muse_glimmer_text"], defaults, from_config)
};

/// Of so many layers, one attends to the whole context.
const USUAL_PERIOD: usize = 4;
const USUAL_POST_NORM_EPS: f32 = 1e-8;

fn defaults() -> Json {
    json!({"vocab_size": 202_048, "hidden_size": 6656, "intermediate_size": 19_968, "num_hidden_layers": 52,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "rope_theta": 1e4, "sliding_window": 2048,
        "final_logit_softcapping": 20.0, "qk_scale_factor": 3.87, "output_multiplier": 0.196_116_135_138_184})
}

fn is_layer_norm(name: &str) -> bool {
    name.ends_with("layernorm.weight")
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    post_norm_eps: Epsilon,
    attention_bias: Flag,
    qk_scale_factor: Multiplier,
    sliding_window: Option<Context>,
    intermediate_size: Width,
    hidden_activation: HiddenAct,
    output_multiplier: Multiplier,
    final_logit_softcapping: Multiplier,
}

#[derive(Debug)]
struct MuseGlimmer {
    decoder: Decoder,
    /// That of the norms after the blocks.
    post_norm_eps: f32,
    /// It has norms on its heads only if their weights are stored.
    attention: Attention,
    /// These two have an entry for each layer.
    has_rope: Vec<bool>,
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    decoder.logit_scale = config.output_multiplier.0;
    decoder.logit_cap = Some(config.final_logit_softcapping.0);
    let layers = decoder.layers;
    let is_local = |layer: usize| !(layers - 1 - layer).is_multiple_of(USUAL_PERIOD);
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?.with_bias(config.attention_bias.0);
    Ok(Box::new(MuseGlimmer {
        decoder,
        post_norm_eps: config.post_norm_eps.0,
        attention: Attention { scale: attention.scale * config.qk_scale_factor.0, ..attention },
        // Transformers takes from this list only whether a base is zero.
        has_rope: mixers::nonzero(json, "layer_rope_theta", layers)?
            .unwrap_or_else(|| (0..layers).map(is_local).collect()),
        windows: mixers::windows(json, layers, config.sliding_window.map(|window| window.0), |layer| {
            Ok(is_local(layer))
        })?,
        mlp: FeedForward::new(config.intermediate_size.0, config.hidden_activation.0),
    }))
}

impl Network for MuseGlimmer {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, post_norm_eps, .. } = self;
        let width = attention.heads * attention.head_dim;
        let (table, embeddings) = decoder.embed(net)?;
        let norm = net.bare_norm(decoder.hidden_size, decoder.eps);
        let mut x = net.plan.rms_norm(embeddings, norm);
        let rope = attention.rotations(net);
        let head_norm = net.bare_norm(attention.head_dim, decoder.eps);
        for (layer, (&has_rope, &window)) in self.has_rope.iter().zip(&self.windows).enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let q = attention.load_query(net, "self_attn", h)?;
            let [k, v] = attention.load_key_value(net, "self_attn", h)?;
            let [q, k, v, gate] = net.project(h, [q, k, v, net.load("self_attn.gate_proj", h, width, false)?]);
            let spec = attention.spec(net, "self_attn", rope.filter(|_| has_rope), window)?;
            let (h, _) =
                net.plan.attention([q, k, v], AttentionSpec { norms: spec.norms.or(Some([head_norm; 2])), ..spec });
            let h = net.plan.gate(Activation::Sigmoid, gate, h);
            let h = attention.output(net, "self_attn", h)?;
            x = net.add_normed(x, "post_attention_layernorm", h, *post_norm_eps)?;

            x = decoder.needed_rows(net, layer, x);
            let h = net.rms_norm("pre_feedforward_layernorm", x, decoder.eps)?;
            let h = self.mlp.forward(net, "mlp", h)?;
            x = net.add_normed(x, "post_feedforward_layernorm", h, *post_norm_eps)?;
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let theta = self.attention.rope.as_ref().map_or(0.0, |rope| rope.theta);
        mlx.centred_norms = Some(is_layer_norm);
        mlx.lacks("activation", self.mlp.activation != Activation::Silu);
        mlx.lacks("attention biases", self.attention.qkv_bias);
        mlx.layer_types(self.windows.iter().copied());
        mlx.set(
            json!({"layer_rope_theta": Vec::from_iter(self.has_rope.iter().map(|&has| if has { theta } else { 0.0 }))}),
        );
        mlx.attention(&self.attention, Rotary::Whole)
    }
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    decoder.logit_scale = file.require::<Multiplier>("logit_scale")?.0;
    decoder.logit_cap = file.number("final_logit_softcapping")?;
    let attention = file.attention(&mut decoder, Rotary::Whole)?.with_head_norms(decoder.eps);
    let tensors = (llama::permuted_tensors(file, &decoder, &attention).with_names("", qwen3::GGUF_NAMES))
        .with_names("", gemma2::GGUF_NAMES)
        .with_names("", &[("self_attn.gate_proj", "attn_gate")]);
    let windows = file.windows(&decoder, USUAL_PERIOD)?;
    let has_rope = windows.iter().map(Option::is_some).collect();
    let mlp = file.feed_forward(&decoder)?;
    Ok((
        Box::new(MuseGlimmer { decoder, post_norm_eps: USUAL_POST_NORM_EPS, attention, has_rope, windows, mlp }),
        tensors,
    ))
}
