//! Results that must agree bit for bit, however the work is cut up.

use std::io::Write;

use ternion_cpu::{CpuBackend, Isa};
use ternion_plan::{
    Activation, Affine, Attention, BasicOp, DType, Epilogue, FusedOp, InputPrecision, Layout, Linear, NO_SLOT, Norm,
    Op, Rows, Segment,
};

use crate::rig::{Rig, TERNARY, affine};

fn isas() -> impl Iterator<Item = Isa> {
    Isa::ALL.into_iter().filter(|isa| isa.is_available())
}

/// Products with every epilogue, tall enough for look-up tables and ragged in every way.
fn products(tokens: usize, layout: Layout) -> (Rig, Vec<Op>) {
    let mut rig = Rig::new(tokens);
    let rows = 1101;
    let cols = if matches!(layout, Layout::Affine(_)) { 1344 } else { 1353 };
    let precision = if layout == TERNARY { InputPrecision::Int8 } else { InputPrecision::Float };
    let x = rig.input(cols);
    let weight = rig.vector(cols);
    let segments =
        [rows, rows, 70].map(|rows| Segment { weight: rig.matrix(rows, cols, layout), bias: Some(rig.vector(rows)) });
    let residual = rig.input(rows);
    let out = rig.output(rows);
    let finishes = [
        (1, Epilogue::Residual { residual, out }),
        (2, Epilogue::Gate { activation: Activation::Silu, out }),
        (3, Epilogue::Store(vec![out, rig.output(rows), rig.output(70)])),
    ];
    let norm = Some(Norm { weight, eps: 1e-5 });
    let op = |(count, epilogue)| {
        FusedOp::Linear(Linear { norm, ..Linear::new(x, precision, segments[..count].to_vec(), epilogue) }).into()
    };
    (rig, finishes.map(op).into())
}

fn mixture(tokens: usize, layout: Layout) -> (Rig, Vec<Op>) {
    let mut rig = Rig::new(tokens);
    let ops = vec![FusedOp::Moe(rig.moe(layout)).into()];
    (rig, ops)
}

#[test]
fn the_thread_count_changes_nothing() {
    let mut cases = Vec::new();
    for tokens in [1, 7, 15, 90] {
        cases.extend([TERNARY, Layout::Dense(DType::BF16), affine(4)].map(|layout| products(tokens, layout)));
        cases.extend([Layout::Dense(DType::BF16), affine(4)].map(|layout| mixture(tokens, layout)));
        let mut rig = Rig::new(tokens);
        let attention = rig.attention(700);
        let mut ops = rig.recurrences(&[[0, tokens as u32]], &[[2, 0]]);
        ops.extend(
            [None, Some(300)].map(|window| {
                FusedOp::Attention { attention: Attention { window, ..attention }, incoming: None }.into()
            }),
        );
        cases.push((rig, ops));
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
    let mixtures = [Layout::Dense(DType::F16), affine(5)].map(|layout| mixture(285, layout));
    for (rig, ops) in
        [TERNARY, Layout::Dense(DType::F16), affine(4)].map(|layout| products(285, layout)).into_iter().chain(mixtures)
    {
        for (isa, op) in isas().flat_map(|isa| ops.iter().map(move |op| (isa, op))) {
            let mut backend = CpuBackend::new(Some(2), Some(isa)).unwrap();
            let all = rig.run(&mut backend, op, 285).unwrap();
            for tokens in [1, 2, 3, 4, 8, 9, 13, 16, 17, 35, 48, 60] {
                assert!(all.starts_with(&rig.run(&mut backend, op, tokens).unwrap()), "{op} on {isa}, {tokens} tokens");
            }
        }
    }
}

#[test]
fn the_matrix_unit_gives_the_bits_of_the_vector_kernels() {
    let Ok(mut amx) = CpuBackend::new(Some(2), Some(Isa::Amx)) else {
        // The test harness would capture `eprintln!`.
        let _ = writeln!(std::io::stderr(), "skipped comparing AMX with AVX-512: this processor lacks it");
        return;
    };
    let mut vectors = CpuBackend::new(Some(2), Some(Isa::Avx512Vnni)).unwrap();
    let plain = Affine::BITS.into_iter().zip(Affine::GROUPS.into_iter().cycle());
    let formats = plain.map(|(bits, group)| Affine::plain(bits, group, DType::F16)).chain(Affine::SPECIAL);
    let (rig, mixture) = mixture(200, affine(4));
    assert!(rig.run(&mut amx, &mixture[0], 200).unwrap() == rig.run(&mut vectors, &mixture[0], 200).unwrap());
    for layout in formats.map(Layout::Affine).chain([TERNARY]) {
        let mut rig = Rig::new(300);
        let span = if let Layout::Affine(affine) = layout { affine.span() } else { 129 };
        let x = rig.input(9 * span);
        let out = rig.output(70);
        let weight = rig.matrix(70, 9 * span, layout);
        let precision = if layout == TERNARY { InputPrecision::Int8 } else { InputPrecision::Float };
        let op = Op::from(FusedOp::Linear(Linear { precision, ..Linear::bare(x, weight, out) }));
        for tokens in [9, 16, 17, 32, 33, 65, 80, 300] {
            assert!(
                rig.run(&mut amx, &op, tokens).unwrap() == rig.run(&mut vectors, &op, tokens).unwrap(),
                "{op}, {tokens} tokens"
            );
        }
    }
}

#[test]
fn a_mixture_equals_its_fallback() {
    for (tokens, layout) in
        [1, 5, 40].into_iter().flat_map(|tokens| [(tokens, Layout::Dense(DType::BF16)), (tokens, affine(4))])
    {
        let mut rig = Rig::new(tokens);
        let moe = rig.moe(layout);
        let basic = rig.fallback(&FusedOp::Moe(moe));
        for isa in isas() {
            let mut backend = CpuBackend::new(Some(2), Some(isa)).unwrap();
            let [fused, unfused] = [&[FusedOp::Moe(moe).into()][..], &basic]
                .map(|ops| rig.run_all(&mut backend, ops, tokens, moe.out).unwrap());
            assert!(fused == unfused, "{layout} on {isa}, {tokens} tokens");
        }
    }
}

#[test]
fn a_recurrence_does_not_depend_on_the_other_sequences() {
    let ends = [[(17, 1), (3, 2)], [(1, NO_SLOT), (19, NO_SLOT)]];
    for isa in isas() {
        let mut backend = CpuBackend::new(Some(2), Some(isa)).unwrap();
        let [results, other_results] = ends.map(|[(second, its_source), (third, source)]| {
            let mut rig = Rig::new(25);
            let ops =
                rig.recurrences(&[[0, 5], [5, second], [5 + second, third]], &[[0, 0], [its_source, 1], [source, 2]]);
            Vec::from_iter(ops.iter().map(|op| rig.run(&mut backend, op, 25).unwrap()))
        });
        for (words, other_words) in results.iter().zip(other_results) {
            let first_five = ..words.len() / 5;
            assert!(words[first_five] == other_words[first_five] && *words != other_words, "on {isa}");
        }
    }
}

#[test]
fn a_state_that_nothing_refreshes_never_becomes_subnormal() {
    let mut rig = Rig::new(900);
    for op in rig.recurrences(&[[0, 900]], &[[0, 1]]) {
        let Op::Fused(FusedOp::Scan(scan)) = op else { continue };
        rig.set(scan.x, &vec![0f32; 900 * scan.x.width]);
        for isa in isas() {
            let mut backend = CpuBackend::new(Some(2), Some(isa)).unwrap();
            let store = rig.run_all(&mut backend, std::slice::from_ref(&op), 900, scan.state.store).unwrap();
            let state =
                store[scan.state.store.width..][..scan.state.store.width].iter().map(|&bits| f32::from_bits(bits));
            assert!(state.into_iter().all(|x| x.abs() < 1e-15 && !x.is_subnormal()), "on {isa}");
        }
    }
}

#[test]
fn affine_sums_are_exact_at_the_largest_codes() {
    let tokens = 7;
    let rows = 16;
    let cols = 256;
    for bits in Affine::BITS {
        let mut rig = Rig::new(tokens);
        let inputs = (0..tokens).map(|token| if token % 2 == 0 { 127.0 } else { -127.0 });
        let x = rig.output(cols);
        let out = rig.output(rows);
        rig.set(x, &Vec::<f32>::from_iter(inputs.clone().flat_map(|input| vec![input; cols])));
        let row =
            [vec![u8::MAX; cols * bits / 8], DType::F16.encode(&[1.0; 4]), DType::F16.encode(&[-2.0; 4])].concat();
        let op = BasicOp::MatMul { x, weight: rig.packed(rows, cols, affine(bits), row.repeat(rows)), out };
        let row_sum = cols as f32 * ((1 << bits) - 3) as f32;
        let expected: Vec<u32> = inputs.flat_map(|input| vec![(input * row_sum).to_bits(); rows]).collect();
        for isa in isas() {
            let got = rig.run(&mut CpuBackend::new(Some(2), Some(isa)).unwrap(), &op, tokens).unwrap();
            assert!(got == expected, "{bits} bits on {isa}");
        }
    }
}

#[test]
fn integer_sums_are_exact_at_the_extremes_of_every_code() {
    let tokens = 64;
    let rows = 1024;
    let cols = 2000;
    let mut rig = Rig::new(tokens);
    let mut codes: Vec<i8> = (0..tokens * cols).map(|_| rig.below(256) as i8).collect();
    codes[..cols].fill(i8::MIN);
    codes[cols..2 * cols].fill(i8::MAX);
    let x = rig.value(Rows::Tokens, cols, DType::I8);
    let out = rig.output(rows);
    rig.set(x, &codes);
    // Each quarter of the rows has one weight throughout.
    for quarters in [[-1, 0, 1, 1], [-1, 0, 1, 2]] {
        let byte = quarters.iter().rev().fold(0, |byte, weight| byte << 2 | (weight + 1) as u8);
        let op = BasicOp::MatMul { x, weight: rig.packed(rows, cols, TERNARY, vec![byte; rows / 4 * cols]), out };
        let sums = codes.chunks(cols).map(|codes| codes.iter().map(|&code| i32::from(code)).sum::<i32>());
        let expected = sums.flat_map(|sum| (0..rows).map(move |row| (sum * quarters[4 * row / rows]) as f32));
        let expected: Vec<u32> = expected.map(f32::to_bits).collect();
        for (isa, threads) in isas().flat_map(|isa| [(isa, 1), (isa, 2)]) {
            let mut backend = CpuBackend::new(Some(threads), Some(isa)).unwrap();
            // Only a single thread takes look-up tables for a half block of this matrix.
            for tokens in [1, 5, 9, 12, 15, tokens] {
                let got = rig.run(&mut backend, &op, tokens).unwrap();
                assert!(got == expected[..tokens * rows], "{quarters:?} on {isa}, {threads} threads, {tokens} tokens");
            }
        }
    }
}

#[test]
fn quantized_sums_are_exact_when_many_codes_are_at_their_limits() {
    let tokens = 23;
    let rows = 72;
    let cols = 1353;
    let mut rig = Rig::new(tokens);
    let code = |at: usize| match at / cols {
        0 => 127,
        1 => -127,
        // The first column makes the scale one.
        _ if at.is_multiple_of(cols) => 127,
        _ => [127, 126, -127, -126, 0, 5][rig.below(6)],
    };
    let codes: Vec<i32> = (0..tokens * cols).map(code).collect();
    let x = rig.output(cols);
    let out = rig.output(rows);
    rig.set(x, &Vec::from_iter(codes.iter().map(|&code| code as f32)));
    for kinds in [3, 4] {
        let stored: Vec<u8> = (0..rows * cols).map(|_| rig.below(kinds) as u8).collect();
        // A byte has a column of one row from each quarter.
        let byte = |at| (0..4).fold(0, |byte, quarter| byte | stored[quarter * rows / 4 * cols + at] << (2 * quarter));
        let weight = rig.packed(rows, cols, TERNARY, (0..rows / 4 * cols).map(byte).collect());
        let op = FusedOp::Linear(Linear { precision: InputPrecision::Int8, ..Linear::bare(x, weight, out) });
        let dot = |x: &[i32], row: &[u8]| x.iter().zip(row).map(|(x, &code)| x * (i32::from(code) - 1)).sum::<i32>();
        let expected = codes.chunks(cols).flat_map(|x| stored.chunks(cols).map(move |row| dot(x, row) as f32));
        let expected: Vec<u32> = expected.map(f32::to_bits).collect();
        for isa in isas() {
            let got = rig.run(&mut CpuBackend::new(Some(2), Some(isa)).unwrap(), &op, tokens).unwrap();
            assert!(got == expected, "{kinds} kinds of code on {isa}");
        }
    }
}
