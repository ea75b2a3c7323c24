//! Arithmetic and activations, element by element.

use ternion_plan::{Activation, Operator, Result, Value};

use super::Context;
use super::activation::{activate, gated};
use super::row::{FloatRows, Numbers, row};
use crate::pool::row_tasks;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

pub fn binary<S: Simd>(cx: Context<'_, S>, operator: Operator, a: Value, b: Value, out: Value) -> Result<()> {
    let s = cx.simd;
    // A part of a row that one element of `b` serves is like a row of its own.
    let parts = if b.width == a.width { 1 } else { b.width };
    let width = a.width / parts;
    let all_a = cx.frame.read::<f32>(a)?;
    let all_b = cx.frame.read::<f32>(b)?;
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let (a, b) = (
            row(all_a, width, index),
            row(all_b, b.width / parts, if b.rows == a.rows { index } else { index % parts }),
        );
        vectorized!(s, {
            for at in (0..width).step_by(LANES) {
                let a = s.load(&a[at..]);
                let b = if let &[only] = b { s.splat(only) } else { s.load(&b[at..]) };
                let result = match operator {
                    Operator::Add => a + b,
                    Operator::Sub => a - b,
                    Operator::Mul => a * b,
                    Operator::Min => s.min(b, a),
                    Operator::Max => s.max(b, a),
                };
                s.store(result, &mut out[at..]);
            }
        });
    });
    Ok(())
}

/// `activation(x)`, times `up` if there is one.
pub fn gate<S: Simd>(
    cx: Context<'_, S>,
    activation: Activation,
    x: Value,
    up: Option<Value>,
    out: Value,
) -> Result<()> {
    let s = cx.simd;
    let width = x.width;
    let x = cx.frame.read(x)?;
    let up = up.map(|up| cx.frame.read(up)).transpose()?;
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let x = row(x, width, index);
        let up = up.map(|up| row(up, width, index));
        vectorized!(s, {
            for at in (0..width).step_by(LANES) {
                let x = s.load(&x[at..]);
                let result = match up {
                    Some(up) => gated(s, activation, x, s.load(&up[at..])),
                    None => activate(s, activation, x),
                };
                s.store(result, &mut out[at..]);
            }
        });
    });
    Ok(())
}

pub fn cast<S: Simd>(cx: Context<'_, S>, x: Value, out: Value) -> Result<()> {
    let (s, width, (tasks, rows_of)) = (cx.simd, x.width, row_tasks(cx.frame.rows(x), x.width));
    let x = Numbers::read(cx.frame, x)?;
    let out = FloatRows::write(cx.frame, out)?;
    cx.pool.run_with_scratch(tasks, [width], |task, [floats]| {
        for index in rows_of(task) {
            x.widen(s, index, floats);
            // SAFETY: each row belongs to one task.
            unsafe { out.row(index) }.store(s, floats);
        }
    })
}

pub fn inverse_root<S: Simd>(cx: Context<'_, S>, x: Value, eps: f32, out: Value) -> Result<()> {
    let width = x.width;
    let x = cx.frame.read::<f32>(x)?;
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, width, width, |index, out| {
        out.iter_mut().zip(row(x, width, index)).for_each(|(out, x)| *out = (x + eps).sqrt().recip());
    });
    Ok(())
}
