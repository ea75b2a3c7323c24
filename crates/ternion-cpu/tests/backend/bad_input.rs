//! Bad input gives an error, and leaves the back end usable.

use std::fmt::Debug;

use ternion_cpu::{CpuBackend, Isa};
use ternion_plan::{Activation, Address, Backend, DType, Error, FROM_SAMPLED, Layout, Op, Result, Rows};

use crate::rig::{Rig, TERNARY};

fn backend() -> CpuBackend {
    CpuBackend::new(Some(2), None).unwrap()
}

#[track_caller]
fn assert_invalid<T: Debug>(result: Result<T>, words: &str) {
    assert!(matches!(&result, Err(Error::Invalid(message)) if message.contains(words)), "{result:?} lacks `{words}`");
}

#[test]
fn bad_settings() {
    for threads in [0, usize::MAX] {
        assert_invalid(CpuBackend::new(Some(threads), None).map(drop), "thread count");
    }
    assert_invalid("sse9".parse::<Isa>(), "avx512-vnni, avx2, portable");
    for isa in Isa::ALL {
        assert_eq!(isa.name().parse::<Isa>().unwrap(), isa);
        let refused = matches!(CpuBackend::new(Some(1), Some(isa)), Err(Error::Unavailable { .. }));
        assert_eq!(refused, !isa.is_available());
    }
}

#[test]
fn more_memory_than_there_is() {
    assert!(matches!(backend().allocate(1 << 62), Err(Error::OutOfMemory(_))));
    let mut rig = Rig::new(1);
    let (x, out) = (rig.output(1), rig.output(1));
    let weight = rig.packed(1 << 28, 1 << 28, Layout::Dense(DType::F32), Vec::new());
    assert!(matches!(rig.run(&mut backend(), &Op::MatMul { x, weight, out }, 1), Err(Error::OutOfMemory(_))));
}

#[test]
fn a_source_that_ends_early() {
    let mut rig = Rig::new(1);
    let (x, weight, out) = (rig.output(512), rig.packed(4096, 512, TERNARY, vec![0; 300_000]), rig.output(4096));
    assert!(matches!(rig.run(&mut backend(), &Op::MatMul { x, weight, out }, 1), Err(Error::Weights(_))));
}

#[test]
fn copies_past_a_buffer() {
    let mut backend = backend();
    let buffer = backend.allocate(8).unwrap();
    for address in [(buffer, 5), (buffer, u64::MAX), (buffer + 1, 0)].map(|(buffer, offset)| Address { buffer, offset })
    {
        assert_invalid(backend.write(address, &[0; 4]), "does not hold");
        assert_invalid(backend.start_read(address, 4), "does not hold");
    }
    assert_invalid(backend.finish_read(0, &mut []), "ticket");
}

#[test]
fn operands_that_alias_or_outgrow_their_room() {
    let (mut backend, mut rig) = (backend(), Rig::new(2));
    let (x, out, activation) = (rig.output(5), rig.output(5), Activation::Silu);
    assert_invalid(rig.run(&mut backend, &Op::Activate { activation, x, out: x }, 2), "shares memory");
    assert_invalid(rig.run(&mut backend, &Op::Activate { activation, x, out }, 3), "exceeds");
    rig.run(&mut backend, &Op::Activate { activation, x, out }, 2).unwrap();
}

#[test]
fn rows_and_tokens_out_of_range() {
    let (mut backend, mut rig) = (backend(), Rig::new(2));
    let (x, out) = (rig.output(2), rig.output(2));
    let indices = rig.indices(Rows::Outputs, 1, &[0, 2]);
    assert_invalid(rig.run(&mut backend, &Op::Gather { x, indices, out }, 2), "row 2");
    let score = Op::LogProb { logits: x, targets: indices, out: rig.output(1) };
    assert_invalid(rig.run(&mut backend, &score, 2), "target token 2");
    let (table, tokens) = (rig.matrix(3, 2, TERNARY), rig.indices(Rows::Tokens, 1, &[0, FROM_SAMPLED + 2]));
    assert_invalid(rig.run(&mut backend, &Op::Embed { table, tokens, sampled: indices, out }, 2), "sampled row 2");
}

#[test]
fn batches_that_leave_the_cache() {
    let mut backend = backend();
    for fault in 0..7 {
        let mut rig = Rig::new(2);
        let attention = rig.attention(40);
        let (batch, cache) = (attention.batch, attention.cache);
        let (value, contents, words) = [
            (batch.tables, [0, 2], "cache block 2"),
            (batch.positions, [63, 64], "past the block tables"),
            (batch.positions, [u32::MAX, 0], "not one run"),
            (batch.table_starts, [u32::MAX; 2], "past the block tables"),
            (batch.table_starts, [0, 1], "not one run"),
            (batch.spans, [0, u32::MAX], "do not cover"),
            (batch.spans, [0, 1], "do not cover"),
        ][fault];
        rig.set(value, &contents);
        let x = rig.output(cache.heads * cache.head_dim);
        let append = Op::Append { x, store: cache.keys, head_dim: cache.head_dim, batch };
        for op in [append, Op::Attention { attention, incoming: None }] {
            assert_invalid(rig.run(&mut backend, &op, 2), words);
        }
    }
}
