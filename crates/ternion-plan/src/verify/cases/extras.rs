//! Cases for products that have taken over a gating, a change of basis or adapters.

use super::{FOUR_BITS, FP8_LAYOUTS};
use crate::verify::case::{Case, CaseBuilder, tolerance};
use crate::{
    Activation, Adapter, Affine, BasisChange, DType, Epilogue, Extras, FusedOp, Gating, InputPrecision, Layout, Linear,
    Rows, Segment,
};

const TWO_BITS: Layout = Layout::Affine(Affine::plain(2, 128, DType::F16));

/// What a case has.
#[derive(Clone, Copy, Debug, Default)]
struct Recipe {
    /// With the width of a head, if those have a norm.
    gating: Option<(Activation, Option<usize>)>,
    has_norm: bool,
    /// The block, and whether there are signs and an order.
    change: Option<(usize, bool, bool)>,
    /// The type of the adapters, each segment's rank, and the rows of their scales.
    adapters: Option<(DType, [usize; 3], Option<Rows>)>,
    /// Two are a gate, and one has a residual.
    segments: usize,
}

pub fn cases() -> Vec<Case> {
    let layouts = [FOUR_BITS, TWO_BITS, Layout::Dense(DType::F16), FP8_LAYOUTS[2]];
    let one = Recipe { segments: 1, ..Recipe::default() };
    let [by_heads, by_narrow_heads] = [128, 32].map(|width| Some((Activation::Silu, Some(width))));
    let mut cases = Vec::new();
    for (kind, layout) in layouts.into_iter().enumerate() {
        let gatings = [(by_heads, false), (Some((Activation::Sigmoid, None)), false), (by_narrow_heads, true)];
        for (index, (rows, cols)) in [(1, 1152), (1, 9472), (2, 384), (3, 6144), (7, 9472)].into_iter().enumerate() {
            let (gating, has_norm) = gatings[(kind + index) % 3];
            cases.push(case((rows, cols, 37), layout, Recipe { gating, has_norm, ..one }));
        }
        let changes = [
            (5120, Recipe { has_norm: true, change: Some((1024, true, false)), segments: 3, ..one }),
            (17_408, Recipe { change: Some((1024, true, false)), ..one }),
            (6144, Recipe { gating: by_heads, change: Some((1024, true, true)), ..one }),
            (1280, Recipe { has_norm: true, change: Some((256, false, true)), segments: 2, ..one }),
            (8192, Recipe { change: Some((4096, true, false)), ..one }),
        ];
        cases.extend(changes.map(|(cols, recipe)| case((1, cols, 45), layout, recipe)));
        let dtype = DType::FLOATS[kind % 3];
        let adapted = [
            (384, 530, Recipe { has_norm: true, adapters: Some((dtype, [16, 0, 5], None)), segments: 3, ..one }),
            (
                256,
                2300,
                Recipe { has_norm: true, adapters: Some((dtype, [40, 9, 0], Some(Rows::Tokens))), segments: 2, ..one },
            ),
            (4352, 270, Recipe { gating: by_heads, adapters: Some((dtype, [3, 0, 0], Some(Rows::One))), ..one }),
            (128, 9000, Recipe { adapters: Some((dtype, [8, 0, 0], None)), ..one }),
        ];
        cases.extend(adapted.map(|(cols, outs, recipe)| case((1, cols, outs), layout, recipe)));
    }
    cases
}

pub fn quick() -> Vec<Case> {
    let gated = Recipe { gating: Some((Activation::Silu, Some(128))), segments: 1, ..Recipe::default() };
    let rotated = Recipe { change: Some((256, true, true)), ..gated };
    let adapted = Recipe { adapters: Some((DType::F16, [2, 0, 0], Some(Rows::Tokens))), ..gated };
    [rotated, adapted].map(|recipe| case((1, 512, 140), FOUR_BITS, recipe)).into()
}

fn case((rows, cols, outs): (usize, usize, usize), layout: Layout, recipe: Recipe) -> Case {
    let mut d = CaseBuilder::new(format!("{layout:?}, {cols} to {outs}, {recipe:?}"), rows);
    // The input is a result here, and so cannot be made to survive rounding.
    d.tolerance = tolerance::F16;
    let x = d.input(cols, DType::F32, 3.0);
    let gating = recipe.gating.map(|(activation, head)| Gating {
        activation,
        gate: d.input(cols, DType::F32, 3.0),
        norm: head.map(|width| d.norm(width)),
    });
    let norm = recipe.has_norm.then(|| d.norm(cols));
    let change = recipe.change.map(|(block, has_signs, has_order)| {
        let signs = Vec::from_iter(d.random.numbers(cols, 1.0).into_iter().map(f64::signum));
        let order = Vec::from_iter(
            (0..cols).map(|col| ((7 * (col / Extras::RUN) + 3) * Extras::RUN % cols + col % Extras::RUN) as f64),
        );
        let [order, signs] = [(has_order, order), (has_signs, signs)]
            .map(|(has, it)| has.then(|| d.given(Rows::One, cols, DType::F32, &it)));
        BasisChange { order, signs, block }
    });
    let widths = if recipe.segments == 3 { vec![outs, outs / 3, outs / 2] } else { vec![outs; recipe.segments] };
    let epilogue = match recipe.segments {
        1 => Epilogue::Residual { residual: d.input(outs, DType::F32, 1.0), out: d.output(outs) },
        2 => Epilogue::Gate { activation: Activation::Silu, out: d.output(outs) },
        _ => Epilogue::Store(widths.iter().map(|&width| d.output(width)).collect()),
    };
    let (mut segments, mut adapters) = (Vec::new(), Vec::new());
    for (segment, width) in widths.into_iter().enumerate() {
        segments.push(Segment {
            weight: d.matrix(width, cols, layout).scaled(0.7),
            bias: (segment == 0).then(|| d.vector(width)),
        });
        let Some((dtype, ranks, scale_rows)) = recipe.adapters.filter(|(_, ranks, _)| ranks[segment] > 0) else {
            continue;
        };
        let rank = ranks[segment];
        let [down, up] = [(rank, cols, 0.5), (width, rank, 0.6)]
            .map(|(rows, cols, scale)| d.matrix(rows, cols, Layout::Dense(dtype)).scaled(scale));
        let scales = scale_rows.map(|of| if of == Rows::One { d.vector(rank) } else { d.input(rank, DType::F32, 2.0) });
        adapters.push(Adapter { segment, down, scales, up });
    }
    let extras = Extras { gating, change, adapters };
    d.finish(FusedOp::Linear(Linear { norm, extras, ..Linear::new(x, InputPrecision::Float, segments, epilogue) }))
}
