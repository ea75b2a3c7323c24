//! Cases for the ops that treat each row alone: lookups, arithmetic, norms and rotations.

use super::{FP8_LAYOUTS, NARROW_LAYOUTS, PAST_GRID, affine_layouts, special_layouts};
use crate::Activation::{Capped, CappedSwish, Clamped, ClampedSwish, Gelu, GeluTanh, Relu2, Sigmoid, Silu, Tanh};
use crate::verify::case::{Case, CaseBuilder};
use crate::{
    BasicOp, BasisChange, DType, FROM_SAMPLED, FusedOp, Layout, NO_TOKEN, Operator, Pooling, Rows, TernaryScale,
};

/// Rows and widths.
const SHAPES: [(usize, usize); 6] = [(0, 16), (1, 1), (1, 2560), (5, 37), (19, 4099), (PAST_GRID, 3)];

/// Rows, heads, and the elements of each.
const HEADS: [(usize, usize, usize); 5] = [(0, 2, 8), (1, 20, 128), (7, 3, 6), (40, 2, 80), (PAST_GRID, 1, 4)];

/// Rows, their width, and that of a block.
const BASES: [(usize, usize, usize); 8] = [
    (0, 8, 4),
    (5, 1101, 1),
    (3, 1100, 4),
    (2, 96, 32),
    (7, 384, 128),
    (1, 5120, 1024),
    (2, 4096, 4096),
    (PAST_GRID, 2, 2),
];

pub fn cases() -> Vec<Case> {
    let layouts = affine_layouts().map(|layout| (layout, 384)).chain(special_layouts().map(|layout| (layout, 512)));
    let layouts = layouts.chain(NARROW_LAYOUTS.map(|layout| (layout, 96)));
    let layouts = layouts.chain(FP8_LAYOUTS[..2].iter().map(|&layout| (layout, 300)));
    let coded = layouts.map(|(layout, width)| embed(CaseBuilder::new(format!("{layout:?}"), 7), width, layout));
    let bases = BASES.into_iter().flat_map(change_basis);
    of_shapes(&SHAPES, &HEADS).into_iter().chain(coded).chain(bases).collect()
}

pub fn quick() -> Vec<Case> {
    of_shapes(&[(3, 77)], &[(3, 2, 64)]).into_iter().chain(change_basis((3, 1536, 512)).pop()).collect()
}

fn of_shapes(shapes: &[(usize, usize)], heads: &[(usize, usize, usize)]) -> Vec<Case> {
    let mut cases = vec![quantize_edges()];
    for &(rows, width) in shapes {
        let draft = |label: &str| CaseBuilder::new(format!("{label}width {width}"), rows);
        let ternary = Layout::Ternary(TernaryScale { value: 4.0, inverted: true });
        for layout in DType::FLOATS.map(Layout::Dense).into_iter().chain([ternary]) {
            cases.push(embed(draft(&format!("{layout}, ")), width, layout));
        }
        cases.push(gather(draft(""), width));
        for operator in [Operator::Add, Operator::Sub, Operator::Mul] {
            cases.push(binary(draft(""), operator, width, (Rows::Tokens, width)));
            cases.push(binary(draft("a vector, "), operator, width, (Rows::One, width)));
            cases.push(binary(draft("a column, "), operator, width, (Rows::Tokens, 1)));
        }
        for operator in [Operator::Min, Operator::Max] {
            cases.push(binary(draft("a constant, "), operator, width, (Rows::One, 1)));
        }
        cases.push(replace(draft(""), width));
        let clamped = [ClampedSwish { limit: 3.5, slope: 1.702, offset: 1.0 }, Clamped { limit: 3.5, offset: 0.25 }];
        let capped = [CappedSwish { limit: 2.0, up_limit: 1.5 }, Capped { limit: 2.5 }];
        for activation in [Silu, Relu2, Sigmoid, Gelu, GeluTanh, Tanh].into_iter().chain(clamped).chain(capped) {
            // Far enough out that exp overflows.
            let limit = if width > 4096 { 120.0 } else { 6.0 };
            let mut d = draft(&format!("{activation:?}, "));
            let x = d.input(width, DType::F32, limit);
            let out = d.output(width);
            cases.push(d.finish(BasicOp::Activate { activation, x, out }));
            let mut d = draft(&format!("{activation:?}, "));
            let gate = d.input(width, DType::F32, limit);
            let up = d.input(width, DType::F32, 3.0);
            let out = d.output(width);
            cases.push(d.finish(FusedOp::Gate { activation, gate, up, out }));
        }
        for dtype in DType::FLOATS {
            let mut d = draft(&format!("{dtype}, "));
            let x = d.input(width, dtype, 3.0);
            let norm = d.norm(width);
            let out = d.output(width);
            cases.push(d.finish(BasicOp::RmsNorm { x, norm, out }));
            let mut d = draft(&format!("{dtype}, "));
            let x = d.input(width, dtype, 50.0);
            let steps = d.output(1);
            let codes = d.typed_output(Rows::Tokens, width, DType::I8);
            cases.push(d.finish(BasicOp::Quantize { x, codes, steps }));
            for (from, to) in
                [(dtype, DType::F32), (DType::F32, dtype)].into_iter().skip(usize::from(dtype == DType::F32))
            {
                let mut d = draft(&format!("{from} to {to}, "));
                let x = d.input(width, from, 3.0);
                let out = d.typed_output(Rows::Tokens, width, to);
                cases.push(d.finish(BasicOp::Cast { x, out }));
            }
        }
        let mut d = draft("");
        let a = d.input(width, DType::F32, 3.0);
        let b = d.input(width, DType::F32, 1.0);
        let norm = d.norm(width);
        let sum = d.output(width);
        let out = d.output(width);
        cases.push(d.finish(FusedOp::AddRmsNorm { a, b, norm, sum, out }));
        cases.extend([norm_add(draft(""), width, false), norm_add(draft("scaled, "), width, true)]);
    }
    for &(rows, heads, head_dim) in heads {
        let draft = || CaseBuilder::new(format!("{heads} heads of {head_dim}"), rows);
        cases.extend([1, 3].map(|axes| rotations(draft(), head_dim, axes)));
        cases.extend([false, true].map(|is_smooth| position_scales(draft(), 1000 * head_dim, is_smooth)));
        cases.extend(
            [Rows::Tokens, Rows::One].map(|rows| binary(draft(), Operator::Mul, heads * head_dim, (rows, heads))),
        );
        cases.extend(by_heads(draft, heads, head_dim));
        cases.extend(slice_and_join(draft, heads, head_dim));
        cases.extend(Pooling::ALL.map(|it| pool(draft(), it, heads * head_dim)));
        for rotated in [head_dim, head_dim.div_ceil(8) * 2] {
            let mut d = CaseBuilder::new(format!("{rotated} of {heads} heads of {head_dim}"), rows);
            let x = d.input(heads * head_dim, DType::F32, 3.0);
            let rotations = d.input(rotated, DType::F32, 1.0);
            let out = d.output(x.width);
            cases.push(d.finish(BasicOp::Rope { x, rotations, head_dim, out }));
        }
        let mut d = draft();
        let x = d.input(heads * head_dim, DType::F32, 3.0);
        let norm = d.norm(head_dim);
        let out = d.output(heads * head_dim);
        cases.push(d.finish(BasicOp::RmsNorm { x, norm, out }));
    }
    cases
}

fn embed(mut d: CaseBuilder, width: usize, layout: Layout) -> Case {
    const VOCABULARY: usize = 43;
    // The earlier step's rows, which outnumber this step's outputs.
    let earlier = [41, NO_TOKEN as usize, 7];
    d.sizes.outputs = earlier.len();
    let mut token = |row: usize| match row % 5 {
        1..=3 => FROM_SAMPLED as usize + row % 5 - 1,
        _ => d.random.below(VOCABULARY),
    };
    let tokens: Vec<usize> = (0..d.sizes.tokens).map(&mut token).collect();
    let tokens = d.indices(Rows::Tokens, 1, &tokens);
    let sampled = d.indices(Rows::Outputs, 1, &earlier);
    let table = d.matrix(VOCABULARY, width, layout).scaled(1.5);
    let out = d.output(width);
    d.finish(BasicOp::Embed { table, tokens, sampled, out })
}

fn gather(mut d: CaseBuilder, width: usize) -> Case {
    let mut picked = d.random.permutation(d.sizes.tokens);
    picked.truncate(d.sizes.tokens - d.sizes.tokens.min(4) / 2);
    d.sizes.outputs = picked.len();
    let x = d.input(width, DType::F32, 3.0);
    let indices = d.indices(Rows::Outputs, 1, &picked);
    let out = d.typed_output(Rows::Outputs, width, DType::F32);
    d.finish(BasicOp::Gather { x, indices, out })
}

fn binary(mut d: CaseBuilder, operator: Operator, width: usize, (b_rows, b_width): (Rows, usize)) -> Case {
    let a = d.input(width, DType::F32, 3.0);
    let b = if b_rows == Rows::One { d.vector(b_width) } else { d.input(b_width, DType::F32, 3.0) };
    let out = d.output(width);
    d.finish(BasicOp::Binary { operator, a, b, out })
}

fn quantize_edges() -> Case {
    let mut d = CaseBuilder::new("ties, zeros and a row below the floor", 3);
    let rows = [[127.0, 0.5, 1.5, -2.5, -126.5], [0.0; 5], [1e-6, -2e-6, 0.0, 4e-6, 0.0]];
    d.known = Some([[127.0, 0.0, 2.0, -2.0, -126.0], [0.0; 5], [13.0, -25.0, 0.0, 51.0, 0.0]].concat());
    let x = d.given(Rows::Tokens, 5, DType::F32, &rows.concat());
    let codes = d.typed_output(Rows::Tokens, 5, DType::I8);
    let steps = d.output(1);
    d.finish(BasicOp::Quantize { x, codes, steps })
}

fn replace(mut d: CaseBuilder, width: usize) -> Case {
    let flags = Vec::from_iter((0..d.sizes.tokens).map(|row| row % 3));
    let flags = d.indices(Rows::Tokens, 1, &flags);
    let [x, replacements] = [(); 2].map(|()| d.input(width, DType::F32, 3.0));
    let out = d.output(width);
    d.finish(BasicOp::Replace { x, flags, replacements, out })
}

/// Bare, with signs, with an order too, and with one that widens the rows.
fn change_basis((rows, width, block): (usize, usize, usize)) -> Vec<Case> {
    let of_form = |(form, label): (usize, &str)| {
        let mut d = CaseBuilder::new(format!("{label}width {width} in blocks of {block}"), rows);
        let x = d.input(if form > 2 { width.div_ceil(3) } else { width }, DType::F32, 3.0);
        let signs = (form > 0).then(|| d.vector(width));
        let order = Vec::from_iter(d.random.permutation(width).into_iter().map(|col| (col % x.width) as f64));
        let order = (form > 1).then(|| d.given(Rows::One, width, DType::F32, &order));
        let out = d.output(width);
        d.finish(BasicOp::ChangeBasis { x, change: BasisChange { order, signs, block }, out })
    };
    ["", "signed, ", "reordered, ", "widened, "].into_iter().enumerate().map(of_form).collect()
}

fn slice_and_join(draft: impl Fn() -> CaseBuilder, heads: usize, head_dim: usize) -> [Case; 2] {
    let mut d = draft();
    let x = d.input(heads * head_dim, DType::F32, 3.0);
    let out = d.output(heads * (head_dim / 2));
    let slice = d.finish(BasicOp::Slice { x, heads, start: 1, out });

    let mut d = draft();
    let [a, b] = [head_dim, 3].map(|each| d.input(heads * each, DType::F32, 3.0));
    let out = d.output(a.width + b.width);
    [slice, d.finish(BasicOp::Join { a, b, heads, out })]
}

/// Means, softmaxes, and weighted sums with a set of shares for each head, of which either input may be a vector.
fn by_heads(draft: impl Fn() -> CaseBuilder, heads: usize, head_dim: usize) -> Vec<Case> {
    let mut d = draft();
    d.terms = 1.0;
    let (x, out) = (d.input(heads * head_dim, DType::F32, 3.0), d.output(heads));
    let mut cases = vec![d.finish(BasicOp::RowMean { x, out })];

    let mut d = draft();
    // Far enough out that exp overflows.
    let (x, out) = (d.input(heads * head_dim, DType::F32, 100.0), d.output(heads * head_dim));
    cases.push(d.finish(BasicOp::Softmax { x, heads, out }));

    for vector in [None, Some(0), Some(1)] {
        let (mut d, parts) = (draft(), 5);
        d.terms = 1.0;
        let [x, shares] = [(0, head_dim), (1, heads)].map(|(which, each)| match vector == Some(which) {
            true => d.vector(parts * each),
            false => d.input(parts * each, DType::F32, 2.0),
        });
        let out = d.output(heads * head_dim);
        cases.push(d.finish(BasicOp::WeightedSum { x, shares, parts, out }));
    }
    cases
}

/// Over sequences of 1, 2, 3 tokens and so on.
fn pool(mut d: CaseBuilder, pooling: Pooling, width: usize) -> Case {
    let mut spans = Vec::new();
    let mut first = 0;
    while first < d.sizes.tokens {
        let count = (spans.len() + 1).min(d.sizes.tokens - first);
        spans.push([first, count]);
        first += count;
    }
    d.sizes.sequences = spans.len();
    d.sizes.outputs = spans.len();
    d.terms = 1.0;
    let x = d.input(width, DType::F32, 3.0);
    let skipped = Vec::from_iter(spans.iter().map(|[first, count]| first % count));
    let skipped = d.indices(Rows::Sequences, 1, &skipped);
    let spans = d.indices(Rows::Sequences, 2, spans.as_flattened());
    let out = d.typed_output(Rows::Outputs, width, DType::F32);
    d.finish(BasicOp::Pool { pooling, x, spans, skipped, out })
}

/// The pairs take the axes in turn.
fn rotations(mut d: CaseBuilder, head_dim: usize, axes: usize) -> Case {
    let pairs = head_dim / 2;
    // Far positions show a sine that does not reduce its argument properly.
    let positions: Vec<usize> = (0..d.sizes.tokens * axes).map(|_| d.random.below(200_000)).collect();
    let frequency = |axis, pair| if pair % axes == axis { 5e5f64.powf(-(pair as f64) / pairs as f64) } else { 0.0 };
    let frequencies: Vec<f64> = (0..axes * pairs).map(|at| frequency(at / pairs, at % pairs)).collect();
    let positions = d.indices(Rows::Tokens, axes, &positions);
    let frequencies = d.given(Rows::One, axes * pairs, DType::F32, &frequencies);
    let out = d.output(head_dim);
    d.finish(BasicOp::Rotations { positions, frequencies, magnitude: 1.25, out })
}

fn norm_add(mut d: CaseBuilder, width: usize, is_scaled: bool) -> Case {
    d.terms = 1.0;
    let x = d.input(width, DType::F32, 30.0);
    let residual = d.input(width, DType::F32, 1.0);
    let norm = d.norm(width);
    let scale = is_scaled.then(|| d.vector(1));
    let out = d.output(width);
    d.finish(FusedOp::NormAdd { x, norm, residual, scale, out })
}

/// The positions lie on both sides of the period's multiples.
fn position_scales(mut d: CaseBuilder, period: usize, is_smooth: bool) -> Case {
    let positions = Vec::from_iter((0..d.sizes.tokens).map(|token| (token % 100 / 2 + 1) * period - token % 2));
    let positions = d.indices(Rows::Tokens, 1, &positions);
    let out = d.output(1);
    d.finish(BasicOp::PositionScales { positions, growth: 0.1, period, is_smooth, out })
}
