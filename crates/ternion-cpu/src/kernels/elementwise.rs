//! Arithmetic and activations, element by element.

use ternion_plan::{Activation, Operator, Result, Value};

use super::Context;
use super::row::{activate, row};
use crate::simd::{LANES, Simd, VectorMath, vectorized};

pub fn binary<S: Simd>(cx: Context<'_, S>, operator: Operator, a: Value, b: Value, out: Value) -> Result<()> {
    let (s, width) = (cx.simd, a.width);
    let (all_a, all_b) = (cx.frame.read::<f32>(a)?, cx.frame.read::<f32>(b)?);
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let (a, b) = (row(all_a, width, index), row(all_b, b.width, if b.rows == a.rows { index } else { 0 }));
        vectorized!(s, {
            for at in (0..width).step_by(LANES) {
                let (a, b) = (s.load(&a[at..]), if let &[only] = b { s.splat(only) } else { s.load(&b[at..]) });
                let result = match operator {
                    Operator::Add => a + b,
                    Operator::Mul => a * b,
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
    let (s, width) = (cx.simd, x.width);
    let (x, up) = (cx.frame.read(x)?, up.map(|up| cx.frame.read(up)).transpose()?);
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let (x, up) = (row(x, width, index), up.map(|up| row(up, width, index)));
        vectorized!(s, {
            for at in (0..width).step_by(LANES) {
                let active = activate(s, activation, s.load(&x[at..]));
                s.store(if let Some(up) = up { active * s.load(&up[at..]) } else { active }, &mut out[at..]);
            }
        });
    });
    Ok(())
}
