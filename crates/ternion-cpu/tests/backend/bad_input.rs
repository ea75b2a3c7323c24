//! Bad input gives an error, and leaves the back end usable.

use std::fmt::Debug;

use ternion_cpu::{CpuBackend, Isa};
use ternion_plan::{
    Activation, Address, Backend, BasicOp, DType, Error, FROM_SAMPLED, FusedOp, Layout, LogProb, Mask, Moe, NO_SLOT,
    Op, Penalize, PenaltyRow, Result, Routing, Rows, Segment, TokenRecord,
};

use crate::rig::{Rig, TERNARY, affine};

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
    assert_invalid(
        "sse9".parse::<Isa>(),
        "amx, avx512-bf16, avx512-vnni, avx-vnni, avx2, neon-i8mm, neon-dotprod, neon, portable",
    );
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
    let x = rig.output(1);
    let out = rig.output(1);
    let weight = rig.packed(1 << 28, 1 << 28, Layout::Dense(DType::F32), Vec::new());
    assert!(matches!(rig.run(&mut backend(), &BasicOp::MatMul { x, weight, out }, 1), Err(Error::OutOfMemory(_))));
}

#[test]
fn a_source_that_ends_early() {
    let mut rig = Rig::new(1);
    let (x, weight, out) = (rig.output(512), rig.packed(4096, 512, TERNARY, vec![0; 300_000]), rig.output(4096));
    assert!(matches!(rig.run(&mut backend(), &BasicOp::MatMul { x, weight, out }, 1), Err(Error::Weights(_))));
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
    let mut backend = backend();
    let mut rig = Rig::new(2);
    let x = rig.output(5);
    let out = rig.output(5);
    let activation = Activation::Silu;
    assert_invalid(rig.run(&mut backend, &BasicOp::Activate { activation, x, out: x }, 2), "shares memory");
    assert_invalid(rig.run(&mut backend, &BasicOp::Activate { activation, x, out }, 3), "exceeds");
    rig.run(&mut backend, &BasicOp::Activate { activation, x, out }, 2).unwrap();
}

#[test]
fn rows_and_tokens_out_of_range() {
    let mut backend = backend();
    let mut rig = Rig::new(2);
    let x = rig.output(2);
    let out = rig.output(2);
    let indices = rig.indices(Rows::Outputs, 1, &[0, 2]);
    assert_invalid(rig.run(&mut backend, &BasicOp::Gather { x, indices, out }, 2), "row 2");
    let queries = rig.indices(Rows::Outputs, 2, &[0, 0, FROM_SAMPLED + 2, 0]);
    let top_tokens = rig.output(1);
    let score = BasicOp::LogProb(LogProb { logits: x, queries, sampled: indices, top_tokens, out });
    assert_invalid(rig.run(&mut backend, &score, 2), "sampled row 2");
    let table = rig.matrix(3, 2, TERNARY);
    let tokens = rig.indices(Rows::Tokens, 1, &[0, FROM_SAMPLED + 2]);
    assert_invalid(rig.run(&mut backend, &BasicOp::Embed { table, tokens, sampled: indices, out }, 2), "sampled row 2");
}

#[test]
fn penalties_that_leave_their_row_or_their_records() {
    let faults = [([0, 1], 2, "sampled row 2"), ([1, 2], 0, "past the token records"), ([1, 1], 0, "token 5")];
    for (span, pending, words) in faults {
        let mut rig = Rig::new(2);
        let logits = rig.output(5);
        let sampled = rig.indices(Rows::Outputs, 1, &[0, 0]);
        let [penalties, records] =
            [PenaltyRow::WORDS, TokenRecord::WORDS].map(|width| rig.value(Rows::Outputs, width, DType::U32));
        rig.set(penalties, &[PenaltyRow::NEUTRAL, PenaltyRow { span, pending, ..PenaltyRow::NEUTRAL }]);
        rig.set(records, &[4, 5].map(|token| TokenRecord { token, ..TokenRecord::default() }));
        let op = BasicOp::Penalize(Penalize { logits, penalties, records, sampled });
        assert_invalid(rig.run(&mut backend(), &op, 2), words);
    }
}

#[test]
fn a_mask_that_is_not_there() {
    let mut rig = Rig::new(2);
    let [choices, masks] = [[Mask::NONE, 2], [1, 1]].map(|words| rig.indices(Rows::Outputs, 1, &words));
    let op = BasicOp::Mask(Mask { logits: rig.output(5), choices, masks });
    assert_invalid(rig.run(&mut backend(), &op, 2), "mask 2");
}

#[test]
fn batches_that_leave_the_cache() {
    let mut backend = backend();
    for fault in 0..7 {
        let mut rig = Rig::new(2);
        let attention = rig.attention(40);
        let batch = attention.batch;
        let cache = attention.cache;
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
        let x = rig.output(cache.heads * cache.keys.head_dim);
        let append = BasicOp::Append { x, store: cache.keys, batch };
        for op in [Op::Basic(append), FusedOp::Attention { attention, incoming: None }.into()] {
            assert_invalid(rig.run(&mut backend, &op, 2), words);
        }
    }
}

#[test]
fn layouts_that_contradict_their_shapes() {
    for (experts, cols, layout) in [(1, 96, affine(4)), (1, 64, affine(7)), (2, 64, TERNARY), (0, 64, affine(4))] {
        let mut rig = Rig::new(1);
        let x = rig.output(cols);
        let weight = rig.stack(experts, 4, cols, layout);
        let out = rig.output(4);
        let result = rig.run(&mut backend(), &BasicOp::MatMul { x, weight, out }, 1);
        assert!(matches!(&result, Err(Error::Weights(message)) if message.contains("cannot be")), "{result:?}");
    }
}

#[test]
fn experts_that_are_not_in_the_stack() {
    let mut backend = backend();
    let mut rig = Rig::new(2);
    let moe = rig.moe(affine(4));
    let Moe { x, routing: routing @ Routing { chosen, .. }, up: Segment { weight, .. }, hidden: out, .. } = moe;
    for expert in [7, u32::MAX] {
        rig.set(chosen, &[0, 1, 2, 6, expert, 3]);
        let op = BasicOp::IndexedMatMul { x, weight, chosen, out };
        assert_invalid(rig.run(&mut backend, &op, 2), &format!("expert {expert} is out of range"));
    }
    let too_few = Routing { logits: rig.input(2), ..routing };
    assert_invalid(rig.run(&mut backend, &BasicOp::Route(too_few), 2), "3 of 2 experts");
    let down = Segment { weight: rig.stack(2, moe.down.weight.rows, moe.down.weight.cols, affine(4)), bias: None };
    assert_invalid(rig.run(&mut backend, &FusedOp::Moe(Moe { down, ..moe }), 2), "do not fit");
    rig.run(&mut backend, &FusedOp::Moe(moe), 2).unwrap();
}

#[test]
fn sequences_that_leave_their_slots() {
    let mut backend = backend();
    let good_spans = [[0, 1], [1, 2]];
    let good_slots = [[2, 0], [2, 1]];
    let faults = [
        (good_spans, [[0, 0], [1, 3]], "state slot 3 is out of range"),
        (good_spans, [[3, 0], [1, 1]], "state slot 3 is out of range"),
        (good_spans, [[0, NO_SLOT], [1, 1]], "out of range"),
        (good_spans, [[NO_SLOT, 1], [NO_SLOT, 1]], "which another writes"),
        (good_spans, [[1, 0], [1, 1]], "which another writes"),
        ([[0, 1], [1, u32::MAX]], good_slots, "do not cover"),
        ([[1, 2], [0, 1]], good_slots, "do not cover"),
        ([[0, 3], [9, 0]], good_slots, "no tokens"),
    ];
    let mut rig = Rig::new(3);
    for (spans, slots, words) in faults {
        for op in rig.recurrences(&spans, &slots) {
            assert_invalid(rig.run(&mut backend, &op, 3), words);
        }
    }
    for op in rig.recurrences(&good_spans, &good_slots) {
        rig.run(&mut backend, &op, 3).unwrap();
    }
}
