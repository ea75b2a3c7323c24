//! Cases for runs of small ops.

use super::PAST_GRID;
use super::recurrent::stateful;
use crate::verify::case::{Case, CaseBuilder};
use crate::{Activation, BasicOp, Convolution, DType, FusedOp, Operator, Rows, Rowwise, State, Value};

/// Rows, heads, and the elements of each.
type Shape = (usize, usize, usize);

pub fn cases() -> Vec<Case> {
    let shapes = [
        (0, 2, 8),
        (1, 4, 2560),
        (1, 1, 5000),
        (3, 3, 700),
        (1, 24, 128),
        (20, 5, 37),
        (9, 3, 2304),
        (7, 40, 6),
        (PAST_GRID, 2, 2),
    ];
    // A mix of more heads than this is left in parts.
    let mixed = |(rows, heads, head_dim): Shape| (rows, heads.min(7), head_dim);
    let smoothed = [(2304, 4), (1024, 2), (700, 3), (40, 5)].map(|(channels, taps)| smoothing(channels, taps));
    shapes.into_iter().flat_map(|shape| [mixing(mixed(shape)), clipping(shape)]).chain(smoothed).collect()
}

pub fn quick() -> Vec<Case> {
    vec![mixing((3, 3, 200)), clipping((3, 9, 20)), smoothing(600, 3)]
}

/// A case while its ops are being listed.
struct Run {
    d: CaseBuilder,
    ops: Vec<BasicOp>,
}

impl Run {
    fn new(label: &str, (rows, heads, head_dim): Shape) -> Self {
        let mut d = CaseBuilder::new(format!("{label} {heads} heads of {head_dim}"), rows);
        d.terms = 1.0;
        Self { d, ops: Vec::new() }
    }

    fn inner(&mut self, width: usize, op: impl FnOnce(Value) -> BasicOp) -> Value {
        let out = self.d.room(width, DType::F32);
        self.ops.push(op(out));
        out
    }

    fn output(&mut self, width: usize, op: impl FnOnce(Value) -> BasicOp) -> Value {
        let out = self.d.output(width);
        self.ops.push(op(out));
        out
    }

    fn binary(&mut self, operator: Operator, a: Value, b: Value) -> Value {
        self.inner(a.width, |out| BasicOp::Binary { operator, a, b, out })
    }

    fn finish(self, outputs: Vec<Value>) -> Case {
        self.d.finish(FusedOp::Rowwise(Rowwise { ops: self.ops, outputs }))
    }
}

/// A residual add, and a softmax's mix of its normalized heads and one more.
fn mixing(shape @ (_, heads, head_dim): Shape) -> Case {
    let mut run = Run::new("mixing", shape);
    let [a, b, other] = [heads, heads, 1].map(|heads| run.d.input(heads * head_dim, DType::F32, 2.0));
    let (norm, query) = (run.d.norm(head_dim), run.d.vector((heads + 1) * head_dim));
    let sum = run.output(a.width, |out| BasicOp::Binary { operator: Operator::Add, a, b, out });
    let normed = run.inner(a.width, |out| BasicOp::RmsNorm { x: sum, norm, out });
    let x = run.inner(query.width, |out| BasicOp::Join { a: normed, b: other, heads: 1, out });
    let products = run.binary(Operator::Mul, x, query);
    let scores = run.inner(heads + 1, |out| BasicOp::RowMean { x: products, out });
    let shares = run.inner(heads + 1, |out| BasicOp::Softmax { x: scores, heads: 1, out });
    let mix = run.output(head_dim, |out| BasicOp::WeightedSum { x, shares, parts: heads + 1, out });
    run.finish(vec![sum, mix])
}

/// Bounds on the length of each head, a gate, and a cut and a join by heads.
fn clipping(shape @ (_, heads, head_dim): Shape) -> Case {
    let mut run = Run::new("clipping", shape);
    let [x, gate] = [head_dim, 1].map(|each| run.d.input(heads * each, DType::F32, 2.0));
    let [least, most] = [heads, 1].map(|width| run.d.vector(width));
    let squares = run.binary(Operator::Mul, x, x);
    let means = run.inner(heads, |out| BasicOp::RowMean { x: squares, out });
    let means = run.binary(Operator::Max, means, least);
    let gains = run.inner(heads, |out| BasicOp::InverseRoot { x: means, eps: 0.25, out });
    let clipped = run.binary(Operator::Mul, x, gains);
    let clipped = run.binary(Operator::Min, clipped, most);
    let gate = run.output(heads, |out| BasicOp::Activate { activation: Activation::Sigmoid, x: gate, out });
    let shifted = run.binary(Operator::Sub, clipped, gate);
    let rest = run.inner(heads * (head_dim - 1), |out| BasicOp::Slice { x: shifted, heads, start: 1, out });
    let joined = run.output(x.width, |out| BasicOp::Join { a: gate, b: rest, heads, out });
    run.finish(vec![gate, joined])
}

/// Two convolutions of a step's one token, with a norm between them.
fn smoothing(channels: usize, taps: usize) -> Case {
    let (d, state) = stateful(format!("smoothing {channels} channels of {taps} taps"), &[1], (taps - 1) * channels);
    let mut run = Run { d, ops: Vec::new() };
    let numbers = run.d.random.numbers(run.d.sizes.slots * state.store.width, 1.0);
    let other = State { store: run.d.given(Rows::Slots, state.store.width, DType::F32, &numbers), ..state };
    let (x, norm, bias) = (run.d.input(channels, DType::F32, 2.0), run.d.norm(channels), run.d.vector(channels));
    let [first, second] = [(state, None), (other, Some(bias))].map(|(state, bias)| {
        let weights = run.d.vector(taps * channels);
        move |x, out| BasicOp::PlainConvolution(Convolution { x, weights, bias, state, out })
    });
    let x = run.inner(channels, |out| first(x, out));
    let x = run.inner(channels, |out| BasicOp::RmsNorm { x, norm, out });
    let out = run.output(channels, |out| second(x, out));
    run.finish(vec![out])
}
