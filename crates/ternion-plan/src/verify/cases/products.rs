//! Cases for products with one matrix, or with several that share an input.

use super::inputs::{codes, exact_input, normed_input};
use super::{FOUR_BITS, FP8_LAYOUTS, NARROW_LAYOUTS, PAST_GRID, affine_layouts, special_layouts};
use crate::verify::case::{Case, CaseBuilder, tolerance};
use crate::{
    Activation, BasicOp, DType, Epilogue, FusedOp, InputPrecision, Layout, Linear, Norm, Op, Rows, Segment,
    TernaryScale, Value,
};

const MULTIPLYING: Layout = Layout::Ternary(TernaryScale { value: 0.03, inverted: false });
const DIVIDING: Layout = Layout::Ternary(TernaryScale { value: 23.0, inverted: true });

/// Rows, inputs and outputs: empty, ragged in every way, wider than a kernel keeps on chip, and tall.
const SHAPES: [(usize, usize, usize); 12] = [
    (0, 64, 8),
    (1, 5, 7),
    (1, 2560, 328),
    (1, 20_011, 21),
    (1, 16, 270_000),
    (3, 777, 130),
    (8, 6912, 36),
    (9, 131, 67),
    (37, 1280, 200),
    (131, 577, 259),
    (60, 353, 1101),
    (PAST_GRID, 12, 9),
];

/// What is merged around the products.
#[derive(Clone, Copy, Debug)]
enum Merged {
    Nothing,
    Norm,
    NormAndFourSegments,
    /// Queries, and keys and values of this width.
    NormAndKeys(usize),
    NormAndGate(Activation),
    NormAndActivation(Activation),
    NormAndResidual,
    Residual,
}

pub fn cases() -> Vec<Case> {
    let dense = DType::FLOATS.map(|dtype| (Layout::Dense(dtype), InputPrecision::Float));
    let ternary =
        [(MULTIPLYING, InputPrecision::Int8), (DIVIDING, InputPrecision::Int8), (DIVIDING, InputPrecision::Float)];
    let mut cases: Vec<Case> = DType::FLOATS.into_iter().map(known_bitlinear).collect();
    cases.extend([1, 4, 40].map(largest_sums));
    for (kind, (layout, precision)) in dense.into_iter().chain(ternary).enumerate() {
        for (index, shape) in SHAPES.into_iter().enumerate() {
            // Every kind of weight meets every input type in every row class.
            let dtype = DType::FLOATS[(kind + index) % 3];
            cases.push(linear(shape, dtype, layout, precision, Merged::Nothing));
            cases.push(matmul(shape, if precision == InputPrecision::Int8 { DType::I8 } else { dtype }, layout));
        }
        cases.push(linear((5, 96, 40), DType::FLOATS[(kind + 1) % 3], layout, precision, Merged::Nothing));
        cases.push(matmul((2, 70, 19), DType::I8, layout));
        cases.extend([1, 3, 20].map(|rows| not_a_number(rows, layout, precision)));
        cases.extend([1, 3, 20].map(|rows| not_a_number_in_norm(rows, layout, precision)));
        for shape in [(1, 1100, 150), (6, 300, 45), (70, 520, 141)] {
            let gate = Merged::NormAndGate(if kind % 2 == 0 { Activation::Silu } else { Activation::Relu2 });
            for merged in [Merged::NormAndFourSegments, gate, Merged::NormAndResidual, Merged::Residual] {
                cases.push(linear(shape, DType::F32, layout, precision, merged));
            }
        }
    }
    cases.extend(affine_cases().into_iter().chain(fp8_cases()).chain(few_rows()).chain(many_tiles()));
    for (layout, rows) in
        [Layout::Dense(DType::BF16), FP8_LAYOUTS[0]].into_iter().flat_map(|it| [5, 40, 300].map(|n| (it, n)))
    {
        let float = InputPrecision::Float;
        cases
            .push(linear((rows, 384, 75), DType::F32, layout, float, Merged::NormAndGate(Activation::Silu)).narrowed());
        cases.push(linear((rows, 384, 75), DType::BF16, layout, float, Merged::Residual));
    }
    // A GPU takes a router's tokens in pairs.
    for layout in [FOUR_BITS, Layout::Dense(DType::BF16)] {
        cases.extend(
            [33, 64].map(|rows| linear((rows, 2048, 128), DType::F32, layout, InputPrecision::Float, Merged::Norm)),
        );
    }
    let half = (Layout::Dense(DType::F16), InputPrecision::Float);
    for (layout, precision) in [half, (FOUR_BITS, InputPrecision::Float), (DIVIDING, InputPrecision::Int8)] {
        let merged = Merged::NormAndActivation(Activation::GeluTanh);
        cases.extend([1, 5, 70].map(|rows| linear((rows, 320, 75), DType::F32, layout, precision, merged)));
    }
    cases
}

fn affine_cases() -> Vec<Case> {
    let of = |shape, dtype, layout, merged| linear(shape, dtype, layout, InputPrecision::Float, merged);
    let mut cases = Vec::new();
    for (index, layout) in affine_layouts().enumerate() {
        let shapes = [(1, 1152, 70), (5, 384, 37), (21, 640, 131)];
        cases.extend(shapes.map(|shape| of(shape, DType::FLOATS[index % 3], layout, Merged::Nothing)));
    }
    for layout in special_layouts() {
        // The CPU has a kernel for each of these few token counts.
        let shapes = [(1, 1280, 70), (2, 256, 17), (3, 512, 33), (5, 512, 37), (21, 768, 131), (70, 256, 19)];
        cases.extend(shapes.map(|shape| of(shape, DType::F32, layout, Merged::Nothing)));
        cases
            .extend([1, 20].map(|rows| of((rows, 512, 45), DType::F32, layout, Merged::NormAndGate(Activation::Silu))));
        cases.push(not_a_number(3, layout, InputPrecision::Float));
    }
    for layout in NARROW_LAYOUTS {
        let shapes = [(1, 32, 17), (1, 1120, 70), (5, 352, 37), (70, 288, 19)];
        cases.extend(shapes.map(|shape| of(shape, DType::F32, layout, Merged::Nothing)));
    }
    let layouts = [FOUR_BITS, affine_layouts().nth(6).expect("there are more")];
    // The second has groups of 32, so its rows can end anywhere within a kernel's step.
    for (index, (rows, cols, outs)) in SHAPES.into_iter().chain([(1, 120_000, 5)]).enumerate() {
        let (layout, multiple) = [(layouts[0], 64), (layouts[1], 32)][index % 2];
        let shape = (rows, cols.next_multiple_of(multiple), outs);
        cases.extend([of(shape, DType::F32, layout, Merged::Nothing), matmul(shape, DType::F32, layout)]);
    }
    for (shape, layout) in [(1, 1088, 150), (6, 320, 45), (70, 576, 141)].into_iter().zip(layouts.into_iter().cycle()) {
        let gate = Merged::NormAndGate(Activation::Silu);
        let merges = [Merged::NormAndFourSegments, gate, Merged::NormAndResidual, Merged::Residual];
        cases.extend(merges.map(|merged| of(shape, DType::F32, layout, merged)));
        cases.extend([not_a_number, not_a_number_in_norm].map(|case| case(shape.0, layouts[1], InputPrecision::Float)));
    }
    cases
}

fn fp8_cases() -> Vec<Case> {
    let float = InputPrecision::Float;
    let mut cases = Vec::new();
    for (kind, layout) in FP8_LAYOUTS.into_iter().enumerate() {
        for (index, shape) in SHAPES.into_iter().enumerate().filter(|(index, _)| kind < 2 || index % 3 == kind - 1) {
            let dtype = DType::FLOATS[(kind + index) % 3];
            cases.push(linear(shape, dtype, layout, float, Merged::Nothing));
        }
        let gate = Merged::NormAndGate(Activation::Silu);
        for shape in [(1, 1100, 150), (6, 300, 45), (70, 520, 141)] {
            let merges = [Merged::NormAndFourSegments, gate, Merged::Residual];
            cases.extend(merges.map(|merged| linear(shape, DType::F32, layout, float, merged)));
            cases.extend([not_a_number(shape.0, layout, float), not_a_number_in_codes(shape.0, layout)]);
        }
    }
    cases
}

/// Each tile of a few tokens, with rows that a GPU takes several at a time, in parts, or over several blocks.
fn few_rows() -> Vec<Case> {
    let special = special_layouts().step_by(2);
    let float = [FOUR_BITS, Layout::Dense(DType::BF16), FP8_LAYOUTS[2], FP8_LAYOUTS[3]].into_iter().chain(special);
    let kinds = float.map(|layout| (layout, InputPrecision::Float)).chain([(DIVIDING, InputPrecision::Int8)]);
    let merges = [Merged::NormAndGate(Activation::Silu), Merged::Residual, Merged::NormAndKeys(9)];
    let shapes = [(2, 9472, 21), (4, 4352, 35), (7, 9472, 13), (2, 256, 4300), (8, 256, 2200)];
    let of_kind = |(kind, (layout, precision))| {
        let merges = merges.into_iter().cycle().skip(kind);
        shapes.into_iter().zip(merges).map(move |(shape, merged)| linear(shape, DType::F32, layout, precision, merged))
    };
    kinds.enumerate().flat_map(of_kind).collect()
}

/// Steps on either side of each size at which a GPU changes its tiles, with columns enough for blocks to share one.
fn many_tiles() -> Vec<Case> {
    let float = [FOUR_BITS, Layout::Dense(DType::BF16), FP8_LAYOUTS[0], FP8_LAYOUTS[1], FP8_LAYOUTS[3]];
    let kinds =
        float.map(|layout| (layout, InputPrecision::Float)).into_iter().chain([(DIVIDING, InputPrecision::Int8)]);
    let merges = [Merged::NormAndGate(Activation::Silu), Merged::Residual, Merged::NormAndKeys(40)];
    let shapes = [(16, 4224, 70), (31, 2176, 150), (64, 2304, 77), (120, 2176, 33), (290, 1152, 45), (1100, 384, 70)];
    let of_kind = |(kind, (layout, precision))| {
        let merges = merges.into_iter().cycle().skip(kind);
        shapes.into_iter().zip(merges).map(move |(shape, merged)| linear(shape, DType::F32, layout, precision, merged))
    };
    kinds.enumerate().flat_map(of_kind).collect()
}

pub fn quick() -> Vec<Case> {
    let dense = [DType::F16, DType::BF16].map(|dtype| (Layout::Dense(dtype), InputPrecision::Float, DType::F32));
    let packed = [(DIVIDING, InputPrecision::Int8, DType::I8), (FOUR_BITS, InputPrecision::Float, DType::F32)];
    let mut cases = Vec::new();
    for (layout, precision, basic_input) in dense.into_iter().chain(packed) {
        for shape in [1, 3, 20].map(|rows| (rows, 192, 40)) {
            cases.push(linear(shape, DType::F32, layout, precision, Merged::NormAndGate(Activation::Relu2)));
            cases.push(matmul(shape, basic_input, layout));
        }
        // Enough rows for a GPU's largest tile.
        cases.push(linear((100, 128, 8), DType::F32, layout, precision, Merged::Nothing));
    }
    for (layout, rows) in special_layouts().zip([3, 20, 1].into_iter().cycle()) {
        cases.push(linear((rows, 256, 24), DType::F32, layout, InputPrecision::Float, Merged::Nothing));
    }
    for (layout, rows) in FP8_LAYOUTS.into_iter().flat_map(|layout| [(layout, 1), (layout, 20)]) {
        cases.push(linear((rows, 200, 24), DType::F32, layout, InputPrecision::Float, Merged::Nothing));
    }
    let rest = [
        ((3, 200, 40), DIVIDING),
        ((20, 200, 40), DIVIDING),
        ((20, 200, 40), Layout::Dense(DType::F32)),
        ((1, 600, 24), FP8_LAYOUTS[0]),
    ];
    cases.extend(rest.map(|(shape, layout)| linear(shape, DType::F32, layout, InputPrecision::Float, Merged::Nothing)));
    // A GPU holds the first two of these inputs a part at a time.
    let wide = [((1, 120_000, 2), FOUR_BITS), ((6, 4224, 5), FOUR_BITS), ((6, 192, 40), Layout::Dense(DType::BF16))];
    cases.extend(wide.map(|(shape, layout)| linear(shape, DType::F32, layout, InputPrecision::Float, Merged::Norm)));
    cases
}

/// The products of BitNet 2B, Llama 1B, Llama 8B and Qwen3-30B-A3B, for one token, a few, a batch and prefill.
pub fn at_model_shapes() -> Vec<Case> {
    let float = InputPrecision::Float;
    let silu = Activation::Silu;
    // The widths are those of the stream, the queries, the keys and the feed-forward block.
    let models = [
        (MULTIPLYING, InputPrecision::Int8, Activation::Relu2, Merged::NormAndResidual, [2560, 2560, 640, 6912]),
        (Layout::Dense(DType::BF16), float, silu, Merged::Residual, [2048, 2048, 512, 8192]),
        (FOUR_BITS, float, silu, Merged::Residual, [4096, 4096, 1024, 14_336]),
        (FOUR_BITS, float, silu, Merged::Residual, [2048, 4096, 512, 0]),
        (FP8_LAYOUTS[0], float, silu, Merged::Residual, [4096, 4096, 1024, 14_336]),
        (FP8_LAYOUTS[1], float, silu, Merged::Residual, [2048, 4096, 512, 0]),
    ];
    let mut cases = Vec::new();
    for (layout, precision, activation, closing, [stream, queries, keys, inner]) in models {
        let attention = [(stream, queries, Merged::NormAndKeys(keys)), (queries, stream, closing)];
        let feed_forward = [(stream, inner, Merged::NormAndGate(activation)), (inner, stream, closing)];
        for (cols, outs, merged) in attention.into_iter().chain(feed_forward.into_iter().filter(|_| inner > 0)) {
            cases.extend(
                [1, 2, 3, 7, 32, 130].map(|rows| linear((rows, cols, outs), DType::F32, layout, precision, merged)),
            );
        }
    }
    // With more tokens, a head has the kernels that the queries have.
    let bf16 = Layout::Dense(DType::BF16);
    let heads = [(bf16, 2560, 128_256), (bf16, 2048, 128_256), (FOUR_BITS, 4096, 128_256), (FOUR_BITS, 2048, 151_936)];
    cases.extend(heads.map(|(layout, cols, outs)| linear((1, cols, outs), DType::F32, layout, float, Merged::Norm)));
    cases
}

fn plain(d: &mut CaseBuilder, x: Value, segment: Segment, precision: InputPrecision) -> Op {
    let epilogue = Epilogue::Store(vec![d.output(segment.weight.rows)]);
    FusedOp::Linear(Linear::new(x, precision, vec![segment], epilogue)).into()
}

fn known_bitlinear(dtype: DType) -> Case {
    let mut d = CaseBuilder::new(format!("the known case, {dtype}"), 1);
    d.known = Some(vec![-4.0, -4.0, 8.0, 6.0]);
    d.tolerance = 0.0;
    let x = d.given(Rows::Tokens, 4, dtype, &[1.0, 2.0, 3.0, 4.0]);
    let layout = Layout::Ternary(TernaryScale { value: 2.0, inverted: false });
    let weight = d.packed(4, 4, layout, vec![134, 137, 100, 97]);
    let op = plain(&mut d, x, Segment { weight, bias: None }, InputPrecision::Float);
    d.finish(op)
}

/// Every code is ±127 and every weight of a row is alike, so a narrow accumulator overflows. The sums are exact.
fn largest_sums(rows: usize) -> Case {
    const COLS: usize = 8192;
    let mut d = CaseBuilder::new("the largest integer sums", rows);
    d.tolerance = 0.0;
    let numbers: Vec<f64> = (0..rows).flat_map(|row| [if row % 2 == 0 { 127.0 } else { -127.0 }; COLS]).collect();
    let x = d.given(Rows::Tokens, COLS, DType::F32, &numbers);
    let layout = Layout::Ternary(TernaryScale { value: 1.0, inverted: false });
    let bytes = [0b10_10_10_10, 0b00_00_00_00, 0b11_11_11_11, 0b11_10_01_00].map(|byte| [byte; COLS]).concat();
    let weight = d.packed(16, COLS, layout, bytes);
    let op = plain(&mut d, x, Segment { weight, bias: None }, InputPrecision::Int8);
    d.finish(op)
}

/// A NaN must reach every output of its token and of no other, or damaged weights would pass for an answer.
fn not_a_number(rows: usize, layout: Layout, precision: InputPrecision) -> Case {
    let mut d = CaseBuilder::new(format!("a NaN as {precision:?} by {layout:?}"), rows);
    d.allow_rounding_of(layout);
    let cols = if special_layouts().any(|special| special == layout) { 256 } else { 96 };
    let mut numbers: Vec<f64> = (0..rows).flat_map(|_| codes(&mut d, cols, layout)).collect();
    numbers[rows / 2 * cols + 41] = f64::NAN;
    let x = d.given(Rows::Tokens, cols, DType::F32, &numbers);
    let segments = (0..2).map(|_| Segment { weight: d.matrix(40, cols, layout), bias: None }).collect();
    let epilogue = Epilogue::Gate { activation: Activation::Relu2, out: d.output(40) };
    d.finish(FusedOp::Linear(Linear::new(x, precision, segments, epilogue)))
}

/// A NaN in the norm's weight must reach every output.
fn not_a_number_in_norm(rows: usize, layout: Layout, precision: InputPrecision) -> Case {
    let mut d = CaseBuilder::new(format!("a NaN in the norm, as {precision:?} by {layout:?}"), rows);
    let mut weights = d.random.numbers(96, 2.0);
    weights[41] = f64::NAN;
    let norm = Some(Norm { weight: d.given(Rows::One, 96, DType::F32, &weights), eps: 1e-2 });
    let x = d.input(96, DType::F32, 3.0);
    let segment = Segment { weight: d.matrix(40, 96, layout), bias: None };
    let epilogue = Epilogue::Store(vec![d.output(40)]);
    d.finish(FusedOp::Linear(Linear { norm, ..Linear::new(x, precision, vec![segment], epilogue) }))
}

/// A NaN among a row's codes must reach that row's output for every token.
fn not_a_number_in_codes(rows: usize, layout: Layout) -> Case {
    let mut d = CaseBuilder::new(format!("a NaN among {layout:?}"), rows);
    d.allow_rounding_of(layout);
    let x = exact_input(&mut d, 200, DType::F32, layout);
    let scales = DType::F32.encode(&[0.01, 0.02]);
    let mut row = |code: u8| {
        let mut codes = Vec::from_iter((0..200).map(|_| d.random.below(0x7f) as u8));
        codes[150] = code;
        [&codes, &scales[..layout.bytes(1, 200) as usize - 200]].concat()
    };
    let bytes = [0x7e, 0x7f, 0xfe, 0xff].map(&mut row).concat();
    let weight = d.packed(4, 200, layout, bytes);
    // With only two finite outputs, both may be small beside their terms.
    d.terms = 100.0;
    let op = plain(&mut d, x, Segment { weight, bias: None }, InputPrecision::Float);
    d.finish(op)
}

fn matmul((rows, cols, outs): (usize, usize, usize), dtype: DType, layout: Layout) -> Case {
    let mut d = CaseBuilder::new(format!("{dtype} by {layout:?}, {cols} to {outs}"), rows);
    d.allow_rounding_of(layout);
    let x = exact_input(&mut d, cols, dtype, layout);
    let weight = d.matrix(outs, cols, layout);
    let out = d.output(outs);
    d.finish(BasicOp::MatMul { x, weight, out })
}

fn linear(
    shape: (usize, usize, usize),
    dtype: DType,
    layout: Layout,
    precision: InputPrecision,
    merged: Merged,
) -> Case {
    let (rows, cols, outs) = shape;
    let mut d = CaseBuilder::new(format!("{dtype} as {precision:?} by {layout:?}, {cols} to {outs}, {merged:?}"), rows);
    d.allow_rounding_of(layout);
    let (x, norm) = match merged {
        Merged::Nothing | Merged::Residual => (exact_input(&mut d, cols, dtype, layout), None),
        Merged::Norm
        | Merged::NormAndFourSegments
        | Merged::NormAndKeys(_)
        | Merged::NormAndGate(_)
        | Merged::NormAndActivation(_)
        | Merged::NormAndResidual => {
            if layout == Layout::Dense(DType::F16) {
                d.tolerance = tolerance::F16;
            } else if layout == Layout::Dense(DType::BF16) {
                d.tolerance = tolerance::BF16;
            }
            let (x, norm) = normed_input(&mut d, cols, layout);
            (x, Some(norm))
        }
    };
    // Each segment's outputs, and whether it has a bias.
    let (parts, epilogue) = match merged {
        Merged::Nothing | Merged::Norm => (vec![(outs, false)], Epilogue::Store(vec![d.output(outs)])),
        Merged::NormAndFourSegments => {
            let parts = vec![(outs, true), (outs / 3, false), (outs / 2 + 1, true), (3, false)];
            let epilogue = Epilogue::Store(parts.iter().map(|&(width, _)| d.output(width)).collect());
            (parts, epilogue)
        }
        Merged::NormAndKeys(keys) => {
            let widths = [outs, keys, keys];
            (widths.map(|width| (width, false)).to_vec(), Epilogue::Store(widths.map(|width| d.output(width)).to_vec()))
        }
        Merged::NormAndGate(activation) => {
            (vec![(outs, rows != 1), (outs, true)], Epilogue::Gate { activation, out: d.output(outs) })
        }
        Merged::NormAndActivation(activation) => {
            (vec![(outs, true)], Epilogue::Activate { activation, out: d.output(outs) })
        }
        Merged::NormAndResidual | Merged::Residual => {
            let residual = d.input(outs, DType::F32, 3.0);
            (vec![(outs, norm.is_none())], Epilogue::Residual { residual, out: d.output(outs) })
        }
    };
    let mut segments = Vec::new();
    for ((width, biased), factor) in parts.into_iter().zip([1.0, 1.5, 0.6, 0.8]) {
        let layout = match layout {
            Layout::Dense(_) | Layout::Affine(_) | Layout::Fp8(_) => layout,
            Layout::Ternary(scale) => Layout::Ternary(TernaryScale { value: scale.value * factor, ..scale }),
        };
        segments.push(Segment {
            weight: d.matrix(width, cols, layout).scaled(0.3 + factor),
            bias: biased.then(|| d.vector(width)),
        });
    }
    d.finish(FusedOp::Linear(Linear { norm, ..Linear::new(x, precision, segments, epilogue) }))
}
