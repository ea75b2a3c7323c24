//! Attention for runs of tokens, which is bound by arithmetic.
//!
//! A task takes a *tile* of queries that share a key head, one in each lane, so the softmax needs no sums across
//! lanes. The tile is cut into *strips* of `P` vectors, and each block of the cache is widened once for all of them.

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use ternion_plan::{BLOCK_TOKENS, Result};

use super::{Problem, soft_cap, within_block};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, VectorMath, vectorized};
use crate::workspace::Workspace;

const TILE_QUERIES: usize = 128;

/// Queries of one key head, numbered by token and then by member of the group.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    first: usize,
    len: usize,
}

/// The running softmax of one vector of queries.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tally {
    /// The largest score so far, to which the weights are relative.
    top: Line,
    total_weight: Line,
}

pub fn attend<S: Simd>(s: S, pool: &mut Pool, workspace: &mut Workspace, problem: &Problem<'_>) -> Result<()> {
    let group = problem.group;
    let dim = problem.padded_dim();
    let all_tiles = || {
        problem.shares().flat_map(|[tokens, _]| {
            let end = tokens.end * group;
            (tokens.start * group..end)
                .step_by(TILE_QUERIES)
                .map(move |first| Tile { first, len: TILE_QUERIES.min(end - first) })
        })
    };
    let tiles: &mut [Tile] = cast_slice_mut(workspace.words(all_tiles().count() * size_of::<Tile>() / 4)?);
    // Later tiles see more of the cache. They go first, which leaves the short ones to even out the finish.
    tiles.iter_mut().rev().zip(all_tiles()).for_each(|(slot, tile)| *slot = tile);
    let scratch = [TILE_QUERIES * dim, TILE_QUERIES * dim, BLOCK_TOKENS * dim, BLOCK_TOKENS * dim];
    pool.run_with_scratch(tiles.len() * problem.kv_heads, scratch, |task, scratch| {
        let attend_tile = if S::ROOMY { attend_tile::<S, 2, 8> } else { attend_tile::<S, 1, 4> };
        // SAFETY: each tile of each key head is one task, and tiles do not overlap.
        unsafe { attend_tile(s, problem, tiles[task % tiles.len()], task / tiles.len(), scratch) };
    })
}

/// Keeps `P` vectors of queries by `T` keys, or by `T` elements of the values, in registers.
///
/// # Safety
/// No other thread may be working on the same queries.
unsafe fn attend_tile<S: Simd, const P: usize, const T: usize>(
    s: S,
    problem: &Problem<'_>,
    tile: Tile,
    kv_head: usize,
    [q, sums, keys, values]: [&mut [f32]; 4],
) {
    let (&Problem { paging, group, head_dim, .. }, dim, width) = (problem, problem.padded_dim(), P * LANES);
    let token_and_head = |query| ((tile.first + query) / group, kv_head * group + (tile.first + query) % group);
    // `q` and `sums` are indexed by strip, then by element of the head, then by query.
    let strips = tile.len.div_ceil(width);
    let strip_len = dim * width;
    let start_of = |query| query / width * strip_len + query % width;
    q[..strips * strip_len].fill(0.0);
    sums[..strips * strip_len].fill(0.0);
    let mut seen = [const { 0..0 }; TILE_QUERIES];
    for (query, positions) in seen.iter_mut().enumerate().take(tile.len) {
        let ((token, head), unscaled) = (token_and_head(query), &mut keys[..head_dim]);
        vectorized!(s, {
            problem.q.get(s, token, head, unscaled);
        });
        for (element, x) in keys[..head_dim].iter().enumerate() {
            q[start_of(query) + element * width] = x * problem.scale;
        }
        *positions = problem.seen(token);
    }
    keys.fill(0.0);
    values.fill(0.0);

    let mut tallies = [Tally { top: cast([f32::MIN; LANES]), total_weight: Line::ZERO }; TILE_QUERIES / LANES];
    let [(first_token, _), (last_token, _)] = [0, tile.len - 1].map(token_and_head);
    for index in problem.blocks(first_token).start..problem.blocks(last_token).end {
        let filled = within_block(&seen[tile.len - 1], index).end;
        let first_slot = problem.first_slot(paging.table(last_token), index, kv_head);
        for (store, floats) in [(problem.keys, &mut *keys), (problem.values, &mut *values)] {
            for (slot, floats) in (first_slot..).zip(floats.chunks_mut(dim)).take(filled) {
                store.read(s, slot, floats);
            }
        }
        let strips = q.chunks(strip_len).zip(sums.chunks_mut(strip_len)).zip(tallies.as_chunks_mut().0);
        for (strip, (((q, sums), tallies), seen)) in strips.zip(seen[..tile.len].chunks(width)).enumerate() {
            let [first, last] = [0, seen.len() - 1].map(|query| within_block(&seen[query], index));
            if first.start == last.end {
                continue;
            }
            let (mut scores, slots) = ([[Line::ZERO; P]; BLOCK_TOKENS], last.end);
            score::<S, P, T>(s, cast_slice(q), keys, &mut scores[..slots.next_multiple_of(T)]);
            if let Some(cap) = problem.soft_cap {
                soft_cap(s, cap, cast_slice_mut(&mut scores[..slots]));
            }
            for query in 0..seen.len() {
                let (token, head) = token_and_head(strip * width + query);
                let Some(bias) = problem.bias(token, head) else { break };
                let scores = cast_slice_mut::<_, f32>(&mut scores[..slots]).chunks_mut(width);
                scores.zip(index * BLOCK_TOKENS..).for_each(|(scores, position)| scores[query] += bias(position));
            }
            if first.end < slots || last.start > 0 {
                let scores: &mut [f32] = cast_slice_mut(&mut scores);
                for (query, positions) in seen.iter().enumerate() {
                    let seen = within_block(positions, index);
                    (0..seen.start)
                        .chain(seen.end..slots)
                        .for_each(|slot| scores[slot * width + query] = f32::NEG_INFINITY);
                }
            }
            let decays = weigh(s, &mut scores[..slots], tallies);
            add_values::<S, P, T>(s, &scores[..slots], values, decays, cast_slice_mut(sums));
        }
    }

    for query in 0..tile.len {
        let (token, head) = token_and_head(query);
        let Tally { top, total_weight } = &tallies[query / LANES];
        let [top, total] = [top, total_weight].map(|line| f32::from_bits(line.0[query % LANES]));
        let share = (total + problem.sink_weight(head, top)).recip();
        // SAFETY: the caller vouches for the tile's queries.
        for (element, out) in unsafe { problem.out(token, head) }.iter_mut().enumerate() {
            *out = sums[start_of(query) + element * width] * share;
        }
    }
}

/// Adds `factors[t] * vectors[p]` to each `sums[t][p]`.
#[inline(always)]
fn add_outer<S: Simd, const P: usize, const T: usize>(
    s: S,
    factors: [f32; T],
    vectors: &[Line; P],
    sums: &mut [[S::Floats; P]; T],
) {
    for (sums, factor) in sums.iter_mut().zip(factors) {
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            *sum = s.mul_add(cast(*vector), s.splat(factor), *sum);
        }
    }
}

/// Fills `scores`, whose length is a multiple of `T`, with the strip's products with as many keys.
fn score<S: Simd, const P: usize, const T: usize>(s: S, q: &[[Line; P]], keys: &[f32], scores: &mut [[Line; P]]) {
    vectorized!(s, {
        let dim = q.len();
        for (scores, keys) in scores.as_chunks_mut::<T>().0.iter_mut().zip(keys.chunks_exact(T * dim)) {
            let mut rows = [keys; T];
            for t in 0..T {
                rows[t] = &keys[t * dim..][..dim];
            }
            let mut sums = [[s.zero(); P]; T];
            for element in 0..dim {
                let mut factors = [0.0; T];
                for t in 0..T {
                    factors[t] = rows[t][element];
                }
                add_outer(s, factors, &q[element], &mut sums);
            }
            *scores = cast(sums);
        }
    })
}

/// Turns scores into weights, and returns what the earlier sums must be multiplied by.
fn weigh<S: Simd, const P: usize>(s: S, scores: &mut [[Line; P]], tallies: &mut [Tally; P]) -> [Line; P] {
    vectorized!(s, {
        let mut decays = [Line::ZERO; P];
        for (p, tally) in tallies.iter_mut().enumerate() {
            let earlier: S::Floats = cast(tally.top);
            let mut top = earlier;
            for scores in scores.iter() {
                top = s.max(cast(scores[p]), top);
            }
            let decay = s.exp(earlier - top);
            let mut total = decay * cast(tally.total_weight);
            for scores in scores.iter_mut() {
                let weight = s.exp(cast::<_, S::Floats>(scores[p]) - top);
                (scores[p], total) = (cast(weight), total + weight);
            }
            (*tally, decays[p]) = (Tally { top: cast(top), total_weight: cast(total) }, cast(decay));
        }
        decays
    })
}

fn add_values<S: Simd, const P: usize, const T: usize>(
    s: S,
    weights: &[[Line; P]],
    values: &[f32],
    decays: [Line; P],
    sums: &mut [[Line; P]],
) {
    vectorized!(s, {
        let values = values.as_chunks::<T>().0;
        let sums = sums.as_chunks_mut::<T>().0;
        let stride = sums.len();
        for (at, sums) in sums.iter_mut().enumerate() {
            let mut running: [[S::Floats; P]; T] = cast(*sums);
            for running in &mut running {
                for (running, decay) in running.iter_mut().zip(decays) {
                    *running = *running * cast(decay);
                }
            }
            for (slot, weights) in weights.iter().enumerate() {
                add_outer(s, values[slot * stride + at], weights, &mut running);
            }
            *sums = cast(running);
        }
    })
}
