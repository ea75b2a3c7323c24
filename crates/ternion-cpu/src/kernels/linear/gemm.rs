//! Products with many tokens, which are bound by arithmetic.
//!
//! A task owns a block of tokens by a block of panels, whose sums stay in the second-level cache. Slab by slab, it
//! decodes a *strip* of `P` panels into the first-level cache, and runs all of its tokens over that, a tile at a time.

use std::ops::Range;

use bytemuck::{Pod, cast, cast_slice_mut};
use ternion_plan::Result;

use super::format::{Decoded, Format, Lines, Math};
use super::input::{Input, SLAB_STEPS, Scaling, Slab};
use super::output::{MAX_FACTORS, Outputs};
use super::tile::{self, Streamed};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, prefetch_early, vectorized};
use crate::weights::{PANEL_GROUP, Packed};

/// With one panel the sums take 12 of AVX2's 16 registers, and with four, 24 of AVX-512's 32.
const TILE_TOKENS: usize = 6;
/// Enough that decoding a strip costs about a hundredth of using it.
pub const BLOCK_TOKENS: usize = 44 * TILE_TOKENS;
/// Blocks shrink until each thread has this many, so that the last to finish keeps the others waiting little.
const TASKS_PER_THREAD: usize = 16;
/// How many tokens ahead the output is prefetched. Each token's part of it is in another page.
const FINISH_AHEAD: usize = 6;

/// One slab of `P` panels, decoded.
pub type Strip<const P: usize> = [[Line; SLAB_STEPS]; P];

/// Adds the products of a block's tokens and panels to its sums, which are indexed by strip and then by token. It is lent
/// a `D` to decode into.
type Sum<'a, D, const P: usize> = dyn Fn(&Packed<'_>, [Range<usize>; 2], &mut D, &mut [[Line; P]]) + Sync + 'a;

pub fn multiply<S: Simd, F: Format>(s: S, pool: &mut Pool, input: &Input<'_>, outputs: &Outputs<'_>) -> Result<()> {
    if const { S::ROOMY } {
        multiply_by::<S, F, 4>(s, pool, input, outputs)
    } else {
        multiply_by::<S, F, 1>(s, pool, input, outputs)
    }
}

fn multiply_by<S: Simd, F: Format, const P: usize>(
    s: S,
    pool: &mut Pool,
    input: &Input<'_>,
    outputs: &Outputs<'_>,
) -> Result<()> {
    let blocks = outputs.token_blocks(BLOCK_TOKENS, TILE_TOKENS);
    blocked::<S, F::Math, Strip<P>, P>(s, pool, input.scalings, outputs, blocks, &|matrix, block, strip, sums| {
        sum::<S, F, P>(s, input, matrix, block, strip, sums)
    })
}

/// Shares out the blocks of [`Outputs::token_blocks`], by up to twice [`PANEL_GROUP`] panels.
pub fn blocked<S: Simd, M: Math, D: Pod, const P: usize>(
    s: S,
    pool: &mut Pool,
    scalings: &[Scaling],
    outputs: &Outputs<'_>,
    (token_blocks, block_tokens): (usize, usize),
    sum: &Sum<'_, D, P>,
) -> Result<()> {
    let plenty = |panels| token_blocks * outputs.groups(panels) >= TASKS_PER_THREAD * pool.threads();
    let block_panels = if plenty(2 * PANEL_GROUP) { 2 * PANEL_GROUP } else { PANEL_GROUP };
    let groups = outputs.groups(block_panels);
    let sums_len = block_tokens * block_panels * LANES;
    let scratch = [size_of::<D>() / 4, sums_len, sums_len];
    pool.run_with_scratch(token_blocks * groups, scratch, |task, [strip, first_sums, second_sums]| {
        let (output, group) = outputs.group(block_panels, task % groups);
        let tokens = output.token_block(task / groups, block_tokens);
        if tokens.is_empty() {
            return;
        }
        let panels = group * block_panels..output.shape().panels().min((group + 1) * block_panels);
        let strip = &mut cast_slice_mut::<_, D>(strip)[0];
        let mut sums = [first_sums, second_sums].map(cast_slice_mut::<_, [Line; P]>);
        for (factor, sums) in output.factors().iter().zip(&mut sums) {
            let sums = &mut sums[..panels.len() / P * tokens.len()];
            start(s, &scalings[tokens.clone()], sums);
            sum(&factor.matrix, [tokens.clone(), panels.clone()], strip, sums);
        }
        vectorized!(s, {
            for (t, token) in tokens.clone().enumerate() {
                let ahead = (token + FINISH_AHEAD).min(tokens.end - 1);
                for first in (0..panels.len()).step_by(PANEL_GROUP) {
                    let mut group = [[&Line::ZERO; MAX_FACTORS]; PANEL_GROUP];
                    for (p, own) in (first..).zip(&mut group) {
                        output.prefetch(ahead, [panels.start + p]);
                        let at = p / P * tokens.len() + t;
                        *own = [&sums[0][at][p % P], &sums[1][at][p % P]];
                    }
                    let token = (token, scalings[token]);
                    // SAFETY: each token and panel is in one task's block.
                    unsafe { output.finish_panels::<S, M, PANEL_GROUP>(s, token, panels.start + first, group) };
                }
            }
        });
    })
}

fn start<S: Simd, const P: usize>(s: S, scalings: &[Scaling], sums: &mut [[Line; P]]) {
    vectorized!(s, {
        for sums in sums.chunks_mut(scalings.len()) {
            sums.iter_mut().zip(scalings).for_each(|(sums, scaling)| *sums = [Line([scaling.start; _]); P]);
        }
    })
}

fn sum<S: Simd, F: Format, const P: usize>(
    s: S,
    input: &Input<'_>,
    matrix: &Packed<'_>,
    [tokens, panels]: [Range<usize>; 2],
    strip: &mut Strip<P>,
    sums: &mut [[Line; P]],
) {
    let panel_lines = F::lines(matrix);
    let slab_lines = SLAB_STEPS / F::STEPS;
    for (slab, start) in (0..panel_lines).step_by(slab_lines).enumerate() {
        let lines = start..panel_lines.min(start + slab_lines);
        let x = &input.slab(slab)[tokens.clone()];
        for (first, sums) in panels.clone().step_by(P).zip(sums.chunks_mut(tokens.len())) {
            for (panel, decoded) in (first..).zip(strip.iter_mut()) {
                decode::<S, F>(s, F::lines_from(matrix, panel, start), decoded);
            }
            let decoded = strip.each_ref().map(|panel| &panel[..lines.len() * F::STEPS]);
            let (next, from) = if first + P < panels.end { (first + P, start) } else { (panels.start, lines.end) };
            let upcoming = std::array::from_fn(|p| {
                let rest = F::lines_from(matrix, next + p, from).weights;
                &rest[..rest.len().min(slab_lines)]
            });
            sweep::<S, F::Math, P>(s, [decoded, upcoming], x, tile::run_steps(matrix), sums);
        }
    }
}

fn decode<S: Simd, F: Format>(s: S, lines: Lines<'_>, decoded: &mut [Line; SLAB_STEPS]) {
    vectorized!(s, {
        for (line, decoded) in (0..lines.weights.len()).zip(decoded.chunks_exact_mut(F::STEPS)) {
            for (step, decoded) in decoded.iter_mut().enumerate() {
                *decoded = cast(lines.step::<S, F>(s, line, step));
            }
        }
    })
}

/// Runs every token over one strip, and meanwhile asks for the weights that are decoded next.
fn sweep<S: Simd, M: Math, const P: usize>(
    s: S,
    [strip, upcoming]: [[&[Line]; P]; 2],
    x: &[Slab],
    run: usize,
    sums: &mut [[Line; P]],
) {
    let ((x, x_left), (sums, sums_left)) = (x.as_chunks::<TILE_TOKENS>(), sums.as_chunks_mut());
    tiles::<S, M, P, _>(s, [strip, upcoming], x, run, sums);
    let strips = [strip, if x.is_empty() { upcoming } else { [&[]; P] }];
    let ((x, x_left), (sums, sums_left)) = (x_left.as_chunks::<2>(), sums_left.as_chunks_mut());
    tiles::<S, M, P, _>(s, strips, x, run, sums);
    tiles::<S, M, P, 1>(s, strips, x_left.as_chunks().0, run, sums_left.as_chunks_mut().0);
}

fn tiles<S: Simd, M: Math, const P: usize, const T: usize>(
    s: S,
    [strip, upcoming]: [[&[Line]; P]; 2],
    x: &[[Slab; T]],
    run_steps: usize,
    sums: &mut [[[Line; P]; T]],
) {
    vectorized!(s, {
        let share = upcoming[0].len().div_ceil(x.len().max(1));
        for (index, (x, sums)) in x.iter().zip(sums).enumerate() {
            for line in index * share..upcoming[0].len().min((index + 1) * share) {
                for panel in upcoming {
                    prefetch_early(panel.as_ptr().wrapping_add(line));
                }
            }
            tile::accumulate::<S, Decoded<M>, P, T>(
                s,
                strip.map(Lines::unscaled),
                x,
                Streamed::Tokens,
                run_steps,
                sums,
            );
        }
    })
}
