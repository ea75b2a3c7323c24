//! Products with one or a few tokens, which are bound by reading the weights.
//!
//! The weights are decoded in registers as they stream by. A task takes one panel from each of `P` equal parts of a
//! matrix, so that a thread's successive tasks read `P` unbroken streams and no prefetch is wasted.

use super::format::Format;
use super::input::{Input, SLAB_STEPS};
use super::output::{MAX_FACTORS, Output, Outputs};
use super::tile::{self, Streamed};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, vectorized};
use crate::weights::Packed;

/// The least that a task reads, so that claiming it costs little.
const TASK_LINES: usize = 256;

/// Takes a token and a panel.
pub type IsWanted<'a> = dyn Fn(usize, usize) -> bool + Sync + 'a;

/// Uses as many streams as the registers allow, up to four: one alone reads a quarter slower.
pub fn multiply<S: Simd, F: Format>(s: S, pool: &mut Pool, input: &Input<'_>, outputs: &Outputs<'_>) {
    let stream = match outputs.token_counts().min().unwrap_or(1) {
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

/// How many groups of `panels` panels to put in one task.
pub fn groups_per_task(outputs: &Outputs<'_>, panels: usize) -> usize {
    TASK_LINES.div_ceil((panels * outputs.shape().panel_lines()).max(1))
}

/// The panel at `index` in each of `P` equal parts of the output's matrices.
pub fn streams<const P: usize>(output: &Output<'_>, index: usize) -> [usize; P] {
    std::array::from_fn(|part| part * (output.shape().panels() / P) + index)
}

/// Takes `T` tokens at a time while the panels are in cache. The last pass may overlap the one before.
fn stream<S: Simd, F: Format, const P: usize, const T: usize>(
    s: S,
    pool: &mut Pool,
    input: &Input<'_>,
    outputs: &Outputs<'_>,
) {
    let groups = outputs.groups(P);
    let batch = groups_per_task(outputs, P);
    pool.run(groups.div_ceil(batch), |task| {
        for group in task * batch..groups.min((task + 1) * batch) {
            let (output, index) = outputs.group(P, group);
            for first in output.tokens.clone().step_by(T) {
                // SAFETY: each panel is in one group, and each group in one task.
                unsafe {
                    pass::<S, F, P, T>(s, input, first.min(output.tokens.end - T), &output, streams(&output, index))
                };
            }
        }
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
            sum::<S, F, P, T>(s, input, first, &factor.matrix, panels, sums);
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
    matrix: &Packed<'_>,
    panels: [usize; P],
    sums: &mut [[Line; P]; T],
) {
    for (sums, scaling) in sums.iter_mut().zip(&input.scalings[first..]) {
        *sums = [Line([scaling.start; _]); P];
    }
    let run_steps = tile::run_steps(matrix);
    for (slab, line) in (0..F::lines(matrix)).step_by(SLAB_STEPS / F::STEPS).enumerate() {
        let tokens = input.slab(slab)[first..].first_chunk().expect("the pass's tokens are in the step");
        let lines = panels.map(|panel| F::lines_from(matrix, panel, line));
        tile::accumulate::<S, F, P, T>(s, lines, tokens, Streamed::Weights, run_steps, sums);
    }
}
