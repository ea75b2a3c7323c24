//! Cases for the ops that turn logits into tokens and scores.

use super::PAST_GRID;
use crate::verify::case::{Case, Draft};
use crate::{DType, Op, Rows, SamplingRow, Value};

/// Temperature, top-k, top-p and min-p.
const SETTINGS: [(f32, u32, f32, f32); 11] = [
    (0.8, 40, 0.9, 0.0),
    (0.0, 5, 0.5, 0.3),
    (1.0, 0, 1.0, 0.0),
    (2.5, 7, 1.0, 0.0),
    (0.7, 0, 0.6, 0.0),
    (1.3, 0, 1.0, 0.1),
    (1.0, 1, 1.0, 0.0),
    (1e-30, 0, 0.9, 0.0),
    (3.0, u32::MAX, 0.0, 0.0),
    (4.0, 3, 0.8, 1.0),
    (1.5, 300, 0.7, 0.01),
];

pub fn cases() -> Vec<Case> {
    of_shapes(&[(0, 9), (1, 1), (1, 128_256), (5, 49_153), (66, 1001), (PAST_GRID, 2)])
}

pub fn quick() -> Vec<Case> {
    of_shapes(&[(3, 1500)])
}

fn of_shapes(shapes: &[(usize, usize)]) -> Vec<Case> {
    let mut cases = Vec::new();
    for &(rows, vocabulary) in shapes {
        let draft = |faulty| {
            let mut d = Draft::new(format!("{vocabulary} tokens"), rows);
            let logits = logits(&mut d, vocabulary, faulty);
            (d, logits)
        };
        let (mut d, x) = draft(true);
        let out = d.typed_output(Rows::Outputs, 1, DType::U32);
        cases.push(d.finish(Op::ArgMax { x, out }));

        let (mut d, logits) = draft(true);
        let (settings, out) = (settings(&mut d), d.typed_output(Rows::Outputs, 1, DType::U32));
        cases.push(d.finish(Op::Sample { logits, settings, out }));

        let (mut d, logits) = draft(true);
        let (settings, out) = (self::settings(&mut d), d.typed_output(Rows::Outputs, vocabulary, DType::F32));
        cases.push(d.finish(Op::Filter { logits, settings, out }));

        // In a narrow row the sum may cancel, or the log-probability be nearly zero, leaving nothing to compare with.
        if vocabulary == 2 {
            continue;
        }
        let (mut d, x) = draft(true);
        let (settings, out) = (self::settings(&mut d), d.typed_output(Rows::Outputs, vocabulary, DType::F32));
        cases.push(d.finish(Op::AddGumbel { x, settings, out }));

        let (mut d, logits) = draft(false);
        let targets: Vec<usize> = (0..rows).map(|_| d.random.below(vocabulary)).collect();
        let (targets, out) = (d.indices(Rows::Outputs, 1, &targets), d.typed_output(Rows::Outputs, 1, DType::F32));
        cases.push(d.finish(Op::LogProb { logits, targets, out }));
    }
    cases
}

/// Logits with a thin upper tail, like a model's. Some rows have ties, masked tokens or, if `faulty`, no answer.
fn logits(d: &mut Draft, vocabulary: usize, faulty: bool) -> Value {
    let mut numbers = Vec::new();
    for row in 0..d.sizes.outputs {
        let offset = d.random.between(-40.0, 10.0);
        let mut logits: Vec<f64> = (0..vocabulary).map(|_| offset - 2.5 * d.random.between(1e-9, 1.0).ln()).collect();
        let somewhere = d.random.below(vocabulary);
        match row % 13 {
            2 | 3 => {
                logits.iter_mut().for_each(|logit| *logit = (*logit / 4.0).round().min((offset / 4.0 + 2.0).round()))
            }
            4 => logits.iter_mut().skip(1).step_by(2).for_each(|logit| *logit = f64::NEG_INFINITY),
            7 if faulty => logits[somewhere] = f64::NAN,
            9 if faulty => logits[somewhere] = f64::INFINITY,
            12 if faulty => logits.fill(f64::NEG_INFINITY),
            _ => {}
        }
        numbers.extend(logits);
    }
    d.given(Rows::Outputs, vocabulary, DType::F32, &numbers)
}

fn settings(d: &mut Draft) -> Value {
    let mut rows = Vec::new();
    for (temperature, top_k, top_p, min_p) in SETTINGS.into_iter().cycle().take(d.sizes.outputs) {
        let (seed, position) = (bytemuck::cast(d.random.bits()), d.random.below(5000) as u32);
        rows.push(SamplingRow { temperature, top_k, top_p, min_p, seed, position });
    }
    d.given(Rows::Outputs, SamplingRow::WORDS, DType::U32, &DType::U32.decode(bytemuck::cast_slice(&rows)))
}
