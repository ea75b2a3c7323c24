//! Which products are launched together, and which of them wait for one another.

use std::ops::Range;

use ternion_models::{Bits, RandomFormat, RandomWeights};
use ternion_plan::{Address, DType, FusedOp, Layout, Linear, Op, Program, RowClass, Rows, Sizes, Value, Weight, place};

use super::{ADA, HOPPER, TURING, model_ops};
use crate::launch::{Arg, Launch};
use crate::select::{Selector, chains};
use crate::target::Target;

const CAPACITY: Sizes = Sizes {
    tokens: 8,
    sequences: 8,
    singles: 8,
    outputs: 8,
    longest: 0,
    blocks: [1; 2],
    table_entries: 1,
    slots: 1,
    records: 1,
};

/// Those of a step of so many `rows`.
fn chains_of(target: Target, ops: &[Op], addresses: &[Option<Address>], rows: usize) -> Vec<(Range<usize>, Launch)> {
    let class = RowClass::of(rows);
    let launches = Vec::from_iter(ops.iter().map(|op| Selector::new(target, class, CAPACITY).launches(op).unwrap()));
    let program = Program { ops, class, capacity: CAPACITY, addresses, workspace: None };
    let mut all = chains(target, &program, &launches);
    all.retain(|(_, launch)| launch.runs_in(&Sizes { tokens: rows, sequences: rows, ..CAPACITY }));
    all
}

/// Those of the body of a real model in 4 bits.
pub fn model_chains(target: Target, name: &str, rows: usize) -> Vec<(Range<usize>, Launch)> {
    let format = RandomFormat::Affine(Bits::Four);
    let selector = Selector::new(target, RowClass::of(rows), CAPACITY);
    let (graph, ops) = model_ops(selector, name, RandomWeights::new(format, format), 1);
    let scratch = place(&graph, &Vec::from_iter(ops.iter().map(Op::operands)), CAPACITY).offsets;
    let address =
        |id| scratch.get(&id).map_or(Address { buffer: id + 1, offset: 0 }, |&offset| Address { buffer: 0, offset });
    let addresses = Vec::from_iter((0..graph.values().len()).map(address).map(Some));
    chains_of(target, &ops, &addresses, rows)
}

fn afters(launch: &Launch) -> Vec<u8> {
    let Some(Arg::Wide(packed)) = launch.args.last().map(|it| it.arg) else { panic!("they are its last argument") };
    packed.to_le_bytes()[..launch.links.len()].to_vec()
}

#[test]
fn all_the_products_between_two_layers_attentions_are_one_launch() {
    for (name, layers, waits) in [("llama-8b", 32, &[0, 1, 2, 3][..]), ("qwen3-30b-a3b", 48, &[0, 1, 2, 3, 4])] {
        for (target, rows) in [(HOPPER, 1), (HOPPER, 2), (HOPPER, 3), (HOPPER, 8), (ADA, 1), (ADA, 4)] {
            let mut all = model_chains(target, name, rows);
            all.truncate(layers - 1);
            assert_eq!(all.len(), layers - 1, "{name}, {rows} rows on {target:?}");
            assert!(all.is_sorted_by(|(ops, _), (next, _)| ops.end + 1 == next.start));
            for (_, launch) in &all {
                assert_eq!(afters(launch), waits);
                assert!(launch.is_cooperative && launch.shared_bytes <= target.shared_bytes);
                crate::signature::check(launch).unwrap();
            }
        }
        assert!(model_chains(TURING, name, 1).is_empty());
    }
}

#[test]
fn a_hybrids_gates_and_their_norms_are_within_its_chains() {
    for rows in [1, 4] {
        let all = model_chains(HOPPER, "qwen3.5-27b", rows);
        // Between two is attention, or a convolution and a scan.
        let gaps = Vec::from_iter(all.windows(2).map(|pair| pair[1].0.start - pair[0].0.end));
        assert_eq!(gaps[..8], [2, 2, 1, 2, 2, 2, 1, 2]);
    }
}

#[test]
fn a_link_waits_only_for_those_whose_memory_it_shares() {
    let value = |id| Value { id, rows: Rows::Tokens, width: 256, dtype: DType::F32 };
    let weight = Weight { id: 0, experts: 1, scale: 1.0, rows: 256, cols: 256, layout: Layout::Dense(DType::F16) };
    // The last value has the second half of the first one's room, and the others lie apart.
    let bytes = CAPACITY.bytes(value(0));
    let addresses = [0, 2 * bytes, 3 * bytes, 4 * bytes, bytes / 2].map(|offset| Some(Address { buffer: 0, offset }));
    let waits = |products: &[[usize; 2]]| {
        let op = |&[x, out]: &[usize; 2]| FusedOp::Linear(Linear::bare(value(x), weight, value(out))).into();
        let [(_, launch)] = &chains_of(HOPPER, &Vec::from_iter(products.iter().map(op)), &addresses, 1)[..] else {
            panic!()
        };
        assert_eq!(launch.is_cooperative, afters(launch).iter().any(|&after| after > 0));
        afters(launch)
    };
    assert_eq!(waits(&[[0, 1], [0, 2]]), [0, 0]);
    assert_eq!(waits(&[[0, 1], [0, 2], [1, 3]]), [0, 0, 1]);
    assert_eq!(waits(&[[0, 1], [0, 2], [2, 3]]), [0, 0, 2]);
    assert_eq!(waits(&[[0, 1], [2, 4]]), [0, 1]);
    assert_eq!(waits(&[[0, 1], [2, 1]]), [0, 1]);
}
