//! The ops. Every back end has the basic ones; each fused one has a fallback written in them.
//!
//! Values are `F32` and an output shares no memory with an input of its op, unless a field says otherwise.

mod attention;
mod experts;
mod head;
mod linear;
mod mask;
mod names;
mod norm;
mod operands;
mod penalties;
mod recurrent;
mod scoring;

pub use attention::{Attention, Batch, Cache, Incoming};
pub use experts::{Moe, Routing, SharedExpert};
pub use head::ScreenedHead;
pub use linear::{Finish, Linear, Segment};
pub use mask::Mask;
pub use norm::{Norm, NormInput, NormKind, NormVjp};
pub use operands::Operands;
pub use penalties::{Penalize, PenaltyRow, TokenRecord};
pub use recurrent::{Convolution, NO_SLOT, Rule, Scan, ScanShape, State};
pub use scoring::{LogProb, Query};

use crate::{Value, Weight};

/// Set in a step's token id to say that the other bits are a row of the previous step's sampled tokens.
pub const FROM_SAMPLED: u32 = 1 << 31;

/// A gate's nonlinearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// `max(x, 0)²`.
    Relu2,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
}

/// An arithmetic operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
}

/// One step of a plan.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant's text describes its fields")]
pub enum Op {
    /// Looks up `tokens` (`U32`) in `table`, following [`FROM_SAMPLED`] into `sampled` (`U32`, whose rows are those
    /// of an earlier step). An id past the table gives zeros.
    Embed { table: Weight, tokens: Value, sampled: Value, out: Value },
    /// Copies the rows of `x` that `indices` (`U32`) names.
    Gather { x: Value, indices: Value, out: Value },
    /// Elementwise. `b` is shaped like `a`, or is a vector repeated for each row, or has one element in each row.
    Binary { operator: Operator, a: Value, b: Value, out: Value },
    /// Elementwise.
    Activate { activation: Activation, x: Value, out: Value },
    /// Rounds to nearest, from any float type to any other.
    Cast { x: Value, out: Value },
    /// `1 / sqrt(x + eps)`, elementwise.
    InverseRoot { x: Value, eps: f32, out: Value },
    /// `out` has one element in each row.
    RowMean { x: Value, out: Value },
    /// The sum of all rows, which is zero if there are none. `out` is a vector of any float type.
    ColumnSum { x: Value, out: Value },
    /// `x` is of any float type. If the weight is narrower, each head of that width is normalized by itself.
    RmsNorm { x: Value, norm: Norm, out: Value },
    /// With `s = 127 / max(max|x|, 1e-5)` for each row, `codes` (`I8`) are `x * s` rounded with ties to even, and
    /// `steps` (one in each row) is `1 / s`. `x` is of any float type. Both `s` and `x * s` are computed in `F32`.
    /// Codes cannot hold a NaN, so a row that has one gets a NaN step.
    Quantize { x: Value, codes: Value, steps: Value },
    /// `x` (of any float type, or `I8` unless `weight` is affine) times the transpose of `weight`, scale included.
    MatMul { x: Value, weight: Weight, out: Value },
    /// For each token, its products with the experts of `weight` that `chosen` (`U32`, distinct) names, side by side.
    /// `x` has one input for them all, or one for each.
    IndexedMatMul { x: Value, weight: Weight, chosen: Value, out: Value },
    /// See [`Routing`].
    Route(Routing),
    /// The sum of the parts of each row of `x`, each as wide as `out` and multiplied by its element of `shares`.
    WeightedSum { x: Value, shares: Value, out: Value },
    /// For each of `positions` (`U32`), the cosines and then the sines of `position * frequencies`, with that
    /// product rounded to `F32` as models were trained. Each is multiplied by `magnitude`.
    Rotations { positions: Value, frequencies: Value, magnitude: f32, out: Value },
    /// Rotates the first `n = rotations.width` elements of each head of `x`, pairing `i` with `i + n / 2`, and copies
    /// the rest.
    Rope { x: Value, rotations: Value, head_dim: usize, out: Value },
    /// Writes each token's heads to its slot of `store`, which is half of a [`Cache`]. Saturates at ±65,504.
    Append { x: Value, store: Value, head_dim: usize, batch: Batch },
    /// Attention with no demands on the shape.
    PlainAttention(Attention),
    /// A convolution with no demands on the shape.
    PlainConvolution(Convolution),
    /// A scan with no demands on the shape.
    PlainScan(Scan),
    /// See [`Penalize`].
    Penalize(Penalize),
    /// See [`Mask`].
    Mask(Mask),
    /// The index (`U32`) of each row's first largest element, or [`crate::NO_TOKEN`].
    ArgMax { x: Value, out: Value },
    /// `(logit - largest) / temperature` for the tokens that `settings` ([`crate::SamplingRow`]) keeps, and minus
    /// infinity for the rest. A greedy row is copied. Any other row that would give [`crate::NO_TOKEN`] is all NaN.
    Filter { logits: Value, settings: Value, out: Value },
    /// Adds [`crate::SamplingRow::gumbel`] to each element of the rows that are not greedy.
    AddGumbel { x: Value, settings: Value, out: Value },
    /// See [`LogProb`].
    LogProb(LogProb),

    /// Fused: see [`Linear`].
    Linear(Linear),
    /// Fused: `activation(gate) * up`.
    Gate { activation: Activation, gate: Value, up: Value, out: Value },
    /// Fused: `sum = a + b`, and `out` is its norm.
    AddRmsNorm { a: Value, b: Value, norm: Norm, sum: Value, out: Value },
    /// Fused: normalizes and rotates `q` into `out`, and appends `incoming` to `cache`.
    RopeAppend { q: Value, incoming: Incoming, cache: Cache, batch: Batch, out: Value },
    /// Fused: tiled for prefill, and split along the context for decode. With `incoming`, which is only proposed for
    /// one token, it first does the work of [`Op::RopeAppend`].
    Attention { attention: Attention, incoming: Option<Incoming> },
    /// Fused: see [`Moe`]. Few tokens read only their own experts, and many are grouped by expert.
    Moe(Moe),
    /// Fused: a convolution and then SiLU, over many tokens at once.
    Convolution(Convolution),
    /// Fused: a scan that reads and writes each state once, however many tokens it has.
    Scan(Scan),
    /// Fused: [`Op::Filter`], [`Op::AddGumbel`] and [`Op::ArgMax`].
    Sample { logits: Value, settings: Value, out: Value },
    /// Fused: see [`ScreenedHead`].
    ScreenedHead(ScreenedHead),
    /// Fused: the normalized rows, times the weight, plus the vector `bias`. All are of any float type.
    Normalize { input: NormInput, bias: Option<Value>, out: Value },
    /// Fused: see [`NormVjp`].
    NormVjp(NormVjp),
}
