//! The shape of a model's attention.

use super::{Architecture, MAX_HEAD_DIM, MAX_HEADS, MULTIPLIER, Rope};
use crate::Result;
use crate::json::Object;

/// What a model's attention layers share.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AttentionConfig {
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of one head, which is even. `heads * head_dim` need not be the hidden size.
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// The position encoding, if there is one.
    pub rope: Option<Rope>,
    /// `attention_bias`, or Qwen2-MoE's `qkv_bias`. The architecture decides which projections it applies to, if any.
    pub bias: bool,
}

impl AttentionConfig {
    pub(super) fn parse(json: &Object, architecture: Architecture, hidden_size: usize, context: usize) -> Result<Self> {
        let heads = json.size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = json.integer("num_key_value_heads", 1..=MAX_HEADS)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let problem = format_args!("is {heads}, which is not a multiple of `num_key_value_heads` ({kv_heads})");
            return Err(json.error("num_attention_heads", problem));
        }
        let head_dim = head_dim(json, hidden_size, heads)?;
        let scale = match architecture.is_granite() {
            true => json.required_number("attention_multiplier", MULTIPLIER)? as f32,
            false => (head_dim as f32).sqrt().recip(),
        };
        let rope = || Rope::parse(json, head_dim, architecture.has_delta_rule(), context);
        let rope = has_rope(json, architecture)?.then(rope).transpose()?;
        let bias = json.is_set(if architecture == Architecture::Qwen2Moe { "qkv_bias" } else { "attention_bias" })?;
        Ok(Self { heads, kv_heads, head_dim, scale, rope, bias })
    }
}

fn has_rope(json: &Object, architecture: Architecture) -> Result<bool> {
    if architecture != Architecture::GraniteMoeHybrid {
        return Ok(true);
    }
    let kind = json.typed("position_embedding_type", "`rope` or `nope`", |value| {
        value.as_str().filter(|kind| matches!(*kind, "rope" | "nope"))
    })?;
    Ok(kind == Some("rope"))
}

fn head_dim(json: &Object, hidden_size: usize, heads: usize) -> Result<usize> {
    let (head_dim, origin) = match json.integer("head_dim", 2..=MAX_HEAD_DIM)? {
        Some(head_dim) => (head_dim, ""),
        None if hidden_size.is_multiple_of(heads) => (hidden_size / heads, " (`hidden_size` / `num_attention_heads`)"),
        None => {
            let problem = format_args!("is {hidden_size}, which is not a multiple of `num_attention_heads` ({heads})");
            return Err(json.error("hidden_size", problem));
        }
    };
    if !head_dim.is_multiple_of(2) || head_dim > MAX_HEAD_DIM {
        let problem = format_args!("must be even and at most {MAX_HEAD_DIM}, but is {head_dim}{origin}");
        return Err(json.error("head_dim", problem));
    }
    Ok(head_dim)
}
