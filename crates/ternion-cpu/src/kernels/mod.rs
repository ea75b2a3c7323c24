//! The kernels, and the choice of one for each op.
//!
//! No kernel's arithmetic depends on how its tasks fall to threads, so every thread count gives the same bits.

#![allow(clippy::needless_range_loop, reason = "in a tile, the indices name registers once the loops are unrolled")]

mod attention;
mod bandwidth;
mod elementwise;
mod experts;
mod head;
mod linear;
mod lookup;
mod mask;
mod norm;
mod normalize;
mod paging;
mod penalties;
mod recurrent;
mod reduce;
mod rope;
mod row;
mod sampling;

use ternion_plan::{Activation, DType, InputPrecision, Op, Result, RowClass};

pub use bandwidth::read_bandwidth;

use crate::frame::Frame;
use crate::pool::Pool;
use crate::simd::Simd;
use crate::weights::{Screen, Shape, Weights};
use crate::workspace::Workspace;

/// What a kernel runs with.
pub struct Context<'a, S> {
    pub simd: S,
    pub pool: &'a mut Pool,
    /// Scratch that all threads see.
    pub workspace: &'a mut Workspace,
    /// Scratch for indices, which can stay in use while the workspace is lent out.
    pub ledger: &'a mut Workspace,
    pub weights: &'a Weights,
    pub frame: &'a Frame<'a>,
}

/// The kernel's name, without its instruction set.
pub fn name<S: Simd>(s: S, op: &Op, class: RowClass) -> Option<String> {
    Some(match op {
        Op::Linear(it) => linear::name(s, it.segments.first()?.weight, it.precision == InputPrecision::Int8, class)?,
        Op::MatMul { x, weight, .. } => linear::name(s, *weight, x.dtype == DType::I8, class)?,
        Op::IndexedMatMul { weight, .. } => format!("indexed_{}", linear::name(s, *weight, false, class)?),
        Op::Moe(it) => experts::name(s, it, class)?,
        Op::ScreenedHead(it) => Screen::format(Shape::of(it.segment.weight).ok()?).map(|_| op.name().to_owned())?,
        Op::PlainAttention(_) | Op::Attention { .. } => attention::name(class).to_owned(),
        Op::Embed { .. }
        | Op::Gather { .. }
        | Op::Binary { .. }
        | Op::Activate { .. }
        | Op::Cast { .. }
        | Op::InverseRoot { .. }
        | Op::RowMean { .. }
        | Op::ColumnSum { .. }
        | Op::RmsNorm { .. }
        | Op::Quantize { .. }
        | Op::Route(_)
        | Op::WeightedSum { .. }
        | Op::Rotations { .. }
        | Op::Rope { .. }
        | Op::Append { .. }
        | Op::PlainConvolution(_)
        | Op::PlainScan(_)
        | Op::Penalize(_)
        | Op::Mask(_)
        | Op::ArgMax { .. }
        | Op::Filter { .. }
        | Op::AddGumbel { .. }
        | Op::LogProb(_)
        | Op::Gate { .. }
        | Op::AddRmsNorm { .. }
        | Op::RopeAppend { .. }
        | Op::Convolution(_)
        | Op::Scan(_)
        | Op::Sample { .. } => op.name().to_owned(),
        Op::Normalize { .. } => "normalize".to_owned(),
        Op::NormVjp(_) => "norm_vjp".to_owned(),
    })
}

pub fn run<S: Simd>(mut cx: Context<'_, S>, op: &Op) -> Result<()> {
    match *op {
        Op::Embed { table, tokens, sampled, out } => lookup::embed(cx, table, tokens, sampled, out),
        Op::Gather { x, indices, out } => lookup::gather(cx, x, indices, out),
        Op::Binary { operator, a, b, out } => elementwise::binary(cx, operator, a, b, out),
        Op::Activate { activation, x, out } => elementwise::gate(cx, activation, x, None, out),
        Op::Gate { activation, gate, up, out } => elementwise::gate(cx, activation, gate, Some(up), out),
        Op::Cast { x, out } => elementwise::cast(cx, x, out),
        Op::InverseRoot { x, eps, out } => elementwise::inverse_root(cx, x, eps, out),
        Op::RowMean { x, out } => reduce::row_mean(cx, x, out),
        Op::ColumnSum { x, out } => reduce::column_sum(cx, x, out),
        Op::Normalize { input, bias, out } => normalize::normalize(cx, input, bias, out),
        Op::NormVjp(vjp) => normalize::norm_vjp(cx, vjp),
        Op::RmsNorm { x, norm, out } => norm::rms_norm(cx, x, norm, out),
        Op::AddRmsNorm { a, b, norm, sum, out } => norm::add_rms_norm(cx, [a, b], norm, sum, out),
        Op::Quantize { x, codes, steps } => norm::quantize(cx, x, codes, steps),
        Op::MatMul { x, weight, out } => linear::matmul(cx, x, weight, out),
        Op::Linear(ref it) => linear::linear(cx, it),
        Op::IndexedMatMul { x, weight, chosen, out } => experts::indexed_matmul(cx, x, weight, chosen, out),
        Op::Route(routing) => experts::route(&mut cx, routing).map(drop),
        Op::WeightedSum { x, shares, out } => experts::weighted_sum(cx, x, shares, out),
        Op::Moe(ref it) => experts::moe(cx, it),
        Op::Rotations { positions, frequencies, magnitude, out } => {
            rope::rotations(cx, positions, frequencies, magnitude, out)
        }
        Op::Rope { x, rotations, head_dim, out } => rope::rope(cx, x, rotations, head_dim, out),
        Op::Append { x, store, head_dim, batch } => rope::append(cx, x, store, head_dim, batch),
        Op::RopeAppend { q, incoming, cache, batch, out } => rope::rope_append(cx, q, incoming, cache, batch, out),
        Op::PlainAttention(it) => attention::attend(cx, it, None),
        Op::Attention { attention, incoming } => attention::attend(cx, attention, incoming),
        Op::PlainConvolution(it) => recurrent::convolve(cx, it, None),
        Op::Convolution(it) => recurrent::convolve(cx, it, Some(Activation::Silu)),
        Op::PlainScan(ref it) | Op::Scan(ref it) => recurrent::scan(cx, it),
        Op::Penalize(it) => penalties::penalize(cx, it),
        Op::Mask(it) => mask::mask(cx, it),
        Op::ArgMax { x, out } => sampling::argmax(cx, x, out),
        Op::Filter { logits, settings, out } => sampling::filter(cx, logits, settings, out),
        Op::AddGumbel { x, settings, out } => sampling::add_gumbel(cx, x, settings, out),
        Op::ScreenedHead(it) => head::screened_logits(cx, it),
        Op::LogProb(it) => sampling::log_prob(cx, it),
        Op::Sample { logits, settings, out } => sampling::sample(cx, logits, settings, out),
    }
}
