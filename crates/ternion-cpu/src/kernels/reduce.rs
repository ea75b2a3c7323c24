//! Sums along rows and down columns.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ternion_plan::{Result, Value};

use super::Context;
use super::row::{FloatRows, row};
use crate::disjoint::Disjoint;
use crate::frame::Frame;
use crate::pool::rows_per_task;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

#[inline(always)]
pub fn mean<S: Simd>(s: S, x: &[f32]) -> f32 {
    let mut sums = s.zero();
    for x in x.chunks(LANES) {
        sums = sums + s.load(x);
    }
    s.sum(sums) / x.len() as f32
}

/// How rows are shared out for sums down their columns. It depends on the shape alone, so the bits do too.
#[derive(Clone, Copy)]
pub struct Slices {
    pub count: usize,
    rows: usize,
    width: usize,
}

impl Slices {
    pub fn new(rows: usize, width: usize) -> Self {
        const MOST: usize = 64;
        const MOST_SUMS: usize = 1 << 20;
        // A slice zeroes a row of sums and has it added up later, which should be little beside its work.
        let worthwhile = rows.div_ceil(rows_per_task(width).max(8));
        Self { count: worthwhile.min(MOST_SUMS / width).clamp(1, MOST), rows, width }
    }

    pub fn rows_of(self, slice: usize) -> Range<usize> {
        self.rows * slice / self.count..self.rows * (slice + 1) / self.count
    }

    /// The workspace words for a [`ColumnSums`].
    pub fn words(self) -> usize {
        2 * self.count * self.width
    }
}

/// A row of sums for each slice, in `f64` so that millions of rows add up.
pub struct ColumnSums<'a> {
    sums: Disjoint<'a, f64>,
    slices: Slices,
}

impl<'a> ColumnSums<'a> {
    pub fn new(words: &'a mut [f32], slices: Slices) -> Self {
        words.fill(0.0);
        Self { sums: Disjoint::new(cast_slice_mut(words)), slices }
    }

    /// # Safety
    /// Only one thread at a time may use a slice's sums.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that slices are not shared")]
    pub unsafe fn of_slice(&self, slice: usize) -> &mut [f64] {
        // SAFETY: the caller's promise.
        unsafe { self.sums.part(slice * self.slices.width, self.slices.width) }
    }

    /// Adds the slices up into the vector `out`. `floats` is a row of scratch.
    pub fn store<S: Simd>(self, s: S, frame: &Frame<'_>, out: Value, floats: &mut [f32]) -> Result<()> {
        let out = FloatRows::write(frame, out)?;
        // SAFETY: `self` and `out` are owned here, and each loan is of another slice.
        unsafe {
            let totals = self.of_slice(0);
            for slice in 1..self.slices.count {
                totals.iter_mut().zip(&*self.of_slice(slice)).for_each(|(total, part)| *total += part);
            }
            floats.iter_mut().zip(totals).for_each(|(float, total)| *float = *total as f32);
            out.row(0).store(s, floats);
        }
        Ok(())
    }
}

pub fn row_mean<S: Simd>(cx: Context<'_, S>, x: Value, out: Value) -> Result<()> {
    let s = cx.simd;
    let width = x.width;
    let x = cx.frame.read(x)?;
    cx.pool
        .for_rows(cx.frame.write(out)?, 1, width, |index, out| out[0] = vectorized!(s, mean(s, row(x, width, index))));
    Ok(())
}

pub fn column_sum<S: Simd>(cx: Context<'_, S>, x: Value, out: Value) -> Result<()> {
    let s = cx.simd;
    let width = x.width;
    let slices = Slices::new(cx.frame.rows(x), x.width);
    let ([words, floats], x) = (cx.workspace.slices([slices.words(), width])?, cx.frame.read::<f32>(x)?);
    let sums = ColumnSums::new(words, slices);
    cx.pool.run(slices.count, |slice| {
        // SAFETY: each slice is one task.
        let sums = unsafe { sums.of_slice(slice) };
        vectorized!(s, {
            for index in slices.rows_of(slice) {
                sums.iter_mut().zip(row(x, width, index)).for_each(|(sum, &x)| *sum += f64::from(x));
            }
        });
    });
    sums.store(s, cx.frame, out, floats)
}
