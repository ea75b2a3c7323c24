//! The operands of attention and of its cache.

use std::ops::RangeInclusive;

use crate::{BLOCK_TOKENS, Norm, Rows, Selection, Value};

/// Where a step's tokens lie in their sequences and in the cache. All are `U32`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batch {
    /// Each token's position in its sequence.
    pub positions: Value,
    /// For each token, where its sequence's block table starts in `tables`. Neighbouring sequences may have the same, as
    /// the tokens of a draft do. Their positions are then consecutive too.
    pub table_starts: Value,
    /// For each sequence, its first token in the step and its token count. The spans are in order and leave no gap,
    /// and the positions in one are consecutive.
    pub spans: Value,
    /// The block tables, end to end. Position `p` is in block `tables[table_start + p / BLOCK_TOKENS]`. An entry
    /// that lies wholly before the window of every token of its span may name any block, whatever that holds.
    pub tables: Value,
}

/// How a cache holds its numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheType {
    /// `F16`, which saturates at ±65,504.
    #[default]
    F16,
    /// `I8` codes with a scale for each [`Store::GROUP`] elements of a head: 8.5 bits for each number.
    Int8,
}

/// The keys of one layer, or its values. Slots that no token has been appended to may hold anything, NaN included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Store {
    /// `F16` numbers or `I8` codes, laid out as `[block][head][BLOCK_TOKENS][head_dim]`.
    pub elements: Value,
    /// For codes: `F16`, laid out as `[block][head][BLOCK_TOKENS][group]`. A number is `code / 128 * scale`.
    ///
    /// A scale is 128 / 127 of its group's largest magnitude, kept within the normal range of `F16`. Codes are rounded
    /// to nearest, and kept within ±127. A group that has a NaN gets a NaN scale.
    pub scales: Option<Value>,
    /// Elements in a head.
    pub head_dim: usize,
}

impl Store {
    /// The elements that share a scale. A head's last group may be shorter.
    pub const GROUP: usize = 32;
    /// The least scale, which is the least normal `F16`.
    pub const LEAST_SCALE: f32 = 1.0 / 16_384.0;

    /// The scales of one head, if it has any.
    pub fn groups(self) -> usize {
        self.head_dim.div_ceil(Self::GROUP)
    }

    /// The bytes of one token.
    pub fn token_bytes(self) -> usize {
        (self.elements.row_bytes() + self.scales.map_or(0, Value::row_bytes)) / BLOCK_TOKENS
    }
}

/// One layer's keys and values, which are of one [`CacheType`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cache {
    /// The keys, already rotated.
    pub keys: Store,
    /// The values, whose heads may have a width of their own.
    pub values: Store,
    /// Key and value heads.
    pub heads: usize,
}

impl Cache {
    /// The width of a head, if keys and values agree on it.
    pub fn common_head_dim(self) -> Option<usize> {
        (self.keys.head_dim == self.values.head_dim).then_some(self.keys.head_dim)
    }
}

/// Each token attends to its sequence's cached positions: up to and including its own, unless it has a horizon.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Queries, head after head. Consecutive heads share a key head. A kernel may round them, the softmax weights and
    /// the cache's numbers to `F16`.
    pub q: Value,
    /// The cache.
    pub cache: Cache,
    /// The step's layout.
    pub batch: Batch,
    /// Multiplies the scores.
    pub scale: f32,
    /// If set, a token attends only to positions that are less than this far from its own.
    pub window: Option<usize>,
    /// For attention that looks both ways: each token's last position (`U32`), from its own to the last of its span.
    /// They do not fall within a span.
    pub horizons: Option<Value>,
    /// If set, a scaled score `s` becomes `cap * tanh(s / cap)`.
    pub soft_cap: Option<f32>,
    /// A vector with a score for each query head, which joins the softmax as it is and has no value.
    pub sinks: Option<Value>,
    /// A vector that is added to the capped scores. Each query head has an odd number of entries, of which the middle
    /// one is for the token's own position, and the next for the position after. The outermost serve all beyond them.
    /// It may instead have a row for each token. Then a head's last entry is for the token's own position.
    pub relative_bias: Option<Value>,
    /// If set, a token attends to only these positions. There is then no window, no horizon and no bias.
    pub selection: Option<Selection>,
    /// For each query head, as many elements as a value has.
    pub out: Value,
}

impl Attention {
    /// Plain causal attention over the whole context.
    pub fn causal(q: Value, cache: Cache, batch: Batch, scale: f32, out: Value) -> Self {
        Self {
            q,
            cache,
            batch,
            scale,
            window: None,
            horizons: None,
            soft_cap: None,
            sinks: None,
            relative_bias: None,
            selection: None,
            out,
        }
    }

    /// Query heads.
    pub fn heads(&self) -> usize {
        self.q.width / self.cache.keys.head_dim
    }

    /// Where the entries of its relative bias lie.
    pub fn bias_layout(&self) -> Option<BiasLayout> {
        let bias = self.relative_bias?;
        let entries = bias.width / self.heads();
        let own = if bias.rows == Rows::One { entries / 2 } else { entries - 1 };
        Some(BiasLayout { entries, own, token_stride: bias.row_stride() })
    }

    /// The positions that a token attends to. Without horizons, its `horizon` is its `position`.
    #[inline]
    pub fn seen(window: Option<usize>, position: usize, horizon: usize) -> RangeInclusive<usize> {
        let reach = window.map_or(usize::MAX, |window| window - 1);
        position.saturating_sub(reach)..=horizon.min(position.saturating_add(reach))
    }
}

/// See [`Attention::relative_bias`].
#[derive(Clone, Copy, Debug, Default)]
pub struct BiasLayout {
    /// Those of one head.
    pub entries: usize,
    /// Which of them is for the token's own position.
    pub own: usize,
    /// From one token's entries to the next one's.
    pub token_stride: usize,
}

/// A step's keys and values on their way into the cache. Each head of `k` and of the queries is normalized and
/// then rotated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NewKv {
    /// Keys, head after head.
    pub k: Value,
    /// Values, head after head.
    pub v: Value,
    /// For the queries and for the keys, each as wide as a head.
    pub norms: Option<[Norm; 2]>,
    /// For the values, likewise.
    pub value_norm: Option<Norm>,
    /// As [`crate::BasicOp::Rope`] takes them. A model with no position encoding has none.
    pub rotations: Option<Value>,
}
