//! Results that must agree bit for bit, however the work is cut up.

use ternion_cpu::{CpuBackend, Isa};
use ternion_plan::{Activation, DType, Finish, InputPrecision, Layout, Linear, Norm, Op, Rows, Segment};

use crate::rig::{Rig, TERNARY};

fn isas() -> impl Iterator<Item = Isa> {
    Isa::ALL.into_iter().filter(|isa| isa.is_available())
}

/// Products with every epilogue, tall enough for look-up tables and ragged in every way.
fn products(tokens: usize, layout: Layout) -> (Rig, Vec<Op>) {
    let (mut rig, rows, cols) = (Rig::new(tokens), 1101, 1353);
    let precision = if layout == TERNARY { InputPrecision::Int8 } else { InputPrecision::Float };
    let (x, weight) = (rig.random(Rows::Tokens, cols, DType::F32), rig.random(Rows::One, cols, DType::F32));
    let segments = [rows, rows, 70].map(|rows| Segment {
        weight: rig.matrix(rows, cols, layout),
        bias: Some(rig.random(Rows::One, rows, DType::F32)),
    });
    let (residual, out) = (rig.random(Rows::Tokens, rows, DType::F32), rig.output(rows));
    let finishes = [
        (1, Finish::Residual { residual, out }),
        (2, Finish::Gate { activation: Activation::Silu, out }),
        (3, Finish::Store(vec![out, rig.output(rows), rig.output(70)])),
    ];
    let norm = Some(Norm { weight, eps: 1e-5 });
    let op = |(count, finish)| Op::Linear(Linear { x, norm, precision, segments: segments[..count].to_vec(), finish });
    (rig, finishes.map(op).into())
}

#[test]
fn the_thread_count_changes_nothing() {
    let mut cases = Vec::new();
    for tokens in [1, 7, 90] {
        cases.extend([TERNARY, Layout::Dense(DType::BF16)].map(|layout| products(tokens, layout)));
        let mut rig = Rig::new(tokens);
        let attention = rig.attention(700);
        cases.push((rig, vec![Op::Attention { attention, incoming: None }]));
    }
    for isa in isas() {
        let mut backends = [1, 2, 5, 40].map(|threads| CpuBackend::new(Some(threads), Some(isa)).unwrap());
        for (rig, op) in cases.iter().flat_map(|(rig, ops)| ops.iter().map(move |op| (rig, op))) {
            let results = backends.each_mut().map(|backend| rig.run(backend, op, rig.sizes.tokens).unwrap());
            assert!(results.iter().all(|result| *result == results[0]), "{op} on {isa}, {:?}", rig.sizes);
        }
    }
}

#[test]
fn a_product_does_not_depend_on_the_other_tokens() {
    for layout in [TERNARY, Layout::Dense(DType::F16)] {
        let (rig, ops) = products(285, layout);
        for (isa, op) in isas().flat_map(|isa| ops.iter().map(move |op| (isa, op))) {
            let mut backend = CpuBackend::new(Some(2), Some(isa)).unwrap();
            let all = rig.run(&mut backend, op, 285).unwrap();
            for tokens in [1, 2, 3, 4, 8, 9, 35, 60] {
                assert!(all.starts_with(&rig.run(&mut backend, op, tokens).unwrap()), "{op} on {isa}, {tokens} tokens");
            }
        }
    }
}

#[test]
fn integer_sums_are_exact_at_the_extremes_of_every_code() {
    let (tokens, rows, cols) = (64, 1024, 2000);
    let mut rig = Rig::new(tokens);
    let mut codes: Vec<i8> = (0..tokens * cols).map(|_| rig.below(256) as i8).collect();
    codes[..cols].fill(i8::MIN);
    codes[cols..2 * cols].fill(i8::MAX);
    let (x, out) = (rig.value(Rows::Tokens, cols, DType::I8), rig.output(rows));
    rig.set(x, &codes);
    // Each quarter of the rows has one weight throughout.
    for quarters in [[-1, 0, 1, 1], [-1, 0, 1, 2]] {
        let byte = quarters.iter().rev().fold(0, |byte, weight| byte << 2 | (weight + 1) as u8);
        let op = Op::MatMul { x, weight: rig.packed(rows, cols, TERNARY, vec![byte; rows / 4 * cols]), out };
        let sums = codes.chunks(cols).map(|codes| codes.iter().map(|&code| i32::from(code)).sum::<i32>());
        let expected = sums.flat_map(|sum| (0..rows).map(move |row| (sum * quarters[4 * row / rows]) as f32));
        let expected: Vec<u32> = expected.map(f32::to_bits).collect();
        for (isa, tokens) in isas().flat_map(|isa| [1, 5, 12, tokens].map(|tokens| (isa, tokens))) {
            let got = rig.run(&mut CpuBackend::new(Some(2), Some(isa)).unwrap(), &op, tokens).unwrap();
            assert!(got == expected[..tokens * rows], "{quarters:?} on {isa}, {tokens} tokens");
        }
    }
}
