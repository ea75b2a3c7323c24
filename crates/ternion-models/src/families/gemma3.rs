//! Gemma 3's language model: Gemma 2 with norms on the queries and keys in place of a cap on the scores, and a sliding
//! window in most layers.
//!
//! Layers with a window have a RoPE of their own, which the scaling of the others does not touch. A vision tower is not
//! loaded. EmbeddingGemma is the same network, looking both ways.

use super::prelude::*;
use super::{gemma2, llama, qwen3};
use crate::layers::{Rope, RopeScaling};

pub const FAMILY: Family = Family {
    stop_token: Some(1),
    safetensors: gemma2::SAFETENSORS,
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

/// Only GGUF gives it a name of its own.
pub const EMBEDDING: Family = Family {
    model_types: &["gemma3_text"],
    claims: Some(|json| json.text_part()?.is_set(TWO_WAY)),
    gguf: Some(GgufForm {
        keys: &[
            "attention.causal",
            "attention.sliding_window",
            "attention.sliding_window_pattern",
            "dense_2_feat_in",
            "dense_2_feat_out",
            "dense_3_feat_in",
            "dense_3_feat_out",
            "rope.freq_base_swa",
        ],
        ..GgufForm::new(&["gemma-embedding"], from_gguf)
    }),
    ..FAMILY
};

const TWO_WAY: &str = "use_bidirectional_attention";
/// Of so many layers, the last attends to the whole context.
const USUAL_PERIOD: usize = 6;

fn defaults() -> Json {
    let own = json!({"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "sliding_window_pattern": USUAL_PERIOD, "attn_logit_softcapping": null,
        "final_logit_softcapping": null});
    inherit(own, gemma2::defaults())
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
    is_two_way: bool,
}

/// The window of a token that sees half of `width` positions on each side.
pub fn two_way_window(width: usize) -> usize {
    width / 2 + 1
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: gemma2::Config = json.parse()?;
    let (mut decoder, heads, mlp) = config.read(json, Rotary::None)?;
    let slides = |layer: usize| Ok(!(layer + 1).is_multiple_of(json.require::<Layers>("sliding_window_pattern")?.0));
    let is_two_way = json.is_set(TWO_WAY)?;
    let window = config.sliding_window.map(|window| if is_two_way { two_way_window(window.0) } else { window.0 });
    let windows = mixers::windows(json, decoder.layers, window, slides)?;

    let rope = |layer_type, theta_key| {
        config::rope_of_layer_type(json, layer_type, theta_key, heads.head_dim, decoder.context)
    };
    let global_rope = rope("full_attention", "rope_theta")?;
    let local_rope = rope("sliding_attention", "rope_local_base_freq")?;
    config::extend_context(&mut decoder, &global_rope);
    let attention = Attention { rope: Some(global_rope), ..heads }.with_head_norms(decoder.eps);
    Ok(Box::new(Gemma3 { decoder, attention, local_rope, windows, mlp, is_two_way }))
}

impl Network for Gemma3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn is_two_way(&self) -> bool {
        self.is_two_way
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let ropes = [self.attention.rotations(net), Some(self.local_rope.rotations(net))];
        gemma2::forward(net, &self.decoder, &self.attention, ropes, &self.windows, &self.mlp)
    }

    /// mlx-lm reads only the spellings of transformers 4.
    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        gemma2::export(mlx, &self.attention, &self.mlp);
        mlx.lacks("soft cap", self.decoder.logit_cap.is_some());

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
            RopeScaling::None | RopeScaling::Yarn(_) | RopeScaling::Llama3 { .. } | RopeScaling::Long { .. } => {
                mlx.lacks_rope_scaling(&self.attention)
            }
        }
        Ok(())
    }
}

/// That of the layers with a window, in Gemma 4 too.
pub fn local_rope_from_gguf(file: &Metadata<'_>, head_dim: usize) -> Result<Rope> {
    Ok(Rope::plain(head_dim, file.get::<Theta>("rope.freq_base_swa")?.map_or(1e4, |theta| theta.0)))
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    // Ollama's first files leave out what its own code assumed.
    let eps = file.get("attention.layer_norm_rms_epsilon")?.unwrap_or(Epsilon(1e-6));
    let is_from_ollama =
        ["mm.tokens_per_image", "rope.local.freq_base"].iter().any(|key| file.entries.mentions(&file.key(key)));
    let mut decoder = gemma2::with_scaled_embeddings(file.decoder_with(eps)?, file.number("final_logit_softcapping")?);
    let mut attention = gemma2::attention_from_gguf(file, &mut decoder, 62)?.with_head_norms(decoder.eps);
    if let Some(rope) = &mut attention.rope {
        rope.theta = file.get::<Theta>("rope.freq_base")?.map_or(1e6, |theta| theta.0);
        if is_from_ollama && rope.scaling == RopeScaling::None && decoder.context >= 131_072 {
            rope.scaling = RopeScaling::Linear { factor: 8.0 };
        }
    }
    let tensors =
        llama::tensors(file, &decoder, &attention).with_names("", qwen3::GGUF_NAMES).with_names("", gemma2::GGUF_NAMES);
    let is_two_way = file.architecture == "gemma-embedding";
    let windows = file.windows(&decoder, USUAL_PERIOD)?.into_iter();
    let network = Gemma3 {
        is_two_way,
        decoder,
        local_rope: local_rope_from_gguf(file, attention.head_dim)?,
        attention,
        windows: windows.map(|window| if is_two_way { window.map(two_way_window) } else { window }).collect(),
        mlp: FeedForward { activation: file.activation_or(Activation::GeluTanh)?, ..file.feed_forward(&decoder)? },
    };
    Ok((Box::new(network), tensors))
}
