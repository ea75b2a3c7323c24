//! The change of basis that some quantized matrices expect of their input.

use bytemuck::cast;
use ternion_plan::{BasisChange, Error, Result, Value};

use super::Context;
use super::row::row;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

/// The Hadamard matrix of a vector's size.
const WITHIN_VECTOR: [[f32; LANES]; LANES] = {
    let (mut matrix, mut at) = ([[1.0; LANES]; LANES], 0);
    while at < LANES * LANES {
        let (row, col) = (at / LANES, at % LANES);
        matrix[row][col] = if (row & col).count_ones() % 2 == 0 { 1.0 } else { -1.0 };
        at += 1;
    }
    matrix
};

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
            transform(s, out, block);
        });
    });
    Ok(())
}

/// The butterflies of each block. Those within a vector are a product with their matrix, which needs no shuffles.
#[inline(always)]
fn transform<S: Simd>(s: S, numbers: &mut [f32], block: usize) {
    if block < LANES {
        return butterflies(numbers, block, |low, high| (low + high, low - high));
    }
    let vectors = numbers.as_chunks_mut::<LANES>().0;
    for vector in &mut *vectors {
        // Several sums do not wait for one another.
        let mut sums = [s.zero(); 4];
        for lane in 0..LANES {
            sums[lane % 4] = s.mul_add(s.splat(vector[lane]), cast(WITHIN_VECTOR[lane]), sums[lane % 4]);
        }
        *vector = cast((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    butterflies(
        vectors,
        block / LANES,
        #[inline(always)]
        |low, high| {
            let [low, high]: [S::Floats; 2] = cast([low, high]);
            (cast(low + high), cast(low - high))
        },
    );
}

#[inline(always)]
fn butterflies<T: Copy>(items: &mut [T], block: usize, sum_and_difference: impl Fn(T, T) -> (T, T)) {
    for stage in 0..block.ilog2() {
        for pair in items.chunks_exact_mut(2 << stage) {
            let (low, high) = pair.split_at_mut(1 << stage);
            for (low, high) in low.iter_mut().zip(high) {
                (*low, *high) = sum_and_difference(*low, *high);
            }
        }
    }
}
