//! Sums along rows and down columns.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ternion_plan::{Result, Rows, Value};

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
    let width = x.width / out.width;
    let x = cx.frame.read(x)?;
    cx.pool
        .for_rows(cx.frame.write(out)?, 1, width, |index, out| out[0] = vectorized!(s, mean(s, row(x, width, index))));
    Ok(())
}

pub fn softmax<S>(cx: Context<'_, S>, x: Value, heads: usize, out: Value) -> Result<()> {
    let width = x.width / heads;
    let x = cx.frame.read::<f32>(x)?;
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, width, width, |head, out| {
        let scores = row(x, width, head);
        let top = scores.iter().copied().fold(f32::MIN, f32::max);
        out.iter_mut().zip(scores).for_each(|(out, score)| *out = (score - top).exp());
        let total: f32 = out.iter().sum();
        out.iter_mut().for_each(|out| *out /= total);
    });
    Ok(())
}

pub fn weighted_sum<S: Simd>(cx: Context<'_, S>, x: Value, shares: Value, parts: usize, out: Value) -> Result<()> {
    let (s, width, sets) = (cx.simd, x.width / parts, shares.width / parts);
    let [all_parts, all_shares] = [cx.frame.read::<f32>(x)?, cx.frame.read(shares)?];
    cx.pool.for_rows(cx.frame.write(out)?, width, x.width, |index, out| {
        let of_row = |all, value: Value| row(all, value.width, if value.rows == Rows::One { 0 } else { index / sets });
        let (terms, shares) = (of_row(all_parts, x), row(of_row(all_shares, shares), parts, index % sets));
        vectorized!(s, {
            for at in (0..width).step_by(LANES) {
                let mut sum = s.zero();
                for (part, &share) in terms.chunks(width).zip(shares) {
                    sum = s.mul_add(s.load(&part[at..]), s.splat(share), sum);
                }
                s.store(sum, &mut out[at..]);
            }
        });
    });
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
