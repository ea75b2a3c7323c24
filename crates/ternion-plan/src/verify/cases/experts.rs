//! Cases for routing, for products with chosen experts, and for whole mixtures.

use super::inputs::{codes, exact_input, normed_input};
use super::{FOUR_BITS, FP8_LAYOUTS, NARROW_LAYOUTS, PAST_GRID, affine_layouts, special_layouts};
use crate::DType::{BF16, F16, F32, U32};
use crate::verify::case::{Case, CaseBuilder, tolerance};
use crate::{
    Activation, BasicOp, ExpertGroups, FusedOp, Layout, Moe, Routing, Rows, ScoreFunction, Segment, SharedExpert, Value,
};

#[derive(Clone, Copy, Debug)]
struct MixtureShape {
    tokens: usize,
    experts: usize,
    chosen: usize,
    /// Of the stream.
    width: usize,
    /// Of an expert's hidden layer.
    inner: usize,
}

const fn shape(tokens: usize, [experts, chosen]: [usize; 2], [width, inner]: [usize; 2]) -> MixtureShape {
    MixtureShape { tokens, experts, chosen, width, inner }
}

/// Every class of rows. Some experts get no token, and some get more than a kernel's tile holds.
///
/// Those with many tokens have a wide stream. Errors are measured against a row's largest output, and the largest of
/// only 64 is so often small that exact int8 rounding would fail one row in a hundred.
const SHAPES: [MixtureShape; 9] = [
    shape(0, [4, 2], [64, 64]),
    shape(1, [12, 4], [256, 128]),
    shape(1, [70, 9], [128, 192]),
    shape(1, [3, 1], [1088, 320]),
    shape(3, [8, 2], [192, 64]),
    shape(8, [5, 5], [64, 128]),
    shape(9, [40, 3], [128, 64]),
    shape(150, [6, 2], [192, 320]),
    shape(40, [130, 8], [192, 64]),
];

/// What is merged around the experts.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Merged {
    Nothing,
    Shared,
    NormGatedSharedAndResidual,
    NormAndResidual,
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (tokens, experts, chosen) in [(0, 8, 2), (1, 1, 1), (1, 128, 8), (13, 60, 4), (30, 1024, 32), (PAST_GRID, 3, 2)]
    {
        cases.extend([false, true].map(|renormalize| route(shape(tokens, [experts, chosen], [0; 2]), renormalize)));
        cases.push(weighted_sum(tokens, chosen, if tokens == PAST_GRID { 3 } else { 301 }));
        let shape = shape(tokens, [experts, chosen], [0, if tokens == PAST_GRID { 3 } else { 45 }]);
        cases.push(add_bias(shape));
        for score in [ScoreFunction::Softmax, ScoreFunction::Sigmoid] {
            cases.extend([false, true].map(|renormalize| ranked_route(shape, score, renormalize)));
        }
    }
    for (tokens, experts, count, kept) in [(0, 8, 2, 1), (1, 256, 8, 4), (13, 60, 5, 2), (PAST_GRID, 4, 2, 1)] {
        cases.extend(
            [false, true]
                .map(|sums_best_two| keep_groups(tokens, experts, ExpertGroups { count, kept, sums_best_two })),
        );
    }
    cases.extend([1, 4, 20].map(|tokens| ranked_mixture(shape(tokens, [9, 3], [192, 128]))));
    cases.extend([1, 4, 20].into_iter().flat_map(|tokens| biased(shape(tokens, [40, 3], [64, 64]))));
    let merges = [Merged::NormAndResidual, Merged::Nothing, Merged::NormGatedSharedAndResidual, Merged::Shared];
    for (kind, layout) in [FOUR_BITS, Layout::Dense(BF16), Layout::Dense(F32)].into_iter().enumerate() {
        for (index, shape) in SHAPES.into_iter().enumerate() {
            cases.extend([indexed(shape, layout, index % 2 == 0), mixture(shape, layout, merges[(kind + index) % 4])]);
        }
        cases.extend([1, 4, 20].map(|tokens| not_a_number(shape(tokens, [5, 2], [192, 128]), layout)));
    }
    for (tokens, merged) in [1, 6, 45].into_iter().flat_map(|tokens| [(tokens, merges[2]), (tokens, merges[3])]) {
        let ragged = shape(tokens, [7, 3], [77, 45]);
        cases.extend([
            mixture(ragged, Layout::Dense(F16), merged),
            indexed(ragged, Layout::Dense(F16), merged == merges[2]),
        ]);
    }
    for layout in [FOUR_BITS, Layout::Dense(BF16), Layout::Dense(F32)] {
        let shapes = [shape(1, [6, 3], [192, 320]), shape(5, [6, 2], [192, 128]), shape(70, [4, 2], [320, 192])];
        cases.extend(
            shapes.into_iter().flat_map(|shape| [false, true].map(|gated| biased_mixture(shape, layout, gated))),
        );
    }
    // One layout for each bit width.
    for (layout, tokens) in affine_layouts().step_by(3).flat_map(|layout| [(layout, 1), (layout, 17)]) {
        cases.push(mixture(shape(tokens, [4, 2], [96, 160]), layout, merges[2]));
    }
    for (layout, tokens) in special_layouts().flat_map(|layout| [(layout, 1), (layout, 17)]) {
        cases.push(mixture(shape(tokens, [4, 2], [256, 256]), layout, merges[2]));
    }
    for (layout, tokens) in NARROW_LAYOUTS.into_iter().flat_map(|layout| [(layout, 1), (layout, 17)]) {
        cases.push(mixture(shape(tokens, [4, 2], [160, 96]), layout, merges[2]));
    }
    for (layout, tokens) in FP8_LAYOUTS.into_iter().flat_map(|layout| [1, 5, 17, 150].map(|tokens| (layout, tokens))) {
        let shape = shape(tokens, [4, 2], [320, 192]);
        cases.extend([mixture(shape, layout, merges[tokens % 4]), indexed(shape, layout, tokens % 2 == 0)]);
    }
    // The chosen experts' inputs together are wider than a kernel keeps on chip.
    cases.push(mixture(shape(1, [8, 8], [64, 15_360]), FOUR_BITS, merges[0]));
    // Each expert has several of the largest tiles.
    cases.push(mixture(shape(500, [3, 2], [192, 128]), FOUR_BITS, Merged::Shared));
    let tall = shape(PAST_GRID, [3, 2], [5, 3]);
    cases.extend([mixture(tall, Layout::Dense(F32), Merged::Shared), indexed(tall, Layout::Dense(BF16), true)]);
    cases
}

pub fn quick() -> Vec<Case> {
    let mut cases = vec![route(shape(3, [40, 4], [0; 2]), true), weighted_sum(3, 2, 77)];
    cases.push(ranked_route(shape(3, [40, 4], [0; 2]), ScoreFunction::Sigmoid, true));
    cases.push(keep_groups(9, 40, ExpertGroups { count: 4, kept: 2, sums_best_two: true }));
    cases.push(add_bias(shape(3, [5, 2], [0, 77])));
    cases.extend(
        [(1, true), (20, false)]
            .map(|(tokens, gated)| biased_mixture(shape(tokens, [3, 2], [192, 64]), FOUR_BITS, gated)),
    );
    cases.push(mixture(shape(1, [4, 4], [64, 7680]), FOUR_BITS, Merged::Nothing));
    for (layout, tokens) in
        [FOUR_BITS, Layout::Dense(BF16), Layout::Dense(F32)].into_iter().flat_map(|it| [1, 3, 20].map(|n| (it, n)))
    {
        let shape = shape(tokens, [3, 2], [64, 64]);
        cases.extend([indexed(shape, layout, false), mixture(shape, layout, Merged::NormGatedSharedAndResidual)]);
    }
    cases
}

/// The experts of Qwen3-30B-A3B and some of gpt-oss's, for one token, a few, a batch and prefill.
pub fn at_model_shapes() -> Vec<Case> {
    let of = |tokens, merged| mixture(shape(tokens, [128, 8], [2048, 768]), FOUR_BITS, merged);
    let biased = |tokens| biased_mixture(shape(tokens, [8, 4], [2880, 2880]), FOUR_BITS, true);
    let few = [1, 5].map(|tokens| of(tokens, Merged::NormAndResidual));
    few.into_iter().chain([32, 170].map(|tokens| of(tokens, Merged::Nothing))).chain([1, 3, 40].map(biased)).collect()
}

/// Low experts are favoured. Some rows have ties, or experts that are ruled out.
fn logits(d: &mut CaseBuilder, experts: usize) -> Vec<f64> {
    let mut numbers = Vec::new();
    for row in 0..d.sizes.tokens {
        let offset = d.random.between(-100.0, 100.0);
        let mut logits = d.random.numbers(experts, 2.0);
        logits
            .iter_mut()
            .enumerate()
            .for_each(|(expert, logit)| *logit += offset - 2.0 * expert as f64 / experts as f64);
        match row % 5 {
            1 => logits.iter_mut().for_each(|logit| *logit = (*logit - offset).round()),
            3 => logits.iter_mut().skip(1).for_each(|logit| *logit = f64::NEG_INFINITY),
            _ => {}
        }
        numbers.extend(logits);
    }
    numbers
}

fn route(MixtureShape { tokens, experts, chosen, .. }: MixtureShape, renormalize: bool) -> Case {
    let mut d = CaseBuilder::new(format!("{chosen} of {experts}, renormalized: {renormalize}"), tokens);
    let mut numbers = logits(&mut d, experts);
    numbers.iter_mut().skip(7 * experts).step_by(11 * experts + 1).for_each(|logit| *logit = f64::NAN);
    let logits = d.given(Rows::Tokens, experts, F32, &numbers);
    let (chosen, shares) = (d.typed_output(Rows::Tokens, chosen, U32), d.output(chosen));
    d.finish(BasicOp::Route(Routing::softmax(logits, renormalize, chosen, shares)))
}

/// A routing whose ranking has nothing to do with its logits. Under a softmax, its experts have factors too.
fn ranked(d: &mut CaseBuilder, routing: Routing, score: ScoreFunction) -> Routing {
    let experts = routing.logits.width;
    let ranking = logits(d, experts);
    let factors = (score == ScoreFunction::Softmax).then(|| d.vector(experts));
    Routing { ranking: Some(d.given(Rows::Tokens, experts, F32, &ranking)), score, factors, ..routing }
}

fn ranked_route(
    MixtureShape { tokens, experts, chosen, .. }: MixtureShape,
    score: ScoreFunction,
    renormalize: bool,
) -> Case {
    let mut d =
        CaseBuilder::new(format!("{chosen} of {experts} by a ranking, {score:?}, renormalized: {renormalize}"), tokens);
    let logits = d.input(experts, F32, 4.0);
    let routing = Routing::softmax(logits, renormalize, d.typed_output(Rows::Tokens, chosen, U32), d.output(chosen));
    let routing = ranked(&mut d, routing, score);
    d.finish(BasicOp::Route(routing))
}

/// A mixture whose experts are ranked by a sigmoid and a bias, and its routing alone.
fn biased(shape: MixtureShape) -> [Case; 2] {
    [false, true].map(|is_whole| {
        let mut d = CaseBuilder::new(format!("{shape:?} by a bias"), shape.tokens);
        let numbers = small_codes(&mut d, shape, FOUR_BITS);
        let x = d.given(Rows::Tokens, shape.width, F32, &numbers);
        let moe = bare(&mut d, shape, FOUR_BITS, x, true);
        let (logits, bias) = (d.input(shape.experts, F32, 4.0), Some(d.vector(shape.experts)));
        let routing = Routing { logits, bias, score: ScoreFunction::Sigmoid, ..moe.routing };
        if is_whole {
            return d.finish(FusedOp::Moe(Moe { routing, ..moe }));
        }
        let (chosen, shares) = (d.typed_output(Rows::Tokens, shape.chosen, U32), d.output(shape.chosen));
        d.finish(BasicOp::Route(Routing { chosen, shares, ..routing }))
    })
}

fn ranked_mixture(shape: MixtureShape) -> Case {
    let mut d = CaseBuilder::new(format!("{shape:?} by a ranking"), shape.tokens);
    let numbers = small_codes(&mut d, shape, FOUR_BITS);
    let x = d.given(Rows::Tokens, shape.width, F32, &numbers);
    let moe = bare(&mut d, shape, FOUR_BITS, x, true);
    let routing = Routing { logits: d.input(shape.experts, F32, 4.0), ..moe.routing };
    let routing = ranked(&mut d, routing, ScoreFunction::Sigmoid);
    d.finish(FusedOp::Moe(Moe { routing, ..moe }))
}

fn keep_groups(tokens: usize, experts: usize, groups: ExpertGroups) -> Case {
    let mut d = CaseBuilder::new(format!("{experts} experts, {groups:?}"), tokens);
    let mut numbers = logits(&mut d, experts);
    numbers.iter_mut().skip(7 * experts).step_by(11 * experts + 1).for_each(|score| *score = f64::NAN);
    let x = d.given(Rows::Tokens, experts, F32, &numbers);
    let out = d.output(experts);
    d.finish(BasicOp::KeepGroups { x, groups, out })
}

fn add_bias(MixtureShape { tokens, experts, chosen, inner, .. }: MixtureShape) -> Case {
    let mut d = CaseBuilder::new(format!("{chosen} of {experts} biases of {inner}"), tokens);
    let picks = Vec::from_iter((0..tokens * chosen).map(|_| d.random.below(experts)));
    let x = d.input(chosen * inner, F32, 3.0);
    let biases = d.vector(experts * inner);
    let chosen = d.indices(Rows::Tokens, chosen, &picks);
    let out = d.output(x.width);
    d.finish(BasicOp::AddExpertBias { x, biases, chosen, out })
}

fn weighted_sum(tokens: usize, parts: usize, width: usize) -> Case {
    let mut d = CaseBuilder::new(format!("{parts} parts of {width}"), tokens);
    d.terms = 1.0;
    let x = d.input(parts * width, F32, 3.0);
    let shares = d.input(parts, F32, 1.0);
    let out = d.output(width);
    d.finish(BasicOp::WeightedSum { x, shares, parts: shares.width, out })
}

fn indexed(shape: MixtureShape, layout: Layout, one_input: bool) -> Case {
    let MixtureShape { tokens, experts, chosen, width, inner } = shape;
    let mut d = CaseBuilder::new(format!("{shape:?} by {layout:?}, one input: {one_input}"), tokens);
    d.allow_rounding_of(layout);
    let x = exact_input(&mut d, if one_input { width } else { chosen * width }, F32, layout);
    let picks: Vec<usize> = (0..tokens).flat_map(|_| d.random.permutation(experts).into_iter().take(chosen)).collect();
    let weight = d.stack(experts, inner, width, layout).scaled(0.75);
    let out = d.output(chosen * inner);
    let chosen = d.indices(Rows::Tokens, chosen, &picks);
    d.finish(BasicOp::IndexedMatMul { x, weight, chosen, out })
}

fn mixture(shape: MixtureShape, layout: Layout, merged: Merged) -> Case {
    let mut d = CaseBuilder::new(format!("{shape:?} by {layout:?}, {merged:?}"), shape.tokens);
    let normed = matches!(merged, Merged::NormAndResidual | Merged::NormGatedSharedAndResidual);
    let (x, norm) = if normed {
        let (x, norm) = normed_input(&mut d, shape.width, layout);
        (x, Some(norm))
    } else {
        let numbers = small_codes(&mut d, shape, layout);
        (d.given(Rows::Tokens, shape.width, F32, &numbers), None)
    };
    // The addends are no larger than the experts' sum, which they would otherwise hide.
    let addend = |d: &mut CaseBuilder| d.input(shape.width, F32, 0.2);
    let shared = matches!(merged, Merged::Shared | Merged::NormGatedSharedAndResidual)
        .then(|| SharedExpert { product: addend(&mut d), gate: normed.then(|| d.input(1, F32, 3.0)) });
    let residual = normed.then(|| addend(&mut d));
    let moe = bare(&mut d, shape, layout, x, merged != Merged::Shared);
    d.finish(FusedOp::Moe(Moe { norm, shared, residual, ..moe }))
}

/// Experts with biases and factors: with a gate that clamps many of its inputs, or with no gate.
fn biased_mixture(shape: MixtureShape, layout: Layout, gated: bool) -> Case {
    let mut d = CaseBuilder::new(format!("{shape:?} by {layout:?} with biases, gated: {gated}"), shape.tokens);
    let numbers = small_codes(&mut d, shape, layout);
    let x = d.given(Rows::Tokens, shape.width, F32, &numbers);
    let moe = bare(&mut d, shape, layout, x, true);
    let mut biased = |it: Segment| Segment { bias: Some(d.vector(shape.experts * it.weight.rows)), ..it };
    let gate = moe.gate.filter(|_| gated).map(&mut biased);
    let [up, down] = [moe.up, moe.down].map(biased);
    let activation =
        if gated { Activation::ClampedSwish { limit: 1.25, slope: 1.702, offset: 0.5 } } else { Activation::Relu2 };
    let routing = Routing { factors: Some(d.vector(shape.experts)), ..moe.routing };
    d.finish(FusedOp::Moe(Moe { routing, gate, up, down, activation, ..moe }))
}

/// A NaN must reach every output of its token, and of no other that shares an expert with it.
fn not_a_number(shape: MixtureShape, layout: Layout) -> Case {
    let mut d = CaseBuilder::new(format!("a NaN, {shape:?} by {layout:?}"), shape.tokens);
    let mut numbers = small_codes(&mut d, shape, layout);
    numbers[shape.tokens / 2 * shape.width + 41] = f64::NAN;
    let x = d.given(Rows::Tokens, shape.width, F32, &numbers);
    let moe = bare(&mut d, shape, layout, x, true);
    d.finish(FusedOp::Moe(moe))
}

fn small_codes(d: &mut CaseBuilder, shape: MixtureShape, layout: Layout) -> Vec<f64> {
    (0..shape.tokens).flat_map(|_| codes(d, shape.width, layout)).map(|code| code / 64.0).collect()
}

fn bare(d: &mut CaseBuilder, shape: MixtureShape, layout: Layout, x: Value, renormalize: bool) -> Moe {
    let MixtureShape { experts, chosen, width, inner, .. } = shape;
    // The input of `down` is whatever the gate makes it, so the rounding that is allowed shows.
    d.tolerance = match layout {
        Layout::Affine(_) => tolerance::INT8,
        Layout::Fp8(fp8) if fp8.rounds_input => tolerance::FP8,
        Layout::Dense(BF16) => tolerance::BF16,
        Layout::Dense(F16) | Layout::Fp8(_) => tolerance::F16,
        Layout::Dense(_) | Layout::Ternary(_) => tolerance::F32,
    };
    let logits = logits(d, experts);
    let logits = d.given(Rows::Tokens, experts, F32, &logits);
    Moe {
        x,
        norm: None,
        routing: Routing::softmax(logits, renormalize, d.room(chosen, U32), d.room(chosen, F32)),
        gate: Some(Segment { weight: d.stack(experts, inner, width, layout), bias: None }),
        up: Segment { weight: d.stack(experts, inner, width, layout).scaled(1.5), bias: None },
        down: Segment { weight: d.stack(experts, width, inner, layout).scaled(0.75), bias: None },
        activation: Activation::Silu,
        shared: None,
        residual: None,
        hidden: d.room(chosen * inner, F32),
        products: d.room(chosen * width, F32),
        out: d.output(width),
    }
}
