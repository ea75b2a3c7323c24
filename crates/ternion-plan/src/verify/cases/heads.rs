//! Cases for a back end's shortcut from a head to its tokens. Most are made to mislead a narrow copy of the head.

use super::sampling::{self, SETTINGS, Settings};
use crate::verify::case::{Case, CaseBuilder};
use crate::{BasicOp, DType, FusedOp, Layout, Linear, Mask, Penalize, PenaltyRow, Rows, Segment, TokenRecord, Value};

#[derive(Clone, Copy, Debug)]
enum Style {
    Random,
    /// Rows that differ by less than a step of eight bits.
    Twins,
    /// Outliers in every 32 weights hide the rest, whose errors all lean with the input.
    Outliers,
    /// Twins, with the input and the weights at these scales.
    Scaled(f64, f64),
    /// One weight is NaN.
    Broken,
}

/// Those for which few logits decide the token.
const NARROW: [Settings; 8] = [
    (0.0, 0, 1.0, 0.0),
    (0.002, 0, 1.0, 0.0),
    (0.7, 3, 0.9, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.002, 0, 1.0, 0.2),
    (1e-30, 0, 1.0, 0.0),
    (5.0, 7, 1.0, 0.0),
    (1.0, 0, 1.0, 0.05),
];

/// Cases that only a back end with a shortcut runs.
pub fn shortcuts() -> Vec<Case> {
    let scaled = [(1e-21, 1.0), (1e12, 1e-7), (1e-3, 3e4), (1e19, 1e-3)].map(|(x, weights)| Style::Scaled(x, weights));
    let styles = [Style::Random, Style::Twins, Style::Outliers, Style::Broken].into_iter().chain(scaled);
    let shapes = [(1, 256, DType::BF16), (2, 96, DType::F32), (4, 192, DType::F16), (8, 256, DType::BF16)];
    let mut cases = Vec::new();
    for (style, (rows, cols, dtype)) in styles.flat_map(|style| shapes.map(|shape| (style, shape))) {
        cases.extend([false, true].map(|is_steered| case(style, (rows, cols, 2001), dtype, is_steered)));
    }
    // More rows than decode's kernels take, and more tokens than one pass of a GPU's blocks.
    cases.push(case(Style::Twins, (22, 256, 2001), DType::BF16, true));
    cases.push(case(Style::Twins, (8, 32, 70_001), DType::BF16, true));
    cases
}

/// A small one of [`shortcuts`] for each class of rows that decode's kernels take.
pub fn quick_shortcuts() -> Vec<Case> {
    vec![case(Style::Twins, (1, 128, 1100), DType::BF16, false), case(Style::Twins, (4, 128, 1100), DType::BF16, true)]
}

/// With `is_steered` it has a bias, penalties and masks.
fn case(style: Style, (rows, cols, vocabulary): (usize, usize, usize), dtype: DType, is_steered: bool) -> Case {
    let steering = if is_steered { ", steered" } else { "" };
    let mut d = CaseBuilder::new(format!("{style:?} head of {vocabulary} x {cols} in {dtype}{steering}"), rows);
    let [x, weights] = numbers(&mut d, style, cols, vocabulary);
    let largest = |numbers: &[f64]| numbers.iter().fold(0.0, |top: f64, number| top.max(number.abs()));
    let terms = 3.0 * largest(&x) * largest(&weights) * (cols as f64).sqrt();
    let x = d.given(Rows::Outputs, cols, DType::F32, &x);
    let weight = d.packed(vocabulary, cols, Layout::Dense(dtype), dtype.encode(&weights));
    let weight = if is_steered { weight.scaled(-3.0) } else { weight };
    let segment = Segment { weight, bias: is_steered.then(|| d.vector(vocabulary)) };
    let logits = d.typed_output(Rows::Outputs, vocabulary, DType::F32);
    let (penalize, mask) = if is_steered {
        (sampling::penalize(&mut d, logits), sampling::mask(&mut d, logits))
    } else {
        unsteered(&mut d, logits)
    };
    d.terms = d.terms.max(terms);
    let settings = sampling::settings(&mut d, &[&NARROW[..], &SETTINGS].concat());
    let then = vec![
        BasicOp::Penalize(penalize).into(),
        BasicOp::Mask(mask).into(),
        FusedOp::Sample { logits, settings, out: penalize.sampled }.into(),
    ];
    Case { then, ..d.finish(FusedOp::Linear(Linear { segments: vec![segment], ..Linear::bare(x, weight, logits) })) }
}

/// The input and the weights. Every float type holds the input exactly, before any scaling.
fn numbers(d: &mut CaseBuilder, style: Style, cols: usize, vocabulary: usize) -> [Vec<f64>; 2] {
    let x = d.random.numbers(d.sizes.outputs * cols, 128.0).into_iter().map(|x| x.round() / 128.0);
    let weights = d.random.numbers(vocabulary * cols, 1.0);
    let twins = weights.iter().enumerate().map(|(at, own)| weights[at % (9 * cols)] + own / 200.0);
    match style {
        Style::Random => [x.collect(), weights],
        Style::Twins => [x.collect(), twins.collect()],
        Style::Scaled(of_x, of_weights) => {
            [x.map(|x| x * of_x.log2().round().exp2()).collect(), twins.map(|weight| weight * of_weights).collect()]
        }
        Style::Outliers => {
            // A row's third weight sets it apart in a copy too, so that the estimates mislead.
            let weight = |at: usize| match at % 32 {
                0 => -30.0,
                1 => 30.0,
                _ => weights[at / cols] / 3.0 + if at % cols == 2 { 5.0 * weights[at] } else { 0.0 },
            };
            [(0..x.len()).map(|at| f64::from(at % 32 >= 2)).collect(), (0..weights.len()).map(weight).collect()]
        }
        Style::Broken => {
            let broken = d.random.below(weights.len());
            [x.collect(), (0..weights.len()).map(|at| if at == broken { f64::NAN } else { weights[at] }).collect()]
        }
    }
}

/// Ops that leave the logits as they are.
fn unsteered(d: &mut CaseBuilder, logits: Value) -> (Penalize, Mask) {
    let rows = d.sizes.outputs;
    let penalties = sampling::words(d, Rows::Outputs, &vec![PenaltyRow::NEUTRAL; rows]);
    let records = d.indices(Rows::Records, TokenRecord::WORDS, &[]);
    let sampled = d.typed_output(Rows::Outputs, 1, DType::U32);
    let choices = d.indices(Rows::Outputs, 1, &vec![Mask::NONE as usize; rows]);
    let masks = d.indices(Rows::Outputs, Mask::words(logits.width), &vec![0; rows * Mask::words(logits.width)]);
    (Penalize { logits, penalties, records, sampled }, Mask { logits, choices, masks })
}
