//! The operands of latent attention, whose cache has one head for all of the queries: a rotary key, and then a latent that is both
//! the rest of the key and the value.

use crate::{Batch, Cache, Norm, Store, Value};

/// Rotates each token's key, normalizes its latent, and writes the two to its slot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentAppend {
    /// The latent, not yet normalized.
    pub latent: Value,
    /// As wide as that.
    pub norm: Norm,
    /// The rotary key, which is as wide as `rotations`.
    pub rotary: Value,
    /// As [`crate::BasicOp::Rope`] takes them.
    pub rotations: Value,
    /// Its head is as wide as the two together.
    pub store: Store,
    /// The step's layout.
    pub batch: Batch,
}

/// Causal attention over such a cache. It may round as [`crate::Attention`] may.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentAttention {
    /// The part of each head's query that meets the latents.
    pub absorbed: Value,
    /// The part that meets the rotary keys, not yet rotated.
    pub rotary: Value,
    /// As wide as one head's of that.
    pub rotations: Value,
    /// The cache.
    pub store: Store,
    /// The step's layout.
    pub batch: Batch,
    /// Multiplies the scores.
    pub scale: f32,
    /// Each head's weighted sum of the latents.
    pub out: Value,
}

impl LatentAttention {
    /// Query heads.
    pub fn heads(&self) -> usize {
        self.rotary.width / self.rotations.width
    }

    /// The store, as the keys and the values of ordinary attention.
    pub fn cache(&self) -> Cache {
        Cache { keys: self.store, values: self.store, heads: 1 }
    }
}
