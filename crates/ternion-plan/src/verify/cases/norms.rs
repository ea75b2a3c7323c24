//! Cases for the norms that take any float types, their gradients, and the reductions that their fallbacks use.

use super::PAST_GRID;
use crate::DType::{BF16, F16, F32};
use crate::verify::case::{Case, CaseBuilder};
use crate::{BasicOp, DType, FusedOp, NormInput, NormKind, NormVjp, Rows};

const KINDS: [NormKind; 2] = [NormKind::Layer, NormKind::Rms];

/// Rows and widths: from rows that share a warp to those that no kernel can hold in registers.
const SHAPES: [(usize, usize); 9] =
    [(0, 16), (1, 1), (1, 2560), (5, 37), (300, 100), (19, 768), (7, 8192), (3, 20_011), (PAST_GRID, 3)];

/// The types of a norm's operands, of which the parameters may be absent.
#[derive(Clone, Copy, Debug)]
struct Types {
    x: DType,
    grad: DType,
    weight: Option<DType>,
    bias: Option<DType>,
}

impl Types {
    fn all(dtype: DType) -> Self {
        Self { x: dtype, grad: dtype, weight: Some(dtype), bias: Some(dtype) }
    }
}

/// Where the gradient of `x` goes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Buffer {
    Fresh,
    Reused,
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (index, shape) in SHAPES.into_iter().enumerate() {
        cases.extend(reductions(shape, DType::FLOATS[index % 3]));
        for (turn, kind) in KINDS.into_iter().enumerate() {
            let types = Types::all(DType::FLOATS[(index + turn) % 3]);
            cases.extend([
                forward(kind, shape, types),
                vjp(kind, shape, types, [Buffer::Fresh, Buffer::Reused][index % 2]),
            ]);
        }
    }
    for (dtype, shape) in DType::FLOATS.into_iter().flat_map(|dtype| [(dtype, (70, 515)), (dtype, (PAST_GRID, 3))]) {
        let all = Types::all(dtype);
        for types in [all, Types { weight: None, ..all }] {
            cases.extend([Buffer::Fresh, Buffer::Reused].map(|buffer| vjp(NormKind::Layer, shape, types, buffer)));
        }
    }
    let mixed = [
        Types { x: F16, grad: F16, weight: Some(F32), bias: Some(BF16) },
        Types { x: BF16, grad: F32, weight: Some(F16), bias: None },
        Types { x: F32, grad: BF16, weight: None, bias: Some(F16) },
        Types { x: F32, grad: F32, weight: None, bias: None },
    ];
    for (types, kind) in mixed.into_iter().flat_map(|types| KINDS.map(|kind| (types, kind))) {
        cases.extend([forward(kind, (9, 132), types), vjp(kind, (9, 132), types, Buffer::Fresh)]);
    }
    cases.extend([vjp(NormKind::Layer, (3, 20_011), Types::all(F32), Buffer::Fresh), far_from_zero()]);
    cases
}

pub fn quick() -> Vec<Case> {
    let shape = (3, 77);
    let types = Types::all(F32);
    let bare = Types { weight: None, bias: None, ..types };
    let gradients = |kind, types| vjp(kind, shape, types, Buffer::Reused);
    let norms = KINDS.map(|kind| [forward(kind, shape, types), gradients(kind, bare), gradients(kind, types)]);
    reductions(shape, F32).into_iter().chain(norms.into_iter().flatten()).collect()
}

pub fn large() -> Vec<Case> {
    let shape = ((1 << 24) + 5, 3);
    let gradients = DType::FLOATS.map(|dtype| vjp(NormKind::Layer, shape, Types::all(dtype), Buffer::Reused));
    gradients.into_iter().chain([forward(NormKind::Layer, shape, Types::all(F32))]).collect()
}

fn draft(label: String, (rows, width): (usize, usize)) -> CaseBuilder {
    let mut d = CaseBuilder::new(format!("{label}, width {width}"), rows);
    d.terms = 1.0;
    d
}

/// Rows whose means are well away from zero, with an `eps` large enough that leaving it out would show.
fn norm_input(d: &mut CaseBuilder, kind: NormKind, width: usize, types: Types) -> NormInput {
    let numbers: Vec<f64> = d.random.numbers(d.sizes.tokens * width, 2.0).iter().map(|x| x + 0.7).collect();
    let x = d.given(Rows::Tokens, width, types.x, &numbers);
    NormInput { kind, x, weight: types.weight.map(|dtype| d.typed_vector(width, dtype)), eps: 0.05 }
}

fn forward(kind: NormKind, shape: (usize, usize), types: Types) -> Case {
    let mut d = draft(format!("{types:?}"), shape);
    let width = shape.1;
    let input = norm_input(&mut d, kind, width, types);
    let bias = types.bias.map(|dtype| d.typed_vector(width, dtype));
    let out = d.typed_output(Rows::Tokens, width, types.x);
    d.finish(FusedOp::Normalize { input, bias, out })
}

fn vjp(kind: NormKind, shape: (usize, usize), types: Types, buffer: Buffer) -> Case {
    let mut d = draft(format!("{types:?}, {buffer:?}"), shape);
    let width = shape.1;
    let input = norm_input(&mut d, kind, width, types);
    let grad = d.input(width, types.grad, 1.0);
    let dx = if buffer == Buffer::Reused { grad } else { d.typed_output(Rows::Tokens, width, types.x) };
    let [dweight, dbias] = [types.weight, types.bias].map(|dtype| Some(d.typed_output(Rows::One, width, dtype?)));
    d.finish(FusedOp::NormVjp(NormVjp { input, grad, dx, dweight, dbias }))
}

/// The mean is exact in `F32` and the mean square is not, so a variance taken as their difference is far off.
fn far_from_zero() -> Case {
    const WIDTH: usize = 256;
    let mut d = draft("a mean of 4,096".into(), (4, WIDTH));
    let numbers: Vec<f64> = (0..4 * WIDTH).map(|_| 4096.0 + d.random.below(17) as f64 / 4.0).collect();
    let x = d.given(Rows::Tokens, WIDTH, F32, &numbers);
    let out = d.output(WIDTH);
    let input = NormInput { kind: NormKind::Layer, x, weight: None, eps: 1e-5 };
    d.finish(FusedOp::Normalize { input, bias: None, out })
}

fn reductions(shape: (usize, usize), sum_type: DType) -> [Case; 3] {
    let width = shape.1;
    let mut d = draft(F32.to_string(), shape);
    let x = d.input(width, F32, 3.0);
    let out = d.output(1);
    let mean = d.finish(BasicOp::RowMean { x, out });

    let mut d = draft(sum_type.to_string(), shape);
    let x = d.input(width, F32, 3.0);
    let out = d.typed_output(Rows::One, width, sum_type);
    let sum = d.finish(BasicOp::ColumnSum { x, out });

    let mut d = draft(F32.to_string(), shape);
    let squares: Vec<f64> = d.random.numbers(shape.0 * width, 3.0).iter().map(|x| x * x).collect();
    let x = d.given(Rows::Tokens, width, F32, &squares);
    let out = d.output(width);
    [mean, sum, d.finish(BasicOp::InverseRoot { x, eps: 0.05, out })]
}
