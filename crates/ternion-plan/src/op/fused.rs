//! The ops that do the work of several basic ones in one kernel.

use crate::{
    Activation, Attention, Batch, Cache, Convolution, LatentAppend, LatentAttention, Linear, Moe, NewKv, Norm,
    NormInput, NormVjp, Rowwise, Scan, Value,
};

/// An op that has a [fallback](crate::fallback).
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant's text describes its fields")]
pub enum FusedOp {
    /// See [`Linear`].
    Linear(Linear),
    /// `activation(gate) * up`.
    Gate { activation: Activation, gate: Value, up: Value, out: Value },
    /// See [`Rowwise`].
    Rowwise(Rowwise),
    /// `sum = a + b`, and `out` is its norm.
    AddRmsNorm { a: Value, b: Value, norm: Norm, sum: Value, out: Value },
    /// `(residual + norm(x)) * scale`, where `scale` is a vector of one element and the norm is as wide as `x`.
    NormAdd { x: Value, norm: Norm, residual: Value, scale: Option<Value>, out: Value },
    /// Normalizes and rotates `q` into `out`, and appends `incoming` to `cache`, whose values are as wide as its keys.
    RopeAppend { q: Value, incoming: NewKv, cache: Cache, batch: Batch, out: Value },
    /// Tiled for prefill, and split along the context for decode. With `incoming` it first does the work of
    /// [`Self::RopeAppend`], and then has no horizons.
    Attention { attention: Attention, incoming: Option<NewKv> },
    /// See [`LatentAppend`].
    LatentAppend(LatentAppend),
    /// See [`LatentAttention`].
    LatentAttention(LatentAttention),
    /// See [`Moe`]. Few tokens read only their own experts, and many are grouped by expert.
    Moe(Moe),
    /// A convolution over many tokens at once, and then perhaps SiLU.
    Convolution { convolution: Convolution, has_silu: bool },
    /// A scan that reads and writes each state once, however many tokens it has.
    Scan(Scan),
    /// Filters the logits, adds Gumbel noise, and takes the largest.
    Sample { logits: Value, settings: Value, out: Value },
    /// The normalized rows, times the weight, plus the vector `bias`. All are of any float type.
    Normalize { input: NormInput, bias: Option<Value>, out: Value },
    /// See [`NormVjp`].
    NormVjp(NormVjp),
}
