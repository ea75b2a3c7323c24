//! The ops. Every back end has the basic ones; each fused one has a fallback written in them.
//!
//! Values are `F32` and an output shares no memory with an input of its op, unless a field says otherwise.

use std::fmt;

use crate::{FusedOp, InputPrecision, Layout, NormInput, NormKind, NormVjp, Value, Weight};

/// Set in a step's token id to say that the other bits are a row of the previous step's sampled tokens.
pub const FROM_SAMPLED: u32 = 1 << 31;

/// The gate's nonlinearity in a feed-forward block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// `max(x, 0)²`.
    Relu2,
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

/// `x / sqrt(mean(x²) + eps) * weight`, along each row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// A vector as wide as `x`.
    pub weight: Value,
    /// Keeps a row of zeros finite.
    pub eps: f32,
}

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
    /// Shaped like `q`.
    pub out: Value,
}

impl Attention {
    /// Query heads.
    pub fn heads(&self) -> usize {
        self.q.width / self.cache.head_dim
    }
}

/// A step's keys and values on their way into the cache: `k` is rotated, and `v` is not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Incoming {
    /// Keys, head after head.
    pub k: Value,
    /// Values, head after head.
    pub v: Value,
    /// The output of [`Op::Rotations`], as wide as a head.
    pub rotations: Value,
}

/// One of the products that share a [`Linear`]'s input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    /// The matrix, with its own scale.
    pub weight: Weight,
    /// A vector added to the scaled product.
    pub bias: Option<Value>,
}

/// What a [`Linear`] does with its products.
#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    /// Stores each segment's in its own value.
    Store(Vec<Value>),
    /// Stores `activation(first) * second`. There are two segments of one shape.
    Gate {
        /// Applied to the first segment.
        activation: Activation,
        /// The result.
        out: Value,
    },
    /// Stores `residual + product`. There is one segment.
    Residual {
        /// The stream that the product joins.
        residual: Value,
        /// The result.
        out: Value,
    },
}

/// Products of one input with up to [`Linear::MAX_SEGMENTS`] matrices, and the ops merged around them.
/// Over ternary weights this is `bitlinear_matmul`.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    /// The input, of any float type.
    pub x: Value,
    /// Applied to the input first.
    pub norm: Option<Norm>,
    /// Applied after the norm.
    pub precision: InputPrecision,
    /// The products. Their matrices are all ternary, or all dense of one type.
    pub segments: Vec<Segment>,
    /// What becomes of them.
    pub finish: Finish,
}

impl Linear {
    /// Enough for queries, keys and values.
    pub const MAX_SEGMENTS: usize = 3;

    /// The layout that the segments share, apart from their scales.
    pub fn layout(&self) -> Layout {
        self.segments[0].weight.layout
    }

    /// The values written.
    pub fn outputs(&self) -> &[Value] {
        match &self.finish {
            Finish::Store(outs) => outs,
            Finish::Gate { out, .. } | Finish::Residual { out, .. } => std::slice::from_ref(out),
        }
    }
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
    /// `x` is of any float type.
    RmsNorm { x: Value, norm: Norm, out: Value },
    /// With `s = 127 / max(max|x|, 1e-5)` for each row, `codes` (`I8`) are `x * s` rounded with ties to even, and
    /// `steps` (one in each row) is `1 / s`. `x` is of any float type. Both `s` and `x * s` are computed in `F32`.
    /// Codes cannot hold a NaN, so a row that has one gets a NaN step.
    Quantize { x: Value, codes: Value, steps: Value },
    /// `x` (of any float type, or `I8`) times the transpose of `weight`, scale included.
    MatMul { x: Value, weight: Weight, out: Value },
    /// For each of `positions` (`U32`), the cosines and then the sines of `position * frequencies`, with that
    /// product rounded to `F32` as models were trained.
    Rotations { positions: Value, frequencies: Value, out: Value },
    /// Rotates each head of `x`, pairing element `i` with `i + head_dim / 2`. A head is as wide as `rotations`.
    Rope { x: Value, rotations: Value, out: Value },
    /// Writes each token's heads to its slot of `store`, which is half of a [`Cache`]. Saturates at ±65,504.
    Append { x: Value, store: Value, head_dim: usize, batch: Batch },
    /// Attention with no demands on the shape.
    PlainAttention(Attention),
    /// The index (`U32`) of each row's first largest element, or [`crate::NO_TOKEN`].
    ArgMax { x: Value, out: Value },
    /// `(logit - largest) / temperature` for the tokens that `settings` ([`crate::SamplingRow`]) keeps, and minus
    /// infinity for the rest. A greedy row is copied. Any other row that would give [`crate::NO_TOKEN`] is all NaN.
    Filter { logits: Value, settings: Value, out: Value },
    /// Adds [`crate::SamplingRow::gumbel`] to each element of the rows that are not greedy.
    AddGumbel { x: Value, settings: Value, out: Value },
    /// The log-softmax of each row at its entry of `targets` (`U32`, within the row).
    LogProb { logits: Value, targets: Value, out: Value },

    /// Fused: see [`Linear`].
    Linear(Linear),
    /// Fused: `activation(gate) * up`.
    Gate { activation: Activation, gate: Value, up: Value, out: Value },
    /// Fused: `sum = a + b`, and `out` is its norm.
    AddRmsNorm { a: Value, b: Value, norm: Norm, sum: Value, out: Value },
    /// Fused: rotates `q` into `out`, and appends `incoming` to `cache`.
    RopeAppend { q: Value, incoming: Incoming, cache: Cache, batch: Batch, out: Value },
    /// Fused: tiled for prefill, and split along the context for decode. With `incoming`, which is only proposed for
    /// one token, it first does the work of [`Op::RopeAppend`].
    Attention { attention: Attention, incoming: Option<Incoming> },
    /// Fused: [`Op::Filter`], [`Op::AddGumbel`] and [`Op::ArgMax`].
    Sample { logits: Value, settings: Value, out: Value },
    /// Fused: the normalized rows, times the weight, plus the vector `bias`. All are of any float type.
    Normalize { input: NormInput, bias: Option<Value>, out: Value },
    /// Fused: see [`NormVjp`].
    NormVjp(NormVjp),
}

impl Op {
    /// The name under which `plan` and `verify` list it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Gather { .. } => "gather",
            Self::Binary { operator: Operator::Add, .. } => "add",
            Self::Binary { operator: Operator::Sub, .. } => "sub",
            Self::Binary { operator: Operator::Mul, .. } => "mul",
            Self::Activate { .. } => "activate",
            Self::Cast { .. } => "cast",
            Self::InverseRoot { .. } => "inverse_root",
            Self::RowMean { .. } => "row_mean",
            Self::ColumnSum { .. } => "column_sum",
            Self::RmsNorm { .. } => "rms_norm",
            Self::Quantize { .. } => "quantize",
            Self::MatMul { .. } => "matmul",
            Self::Rotations { .. } => "rotations",
            Self::Rope { .. } => "rope",
            Self::Append { .. } => "append",
            Self::PlainAttention(_) => "plain_attention",
            Self::ArgMax { .. } => "argmax",
            Self::Filter { .. } => "filter",
            Self::AddGumbel { .. } => "add_gumbel",
            Self::LogProb { .. } => "log_prob",
            Self::Linear(linear) => match linear.layout() {
                Layout::Ternary(_) => "bitlinear_matmul",
                Layout::Dense(_) => "linear",
            },
            Self::Gate { .. } => "gate",
            Self::AddRmsNorm { .. } => "add_rms_norm",
            Self::RopeAppend { .. } => "rope_append",
            Self::Attention { .. } => "attention",
            Self::Sample { .. } => "sample",
            Self::Normalize { input, .. } => match input.kind {
                NormKind::Layer => "layer_norm",
                NormKind::Rms => "rms_norm",
            },
            Self::NormVjp(vjp) => match vjp.input.kind {
                NormKind::Layer => "layer_norm_vjp",
                NormKind::Rms => "rms_norm_vjp",
            },
        }
    }

    /// Which fused op this is, or `None` for a basic one.
    pub fn fused(&self) -> Option<FusedOp> {
        match self {
            Self::Linear(linear) => Some(match linear.layout() {
                Layout::Ternary(_) => FusedOp::Bitlinear,
                Layout::Dense(_) => FusedOp::Linear,
            }),
            Self::Gate { .. } => Some(FusedOp::Gate),
            Self::AddRmsNorm { .. } => Some(FusedOp::AddRmsNorm),
            Self::RopeAppend { .. } => Some(FusedOp::RopeAppend),
            Self::Attention { .. } => Some(FusedOp::Attention),
            Self::Sample { .. } => Some(FusedOp::Sample),
            Self::Normalize { input, .. } => Some(match input.kind {
                NormKind::Layer => FusedOp::LayerNorm,
                NormKind::Rms => FusedOp::RmsNorm,
            }),
            Self::NormVjp(vjp) => Some(match vjp.input.kind {
                NormKind::Layer => FusedOp::LayerNormVjp,
                NormKind::Rms => FusedOp::RmsNormVjp,
            }),
            Self::Embed { .. }
            | Self::Gather { .. }
            | Self::Binary { .. }
            | Self::Activate { .. }
            | Self::Cast { .. }
            | Self::InverseRoot { .. }
            | Self::RowMean { .. }
            | Self::ColumnSum { .. }
            | Self::RmsNorm { .. }
            | Self::Quantize { .. }
            | Self::MatMul { .. }
            | Self::Rotations { .. }
            | Self::Rope { .. }
            | Self::Append { .. }
            | Self::PlainAttention(_)
            | Self::ArgMax { .. }
            | Self::Filter { .. }
            | Self::AddGumbel { .. }
            | Self::LogProb { .. } => None,
        }
    }
}

impl fmt::Display for Op {
    /// Such as `bitlinear_matmul+norm+gate f32[2560] -> f32[6912]`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if let Self::Linear(linear) = self {
            f.write_str(if linear.norm.is_some() { "+norm" } else { "" })?;
            f.write_str(match linear.finish {
                Finish::Store(_) => "",
                Finish::Gate { .. } => "+gate",
                Finish::Residual { .. } => "+residual",
            })?;
        }
        if let Self::Attention { incoming: Some(_), .. } = self {
            f.write_str("+rope_append")?;
        }
        let operands = self.operands();
        write!(f, " {}[{}]", operands.reads[0].dtype, operands.reads[0].width)?;
        if let Some(weight) = operands.weights.first() {
            write!(f, " x {}", weight.layout)?;
        }
        f.write_str(" ->")?;
        operands.writes.iter().try_for_each(|out| write!(f, " {}[{}]", out.dtype, out.width))
    }
}
