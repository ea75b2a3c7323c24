//! The prologue of an affine product: normalizes each token, and quantizes it to int8 a run at a time.

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use ternion_plan::{Affine, Result};

use super::codes::has_run_scales;
use crate::disjoint::Disjoint;
use crate::kernels::linear::input::{InputRows, Scaling};
use crate::kernels::row::row;
use crate::pool::{Pool, row_tasks};
use crate::simd::{Simd, VectorMath, vectorized};
use crate::weights::affine::{RUN_COLUMNS, RUN_STEPS};
use crate::workspace::Workspace;

/// A run of zeros is scaled as if it reached this, which keeps its step times a weight's scale a normal number.
const LEAST_TOP: f32 = 1e-20;
/// Of an element, in additions. Most of it is the wait for rows that other cores have written.
const COST: usize = 16;
/// As many as [`Simd::maxima`] takes.
const RUNS_AT_ONCE: usize = 4;

/// One token's part of a run.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    /// Four for each step.
    pub codes: [u32; RUN_STEPS],
    /// What one unit of a code stands for.
    pub step: f32,
    /// For each group that starts in the run, the sum of what all of its codes stand for. The bias multiplies it.
    /// Where a format [has no bias](has_run_scales) the scale does, so it is times minus the level of zero. Codes cannot hold a NaN, so this carries it.
    pub totals: [f32; 2],
}

/// The prepared input. A row that several experts take is held once.
pub struct Input<'a> {
    runs: &'a [Run],
    /// One for each token. They change nothing, since each run has its own step.
    pub scalings: &'a [Scaling],
    source: InputRows<'a>,
}

impl<'a> Input<'a> {
    pub fn prepare<S: Simd>(
        s: S,
        pool: &mut Pool,
        workspace: &'a mut Workspace,
        source: InputRows<'a>,
        affine: Affine,
    ) -> Result<Self> {
        let (len, (tasks, rows_of)) = (source.width / RUN_COLUMNS, row_tasks(source.rows, COST * source.width));
        let bytes = [source.rows * len * size_of::<Run>(), source.tokens() * size_of::<Scaling>()];
        let [runs, scalings] = workspace.slices(bytes.map(|bytes| bytes / 4))?;
        let (runs, scalings): (&mut [Run], &mut [Scaling]) = (cast_slice_mut(runs), cast_slice_mut(scalings));
        scalings.fill(Scaling::NONE);
        let out = Disjoint::new(runs);
        pool.run_with_scratch(tasks, [row_scratch(source.width)], |task, [floats]| {
            for index in rows_of(task) {
                // SAFETY: each row belongs to one task.
                quantize_row(s, &source, index, affine, floats, unsafe { out.part(index * len, len) });
            }
        })?;
        Ok(Self { runs, scalings, source })
    }

    #[inline(always)]
    pub fn token(&self, token: usize) -> &'a [Run] {
        row(self.runs, self.source.width / RUN_COLUMNS, self.source.row_of(token))
    }
}

/// The floats that [`quantize_row`] works in.
pub fn row_scratch(width: usize) -> usize {
    width.next_multiple_of(RUNS_AT_ONCE * RUN_COLUMNS)
}

/// Normalizes row `index`, and leaves it in `runs`.
pub fn quantize_row<S: Simd>(
    s: S,
    source: &InputRows<'_>,
    index: usize,
    affine: Affine,
    floats: &mut [f32],
    runs: &mut [Run],
) {
    let (row, padding) = floats.split_at_mut(source.width);
    source.normalized(s, index, row);
    padding.fill(0.0);
    let totals_gain = if has_run_scales(affine.form) { -f32::from(affine.zero()) } else { 1.0 };
    quantize(s, cast_slice(floats), affine.group, totals_gain, runs);
}

/// How far a token moves as it is quantized, as a Euclidean norm.
pub fn rounding_of_input<S: Simd>(s: S, x: &[f32]) -> f64 {
    let mut squares = 0.0;
    for x in x.chunks(RUNS_AT_ONCE * RUN_COLUMNS) {
        let (mut padded, mut runs) = ([[0.0; RUN_COLUMNS]; RUNS_AT_ONCE], [Run::zeroed(); RUNS_AT_ONCE]);
        padded.as_flattened_mut()[..x.len()].copy_from_slice(x);
        quantize(s, &[padded], RUN_COLUMNS, 1.0, &mut runs);
        for (x, run) in padded.iter().zip(runs) {
            let moved = |(&x, code): (&f32, i8)| (f64::from(x) - f64::from(code) * f64::from(run.step)).powi(2);
            squares += x.iter().zip(cast::<_, [i8; RUN_COLUMNS]>(run.codes)).map(moved).sum::<f64>();
        }
    }
    squares.sqrt()
}

fn quantize<S: Simd>(s: S, x: &[[[f32; RUN_COLUMNS]; RUNS_AT_ONCE]], group: usize, totals_gain: f32, runs: &mut [Run]) {
    /// Adding 1.5 * 2^23 and taking it off again rounds to an integer.
    const ROUNDER: f32 = 12_582_912.0;
    vectorized!(s, {
        for (x, runs) in x.iter().zip(runs.chunks_mut(RUNS_AT_ONCE)) {
            let (mut x, mut folded): ([[S::Floats; 2]; RUNS_AT_ONCE], _) = (cast(*x), [s.zero(); RUNS_AT_ONCE]);
            for (top, [low, high]) in folded.iter_mut().zip(x) {
                *top = s.max(s.abs(low), s.max(s.abs(high), s.splat(LEAST_TOP)));
            }
            let tops = s.maxima(folded);
            for r in 0..RUNS_AT_ONCE {
                for x in &mut x[r] {
                    *x = s.mul_add(*x, s.splat(127.0 / tops[r]), s.splat(ROUNDER)) - s.splat(ROUNDER);
                }
                folded[r] = x[r][0] + x[r][1];
            }
            let [firsts, seconds] = match group < RUN_COLUMNS {
                true => [s.sums([x[0][0], x[1][0], x[2][0], x[3][0]]), s.sums([x[0][1], x[1][1], x[2][1], x[3][1]])],
                false => [s.sums(folded), [0.0; RUNS_AT_ONCE]],
            };
            for (r, run) in (0..RUNS_AT_ONCE).zip(runs) {
                let codes = cast([s.narrow_i8(x[r][0]), s.narrow_i8(x[r][1])]);
                let step = tops[r] / 127.0;
                *run =
                    Run { codes, step, totals: [step * (totals_gain * firsts[r]), step * (totals_gain * seconds[r])] };
            }
        }
        for runs in runs.chunks_mut(group.div_ceil(RUN_COLUMNS)) {
            runs[0].totals[0] = runs.iter().map(|run| run.totals[0]).sum();
        }
    })
}
