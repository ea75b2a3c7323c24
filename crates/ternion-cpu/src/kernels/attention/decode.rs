//! Attention for single tokens, which is bound by reading the cache.
//!
//! What a token sees is cut into *splits*, whose number depends on its length alone. A task takes one split of one key
//! head, with the lanes along the head, and the last of a head's tasks to finish merges their partial results. Neighbours with the
//! same blocks, such as the tokens of a draft, share their tasks, so that a split comes from memory once.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::AcqRel;

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use half::f16;
use ternion_plan::{BLOCK_TOKENS, Result};

use super::block::{Ahead, HEADS_AT_ONCE, Heads, KvBlock, Tally, Vectors, Weights};
use super::{Problem, is_tiled, within_block};
use crate::disjoint::Disjoint;
use crate::kernels::cache::{Element, StoreReader};
use crate::kernels::row::row;
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, VectorMath, prefetch_early, vectorized};
use crate::workspace::Workspace;

const MIN_SPLIT_BLOCKS: usize = 4;
const MAX_SPLITS: usize = 16;

/// A token, and its place among the splits of all tokens.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Query {
    token: usize,
    first_split: usize,
    splits: usize,
    /// How many queries, from this one on, its tasks are for. It is zero if an earlier one's are for it.
    served: usize,
}

pub fn attend<S: Simd>(s: S, pool: &mut Pool, workspace: &mut Workspace, problem: &Problem<'_>) -> Result<()> {
    let &Problem { paging, kv_heads, group, .. } = problem;
    // Each token with its splits. Those of a prompt are work enough for all threads as they are.
    let tokens = || {
        problem.shares().flat_map(|[_, tokens]| {
            let most = if is_tiled(tokens.len()) { 1 } else { MAX_SPLITS };
            tokens.map(move |token| (token, problem.blocks(token).len().div_ceil(MIN_SPLIT_BLOCKS).min(most)))
        })
    };
    let tasks = tokens().map(|(_, splits)| splits).sum::<usize>() * kv_heads;
    let dim = problem.padded_dim();
    let sums_lines = sums_lines(group, dim / LANES);
    let partial_lines = sums_lines + group.div_ceil(HEADS_AT_ONCE) * size_of::<Tally>() / size_of::<Line>();
    let lens = [tokens().count() * size_of::<Query>() / 4, tasks * partial_lines * LANES, tokens().count() * kv_heads];
    let [queries, partials, finished] = workspace.slices(lens)?;
    finished.fill(0.0);
    // SAFETY: the words are borrowed exclusively, and have the size and the alignment of atomic ones.
    let finished: &[AtomicU32] = unsafe { std::slice::from_raw_parts(finished.as_mut_ptr().cast(), finished.len()) };
    let (queries, partials): (&mut [Query], &mut [Line]) = (cast_slice_mut(queries), cast_slice_mut(partials));
    let mut first_split = 0;
    for (query, (token, splits)) in queries.iter_mut().zip(tokens()) {
        *query = Query { token, first_split, splits, served: 0 };
        first_split += query.splits;
    }
    let share_blocks = |a, b| paging.share_blocks(a, b) && !problem.is_sparse(b);
    for alike in queries.chunk_by_mut(|a, b| a.splits == b.splits && share_blocks(a.token, b.token)) {
        alike[0].served = alike.len();
    }

    // Tasks, and their partial results, are ordered by token, then key head, then split.
    let parts = Disjoint::new(partials);
    let attend_split = if problem.keys.is_quantized() { attend_split::<S, i8> } else { attend_split::<S, f16> };
    // Each half of the staging holds a block's padded elements, and then any multipliers.
    pool.run_with_scratch(tasks, [sums_lines * LANES, BLOCK_TOKENS * dim], |task, [q, staging]| {
        let first = queries.partition_point(|query| query.first_split * kv_heads <= task) - 1;
        let index = task - queries[first].first_split * kv_heads;
        for (query, finished) in
            queries[first..][..queries[first].served].iter().zip(finished[first * kv_heads..].chunks(kv_heads))
        {
            let blocks = problem.blocks(query.token);
            let kv_head = index / query.splits;
            let split = index % query.splits;
            let start_of = |split| blocks.start + blocks.len() * split / query.splits;
            let blocks = start_of(split)..start_of(split + 1);
            // SAFETY: one task makes each partial result.
            let partial = unsafe { parts.part((query.first_split * kv_heads + index) * partial_lines, partial_lines) };
            attend_split(s, problem, (query.token, kv_head), blocks, cast_slice_mut(q), staging, partial);
            if finished[kv_head].fetch_add(1, AcqRel) as usize + 1 < query.splits {
                continue;
            }
            let start = (query.first_split * kv_heads + kv_head * query.splits) * partial_lines;
            // SAFETY: the count shows that all of the head's other splits have been written.
            let partials = unsafe { parts.view(start, query.splits * partial_lines) };
            for member in 0..group {
                // SAFETY: only one task is the last of this key head and token.
                let out = unsafe { problem.out(query.token, kv_head * group + member) };
                let sink_weight = |top| problem.sink_weight(kv_head * group + member, top);
                merge(s, partials.chunks(partial_lines), (group, member), sink_weight, out);
            }
        }
    })
}

/// The lines that a group's queries take, and their sums. They lie in [`Heads`], with each four heads after the last.
fn sums_lines(group: usize, vectors: usize) -> usize {
    group.next_multiple_of(HEADS_AT_ONCE) * vectors
}

/// Leaves in `partial` the weighted sums of the group's heads, followed by their tallies.
fn attend_split<S: Simd, E: Element>(
    s: S,
    problem: &Problem<'_>,
    (token, kv_head): (usize, usize),
    blocks: Range<usize>,
    q: &mut [Heads],
    staging: &mut [f32],
    partial: &mut [Line],
) {
    let (&Problem { paging, group, head_dim, .. }, dim) = (problem, problem.padded_dim());
    let vectors = dim / LANES;
    let table = paging.table(token);
    for member in 0..group {
        let q = &mut q[member / HEADS_AT_ONCE * vectors..];
        let head = &mut staging[..head_dim];
        vectorized!(s, {
            problem.q.get(s, token, kv_head * group + member, head);
            for (q, part) in q.iter_mut().zip(head.chunks(LANES)) {
                q[member % HEADS_AT_ONCE] = cast(s.load(part) * s.splat(problem.scale));
            }
        });
    }
    let (sums, tallies) = partial.split_at_mut(sums_lines(group, vectors));
    let (sums, tallies): (&mut [Heads], &mut [Tally]) = (cast_slice_mut(sums), cast_slice_mut(tallies));
    sums.fill(Heads::zeroed());
    tallies.fill(Tally::EMPTY);
    let (seen, is_sparse) = (problem.seen(token), problem.is_sparse(token));
    let (for_keys, for_values) = staging.split_at_mut(BLOCK_TOKENS * dim / 2);
    for index in blocks {
        let first_slot = problem.first_slot(table, index, kv_head);
        let within = within_block(&seen, index);
        let positions = index * BLOCK_TOKENS + within.start..index * BLOCK_TOKENS + within.end;
        let slots = first_slot + within.start..first_slot + within.end;
        let scattered = is_sparse.then(|| positions.clone().map(|position| problem.slot(token, position, kv_head)));
        let next = problem.slot(token, (index + 1).min((seen.end - 1) / BLOCK_TOKENS) * BLOCK_TOKENS, kv_head);
        let next = next - next % BLOCK_TOKENS;
        let stores = [problem.keys, problem.values];
        if E::IS_CODE {
            let scales = stores.iter().flat_map(|store| store.scales(next..next + BLOCK_TOKENS).chunks(2 * LANES));
            scales.for_each(|line| prefetch_early(line.as_ptr()));
        }
        let [keys, values] = [(problem.keys, &mut *for_keys), (problem.values, &mut *for_values)].map(
            |(store, staging)| match scattered.clone() {
                Some(slots) => gathered(s, store, slots, head_dim, staging),
                None => vectors_of(s, store, slots.clone(), head_dim, staging),
            },
        );
        let block = KvBlock::<E> {
            keys,
            values,
            slots: within.len(),
            soft_cap: problem.soft_cap,
            biases: None,
            ahead: Ahead(stores.map(|store| store.elements::<E>(next..next + 1).as_ptr().cast())),
        };
        for (four, tally) in tallies.iter_mut().enumerate() {
            let q = row(q, vectors, four);
            let sums = &mut sums[four * vectors..][..vectors];
            let heads = kv_head * group + four * HEADS_AT_ONCE..(kv_head + 1) * group;
            let biases = problem.relative_bias.map(|_| biases_of(problem, token, heads, positions.clone()));
            let block = KvBlock { biases: biases.as_ref(), ..block };
            match group - four * HEADS_AT_ONCE {
                1 => block.absorb::<S, 1>(s, q, sums, tally),
                2 => block.absorb::<S, 2>(s, q, sums, tally),
                3 => block.absorb::<S, 3>(s, q, sums, tally),
                _ => block.absorb::<S, HEADS_AT_ONCE>(s, q, sums, tally),
            }
        }
    }
}

/// For the first four of `heads`.
fn biases_of(problem: &Problem<'_>, token: usize, heads: Range<usize>, positions: Range<usize>) -> Weights {
    let mut biases = Weights::zeroed();
    for (member, bias) in heads.take(HEADS_AT_ONCE).filter_map(|head| problem.bias(token, head)).enumerate() {
        biases.iter_mut().zip(positions.clone()).for_each(|(biases, position)| biases[member] = bias(position));
    }
    biases
}

/// Some slots of one block, where they lie if their heads are whole vectors.
#[inline(always)]
fn vectors_of<'a, S: Simd, E: Element>(
    s: S,
    store: StoreReader<'a>,
    slots: Range<usize>,
    head_dim: usize,
    staging: &'a mut [f32],
) -> Vectors<'a, E> {
    if !head_dim.is_multiple_of(LANES) {
        return gathered(s, store, slots, head_dim, staging);
    }
    let multipliers = if E::IS_CODE { store.multipliers(s, slots.clone(), staging) } else { &[] };
    Vectors { elements: cast_slice(store.elements::<E>(slots)), multipliers }
}

/// Up to a block's worth of slots, copied to `staging` with zeros after each head.
fn gathered<'a, S: Simd, E: Element>(
    s: S,
    store: StoreReader<'_>,
    slots: impl ExactSizeIterator<Item = usize>,
    head_dim: usize,
    staging: &'a mut [f32],
) -> Vectors<'a, E> {
    let dim = head_dim.next_multiple_of(LANES);
    let (padded, multipliers) = staging.split_at_mut(BLOCK_TOKENS * dim * size_of::<E>() / size_of::<f32>());
    let padded = &mut cast_slice_mut::<_, E>(padded)[..slots.len() * dim];
    let mut filled = 0;
    for (slot, to) in slots.zip(padded.chunks_mut(dim)) {
        to[..head_dim].copy_from_slice(store.elements(slot..slot + 1));
        to[head_dim..].fill(E::zeroed());
        filled += store.multipliers(s, slot..slot + 1, &mut multipliers[filled..]).len();
    }
    Vectors { elements: cast_slice(padded), multipliers: &multipliers[..filled] }
}

/// Combines the splits' results for one member of a group.
fn merge<'a, S: Simd>(
    s: S,
    partials: impl Iterator<Item = &'a [Line]> + Clone,
    (group, member): (usize, usize),
    sink_weight: impl Fn(f32) -> f32,
    out: &mut [f32],
) {
    let vectors = out.len().div_ceil(LANES);
    vectorized!(s, {
        let (mut tops, mut totals) = ([f32::NEG_INFINITY; MAX_SPLITS], [0.0; MAX_SPLITS]);
        for (split, partial) in partials.clone().enumerate() {
            let tallies: &[Tally] = cast_slice(&partial[sums_lines(group, vectors)..]);
            (tops[split], totals[split]) = tallies[member / HEADS_AT_ONCE].of(member % HEADS_AT_ONCE);
        }
        let tops: S::Floats = cast(tops);
        let top = s.largest(tops);
        let decays = s.exp(tops - s.splat(top));
        let shares: [f32; MAX_SPLITS] = cast(decays / s.splat(s.sum(decays * cast(totals)) + sink_weight(top)));
        for (at, out) in out.chunks_mut(LANES).enumerate() {
            let line = (member / HEADS_AT_ONCE * vectors + at) * HEADS_AT_ONCE + member % HEADS_AT_ONCE;
            let mut sum = s.zero();
            for (partial, &share) in partials.clone().zip(&shares) {
                sum = s.mul_add(cast(partial[line]), s.splat(share), sum);
            }
            s.store(sum, out);
        }
    })
}
