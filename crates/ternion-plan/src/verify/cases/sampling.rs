//! Cases for the ops that turn logits into tokens and scores.

use bytemuck::Pod;

use super::PAST_GRID;
use crate::verify::case::{Case, CaseBuilder};
use crate::{
    BasicOp, DType, FROM_SAMPLED, FusedOp, LogProb, Mask, NO_TOKEN, Op, Penalize, PenaltyRow, Query, Rows, SamplingRow,
    TokenRecord, Value,
};

/// Temperature, top-k, top-p and min-p.
pub type Settings = (f32, u32, f32, f32);

pub const SETTINGS: [Settings; 11] = [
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

/// The third has so many draws rejected that a sampler may give up on drawing.
const REJECTING: [Settings; 9] = [
    (1.0, 0, 0.3, 0.0),
    (0.0, 0, 1.0, 0.0),
    (9.0, 0, 5e-4, 0.0),
    (1.0, 50, 0.5, 0.0),
    (2.0, 20, 1.0, 0.0),
    (2.0, 1100, 1.0, 0.0),
    (0.5, 1500, 0.4, 0.2),
    (1e-44, 30, 0.5, 0.0),
    (3e38, 0, 0.7, 0.5),
];

pub fn cases() -> Vec<Case> {
    let mut cases = of_shapes(&[(0, 9), (1, 1), (1, 128_256), (5, 49_153), (66, 1001), (15, 7), (PAST_GRID, 2)]);
    cases.extend([(1, 128_256), (4, 248_320), (9, 20_001), (180, 3000)].map(flat));
    cases
}

pub fn quick() -> Vec<Case> {
    let mut cases = of_shapes(&[(3, 1500)]);
    cases.push(flat((4, 4500)));
    cases
}

/// Nearly even logits, from which a sampler's first draws are often rejected. Some rows are all but masked.
fn flat((rows, vocabulary): (usize, usize)) -> Case {
    let mut d = CaseBuilder::new(format!("{vocabulary} even tokens"), rows);
    let mut numbers = d.random.numbers(rows * vocabulary, 2.0);
    for row in numbers.chunks_mut(vocabulary).skip(6).step_by(7) {
        row[..vocabulary - 20].fill(f64::NEG_INFINITY);
    }
    let logits = d.given(Rows::Outputs, vocabulary, DType::F32, &numbers);
    let settings = settings(&mut d, &REJECTING);
    let out = d.typed_output(Rows::Outputs, 1, DType::U32);
    d.finish(FusedOp::Sample { logits, settings, out })
}

fn of_shapes(shapes: &[(usize, usize)]) -> Vec<Case> {
    let mut cases = Vec::new();
    for &(rows, vocabulary) in shapes {
        let draft = || {
            let mut d = CaseBuilder::new(format!("{vocabulary} tokens"), rows);
            let logits = logits(&mut d, vocabulary);
            (d, logits)
        };
        let (mut d, x) = draft();
        let out = d.typed_output(Rows::Outputs, 1, DType::U32);
        cases.push(d.finish(BasicOp::ArgMax { x, out }));

        let (mut d, logits) = draft();
        let settings = settings(&mut d, &SETTINGS);
        let out = d.typed_output(Rows::Outputs, 1, DType::U32);
        cases.push(d.finish(FusedOp::Sample { logits, settings, out }));

        let (mut d, logits) = draft();
        let settings = self::settings(&mut d, &SETTINGS);
        let out = d.typed_output(Rows::Outputs, vocabulary, DType::F32);
        cases.push(d.finish(BasicOp::Filter { logits, settings, out }));

        let (mut d, logits) = draft();
        let op = BasicOp::Penalize(penalize(&mut d, logits));
        cases.push(d.finish(op));

        let (mut d, logits) = draft();
        let op = BasicOp::Mask(mask(&mut d, logits));
        cases.push(d.finish(op));

        // In a narrow row the sum may cancel, or the log-probability be nearly zero, leaving nothing to compare with.
        if vocabulary == 2 {
            continue;
        }
        let (mut d, x) = draft();
        let settings = self::settings(&mut d, &SETTINGS);
        let out = d.typed_output(Rows::Outputs, vocabulary, DType::F32);
        cases.push(d.finish(BasicOp::AddGumbel { x, settings, out }));

        let (mut d, logits) = draft();
        let op = log_prob(&mut d, logits);
        cases.push(d.finish(op));
    }
    cases
}

/// Logits with a thin upper tail, like a model's. Some rows have ties, masked tokens or no answer.
fn logits(d: &mut CaseBuilder, vocabulary: usize) -> Value {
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
            7 => logits[somewhere] = f64::NAN,
            9 => logits[somewhere] = f64::INFINITY,
            12 => logits.fill(f64::NEG_INFINITY),
            _ => {}
        }
        numbers.extend(logits);
    }
    d.given(Rows::Outputs, vocabulary, DType::F32, &numbers)
}

pub fn settings(d: &mut CaseBuilder, choices: &[Settings]) -> Value {
    let mut rows = Vec::new();
    for &(temperature, top_k, top_p, min_p) in choices.iter().cycle().take(d.sizes.outputs) {
        let seed = bytemuck::cast(d.random.bits());
        let position = d.random.below(5000) as u32;
        rows.push(SamplingRow { temperature, top_k, top_p, min_p, seed, position });
    }
    words(d, Rows::Outputs, &rows)
}

/// A row's pending token is by turns new to it, in its records, absent, and missing after a fault.
pub fn penalize(d: &mut CaseBuilder, logits: Value) -> Penalize {
    let rows = d.sizes.outputs;
    let mut penalties = Vec::new();
    let mut records = Vec::new();
    let mut sampled = vec![NO_TOKEN; rows];
    for (row, earlier_row) in d.random.permutation(rows).into_iter().enumerate() {
        let tokens = d.random.permutation(logits.width);
        let count = if row % 5 == 4 { 0 } else { (logits.width / 2).min(3000) };
        let span = [records.len() as u32, count as u32];
        for &token in &tokens[..count] {
            let bias = [0.0, d.random.between(-30.0, 30.0) as f32, f32::NEG_INFINITY][d.random.below(3)];
            let [in_output, in_prompt] = [4, 2].map(|bound| d.random.below(bound) as u32);
            records.push(TokenRecord { token: token as u32, in_output, in_prompt, bias });
        }
        if row % 4 != 3 {
            sampled[earlier_row] = tokens[count.saturating_sub(row % 4)] as u32;
        }
        let pending = if row % 4 == 2 { PenaltyRow::NONE_PENDING } else { earlier_row as u32 };
        let [repetition, frequency, presence] =
            [(0.5, 2.0), (-2.0, 2.0), (-2.0, 2.0)].map(|(least, most)| d.random.between(least, most) as f32);
        penalties.push(PenaltyRow { repetition, frequency, presence, span, pending });
    }
    // A bias may all but cancel a logit.
    (d.sizes.records, d.terms) = (records.len(), 30.0);
    let penalties = words(d, Rows::Outputs, &penalties);
    let sampled = words(d, Rows::Outputs, &sampled);
    Penalize { logits, penalties, records: words(d, Rows::Records, &records), sampled }
}

/// A row by turns allows half of its tokens, has no mask, allows a few, has whole words set or clear, and allows none.
pub fn mask(d: &mut CaseBuilder, logits: Value) -> Mask {
    let rows = d.sizes.outputs;
    let width = Mask::words(logits.width);
    let (mut choices, mut masks) = (Vec::new(), vec![0; rows * width]);
    for (row, place) in d.random.permutation(rows).into_iter().enumerate() {
        choices.push(if row % 5 == 1 { Mask::NONE as usize } else { place });
        for word in &mut masks[place * width..][..width] {
            let [half, bit, whole] = [d.random.bits() as u32, 1 << d.random.below(32), [0, !0][d.random.below(2)]];
            *word = [half, half, bit & whole, whole, 0][row % 5] as usize;
        }
    }
    // A kernel that does nothing must fail, even with one token.
    choices.first().into_iter().for_each(|&place| masks[place * width] &= !1);
    Mask { logits, choices: d.indices(Rows::Outputs, 1, &choices), masks: d.indices(Rows::Outputs, width, &masks) }
}

/// A row's target is by turns given, sampled in another row, and missing after a fault.
fn log_prob(d: &mut CaseBuilder, logits: Value) -> Op {
    let (mut queries, mut sampled) = (Vec::new(), vec![NO_TOKEN; d.sizes.outputs]);
    for (row, other_row) in d.random.permutation(d.sizes.outputs).into_iter().enumerate() {
        let token = d.random.below(logits.width) as u32;
        if row % 6 != 5 {
            sampled[other_row] = token;
        }
        let target = if row % 2 == 0 { token } else { FROM_SAMPLED | other_row as u32 };
        queries.push(Query { target, top: [3, 0, Query::MAX_TOP as u32, 0, 1][row % 5] });
    }
    let queries = words(d, Rows::Outputs, &queries);
    let sampled = words(d, Rows::Outputs, &sampled);
    let top_tokens = d.typed_output(Rows::Outputs, Query::MAX_TOP, DType::U32);
    let out = d.typed_output(Rows::Outputs, 1 + Query::MAX_TOP, DType::F32);
    BasicOp::LogProb(LogProb { logits, queries, sampled, top_tokens, out }).into()
}

/// An input with one of `structs` in each row.
pub fn words<T: Pod>(d: &mut CaseBuilder, rows: Rows, structs: &[T]) -> Value {
    d.given(rows, size_of::<T>() / 4, DType::U32, &DType::U32.decode(bytemuck::cast_slice(structs)))
}
