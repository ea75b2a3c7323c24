//! The ops that rescale each row: norms, and quantization to int8.

use ternion_plan::{Norm, Result, Value};

use super::Context;
use super::row::{self, Normalizer, Numbers, row};
use crate::disjoint::Disjoint;
use crate::pool::row_tasks;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

pub fn rms_norm<S: Simd>(cx: Context<'_, S>, x: Value, norm: Norm, out: Value) -> Result<()> {
    let s = cx.simd;
    let width = x.width;
    let x = Numbers::read(cx.frame, x)?;
    let norm = Normalizer::read(cx.frame, norm)?;
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        x.widen(s, index, out);
        norm.apply(s, out);
    });
    Ok(())
}

pub fn norm_add<S: Simd>(
    cx: Context<'_, S>,
    x: Value,
    norm: Norm,
    residual: Value,
    scale: Option<Value>,
    out: Value,
) -> Result<()> {
    let s = cx.simd;
    let width = x.width;
    let norm = Normalizer::read(cx.frame, norm)?;
    let x = cx.frame.read(x)?;
    let residual = cx.frame.read(residual)?;
    let scale = scale.map_or(Ok(&[1.0][..]), |scale| cx.frame.read(scale))?[0];
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let residual = row(residual, width, index);
        out.copy_from_slice(row(x, width, index));
        norm.apply(s, out);
        vectorized!(s, {
            for at in (0..width).step_by(LANES) {
                s.store((s.load(&residual[at..]) + s.load(&out[at..])) * s.splat(scale), &mut out[at..]);
            }
        });
    });
    Ok(())
}

pub fn add_rms_norm<S: Simd>(cx: Context<'_, S>, [a, b]: [Value; 2], norm: Norm, sum: Value, out: Value) -> Result<()> {
    let s = cx.simd;
    let width = a.width;
    let norm = Normalizer::read(cx.frame, norm)?;
    let a = cx.frame.read(a)?;
    let b = cx.frame.read(b)?;
    let sums = Disjoint::new(cx.frame.write(sum)?);
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let a = row(a, width, index);
        let b = row(b, width, index);
        // SAFETY: each row is visited once.
        let sum = unsafe { sums.part(index * width, width) };
        vectorized!(s, {
            for at in (0..width).step_by(LANES) {
                let total = s.load(&a[at..]) + s.load(&b[at..]);
                s.store(total, &mut sum[at..]);
                s.store(total, &mut out[at..]);
            }
            norm.apply(s, out);
        });
    });
    Ok(())
}

pub fn quantize<S: Simd>(cx: Context<'_, S>, x: Value, codes: Value, steps: Value) -> Result<()> {
    let (s, width, (tasks, rows_of)) = (cx.simd, x.width, row_tasks(cx.frame.rows(x), x.width));
    let x = Numbers::read(cx.frame, x)?;
    let codes = Disjoint::new(cx.frame.write(codes)?);
    let steps = Disjoint::new(cx.frame.write(steps)?);
    cx.pool.run_with_scratch(tasks, [width], |task, [floats]| {
        for index in rows_of(task) {
            // SAFETY: each row belongs to one task.
            let (codes, step) = unsafe { (codes.part(index * width, width), steps.part(index, 1)) };
            x.widen(s, index, floats);
            step[0] = row::quantize(s, floats, codes);
        }
    })
}
