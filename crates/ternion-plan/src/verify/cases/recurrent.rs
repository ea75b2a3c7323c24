//! Cases for the convolution and the scans.

use super::PAST_GRID;
use crate::DType::F32;
use crate::verify::case::{Case, CaseBuilder};
use crate::{BasicOp, Convolution, FusedOp, NO_SLOT, Op, Rows, Rule, Scan, ScanShape, State};

const PLAIN_CONVOLUTION: fn(Convolution) -> Op = |op| BasicOp::PlainConvolution(op).into();
const FUSED_CONVOLUTION: fn(Convolution) -> Op =
    |convolution| FusedOp::Convolution { convolution, has_silu: true }.into();
const FUSED_WITHOUT_SILU: fn(Convolution) -> Op =
    |convolution| FusedOp::Convolution { convolution, has_silu: false }.into();
const PLAIN_SCAN: fn(Scan) -> Op = |op| BasicOp::PlainScan(op).into();
const FUSED_SCAN: fn(Scan) -> Op = |op| FusedOp::Scan(op).into();

/// The tokens of each sequence in a step.
type Lengths<'a> = &'a [usize];

const fn heads(heads: usize, key_heads: usize, key_dim: usize, value_dim: usize) -> ScanShape {
    ScanShape { heads, key_heads, key_dim, value_dim, alternating: false }
}

const ALTERNATING: ScanShape = ScanShape { alternating: true, ..heads(6, 2, 32, 24) };

pub fn cases() -> Vec<Case> {
    let many_sequences = vec![1; PAST_GRID];
    // A step, the channels and taps of a convolution, and the heads of a scan.
    let steps: [(Lengths<'_>, [usize; 2], ScanShape); 17] = [
        (&[], [8, 4], heads(2, 1, 16, 8)),
        (&[1], [3328, 4], heads(6, 1, 128, 64)),
        (&[1], [5, 2], heads(3, 3, 7, 5)),
        (&[1], [70, 9], heads(1, 1, 1024, 3)),
        (&[2], [130, 4], heads(4, 2, 64, 64)),
        (&[1, 3, 1, 2], [333, 4], heads(4, 2, 128, 128)),
        (&[1; 5], [333, 4], heads(4, 2, 128, 128)),
        (&[1; 19], [64, 3], heads(2, 1, 32, 24)),
        (&[150], [576, 4], heads(4, 2, 128, 40)),
        (&[33, 1, 2, 64, 17], [301, 4], heads(6, 2, 64, 64)),
        (&[1, 1, 70, 1, 32], [12, 4], heads(10, 2, 72, 20)),
        (&[21, 9, 4], [37, 6], heads(3, 1, 100, 13)),
        (&[40], [1, 2], heads(2, 2, 256, 17)),
        (&[19, 3], [96, 4], heads(1, 1, 600, 4)),
        (&[1], [9, 2], ALTERNATING),
        (&[18, 3], [9, 2], ALTERNATING),
        (&many_sequences, [2, 2], heads(1, 1, 2, 1)),
    ];
    steps.into_iter().flat_map(|(step, convolved, shape)| of_step(step, convolved, shape)).collect()
}

pub fn quick() -> Vec<Case> {
    // Keys of 12 are left to the kernel that needs no tensor cores.
    let unaligned = scan(FUSED_SCAN, &[21, 2], heads(2, 1, 12, 8), true);
    let steps = [&[1][..], &[1; 3], &[21, 2]];
    steps.iter().flat_map(|step| of_step(step, [40, 4], heads(2, 1, 32, 8))).chain([unaligned]).collect()
}

/// The fused ops of Qwen3.5 0.8B and 35B, and of Granite 4.0 H Tiny: in decode, in a draft, in prefill, and beside decode.
pub fn at_model_shapes() -> Vec<Case> {
    let shapes = [(heads(16, 16, 128, 128), true), (heads(32, 16, 128, 128), true), (heads(48, 1, 128, 64), false)];
    let steps: [Lengths<'_>; 4] = [&[1], &[1; 4], &[300], &[1, 1, 1, 40, 7]];
    let of_shape = |(shape, delta): (ScanShape, bool)| {
        steps.map(|step| {
            [convolution(FUSED_CONVOLUTION, step, [shape.input_width(), 4]), scan(FUSED_SCAN, step, shape, delta)]
        })
    };
    shapes.into_iter().flat_map(of_shape).flatten().collect()
}

fn of_step(step: Lengths<'_>, convolved: [usize; 2], shape: ScanShape) -> Vec<Case> {
    let mut cases = Vec::from(
        [PLAIN_CONVOLUTION, FUSED_CONVOLUTION, FUSED_WITHOUT_SILU].map(|op| convolution(op, step, convolved)),
    );
    for op in [PLAIN_SCAN, FUSED_SCAN] {
        cases.extend([false, true].map(|delta| scan(op, step, shape, delta)));
    }
    cases
}

fn convolution(op: fn(Convolution) -> Op, step: Lengths<'_>, [channels, taps]: [usize; 2]) -> Case {
    let (mut d, state) = stateful(format!("{channels} channels of {taps} taps"), step, (taps - 1) * channels);
    let x = d.input(channels, F32, 2.0);
    let weights = d.vector(taps * channels);
    let out = d.output(channels);
    let bias = (channels % 3 != 0).then(|| d.vector(channels));
    d.finish(op(Convolution { x, weights, bias, state, out }))
}

fn scan(op: fn(Scan) -> Op, step: Lengths<'_>, shape: ScanShape, delta: bool) -> Case {
    let ScanShape { heads, key_dim, value_dim, .. } = shape;
    let (mut d, state) = stateful(format!("{shape:?}, delta rule: {delta}"), step, heads * value_dim * key_dim);
    let rule = match delta {
        true => Rule::GatedDelta { beta: d.input(heads, F32, 3.0) },
        false => Rule::Selective { skip: d.vector(heads), step_limits: [0.02, 3.0] },
    };
    let mut numbers = d.random.numbers(d.sizes.tokens * shape.input_width(), 2.0);
    // Some tokens are so small that leaving out the keys' eps would show.
    numbers.chunks_mut(shape.input_width()).skip(2).step_by(9).flatten().for_each(|number| *number *= 1e-4);
    let x = d.given(Rows::Tokens, shape.input_width(), F32, &numbers);
    let mut numbers = d.random.numbers(d.sizes.tokens * heads, 4.0);
    // Far enough out that exp overflows.
    numbers.iter_mut().skip(5).step_by(61).for_each(|number| *number *= 40.0);
    let steps = d.given(Rows::Tokens, heads, F32, &numbers);
    // From heads that remember for a hundred tokens to those that forget in one.
    let rates: Vec<f64> =
        (0..heads).map(|head| -0.01 * 5f64.powi(head as i32 % 4) * d.random.between(1.0, 2.0)).collect();
    let step_bias = d.vector(heads);
    let rates = d.given(Rows::One, heads, F32, &rates);
    let out = d.output(heads * value_dim);
    d.finish(op(Scan { shape, rule, x, steps, step_bias, rates, state, out }))
}

/// Sequences take turns to go on in place, to start afresh, and twice to move from one shared slot. Where all have one token,
/// some continue the one before them instead. Every slot that is not read holds NaN.
pub(super) fn stateful(label: String, step: Lengths<'_>, width: usize) -> (CaseBuilder, State) {
    let shown = &step[..step.len().min(5)];
    let mut d = CaseBuilder::new(format!("{label}, {} sequences {shown:?}", step.len()), step.iter().sum());
    d.terms = 1.0;
    (d.sizes.sequences, d.sizes.slots) = (step.len(), step.len() + 2);
    d.sizes.singles = step.iter().take_while(|&&tokens| tokens == 1).count();
    let (free, mut store) = (d.random.permutation(d.sizes.slots), vec![f64::NAN; d.sizes.slots * width]);
    let mut spans = Vec::new();
    let mut slots = Vec::new();
    let mut first = 0;
    for (sequence, (&tokens, &own)) in step.iter().zip(&free[1..]).enumerate() {
        let mut source = [Some(own), None, Some(free[0]), Some(free[0])][sequence % 4];
        if d.sizes.singles == step.len() && [1, 2, 4].contains(&(sequence % 7)) {
            source = Some(free[sequence]);
        } else if let Some(source) = source {
            store[source * width..][..width].copy_from_slice(&d.random.numbers(width, 1.0));
        }
        spans.extend([first, tokens]);
        slots.extend([source.unwrap_or(NO_SLOT as usize), own]);
        first += tokens;
    }
    let [spans, slots] = [spans, slots].map(|pairs| d.indices(Rows::Sequences, 2, &pairs));
    let store = d.given(Rows::Slots, width, F32, &store);
    (d, State { store, spans, slots })
}
