//! The prologue of an affine product: normalizes each token, and quantizes it to int8 a run at a time.

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};
use ternion_plan::{Affine, Result};

use crate::disjoint::Disjoint;
use crate::kernels::linear::input::Source;
use crate::kernels::row::{quantize_above, row};
use crate::pool::{Pool, row_tasks};
use crate::simd::{Simd, vectorized};
use crate::weights::affine::{RUN_COLUMNS, RUN_STEPS};
use crate::workspace::Workspace;

/// A run of zeros is scaled as if it reached this, which keeps its step times a weight's scale a normal number.
const LEAST_TOP: f32 = 1e-20;

/// One token's part of a run.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    /// Four for each step.
    pub codes: [u32; RUN_STEPS],
    /// What one unit of a code stands for.
    pub step: f32,
    /// In a group's first run, the sum of what all of the group's codes stand for. The bias multiplies it.
    pub total: f32,
}

/// The prepared input. A row that several experts take is held once.
pub struct Input<'a> {
    runs: &'a [Run],
    source: Source<'a>,
}

impl<'a> Input<'a> {
    pub fn prepare<S: Simd>(
        s: S,
        pool: &mut Pool,
        workspace: &'a mut Workspace,
        source: Source<'a>,
        affine: Affine,
    ) -> Result<Self> {
        let (len, (tasks, rows_of)) = (source.width / RUN_COLUMNS, row_tasks(source.rows, source.width));
        let runs: &mut [Run] = cast_slice_mut(workspace.words(source.rows * len * size_of::<Run>() / 4)?);
        let out = Disjoint::new(runs);
        pool.run_with_scratch(tasks, [source.width], |task, [floats]| {
            for index in rows_of(task) {
                source.normalized(s, index, floats);
                // SAFETY: each row belongs to one task.
                quantize(s, floats, affine.group, unsafe { out.part(index * len, len) });
            }
        })?;
        Ok(Self { runs, source })
    }

    #[inline(always)]
    pub fn token(&self, token: usize) -> &'a [Run] {
        row(self.runs, self.source.width / RUN_COLUMNS, self.source.row_of(token))
    }
}

fn quantize<S: Simd>(s: S, x: &[f32], group: usize, runs: &mut [Run]) {
    vectorized!(s, {
        for (x, run) in x.as_chunks::<RUN_COLUMNS>().0.iter().zip(&mut *runs) {
            let mut codes = [0; RUN_COLUMNS];
            let step = quantize_above(s, x, LEAST_TOP, &mut codes);
            let sum: i16 = codes.iter().map(|&code| i16::from(code)).sum();
            *run = Run { codes: cast(codes), step, total: step * f32::from(sum) };
        }
        for runs in runs.chunks_mut(group / RUN_COLUMNS) {
            runs[0].total = runs.iter().map(|run| run.total).sum();
        }
    })
}
