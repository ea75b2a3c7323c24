//! The heads of attention, and their position encoding.

use serde::Deserialize;
use ternion_formats::Result;
use ternion_formats::json::Object;

use super::rope;
use super::values::{Context, HeadDim, Heads, Size};
use crate::layers::{Attention, Decoder, Rope, RopeScaling};

/// How much of a head a family's RoPE may turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rotary {
    /// It has no position encoding.
    None,
    Whole,
    /// As much as the checkpoint says.
    Partial,
}

/// Plain attention, with no biases or norms. Its RoPE may extend the context of `decoder`.
pub fn attention(json: &Object, decoder: &mut Decoder, rotary: Rotary) -> Result<Attention> {
    let names = ["num_attention_heads", "num_key_value_heads", "head_dim", "hidden_size"];
    let mut attention = json.parse::<HeadKeys>()?.check(json, names, decoder.hidden_size)?;
    if rotary != Rotary::None {
        let rope = rope::read(json, attention.head_dim, rotary, decoder.context)?;
        extend_context(decoder, &rope);
        attention.rope = Some(rope);
    }
    Ok(attention)
}

/// Publishers tell users to add YaRN without raising `max_position_embeddings`, so it implies a context.
pub fn extend_context(decoder: &mut Decoder, rope: &Rope) {
    if let RopeScaling::Yarn(yarn) = rope.scaling {
        let extended = (yarn.original_context as f64 * yarn.factor) as usize;
        decoder.context = decoder.context.max(extended.min(Context::MAX));
    }
}

/// The heads as a checkpoint states them.
#[derive(Deserialize)]
pub struct HeadKeys {
    #[serde(rename = "num_attention_heads")]
    pub heads: Heads,
    #[serde(rename = "num_key_value_heads")]
    pub kv_heads: Option<Heads>,
    pub head_dim: Option<Size<{ HeadDim::MAX }, 2>>,
}

impl HeadKeys {
    /// Attention without RoPE, if they fit together. `names` are the keys of the fields and of the hidden size.
    pub fn check(self, source: &Object, names: [&str; 4], hidden_size: usize) -> Result<Attention> {
        let [heads_key, kv_heads_key, head_dim_key, hidden_key] = names;
        let heads = self.heads.0;
        let kv_heads = self.kv_heads.unwrap_or(self.heads).0;
        if !heads.is_multiple_of(kv_heads) {
            let problem = format_args!("is {heads}, which is not a multiple of `{kv_heads_key}` ({kv_heads})");
            return Err(source.error(heads_key, problem));
        }
        let (head_dim, origin) = match self.head_dim {
            Some(stated) => (stated.0, String::new()),
            None if hidden_size.is_multiple_of(heads) => {
                (hidden_size / heads, format!(" (`{hidden_key}` / `{heads_key}`)"))
            }
            None => {
                let problem = format_args!("is {hidden_size}, which is not a multiple of `{heads_key}` ({heads})");
                return Err(source.error(hidden_key, problem));
            }
        };
        if !head_dim.is_multiple_of(2) || head_dim > HeadDim::MAX {
            let problem = format!("must be even and at most {}, but is {head_dim}{origin}", HeadDim::MAX);
            return Err(source.error(head_dim_key, problem));
        }
        Ok(Attention {
            hidden_size,
            heads,
            kv_heads,
            head_dim,
            scale: (head_dim as f32).sqrt().recip(),
            soft_cap: None,
            rope: None,
            head_norm_eps: None,
            qkv_bias: false,
            output_bias: false,
            output_scale: 1.0,
        })
    }
}
