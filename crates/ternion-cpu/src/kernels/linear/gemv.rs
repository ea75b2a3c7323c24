//! Products with one or a few tokens, which are bound by reading the weights.
//!
//! The weights are decoded in registers as they [stream](super::streams) by.

use super::format::{Format, Math};
use super::input::{Input, SLAB_STEPS};
use super::output::{MAX_FACTORS, Output, Outputs};
use super::streams::{Breadth, for_groups};
use super::tile::{self, Streamed};
use super::unshifted;
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, vectorized};
use crate::weights::Packed;

/// Takes a token and a panel.
pub type IsWanted<'a> = dyn Fn(usize, usize) -> bool + Sync + 'a;

/// Uses as many streams as the registers allow, up to four: one alone reads a quarter slower.
pub fn multiply<S: Simd, F: Format>(s: S, pool: &mut Pool, input: &Input<'_>, outputs: &Outputs<'_>) {
    let breadth = Breadth::of(&pool.placement(), outputs);
    let stream = match outputs.token_counts().min().unwrap_or(1) {
        _ if breadth == Breadth::Narrow => stream::<S, F, 1, 1>,
        _ if breadth == Breadth::Paired => stream_pairs::<S, F>,
        1 => stream::<S, F, 4, 1>,
        2 if S::ROOMY => stream::<S, F, 4, 2>,
        2 => stream::<S, F, 2, 2>,
        3 | 5 | 6 if S::ROOMY => stream::<S, F, 4, 3>,
        3 | 5 | 6 => stream::<S, F, 1, 3>,
        _ if S::ROOMY => stream::<S, F, 4, 4>,
        _ => stream::<S, F, 1, 4>,
    };
    stream(s, pool, input, outputs);
}

/// Only those panels of a single output that are wanted for each token.
pub fn multiply_some<S: Simd, F: Format>(
    s: S,
    pool: &mut Pool,
    input: &Input<'_>,
    outputs: &Outputs<'_>,
    is_wanted: &IsWanted<'_>,
) {
    /// Enough that a task usually finds several, whose reads then overlap.
    const PANELS_PER_TASK: usize = 256;
    let output = outputs.group(1, 0).0;
    let panels = outputs.shape().rows.div_ceil(LANES);
    pool.run(input.tokens() * panels.div_ceil(PANELS_PER_TASK), |task| {
        let token = task % input.tokens();
        let first = task / input.tokens() * PANELS_PER_TASK;
        let mut wanted = (first..panels.min(first + PANELS_PER_TASK)).filter(|&panel| is_wanted(token, panel));
        while let Some(next) = wanted.next() {
            let panels = std::array::from_fn(|at| if at == 0 { next } else { wanted.next().unwrap_or(next) });
            // SAFETY: each token and panel is in one task.
            unsafe { pass::<S, F, 4, 1>(s, input, token, &output, panels) };
        }
    });
}

/// Takes `T` tokens at a time while the panels are in cache. The last pass may overlap the one before.
fn stream<S: Simd, F: Format, const P: usize, const T: usize>(
    s: S,
    pool: &mut Pool,
    input: &Input<'_>,
    outputs: &Outputs<'_>,
) {
    for_groups::<P>(pool, outputs, |output, groups| {
        for panels in groups.panels() {
            for first in output.tokens.clone().step_by(T) {
                // SAFETY: each panel is in one group, and each group in one task.
                unsafe { pass::<S, F, P, T>(s, input, first.min(output.tokens.end - T), output, panels) };
            }
        }
    });
}

/// A gate's two matrices side by side, for one token.
fn stream_pairs<S: Simd, F: Format>(s: S, pool: &mut Pool, input: &Input<'_>, outputs: &Outputs<'_>) {
    for_groups::<2>(pool, outputs, |output, groups| {
        let (token, factors) = (output.tokens.start, output.factors());
        vectorized!(s, {
            for panels in groups.panels() {
                let mut sums = [[Line::ZERO; 4]];
                sum::<S, F, 4, 1>(
                    s,
                    input,
                    token,
                    std::array::from_fn(|at| (&factors[at / 2].matrix, panels[at % 2])),
                    &mut sums,
                );
                for (p, &panel) in panels.iter().enumerate() {
                    // SAFETY: each panel is in one group, and each group in one task.
                    unsafe {
                        output.finish::<S, F::Math>(
                            s,
                            (token, input.scalings[token]),
                            panel,
                            [&sums[0][p], &sums[0][2 + p]],
                        )
                    };
                }
            }
        })
    });
}

/// Computes and stores `panels` for `T` tokens from `first`.
///
/// # Safety
/// No other thread may be working on the same tokens and panels.
unsafe fn pass<S: Simd, F: Format, const P: usize, const T: usize>(
    s: S,
    input: &Input<'_>,
    first: usize,
    output: &Output<'_>,
    panels: [usize; P],
) {
    vectorized!(s, {
        let mut sums = [[[Line::ZERO; P]; T]; MAX_FACTORS];
        for (factor, sums) in output.factors().iter().zip(&mut sums) {
            sum::<S, F, P, T>(s, input, first, panels.map(|panel| (&factor.matrix, panel)), sums);
        }
        for (t, token) in (first..first + T).enumerate() {
            for (p, &panel) in panels.iter().enumerate() {
                let token = (token, input.scalings[token]);
                let sums = [&sums[0][t][p], &sums[1][t][p]];
                // SAFETY: the caller vouches for the panels.
                unsafe { output.finish::<S, F::Math>(s, token, panel, sums) };
            }
        }
    })
}

#[inline(always)]
fn sum<S: Simd, F: Format, const P: usize, const T: usize>(
    s: S,
    input: &Input<'_>,
    first: usize,
    panels: [(&Packed<'_>, usize); P],
    sums: &mut [[Line; P]; T],
) {
    for (sums, scaling) in sums.iter_mut().zip(&input.scalings[first..]) {
        *sums = [Line([scaling.start; _]); P];
    }
    let matrices = [panels[0].0, panels[P - 1].0];
    if const { T == 1 && F::Math::INTEGER } && matrices.into_iter().all(unshifted::suits::<S>) {
        return unshifted::add(s, input, first, panels.map(|(matrix, panel)| matrix.panel(panel)), &mut sums[0]);
    }
    let run_steps = tile::run_steps(matrices[0]).min(tile::run_steps(matrices[1]));
    for (slab, line) in (0..F::lines(matrices[0])).step_by(SLAB_STEPS / F::STEPS).enumerate() {
        let tokens = input.slab(slab)[first..].first_chunk().expect("the pass's tokens are in the step");
        let lines = panels.map(|(matrix, panel)| F::lines_from(matrix, panel, line));
        tile::accumulate::<S, F, P, T>(s, lines, tokens, Streamed::Weights, run_steps, sums);
    }
}
