//! Launches for the ops with a thread for each element.

use ternion_gpu_common::packing;
use ternion_plan::{Activation, FROM_SAMPLED, Operator, Pooling, Value, Weight};

use super::{with_activation, with_weights};
use crate::launch::{Arg, Argument, Launch, args};
use crate::source::{Source, kernel_file};

pub fn embed(table: Weight, tokens: Value, sampled: Value, out: Value) -> Launch {
    let source = with_weights(table, Source::new(&[kernel_file!("embed.cu")]));
    let row_bytes = packing::row_bytes(table.layout, table.cols);
    let operands = args![table: Arg::Weight(table), tokens, sampled];
    let rest = args![vocabulary: table.rows, row_bytes, scale: table.multiplier()];
    launch(source.define("FROM_SAMPLED", format!("{FROM_SAMPLED}u")), "embed", operands, out, rest)
}

pub fn iota(out: Value) -> Launch {
    launch(arithmetic(None), "iota", args![], out, args![])
}

pub fn gather(x: Value, indices: Value, out: Value) -> Launch {
    launch(arithmetic(None), "gather", args![x, indices], out, args![])
}

pub fn binary(operator: Operator, a: Value, b: Value, out: Value) -> Launch {
    // As `elementwise.cu` numbers them.
    let op: usize = match operator {
        Operator::Add => 0,
        Operator::Sub => 1,
        Operator::Mul => 2,
        Operator::Min => 3,
        Operator::Max => 4,
    };
    launch(
        arithmetic(None),
        "binary",
        args![a, b],
        out,
        args![b_row_stride: b.row_stride(), b_run: a.width / b.width, op],
    )
}

/// With `up`, this is the gate.
pub fn activate(activation: Activation, x: Value, up: Option<Value>, out: Value) -> Launch {
    launch(arithmetic(Some(activation)), "activation", args![x, up], out, args![])
}

pub fn cast(x: Value, out: Value) -> Launch {
    let source = Source::new(&[kernel_file!("cast.cu")]).define("INPUT", x.dtype).define("OUTPUT", out.dtype);
    launch(source, "cast", args![x], out, args![])
}

pub fn inverse_root(x: Value, eps: f32, out: Value) -> Launch {
    launch(arithmetic(None), "inverse_root", args![x], out, args![eps])
}

pub fn rotations(positions: Value, frequencies: Value, magnitude: f32, out: Value) -> Launch {
    launch(arithmetic(None), "rotations", args![positions, frequencies], out, args![axes: positions.width, magnitude])
}

pub fn position_scales(positions: Value, growth: f32, period: usize, is_smooth: bool, out: Value) -> Launch {
    launch(arithmetic(None), "position_scales", args![positions], out, args![growth, period, is_smooth])
}

pub fn softmax(x: Value, heads: usize, out: Value) -> Launch {
    launch(arithmetic(None), "softmax", args![x], out, args![head_dim: x.width / heads])
}

pub fn weighted_sums(x: Value, shares: Value, parts: usize, out: Value) -> Launch {
    let sets = shares.width / parts;
    let sets_each = (1..=4).rev().find(|&each| sets.is_multiple_of(each)).unwrap_or(1);
    let source =
        Source::new(&[kernel_file!("weighted_sums.cu")]).define("PARTS", parts).define("COLS", x.width / parts);
    let source = source.define("SETS", sets).define("SETS_EACH", sets_each);
    let args =
        args![x, shares, out, rows: Arg::RowsOf(out), x_stride: x.row_stride(), shares_stride: shares.row_stride()];
    Launch::per_element(source, "weighted_sums", Value { width: out.width / sets_each, ..out }, args)
}

pub fn slice(x: Value, heads: usize, start: usize, out: Value) -> Launch {
    launch(reshaping(), "slice", args![x], out, args![head_dim: x.width / heads, start, kept: out.width / heads])
}

pub fn join(a: Value, b: Value, heads: usize, out: Value) -> Launch {
    launch(reshaping(), "join", args![a, b], out, args![a_dim: a.width / heads, b_dim: b.width / heads])
}

pub fn replace(x: Value, flags: Value, replacements: Value, out: Value) -> Launch {
    launch(reshaping(), "replace", args![x, flags, replacements], out, args![])
}

pub fn pool(pooling: Pooling, x: Value, [spans, skipped]: [Value; 2], out: Value) -> Launch {
    // As `reshaping.cu` numbers them.
    let pooling: usize = match pooling {
        Pooling::Mean => 0,
        Pooling::First => 1,
        Pooling::Last => 2,
        Pooling::Max => 3,
        Pooling::RootMean => 4,
        Pooling::WeightedMean => 5,
    };
    launch(reshaping(), "pool", args![x, spans, skipped], out, args![pooling])
}

fn arithmetic(activation: Option<Activation>) -> Source {
    with_activation(Source::new(&[kernel_file!("elementwise.cu")]), activation)
}

fn reshaping() -> Source {
    Source::new(&[kernel_file!("reshaping.cu")])
}

/// Each of these kernels takes its inputs, then the output and its shape, and then the `rest`.
fn launch(source: Source, entry: &'static str, inputs: Vec<Argument>, out: Value, rest: Vec<Argument>) -> Launch {
    let output = args![out, rows: Arg::RowsOf(out), width: out.width];
    Launch::per_element(source, entry, out, [inputs, output, rest].concat())
}
