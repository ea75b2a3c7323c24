//! The ops that every back end must have.

use crate::{
    Attention, Batch, Convolution, ExpertGroups, LogProb, Mask, Norm, Penalize, Routing, Scan, Select, Store, Value,
    Weight,
};

/// Set in a step's token id to say that the other bits are a row of the previous step's sampled tokens.
pub const FROM_SAMPLED: u32 = 1 << 31;

/// An elementwise nonlinearity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// `max(x, 0)²`.
    Relu2,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `x * Φ(x)`, where `Φ` is the normal distribution function.
    Gelu,
    /// `x * (1 + tanh(√(2/π) * (x + 0.044715 x³))) / 2`, which approximates that.
    GeluTanh,
    /// `tanh(x)`.
    Tanh,
    /// `y * sigmoid(slope * y)`, where `y = min(x, limit)`. A gate with it also clamps its other input: see [`Self::of_up`].
    ClampedSwish {
        /// The greatest input that counts.
        limit: f32,
        /// How steep the sigmoid is.
        slope: f32,
        /// What a gate adds to its other input.
        offset: f32,
    },
    /// `clamp(x, -limit, limit) + offset`.
    Clamped {
        /// The greatest magnitude that counts.
        limit: f32,
        /// What is added.
        offset: f32,
    },
    /// `limit * tanh(x / limit) * sigmoid(x)`. A gate with it also caps its other input.
    CappedSwish {
        /// The bound of the first factor.
        limit: f32,
        /// That of a gate's other input.
        up_limit: f32,
    },
    /// `limit * tanh(x / limit)`.
    Capped {
        /// The bound.
        limit: f32,
    },
}

impl Activation {
    /// What a gate with this activation applies to its other input, if anything.
    pub fn of_up(self) -> Option<Self> {
        if let Self::ClampedSwish { limit, offset, .. } = self {
            Some(Self::Clamped { limit, offset })
        } else if let Self::CappedSwish { up_limit, .. } = self {
            Some(Self::Capped { limit: up_limit })
        } else {
            None
        }
    }

    /// Its limit, its slope, and the offset or the limit of a gate's other input, if it has constants.
    pub fn constants(self) -> Option<[f32; 3]> {
        match self {
            Self::ClampedSwish { limit, slope, offset } => Some([limit, slope, offset]),
            Self::Clamped { limit, offset } => Some([limit, 1.0, offset]),
            Self::CappedSwish { limit, up_limit } => Some([limit, 1.0, up_limit]),
            Self::Capped { limit } => Some([limit, 1.0, limit]),
            Self::Silu | Self::Relu2 | Self::Sigmoid | Self::Gelu | Self::GeluTanh | Self::Tanh => None,
        }
    }
}

/// For [`Activation::Gelu`]: with `t = 2 / (2 + z)`, `erfc(z)` is `t * exp(series(t) - z²)` to seven digits for any
/// positive `z`. It is the Chebyshev fit of Numerical Recipes, in order of rising powers.
pub const ERFC_SERIES: [f32; 10] = [
    -1.265_512_2,
    1.000_023_7,
    0.374_091_95,
    0.096_784_18,
    -0.186_288_06,
    0.278_868_08,
    -1.135_204,
    1.488_515_9,
    -0.822_152_26,
    0.170_872_77,
];
/// [`Activation::GeluTanh`] is `x * sigmoid(x * series(x²))`.
pub const GELU_TANH_SERIES: [f32; 2] = [1.595_769_2, 0.071_354_814];

/// An arithmetic operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `b` if it is less than `a`, and otherwise `a`. So a NaN in `a` stays.
    Min,
    /// `b` if it is greater than `a`, and otherwise `a`.
    Max,
}

/// How a sequence's rows become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// The mean of them all.
    Mean,
    /// That of its first token.
    First,
    /// That of its last token.
    Last,
    /// The largest in each column, or NaN if there is one.
    Max,
    /// Their sum over the root of their count.
    RootMean,
    /// Their mean, in which each counts as often as its number in the sequence, from one.
    WeightedMean,
}

impl Pooling {
    /// Each of them.
    pub const ALL: [Self; 6] = [Self::Mean, Self::First, Self::Last, Self::Max, Self::RootMean, Self::WeightedMean];
}

/// Reorders the columns of each row, multiplies them by signs, and then multiplies each run of `block` by Sylvester's
/// Hadamard matrix over the root of `block`. That matrix has -1 where its row and its column share an odd number of bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BasisChange {
    /// A vector with the column of the input for each of the output's, of which there may be more. Its elements are `F32`, as
    /// all constants are.
    pub order: Option<Value>,
    /// A vector.
    pub signs: Option<Value>,
    /// One that [`crate::Basis::suits`] the rows.
    pub block: usize,
}

/// An op that has no fallback.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant's text describes its fields")]
pub enum BasicOp {
    /// Looks up `tokens` (`U32`) in `table`, following [`FROM_SAMPLED`] into `sampled` (`U32`, whose rows are those
    /// of an earlier step). An id past the table gives zeros.
    Embed { table: Weight, tokens: Value, sampled: Value, out: Value },
    /// Copies the rows of `x` that `indices` (`U32`) names. They may be those of an earlier step, which had more.
    Gather { x: Value, indices: Value, out: Value },
    /// Cuts each row of `x` into `heads` equal parts, and keeps `out.width / heads` columns of each from `start` on.
    Slice { x: Value, heads: usize, start: usize, out: Value },
    /// Cuts each row of `a` and of `b` into `heads` equal parts, and puts each part of `b` after that of `a`.
    Join { a: Value, b: Value, heads: usize, out: Value },
    /// Each element (`U32`) is the index of its column. It has the rows of `like`, whose numbers do not matter.
    Iota { like: Value, out: Value },
    /// Puts the rows of `x` in the basis that a matrix expects.
    ChangeBasis { x: Value, change: BasisChange, out: Value },
    /// The row of `replacements` where that of `flags` (`U32`) is not zero, and otherwise the row of `x`.
    Replace { x: Value, flags: Value, replacements: Value, out: Value },
    /// One row for each of `spans`, which are as in [`Batch`]. It leaves out as many of the span's first tokens as
    /// `skipped` (`U32`) says, which is never all.
    Pool { pooling: Pooling, x: Value, spans: Value, skipped: Value, out: Value },
    /// Elementwise. `b` has the rows of `a`, or is a vector that is repeated for each. If it is narrower, each of its
    /// elements serves one of as many equal parts of the row.
    Binary { operator: Operator, a: Value, b: Value, out: Value },
    /// Elementwise.
    Activate { activation: Activation, x: Value, out: Value },
    /// Rounds to nearest, from any float type to any other.
    Cast { x: Value, out: Value },
    /// `1 / sqrt(x + eps)`, elementwise.
    InverseRoot { x: Value, eps: f32, out: Value },
    /// The mean of each of `out.width` equal parts of a row.
    RowMean { x: Value, out: Value },
    /// The softmax of each of the `heads` equal parts of a row, which should be short.
    Softmax { x: Value, heads: usize, out: Value },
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
    /// Adds to each part of `x` the bias of the expert that `chosen` names for it. `biases` is a vector of all of them.
    AddExpertBias { x: Value, biases: Value, chosen: Value, out: Value },
    /// See [`ExpertGroups`].
    KeepGroups { x: Value, groups: ExpertGroups, out: Value },
    /// See [`Routing`].
    Route(Routing),
    /// The sum of the equal `parts` of each row of `x`, each multiplied by its element of `shares`. That may have several sets of
    /// so many, whose sums lie side by side. Either input may be a vector, which serves every row.
    WeightedSum { x: Value, shares: Value, parts: usize, out: Value },
    /// For each of `positions` (`U32`), the cosines and then the sines of `position * frequencies`, with that
    /// product rounded to `F32` as models were trained. Each is multiplied by `magnitude`.
    ///
    /// A position may have several axes. `frequencies` is then laid out as `[axis][pair]`, and on all axes but one
    /// either a pair's frequency or the position is zero.
    Rotations { positions: Value, frequencies: Value, magnitude: f32, out: Value },
    /// `1 + growth * ln(1 + floor(position / period))` for each of `positions` (`U32`). If it `is_smooth`, the logarithm is that of
    /// `max(1, (position + 1) / period)`.
    PositionScales { positions: Value, growth: f32, period: usize, is_smooth: bool, out: Value },
    /// Rotates the first `n = rotations.width` elements of each head of `x`, pairing `i` with `i + n / 2`, and copies
    /// the rest.
    Rope { x: Value, rotations: Value, head_dim: usize, out: Value },
    /// Writes each token's heads to its slot of `store`.
    Append { x: Value, store: Store, batch: Batch },
    /// See [`Select`].
    Select(Select),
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
}
