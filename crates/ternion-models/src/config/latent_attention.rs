//! The sizes of latent attention.

use serde::Deserialize;
use ternion_formats::Result;
use ternion_formats::json::Object;
use ternion_plan::LatentShape;

use super::values::{Correction, Flag, HeadDim, Heads, HiddenSize, Size, Stretch};
use super::{extend_context, rope};
use crate::layers::{Decoder, LatentAttention, RopeScaling, Yarn};

/// With the rotary key, it must fit the widest head.
pub type LatentWidth = Size<{ HeadDim::MAX - RotaryWidth::MAX }>;
pub type RotaryWidth = Size<256, 2>;

#[derive(Deserialize)]
struct Keys {
    num_attention_heads: Heads,
    kv_lora_rank: LatentWidth,
    q_lora_rank: Option<HiddenSize>,
    qk_nope_head_dim: HeadDim,
    qk_rope_head_dim: RotaryWidth,
    v_head_dim: HeadDim,
    rope_interleave: Flag,
    attention_bias: Flag,
}

/// Its RoPE may extend the context of `decoder`.
pub fn latent_attention(json: &Object, decoder: &mut Decoder) -> Result<LatentAttention> {
    let keys: Keys = json.parse()?;
    let turned = whole_pairs(json, "qk_rope_head_dim", keys.qk_rope_head_dim)?;
    let rope = rope::of_width(json, turned, decoder.context)?;
    extend_context(decoder, &rope);
    let mut growth = 1.0;
    if let Some(stated) = rope::parameters(json)?.filter(|_| rope.scaling != RopeScaling::None)
        && let Some(Correction(weight)) = stated.field("mscale_all_dim")?
    {
        growth = Yarn::growth(stated.require::<Stretch>("factor")?.0, weight);
    }
    let shape = LatentShape {
        heads: keys.num_attention_heads.0,
        latent: keys.kv_lora_rank.0,
        key: keys.qk_nope_head_dim.0,
        value: keys.v_head_dim.0,
    };
    Ok(LatentAttention {
        hidden_size: decoder.hidden_size,
        shape,
        query_rank: keys.q_lora_rank.map(|rank| rank.0),
        rope,
        is_interleaved: keys.rope_interleave.0,
        scale: latent_scale(shape.key + turned, growth),
        growth: None,
        bias: keys.attention_bias.0,
        has_joined_maps: false,
    })
}

/// YaRN may lengthen whole queries and keys by this `growth`, and not only what it turns.
pub fn latent_scale(head_dim: usize, growth: f64) -> f32 {
    (growth * growth / (head_dim as f64).sqrt()) as f32
}

/// `width`, which is under `key`, if it is even.
pub fn whole_pairs(source: &Object, key: &str, Size(width): RotaryWidth) -> Result<usize> {
    if width.is_multiple_of(2) {
        Ok(width)
    } else {
        Err(source.error(key, format_args!("must be even, but is {width}")))
    }
}
