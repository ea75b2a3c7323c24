//! Gemma 3's language model: Qwen3 with a norm on both sides of each block, GELU, and a sliding window in most layers.
//!
//! Its norms multiply by one more than their weights, except in GGUF, which stores the sum. The embeddings are multiplied
//! by the root of the hidden size, and the tied head is not. Layers with a window have a RoPE of their own, which the
//! scaling of the others does not touch. A vision tower is not loaded.

use super::prelude::*;
use super::{llama, qwen3};
use crate::layers::{Rope, RopeScaling};

pub const FAMILY: Family = Family {
    stop_token: Some(1),
    safetensors: folder::TensorMap {
        centred_norms: Some(folder::CentredNorms { is_one: is_norm, are_in: |_| true }),
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm {
        keys: &[
            "attention.sliding_window",
            "attention.sliding_window_pattern",
            "final_logit_softcapping",
            "rope.freq_base_swa",
        ],
        ..GgufForm::new(&["gemma3"], from_gguf)
    }),
    ..Family::new(&["gemma3_text", "gemma3"], defaults, from_config)
};

/// Of so many layers, the last attends to the whole context.
const USUAL_PERIOD: usize = 6;

fn defaults() -> Json {
    json!({"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "sliding_window_pattern": USUAL_PERIOD})
}

fn is_norm(name: &str) -> bool {
    name.ends_with("norm.weight")
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    query_pre_attn_scalar: Multiplier,
    sliding_window: Option<Context>,
    intermediate_size: Width,
    hidden_activation: HiddenAct,
    final_logit_softcapping: Option<Multiplier>,
    use_bidirectional_attention: Flag,
}

#[derive(Debug)]
struct Gemma3 {
    decoder: Decoder,
    /// With the RoPE of the layers that have no window.
    attention: Attention,
    local_rope: Rope,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
    logit_cap: Option<f32>,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    if config.use_bidirectional_attention.0 {
        return Err(
            json.error("use_bidirectional_attention", "is true, so this model embeds text and cannot generate it")
        );
    }
    let mut decoder = with_scaled_embeddings(config::decoder(json, config.rms_norm_eps)?);
    let slides = |layer: usize| Ok(!(layer + 1).is_multiple_of(json.require::<Layers>("sliding_window_pattern")?.0));
    let windows = mixers::windows(json, decoder.layers, config.sliding_window.map(|window| window.0), slides)?;

    let heads = config::attention(json, &mut decoder, Rotary::None)?;
    let rope = |layer_type, theta_key| {
        config::rope_of_layer_type(json, layer_type, theta_key, heads.head_dim, decoder.context)
    };
    let global_rope = rope("full_attention", "rope_theta")?;
    let local_rope = rope("sliding_attention", "rope_local_base_freq")?;
    config::extend_context(&mut decoder, &global_rope);
    let attention =
        Attention { scale: config.query_pre_attn_scalar.0.sqrt().recip(), rope: Some(global_rope), ..heads };
    Ok(Box::new(Gemma3 {
        decoder,
        attention: attention.with_bias(config.attention_bias.0).with_head_norms(decoder.eps),
        local_rope,
        windows,
        mlp: FeedForward::new(config.intermediate_size.0, config.hidden_activation.0),
        logit_cap: config.final_logit_softcapping.map(|cap| cap.0),
    }))
}

fn with_scaled_embeddings(decoder: Decoder) -> Decoder {
    Decoder { embedding_scale: (decoder.hidden_size as f32).sqrt(), ..decoder }
}

impl Network for Gemma3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, local_rope, .. } = self;
        let (table, mut x) = decoder.embed(net)?;
        let global_rope = attention.rotations(net);
        let local_rope = Some(net.plan.rotations(local_rope.frequencies(), local_rope.magnitude()));
        for (layer, &window) in self.windows.iter().enumerate() {
            net.enter_layer(layer);
            let rope = if window.is_some() { local_rope } else { global_rope };
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let h = attention.forward(net, "self_attn", h, rope, window)?;
            let h = net.rms_norm("post_attention_layernorm", h, decoder.eps)?;
            x = net.plan.add(x, h);

            x = decoder.needed_rows(net, layer, x);
            let h = net.rms_norm("pre_feedforward_layernorm", x, decoder.eps)?;
            let h = self.mlp.forward(net, "mlp", h)?;
            let h = net.rms_norm("post_feedforward_layernorm", h, decoder.eps)?;
            x = net.plan.add(x, h);
        }
        let logits = decoder.head(net, table, x)?;
        Ok(self.logit_cap.map_or(logits, |cap| net.plan.soft_cap(logits, cap)))
    }

    /// mlx-lm reads only the spellings of transformers 4.
    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.centred_norms = Some(is_norm);
        mlx.activation = Activation::GeluTanh;
        mlx.lacks("activation", self.mlp.activation != Activation::GeluTanh);
        mlx.lacks("attention biases", self.attention.qkv_bias);
        mlx.lacks("soft cap", self.logit_cap.is_some());

        let period = 1 + self.windows.iter().take_while(|window| window.is_some()).count();
        let is_periodic = (1..).zip(&self.windows).all(|(layer, window)| window.is_none() == (layer % period == 0));
        mlx.lacks("order of layers", !is_periodic);
        mlx.set(json!({"sliding_window_pattern": period, "rope_local_base_freq": self.local_rope.theta}));
        mlx.lacks("RoPE scaling within a window", self.local_rope.scaling != RopeScaling::None);
        let Some(rope) = &self.attention.rope else { return Ok(()) };
        mlx.set(json!({"rope_theta": rope.theta}));
        match rope.scaling {
            RopeScaling::Linear { factor } => {
                mlx.set(json!({"rope_scaling": {"rope_type": "linear", "factor": factor}}))
            }
            RopeScaling::None | RopeScaling::Yarn(_) | RopeScaling::Llama3 { .. } => {
                mlx.lacks_rope_scaling(&self.attention)
            }
        }
        Ok(())
    }
}

const GGUF_NAMES: gguf::Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    /// GGUF lacks `query_pre_attn_scalar`. It is a head's width in every model but the one that has this many layers.
    const LAYERS_OF_27B: usize = 62;
    let mut decoder = with_scaled_embeddings(file.decoder()?);
    let mut attention = file.attention(&mut decoder, Rotary::Whole)?.with_head_norms(decoder.eps);
    if decoder.layers == LAYERS_OF_27B {
        attention.scale = (attention.heads as f32 / decoder.hidden_size as f32).sqrt();
    }
    let theta = file.get::<Theta>("rope.freq_base_swa")?.map_or(1e4, |theta| theta.0);
    let local_rope = Rope { width: attention.head_dim, theta, scaling: RopeScaling::None, divisors: Vec::new() };
    let tensors =
        llama::tensors(file, &decoder, &attention).with_names("", qwen3::GGUF_NAMES).with_names("", GGUF_NAMES);
    let activation = file.get::<HiddenAct>("hidden_activation")?.map_or(Activation::GeluTanh, |stated| stated.0);
    let network = Gemma3 {
        decoder,
        attention,
        local_rope,
        windows: file.windows(&decoder, USUAL_PERIOD)?,
        mlp: FeedForward { activation, ..file.feed_forward(&decoder)? },
        logit_cap: file.get::<Multiplier>("final_logit_softcapping")?.map(|cap| cap.0),
    };
    Ok((Box::new(network), tensors))
}
