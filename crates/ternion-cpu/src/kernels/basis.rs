//! The change of basis that some quantized matrices expect of their input.

use ternion_plan::{BasisChange, Error, Result, Value};

use super::Context;
use super::row::row;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

pub fn change_basis<S: Simd>(cx: Context<'_, S>, x: Value, change: BasisChange, out: Value) -> Result<()> {
    let (s, inputs, width, block) = (cx.simd, x.width, out.width, change.block);
    let x = cx.frame.read::<f32>(x)?;
    let order = change.order.map(|order| cx.frame.read::<f32>(order)).transpose()?;
    let signs = change.signs.map(|signs| cx.frame.read::<f32>(signs)).transpose()?;
    if order.is_some_and(|order| order.iter().fold(false, |found, &col| found | (col >= inputs as f32))) {
        return Err(Error::Invalid("an order of columns names one past the end".into()));
    }
    let scale = (block as f32).sqrt().recip();
    // Threads share even one row, if its blocks are large.
    let part = if block >= 256 { block } else { width };
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, part, part * (1 + block.ilog2() as usize), |index, out| {
        let (x, first) = (row(x, inputs, index * part / width), index * part % width);
        match order {
            Some(order) => out.iter_mut().zip(&order[first..]).for_each(|(out, &col)| *out = x[col as usize]),
            None => out.copy_from_slice(&x[first..][..part]),
        }
        vectorized!(s, {
            for at in (0..part).step_by(LANES) {
                let sign = if let Some(signs) = signs { s.load(&signs[first + at..]) } else { s.splat(1.0) };
                s.store(s.load(&out[at..]) * sign * s.splat(scale), &mut out[at..]);
            }
            transform(out, block);
        });
    });
    Ok(())
}

/// The butterflies of each block. The short ones have constant lengths, so that they vectorize too.
#[inline(always)]
fn transform(numbers: &mut [f32], block: usize) {
    let mut half = 1;
    if block >= LANES {
        for run in numbers.as_chunks_mut::<LANES>().0 {
            for half in [1, 2, 4, 8] {
                let old = *run;
                for (at, new) in run.iter_mut().enumerate() {
                    *new = old[at ^ half] + if at & half == 0 { old[at] } else { -old[at] };
                }
            }
        }
        half = LANES;
    }
    while half < block {
        for pair in numbers.chunks_exact_mut(2 * half) {
            let (low, high) = pair.split_at_mut(half);
            for (low, high) in low.iter_mut().zip(high) {
                (*low, *high) = (*low + *high, *low - *high);
            }
        }
        half *= 2;
    }
}
