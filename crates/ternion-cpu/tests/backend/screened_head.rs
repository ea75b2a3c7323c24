//! The screened head gives the tokens of the full one, whatever the weights, the input and the settings.

use ternion_cpu::{CpuBackend, Isa};
use ternion_plan::{
    Backend, BasicOp, DType, FusedOp, Layout, Linear, Mask, Op, Penalize, PenaltyRow, Rows, SamplingRow, Segment,
    TokenRecord, Value,
};

use crate::rig::Rig;

const VOCABULARY: usize = 2001;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Random,
    /// Rows that differ by less than a step of the screen.
    Twins,
    /// An outlier in each group of weights hides the rest, whose errors all lean with the input. The bound is tight.
    HiddenWeights,
    /// Likewise in each run of the input.
    HiddenInput,
    /// Products near the ends of the range of floats, and past them.
    Extreme,
    /// A weight that is NaN or infinite.
    Broken,
}

fn between(rig: &mut Rig, least: f64, most: f64) -> f64 {
    least + (most - least) * rig.below(1 << 20) as f64 / f64::from(1 << 20)
}

fn pick<T: Copy, const N: usize>(rig: &mut Rig, choices: [T; N]) -> T {
    choices[rig.below(N)]
}

/// The input and the weights.
fn numbers(rig: &mut Rig, style: Style, cols: usize) -> [Vec<f64>; 2] {
    let [mut x, mut weights, leans] = [rig.sizes.tokens * cols, VOCABULARY * cols, VOCABULARY]
        .map(|count| Vec::from_iter((0..count).map(|_| between(rig, -1.0, 1.0))));
    match style {
        Style::Random => {}
        Style::Twins => {
            (9 * cols..weights.len()).for_each(|at| weights[at] = weights[at % (9 * cols)] + weights[at] / 400.0)
        }
        Style::HiddenWeights => {
            x.iter_mut().enumerate().for_each(|(at, x)| *x = if at % 32 < 2 { 0.0 } else { 1.0 });
            let weight = |at: usize| *[-30.0, 30.0].get(at % 32).unwrap_or(&(leans[at / cols] / 3.0));
            // A row's first weights set it apart in the screen too, so that the estimates mislead.
            weights = (0..weights.len())
                .map(|at| weight(at) + if at % cols == 2 { 5.0 * weights[at] } else { 0.0 })
                .collect();
        }
        Style::HiddenInput => {
            x.iter_mut().enumerate().for_each(|(at, x)| *x = if at % 32 == 0 { 100.0 } else { 0.39 });
            let weight = |at: usize| if at.is_multiple_of(32) { weights[at] / 8.0 } else { leans[at / cols] };
            weights = (0..weights.len()).map(weight).collect();
        }
        Style::Extreme => {
            let [of_x, of_weights] = [(); 2].map(|()| pick(rig, [1e-42, 1e-30, 1e-21, 1e-6, 1e4, 1e14, 1e19, 1e37]));
            x.iter_mut().for_each(|x| *x *= of_x);
            weights.iter_mut().for_each(|weight| *weight *= of_weights);
        }
        Style::Broken => weights[rig.below(VOCABULARY * cols)] = pick(rig, [f64::NAN, f64::INFINITY]),
    }
    [x, weights]
}

fn settings(rig: &mut Rig) -> SamplingRow {
    SamplingRow {
        temperature: pick(rig, [0.0, 0.0, 1e-30, 0.01, 0.3, 1.0, 5.0]),
        top_k: pick(rig, [0, 0, 0, 1, 2, 7, 40, 5000]),
        top_p: pick(rig, [1.0, 1.0, 1.0, 0.9, 0.2]),
        min_p: pick(rig, [0.0, 0.0, 0.05, 0.9]),
        seed: [rig.below(1 << 30) as u32, 0],
        position: 0,
    }
}

/// Half of the rows have penalties on a third of their tokens.
fn penalize(rig: &mut Rig) -> Penalize {
    let mut rows = Vec::new();
    let mut records = Vec::new();
    for _ in 0..rig.sizes.outputs {
        let first = records.len() as u32;
        for token in (0..pick(rig, [0, VOCABULARY as u32])).step_by(3) {
            let in_output = pick(rig, [0, 0, 1, 3]);
            let in_prompt = pick(rig, [0, 1]);
            records.push(TokenRecord { token, in_output, in_prompt, bias: pick(rig, [0.0, 2.0, f32::NEG_INFINITY]) });
        }
        let [repetition, frequency, presence] =
            [(0.3, 3.0), (-1.0, 1.0), (-1.0, 1.0)].map(|(least, most)| between(rig, least, most) as f32);
        let span = [first, records.len() as u32 - first];
        rows.push(PenaltyRow { repetition, frequency, presence, span, ..PenaltyRow::NEUTRAL });
    }
    rig.sizes.records = records.len();
    Penalize {
        logits: rig.output(VOCABULARY),
        penalties: rig.indices(Rows::Outputs, PenaltyRow::WORDS, bytemuck::cast_slice(&rows)),
        records: rig.indices(Rows::Records, TokenRecord::WORDS, bytemuck::cast_slice(&records)),
        sampled: rig.value(Rows::Outputs, 1, DType::U32),
    }
}

/// A row has no mask, or one that allows half of its tokens, or a sixteenth.
fn mask(rig: &mut Rig, logits: Value) -> Mask {
    let rows = rig.sizes.outputs as u32;
    let width = Mask::words(VOCABULARY);
    let mut choices = Vec::new();
    let mut masks = Vec::new();
    for row in 0..rows {
        choices.push(pick(rig, [Mask::NONE, rows - 1 - row]));
        let halvings = pick(rig, [1, 4]);
        let mut bits = || (rig.below(1 << 16) << 16 | rig.below(1 << 16)) as u32;
        masks.extend((0..width).map(|_| (0..halvings).fold(u32::MAX, |word, _| word & bits())));
    }
    Mask { logits, choices: rig.indices(Rows::Outputs, 1, &choices), masks: rig.indices(Rows::Outputs, width, &masks) }
}

/// The head, the penalties, the masks and sampling. The tokens replace those that the penalties read.
fn case(seed: u64, style: Style) -> (Rig, [Op; 4], Penalize, Vec<SamplingRow>) {
    let mut rig = Rig::seeded([1, 5, 19][seed as usize % 3], seed);
    let rows = rig.sizes.tokens;
    let cols = pick(&mut rig, [32, 96, 128, 192]);
    let dtype = pick(&mut rig, DType::FLOATS);
    let [x, weights] = numbers(&mut rig, style, cols);
    let weight = rig.packed(VOCABULARY, cols, Layout::Dense(dtype), dtype.encode(&weights));
    let bias = (seed % 4 == 3).then(|| rig.vector(VOCABULARY));
    let segment = Segment { weight: weight.scaled(pick(&mut rig, [1.0, 0.125, -3.0])), bias };
    let input = rig.output(cols);
    let penalize = penalize(&mut rig);
    let all: Vec<_> = (0..rows).map(|_| settings(&mut rig)).collect();
    let settings = rig.indices(Rows::Outputs, SamplingRow::WORDS, bytemuck::cast_slice(&all));
    let x = rig.set(input, &DType::F32.encode(&x));
    let mask = mask(&mut rig, penalize.logits);
    let ops = [
        FusedOp::Linear(Linear { segments: vec![segment], ..Linear::bare(x, weight, penalize.logits) }).into(),
        BasicOp::Penalize(penalize).into(),
        BasicOp::Mask(mask).into(),
        FusedOp::Sample { logits: penalize.logits, settings, out: penalize.sampled }.into(),
    ];
    (rig, ops, penalize, all)
}

#[test]
fn the_token_is_always_that_of_the_full_head() {
    use Style::*;
    for isa in Isa::ALL.into_iter().filter(|isa| isa.is_available()) {
        let backend = &mut CpuBackend::new(Some(2), Some(isa)).unwrap();
        let mut shares = Vec::new();
        for (seed, style) in
            (0..).zip([Random, Twins, HiddenWeights, HiddenInput, Extreme, Broken].map(|it| [it; 30]).concat())
        {
            let (mut rig, ops, Penalize { sampled, logits, .. }, settings) = case(seed, style);
            let shortcut = backend.shortcut(&ops).unwrap();
            // A program that goes on after sampling may need all of its logits.
            let full = [&ops[..], &[BasicOp::Cast { x: logits, out: rig.output(VOCABULARY) }.into()]].concat();
            assert!(backend.shortcut(&full).is_none());
            let [full, screened] = [&full[..], &ops]
                .map(|ops| [sampled, logits].map(|out| rig.run_all(backend, ops, rig.sizes.tokens, out).unwrap()));
            assert_eq!(screened[0], full[0], "{style:?} with the seed {seed} on {isa}");
            for ((screened, full), settings) in
                screened[1].chunks(VOCABULARY).zip(full[1].chunks(VOCABULARY)).zip(settings)
            {
                let left = screened.iter().zip(full).filter(|(bits, _)| f32::from_bits(**bits) != f32::NEG_INFINITY);
                assert!(
                    left.clone().all(|(screened, full)| screened == full),
                    "{style:?} with the seed {seed} on {isa}"
                );
                if style == Random && (shortcut.suits)(&settings, VOCABULARY) {
                    shares.push(left.count() as f64 / VOCABULARY as f64);
                }
            }
        }
        let mean = shares.iter().sum::<f64>() / shares.len() as f64;
        assert!(mean < 0.05, "the screen lets {mean} of the logits through");
    }
}
