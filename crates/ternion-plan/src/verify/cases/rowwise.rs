//! Cases for the ops that treat each row alone: lookups, arithmetic, norms and rotations.

use super::{PAST_GRID, affine_layouts, special_layouts};
use crate::verify::case::{Case, Draft};
use crate::{Activation, DType, FROM_SAMPLED, Layout, NO_TOKEN, Op, Operator, Rows, TernaryScale};

/// Rows and widths.
const SHAPES: [(usize, usize); 6] = [(0, 16), (1, 1), (1, 2560), (5, 37), (19, 4099), (PAST_GRID, 3)];

/// Rows, heads, and the elements of each.
const HEADS: [(usize, usize, usize); 5] = [(0, 2, 8), (1, 20, 128), (7, 3, 6), (40, 2, 80), (PAST_GRID, 1, 4)];

pub fn cases() -> Vec<Case> {
    let layouts = affine_layouts().map(|layout| (layout, 384)).chain(special_layouts().map(|layout| (layout, 512)));
    let affine = layouts.map(|(layout, width)| embed(Draft::new(format!("{layout:?}"), 7), width, layout));
    of_shapes(&SHAPES, &HEADS).into_iter().chain(affine).collect()
}

pub fn quick() -> Vec<Case> {
    of_shapes(&[(3, 77)], &[(3, 2, 64)])
}

fn of_shapes(shapes: &[(usize, usize)], heads: &[(usize, usize, usize)]) -> Vec<Case> {
    let mut cases = vec![quantize_edges()];
    for &(rows, width) in shapes {
        let draft = |label: &str| Draft::new(format!("{label}width {width}"), rows);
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
        for activation in [Activation::Silu, Activation::Relu2, Activation::Sigmoid] {
            // Far enough out that exp overflows.
            let limit = if width > 4096 { 120.0 } else { 6.0 };
            let mut d = draft(&format!("{activation:?}, "));
            let (x, out) = (d.input(width, DType::F32, limit), d.output(width));
            cases.push(d.finish(Op::Activate { activation, x, out }));
            let mut d = draft(&format!("{activation:?}, "));
            let (gate, up, out) = (d.input(width, DType::F32, limit), d.input(width, DType::F32, 3.0), d.output(width));
            cases.push(d.finish(Op::Gate { activation, gate, up, out }));
        }
        for dtype in DType::FLOATS {
            let mut d = draft(&format!("{dtype}, "));
            let (x, norm, out) = (d.input(width, dtype, 3.0), d.norm(width), d.output(width));
            cases.push(d.finish(Op::RmsNorm { x, norm, out }));
            let mut d = draft(&format!("{dtype}, "));
            let (x, steps) = (d.input(width, dtype, 50.0), d.output(1));
            let codes = d.typed_output(Rows::Tokens, width, DType::I8);
            cases.push(d.finish(Op::Quantize { x, codes, steps }));
            for (from, to) in
                [(dtype, DType::F32), (DType::F32, dtype)].into_iter().skip(usize::from(dtype == DType::F32))
            {
                let mut d = draft(&format!("{from} to {to}, "));
                let (x, out) = (d.input(width, from, 3.0), d.typed_output(Rows::Tokens, width, to));
                cases.push(d.finish(Op::Cast { x, out }));
            }
        }
        let mut d = draft("");
        let (a, b, norm) = (d.input(width, DType::F32, 3.0), d.input(width, DType::F32, 1.0), d.norm(width));
        let (sum, out) = (d.output(width), d.output(width));
        cases.push(d.finish(Op::AddRmsNorm { a, b, norm, sum, out }));
    }
    for &(rows, heads, head_dim) in heads {
        let draft = || Draft::new(format!("{heads} heads of {head_dim}"), rows);
        cases.push(rotations(draft(), head_dim));
        for rotated in [head_dim, head_dim.div_ceil(8) * 2] {
            let mut d = Draft::new(format!("{rotated} of {heads} heads of {head_dim}"), rows);
            let (x, rotations) = (d.input(heads * head_dim, DType::F32, 3.0), d.input(rotated, DType::F32, 1.0));
            let out = d.output(x.width);
            cases.push(d.finish(Op::Rope { x, rotations, head_dim, out }));
        }
        let mut d = draft();
        let (x, norm, out) = (d.input(heads * head_dim, DType::F32, 3.0), d.norm(head_dim), d.output(heads * head_dim));
        cases.push(d.finish(Op::RmsNorm { x, norm, out }));
    }
    cases
}

fn embed(mut d: Draft, width: usize, layout: Layout) -> Case {
    const VOCABULARY: usize = 43;
    // The earlier step's rows, which outnumber this step's outputs.
    let earlier = [41, NO_TOKEN as usize, 7];
    d.sizes.outputs = earlier.len();
    let mut token = |row: usize| match row % 5 {
        1..=3 => FROM_SAMPLED as usize + row % 5 - 1,
        _ => d.random.below(VOCABULARY),
    };
    let tokens: Vec<usize> = (0..d.sizes.tokens).map(&mut token).collect();
    let (tokens, sampled) = (d.indices(Rows::Tokens, 1, &tokens), d.indices(Rows::Outputs, 1, &earlier));
    let (table, out) = (d.matrix(VOCABULARY, width, layout).scaled(1.5), d.output(width));
    d.finish(Op::Embed { table, tokens, sampled, out })
}

fn gather(mut d: Draft, width: usize) -> Case {
    let mut picked = d.random.permutation(d.sizes.tokens);
    picked.truncate(d.sizes.tokens - d.sizes.tokens.min(4) / 2);
    d.sizes.outputs = picked.len();
    let (x, indices) = (d.input(width, DType::F32, 3.0), d.indices(Rows::Outputs, 1, &picked));
    let out = d.typed_output(Rows::Outputs, width, DType::F32);
    d.finish(Op::Gather { x, indices, out })
}

fn binary(mut d: Draft, operator: Operator, width: usize, (b_rows, b_width): (Rows, usize)) -> Case {
    let a = d.input(width, DType::F32, 3.0);
    let b = if b_rows == Rows::One { d.vector(b_width) } else { d.input(b_width, DType::F32, 3.0) };
    let out = d.output(width);
    d.finish(Op::Binary { operator, a, b, out })
}

fn quantize_edges() -> Case {
    let mut d = Draft::new("ties, zeros and a row below the floor", 3);
    let rows = [[127.0, 0.5, 1.5, -2.5, -126.5], [0.0; 5], [1e-6, -2e-6, 0.0, 4e-6, 0.0]];
    d.known = Some([[127.0, 0.0, 2.0, -2.0, -126.0], [0.0; 5], [13.0, -25.0, 0.0, 51.0, 0.0]].concat());
    let x = d.given(Rows::Tokens, 5, DType::F32, &rows.concat());
    let (codes, steps) = (d.typed_output(Rows::Tokens, 5, DType::I8), d.output(1));
    d.finish(Op::Quantize { x, codes, steps })
}

fn rotations(mut d: Draft, head_dim: usize) -> Case {
    // Far positions show a sine that does not reduce its argument properly.
    let positions: Vec<usize> = (0..d.sizes.tokens).map(|_| d.random.below(200_000)).collect();
    let frequencies: Vec<f64> = (0..head_dim / 2).map(|i| 5e5f64.powf(-2.0 * i as f64 / head_dim as f64)).collect();
    let positions = d.indices(Rows::Tokens, 1, &positions);
    let (frequencies, out) = (d.given(Rows::One, head_dim / 2, DType::F32, &frequencies), d.output(head_dim));
    d.finish(Op::Rotations { positions, frequencies, magnitude: 1.25, out })
}
