//! Affine weights. The tiles give the dot products of one group of columns at a time, and the vector unit scales them.
//!
//! A *unit* of work is 16 tokens by one panel by one block of 256 columns. The tiles run a unit ahead of the vectors, so
//! that neither waits for the other. The vectors run at half speed beside the tiles.

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};
use ternion_plan::{Affine, Result};

use super::Lookahead;
use crate::disjoint::Disjoint;
use crate::kernels::linear::affine::block::{BLOCK_RUNS, Decode, Decoded, MAX_GROUPS};
use crate::kernels::linear::affine::codes::{self, Codes, digits, with_codes};
use crate::kernels::linear::affine::input::{Run, quantize_row, row_scratch};
use crate::kernels::linear::affine::symmetric;
use crate::kernels::linear::affine::tile::{for_steps, group_terms, read_headers};
use crate::kernels::linear::format::Float;
use crate::kernels::linear::gemm::blocked;
use crate::kernels::linear::input::{InputRows, Scaling, slab_stride};
use crate::kernels::linear::output::Outputs;
use crate::pool::{Pool, row_tasks};
use crate::simd::{Amx, Line, Simd, TILE_ROWS, Tiles, VectorMath, prefetch, vectorized};
use crate::weights::Packed;
use crate::weights::affine::{RUN_COLUMNS, RUN_STEPS, header_lines, span_lines};
use crate::workspace::Workspace;

/// With more panels, what a block needs would not fit in the first-level cache.
const P: usize = 2;
const BLOCK_STEPS: usize = BLOCK_RUNS * RUN_STEPS;

/// One token's [`Run`]s for a block, by group.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Token {
    codes: [[u32; RUN_STEPS]; BLOCK_RUNS],
    steps: [f32; MAX_GROUPS],
    totals: [f32; MAX_GROUPS],
}

/// A unit's dot products, by group and then by token.
type Dots = [[Line; TILE_ROWS]; MAX_GROUPS];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Scratch {
    panels: [Decoded; P],
    dots: Dots,
}

/// With fewer tokens to a matrix, storing the decoded weights costs more than the tiles save.
pub fn suits(outputs: &Outputs<'_>) -> bool {
    outputs.token_counts().sum::<usize>() > 4 * TILE_ROWS * outputs.token_counts().count()
}

pub fn multiply(
    amx: Amx,
    pool: &mut Pool,
    workspace: &mut Workspace,
    source: InputRows<'_>,
    affine: Affine,
    outputs: &Outputs<'_>,
) -> Result<()> {
    let (input, scalings) = prepare(amx.simd(), pool, workspace, source, affine)?;
    let input = || input.chunks(slab_stride(source.tokens() + TILE_ROWS));
    let blocks = outputs.token_blocks(16 * TILE_ROWS, TILE_ROWS);
    blocked::<_, Float, Scratch, P>(
        amx.simd(),
        pool,
        scalings,
        outputs,
        blocks,
        &|matrix, [tokens, panels], scratch, sums| {
            let mut tiles = amx.tiles();
            for (first, sums) in panels.step_by(P).zip(sums.chunks_mut(tokens.len())) {
                sum(
                    amx,
                    &mut tiles,
                    input().map(|block| &block[tokens.start..]),
                    (affine, matrix, first),
                    scratch,
                    sums,
                );
            }
        },
    )
}

/// The tokens of each block, which end in a tile's worth of zeros, and their scalings.
fn prepare<'a, S: Simd>(
    s: S,
    pool: &mut Pool,
    workspace: &'a mut Workspace,
    source: InputRows<'_>,
    affine: Affine,
) -> Result<(&'a [Token], &'a [Scaling])> {
    let tokens = source.tokens();
    let width = source.width;
    let halves = affine.unit_groups();
    let len = width / RUN_COLUMNS;
    let padded = slab_stride(tokens + TILE_ROWS);
    let [blocks, scalings] =
        workspace.slices([len.div_ceil(BLOCK_RUNS) * padded * size_of::<Token>() / 4, 2 * tokens])?;
    let (blocks, scalings): (&mut [Token], &mut [Scaling]) = (cast_slice_mut(blocks), cast_slice_mut(scalings));
    scalings.fill(Scaling::NONE);
    blocks.chunks_mut(padded).for_each(|block| block[tokens..][..TILE_ROWS].fill(Token::zeroed()));
    let (out, (tasks, tokens_of)) = (Disjoint::new(blocks), row_tasks(tokens, width));
    let scratch = [row_scratch(width), len * size_of::<Run>() / 4];
    pool.run_with_scratch(tasks, scratch, |task, [floats, runs]| {
        let runs: &mut [Run] = cast_slice_mut(runs);
        for token in tokens_of(task) {
            quantize_row(s, &source, source.row_of(token), affine, floats, runs);
            for (block, runs) in runs.chunks(BLOCK_RUNS).enumerate() {
                // SAFETY: each token belongs to one task.
                let out = unsafe { &mut out.part(block * padded + token, 1)[0] };
                for (index, run) in runs.iter().enumerate() {
                    out.codes[index] = run.codes;
                    for half in 0..halves {
                        (out.steps[index * halves + half], out.totals[index * halves + half]) =
                            (run.step, run.totals[half]);
                    }
                }
            }
        }
    })?;
    Ok((blocks, scalings))
}

/// Adds to `sums` the products of the panels from `first` with the leading tokens of each of `blocks`.
fn sum<'a>(
    amx: Amx,
    tiles: &mut Tiles,
    blocks: impl Iterator<Item = &'a [Token]>,
    (affine, matrix, first): (Affine, &Packed<'_>, usize),
    scratch: &mut Scratch,
    sums: &mut [[Line; P]],
) {
    let s = amx.simd();
    let panel_lines = matrix.shape.panel_lines();
    let decode = symmetric::decoder(affine).unwrap_or_else(|| with_codes!(affine, C => decode::<_, C> as Decode<_>));
    let block_lines = Affine::BLOCK / affine.span() * span_lines(affine);
    let panels: [_; P] = std::array::from_fn(|p| matrix.panel(first + p));
    for (start, tokens) in (0..panel_lines).step_by(block_lines).zip(blocks) {
        let end = panel_lines.min(start + block_lines);
        for (panel, decoded) in panels.iter().zip(&mut scratch.panels) {
            decode(s, affine, &panel[start..end], decoded);
        }
        let cols = Affine::BLOCK.min(matrix.shape.cols - start / block_lines * Affine::BLOCK);
        let groups = cols / RUN_COLUMNS * affine.unit_groups();
        let lookahead = Lookahead::new(panels, end, block_lines, P * sums.len().div_ceil(TILE_ROWS));
        add_block(s, tiles, (affine, groups), tokens, scratch, sums, lookahead);
    }
}

fn decode<S: Simd, C: Codes>(s: S, affine: Affine, lines: &[Line], decoded: &mut Decoded) {
    let span_runs = affine.span() / RUN_COLUMNS;
    let halves = affine.unit_groups();
    vectorized!(s, {
        for (span, lines) in lines.chunks(span_lines(affine)).enumerate() {
            let (header, runs) = lines.split_at(header_lines(affine));
            let [stored] = read_headers::<_, 1, TILE_ROWS>(s, affine, [header]);
            for (within, codes) in runs.chunks_exact(C::BITS).enumerate() {
                let run = span * span_runs + within;
                for_steps!(step => {
                    decoded.codes[run][step] = cast(digits::<S, C>(s, codes, step, (0, C::LEVEL_BITS as u32)));
                });
                for half in 0..halves {
                    let [scales, biases] = group_terms::<S, C>(s, stored, header, within, half as u32);
                    (decoded.scales[run * halves + half], decoded.biases[run * halves + half]) =
                        (cast(scales), cast(biases));
                }
            }
        }
    })
}

/// Runs every unit of a block that has been decoded.
fn add_block<S: Simd>(
    s: S,
    tiles: &mut Tiles,
    (affine, groups): (Affine, usize),
    tokens: &[Token],
    Scratch { panels, dots }: &mut Scratch,
    sums: &mut [[Line; P]],
    mut lookahead: Lookahead<P>,
) {
    const LINE: usize = size_of::<Line>();
    let steps = RUN_STEPS / affine.unit_groups();
    let units = P * sums.len().div_ceil(TILE_ROWS);
    let [of_sums, of_tokens, of_weights] = [(TILE_ROWS, LINE), (TILE_ROWS, 4 * steps), (steps, LINE)];
    tiles.shape([of_sums, of_sums, of_sums, of_sums, of_tokens, of_tokens, of_weights, of_weights]);
    // Four tiles of sums take turns. Those of any extra groups are never read.
    let turns = groups.next_multiple_of(4);
    let tokens = tokens.as_chunks::<TILE_ROWS>().0;
    assert!(turns <= MAX_GROUPS && turns * steps <= BLOCK_STEPS);
    let shared_bias = affine.group.div_ceil(RUN_COLUMNS) - 1;
    vectorized!(s, {
        for ahead in 0..=units {
            let next = ahead.min(units - 1);
            let unit = ahead.saturating_sub(1);
            let next_x = tokens[next / P].as_ptr().cast::<u32>();
            let next_codes = panels[next % P].codes.as_ptr().cast::<Line>();
            let x = &tokens[unit / P];
            let weights = &panels[unit % P];
            let first = unit / P * TILE_ROWS;
            let count = if ahead == 0 { 0 } else { TILE_ROWS.min(sums.len() - first) };
            let (sums, mut totals) = (&mut sums[first..][..count], [s.zero(); TILE_ROWS]);
            for t in 0..TILE_ROWS {
                if let Some(sums) = sums.get(t) {
                    totals[t] = cast(sums[unit % P]);
                }
            }
            lookahead.turn();
            // Each turn brings a little of the next tokens and of their sums.
            let later = tokens.as_ptr().wrapping_add(next / P + 1).cast::<Token>();
            let mut later = later.wrapping_add(next % P * TILE_ROWS / P).cast::<Line>();
            let mut later_sums = sums.as_ptr().cast::<Line>().wrapping_add(TILE_ROWS * P + unit % P * TILE_ROWS);
            macro_rules! turn {
                ($group:expr, $started:literal, $x:literal, $codes:literal, $finished:literal) => {{
                    let group = $group;
                    let finished = &mut dots[if group < 2 { group + turns - 2 } else { group - 2 } % MAX_GROUPS];
                    // SAFETY: the shapes agree. The group's steps are within a block, of which there are 16 tokens.
                    unsafe {
                        tiles.clear::<$started>();
                        tiles.load::<$x>(next_x.add(group * steps), size_of::<Token>());
                        tiles.load::<$codes>(next_codes.add(group * steps), LINE);
                        tiles.dot::<$started, $x, $codes>();
                        tiles.store::<$finished>(finished, LINE);
                    }
                    for _ in 0..TILE_ROWS * size_of::<Token>() / LINE / (P * BLOCK_RUNS) {
                        prefetch(later);
                        later = later.wrapping_add(1);
                    }
                    for _ in 0..TILE_ROWS / BLOCK_RUNS {
                        prefetch(later_sums);
                        later_sums = later_sums.wrapping_add(1);
                    }
                    if ahead > 0 && group < groups {
                        let group = group % MAX_GROUPS;
                        add_group(s, (x, weights, &dots[group]), group, group & shared_bias == 0, &mut totals);
                    }
                }};
            }
            for group in (0..turns).step_by(4) {
                turn!(group, 0, 4, 6, 2);
                turn!(group + 1, 1, 5, 7, 3);
                turn!(group + 2, 2, 4, 6, 0);
                turn!(group + 3, 3, 5, 7, 1);
            }
            for t in 0..TILE_ROWS {
                if let Some(sums) = sums.get_mut(t) {
                    sums[unit % P] = cast(totals[t]);
                }
            }
        }
    })
}

#[inline(always)]
fn add_group<S: Simd>(
    s: S,
    (x, weights, dots): (&[Token; TILE_ROWS], &Decoded, &[Line; TILE_ROWS]),
    group: usize,
    starts_bias: bool,
    totals: &mut [S::Floats; TILE_ROWS],
) {
    if starts_bias {
        for t in 0..TILE_ROWS {
            totals[t] = s.mul_add(cast(weights.biases[group]), s.splat(x[t].totals[group]), totals[t]);
        }
    }
    for t in 0..TILE_ROWS {
        let scales = cast::<_, S::Floats>(weights.scales[group]) * s.splat(x[t].steps[group]);
        totals[t] = s.mul_add(s.to_floats(cast(dots[t])), scales, totals[t]);
    }
}
