//! The operands of attention and of its cache.

use crate::{Norm, Value};

/// Where a step's tokens lie in their sequences and in the cache. All are `U32`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batch {
    /// Each token's position in its sequence.
    pub positions: Value,
    /// For each token, where its sequence's block table starts in `tables`.
    pub table_starts: Value,
    /// For each sequence, its first token in the step and its token count. The spans are in order and leave no gap,
    /// and the positions in one are consecutive.
    pub spans: Value,
    /// The block tables, end to end. Position `p` is in block `tables[table_start + p / BLOCK_TOKENS]`.
    pub tables: Value,
}

/// One layer's keys and values. Each is `F16`, laid out as `[block][head][BLOCK_TOKENS][head_dim]`.
/// Slots that no token has been appended to may hold anything, NaN included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cache {
    /// The keys, already rotated.
    pub keys: Value,
    /// The values.
    pub values: Value,
    /// Key and value heads.
    pub heads: usize,
    /// Elements in a head.
    pub head_dim: usize,
}

/// Causal attention: each token attends to its sequence's cached positions, up to and including its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Queries, head after head. Consecutive heads share a key head. A kernel may round them, and the softmax
    /// weights, to the cache's precision.
    pub q: Value,
    /// The cache.
    pub cache: Cache,
    /// The step's layout.
    pub batch: Batch,
    /// Multiplies the scores.
    pub scale: f32,
    /// If set, a token attends only to this many positions, its own included.
    pub window: Option<usize>,
    /// Shaped like `q`.
    pub out: Value,
}

impl Attention {
    /// Query heads.
    pub fn heads(&self) -> usize {
        self.q.width / self.cache.head_dim
    }
}

/// A step's keys and values on their way into the cache. Each head of `k` and of the queries is normalized and
/// then rotated, and `v` is left as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Incoming {
    /// Keys, head after head.
    pub k: Value,
    /// Values, head after head.
    pub v: Value,
    /// For the queries and for the keys, each as wide as a head.
    pub norms: Option<[Norm; 2]>,
    /// As [`crate::Op::Rope`] takes them. A model with no position encoding has none.
    pub rotations: Option<Value>,
}
