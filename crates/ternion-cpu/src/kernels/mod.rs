//! The kernels, and the choice of one for each op.
//!
//! No kernel's arithmetic depends on how its tasks fall to threads, so every thread count gives the same bits.

#![allow(clippy::needless_range_loop, reason = "in a tile, the indices name registers once the loops are unrolled")]

mod activation;
mod attention;
mod bandwidth;
mod basis;
mod cache;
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
mod reshaping;
mod rope;
mod row;
mod sampling;
mod selection;

use ternion_plan::{BasicOp, DType, Error, FusedOp, InputPrecision, Op, Result, RowClass};

pub use bandwidth::read_bandwidth;
pub use head::{screened_head, screened_logits};
pub use linear::leads_of_op;

use crate::frame::Frame;
use crate::pool::Pool;
use crate::simd::Simd;
use crate::weights::Weights;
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
    /// See [`ternion_plan::Backend::allow_rounding`].
    pub may_round: bool,
}

/// The kernel's name, without its instruction set.
pub fn name<S: Simd>(s: S, op: &Op, class: RowClass) -> Option<String> {
    Some(match op {
        _ if op.is_by_request() || op.has_parts() => return None,
        Op::Fused(FusedOp::Rowwise(_)) => return None,
        Op::Basic(BasicOp::MatMul { x, weight, .. }) => linear::name(s, *weight, x.dtype == DType::I8, class)?,
        Op::Basic(BasicOp::IndexedMatMul { weight, .. }) => {
            format!("indexed_{}", linear::name(s, *weight, false, class)?)
        }
        Op::Fused(FusedOp::Linear(it)) => {
            linear::name(s, it.segments.first()?.weight, it.precision == InputPrecision::Int8, class)?
        }
        Op::Fused(FusedOp::Moe(it)) => experts::name(s, it, class)?,
        Op::Fused(FusedOp::Attention { attention, .. }) => attention::name(attention, class).to_owned(),
        Op::Fused(FusedOp::Normalize { .. }) => "normalize".to_owned(),
        Op::Fused(FusedOp::NormVjp(_)) => "norm_vjp".to_owned(),
        Op::Basic(_) | Op::Fused(_) => op.name().to_owned(),
    })
}

pub fn run<S: Simd>(cx: Context<'_, S>, op: &Op) -> Result<()> {
    match op {
        Op::Basic(op) => run_basic(cx, op),
        Op::Fused(op) => run_fused(cx, op),
    }
}

fn run_basic<S: Simd>(mut cx: Context<'_, S>, op: &BasicOp) -> Result<()> {
    match *op {
        BasicOp::Embed { table, tokens, sampled, out } => lookup::embed(cx, table, tokens, sampled, out),
        BasicOp::Gather { x, indices, out } => lookup::gather(cx, x, indices, out),
        BasicOp::Slice { x, heads, start, out } => reshaping::slice(cx, x, heads, start, out),
        BasicOp::Join { a, b, heads, out } => reshaping::join(cx, a, b, heads, out),
        BasicOp::ChangeBasis { x, change, out } => basis::change_basis(cx, x, change, out),
        BasicOp::Replace { x, flags, replacements, out } => reshaping::replace(cx, x, flags, replacements, out),
        BasicOp::Pool { pooling, x, spans, skipped, out } => reshaping::pool(cx, pooling, x, [spans, skipped], out),
        BasicOp::Binary { operator, a, b, out } => elementwise::binary(cx, operator, a, b, out),
        BasicOp::Activate { activation, x, out } => elementwise::gate(cx, activation, x, None, out),
        BasicOp::Cast { x, out } => elementwise::cast(cx, x, out),
        BasicOp::InverseRoot { x, eps, out } => elementwise::inverse_root(cx, x, eps, out),
        BasicOp::RowMean { x, out } => reduce::row_mean(cx, x, out),
        BasicOp::Softmax { x, heads, out } => reduce::softmax(cx, x, heads, out),
        BasicOp::ColumnSum { x, out } => reduce::column_sum(cx, x, out),
        BasicOp::RmsNorm { x, norm, out } => norm::rms_norm(cx, x, norm, out),
        BasicOp::Quantize { x, codes, steps } => norm::quantize(cx, x, codes, steps),
        BasicOp::MatMul { x, weight, out } => linear::matmul(cx, x, weight, out),
        BasicOp::Iota { out, .. } => reshaping::iota(cx, out),
        BasicOp::IndexedMatMul { x, weight, chosen, out } => experts::indexed_matmul(cx, x, weight, chosen, out),
        BasicOp::AddExpertBias { x, biases, chosen, out } => experts::add_bias(cx, x, biases, chosen, out),
        BasicOp::KeepGroups { x, groups, out } => experts::keep_groups(cx, x, groups, out),
        BasicOp::Route(routing) => experts::route(&mut cx, routing).map(drop),
        BasicOp::WeightedSum { x, shares, parts, out } => reduce::weighted_sum(cx, x, shares, parts, out),
        BasicOp::Rotations { positions, frequencies, magnitude, out } => {
            rope::rotations(cx, positions, frequencies, magnitude, out)
        }
        BasicOp::Rope { x, rotations, head_dim, out } => rope::rope(cx, x, rotations, head_dim, out),
        BasicOp::Append { x, store, batch } => rope::append(cx, x, store, batch),
        BasicOp::Select(it) => selection::select(cx, it),
        BasicOp::PlainAttention(it) => attention::attend_plainly(cx, it),
        BasicOp::PlainConvolution(it) => recurrent::plain::convolve(cx, it),
        BasicOp::PlainScan(ref it) => recurrent::plain::scan(cx, it),
        BasicOp::Penalize(it) => penalties::penalize(cx, it),
        BasicOp::Mask(it) => mask::mask(cx, it),
        BasicOp::PositionScales { positions, growth, period, is_smooth, out } => {
            rope::position_scales(cx, positions, (growth, period, is_smooth), out)
        }
        BasicOp::ArgMax { x, out } => sampling::argmax(cx, x, out),
        BasicOp::Filter { logits, settings, out } => sampling::filter(cx, logits, settings, out),
        BasicOp::AddGumbel { x, settings, out } => sampling::add_gumbel(cx, x, settings, out),
        BasicOp::LogProb(it) => sampling::log_prob(cx, it),
    }
}

fn run_fused<S: Simd>(cx: Context<'_, S>, op: &FusedOp) -> Result<()> {
    match *op {
        FusedOp::Gate { activation, gate, up, out } => elementwise::gate(cx, activation, gate, Some(up), out),
        FusedOp::Normalize { input, bias, out } => normalize::normalize(cx, input, bias, out),
        FusedOp::NormVjp(vjp) => normalize::norm_vjp(cx, vjp),
        FusedOp::AddRmsNorm { a, b, norm, sum, out } => norm::add_rms_norm(cx, [a, b], norm, sum, out),
        FusedOp::Linear(ref it) => linear::linear(cx, it),
        FusedOp::Moe(ref it) => experts::moe(cx, it),
        FusedOp::RopeAppend { q, incoming, cache, batch, out } => rope::rope_append(cx, q, incoming, cache, batch, out),
        FusedOp::LatentAppend(_) | FusedOp::LatentAttention(_) | FusedOp::Rowwise(_) => {
            Err(Error::Invalid(format!("`{}` runs in its parts", op.name())))
        }
        FusedOp::Attention { attention, incoming } => attention::attend(cx, attention, incoming),
        FusedOp::Convolution { convolution, has_silu } => recurrent::convolve(cx, convolution, has_silu),
        FusedOp::NormAdd { x, norm, residual, scale, out } => norm::norm_add(cx, x, norm, residual, scale, out),
        FusedOp::Sample { logits, settings, out } => sampling::sample(cx, logits, settings, out),
        FusedOp::Scan(ref it) => recurrent::scan(cx, it),
    }
}
