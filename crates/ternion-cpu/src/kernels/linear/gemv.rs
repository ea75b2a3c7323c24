//! Products with one or a few tokens, which are bound by reading the weights.
//!
//! The weights are decoded in registers as they stream by. A task takes one panel from each of `P` equal parts of a
//! matrix, so that a thread's successive tasks read `P` unbroken streams and no prefetch is wasted.

use ternion_plan::RowClass;

use super::format::Format;
use super::input::{Input, SLAB_STEPS};
use super::output::{MAX_FACTORS, Output, Outputs};
use super::tile::{self, Streamed};
use crate::pool::Pool;
use crate::simd::{Line, Simd, vectorized};
use crate::weights::Packed;

/// The least that a task reads, so that claiming it costs little.
const TASK_LINES: usize = 256;

/// Uses as many streams as the registers allow, up to four: one alone reads a quarter slower.
pub fn multiply<S: Simd, F: Format>(s: S, pool: &mut Pool, input: &Input<'_>, outputs: &Outputs<'_>) {
    const { assert!(RowClass::FEW <= 8, "two passes of four tokens must cover a step") };
    let stream = match input.tokens() {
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

/// Takes the first `T` tokens and, if there are more, the last `T` while the panels are still in cache.
fn stream<S: Simd, F: Format, const P: usize, const T: usize>(
    s: S,
    pool: &mut Pool,
    input: &Input<'_>,
    outputs: &Outputs<'_>,
) {
    let (groups, batch) = (outputs.groups(P), TASK_LINES.div_ceil((P * outputs.shape().panel_lines()).max(1)));
    let firsts = &[0, input.tokens() - T][..input.tokens().div_ceil(T)];
    pool.run(groups.div_ceil(batch), |task| {
        for group in task * batch..groups.min((task + 1) * batch) {
            let (output, index) = outputs.group(P, group);
            let panels: [usize; P] = std::array::from_fn(|part| part * (output.shape().panels() / P) + index);
            for &first in firsts {
                // SAFETY: each panel is in one group, and each group in one task.
                unsafe { pass::<S, F, P, T>(s, input, first, output, panels) };
            }
        }
    });
}

/// Computes and stores `panels` for `T` tokens from `first`.
///
/// # Safety
/// No other thread may be working on these panels.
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
                let (token, sums) = ((token, input.scalings[token]), [&sums[0][t][p], &sums[1][t][p]]);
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
    let (panels, run_steps) = (panels.map(|panel| matrix.panel(panel)), tile::run_steps(matrix));
    for (slab, line) in (0..panels[0].len()).step_by(SLAB_STEPS / F::STEPS).enumerate() {
        let tokens = input.slab(slab)[first..].first_chunk().expect("the pass's tokens are in the step");
        let lines = panels.map(|panel| &panel[line..]);
        tile::accumulate::<S, F, P, T>(s, lines, tokens, Streamed::Weights, run_steps, sums);
    }
}
