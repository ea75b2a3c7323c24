//! From logits to tokens and scores, without sorting the vocabulary.

mod contenders;
mod cutoff;
mod rejection;
mod scoring;

use ternion_plan::{NO_TOKEN, Result, SamplingRow, Value};

pub use self::contenders::contenders;
pub use self::scoring::log_prob;
use super::Context;
use super::row::row;
use crate::disjoint::Disjoint;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

const MASKED: f32 = f32::NEG_INFINITY;
/// Masses are summed in single precision over runs this short, which lose next to nothing of a long tail.
const RUN: usize = 16 * LANES;

pub fn argmax<S: Simd>(cx: Context<'_, S>, x: Value, out: Value) -> Result<()> {
    let s = cx.simd;
    let width = x.width;
    let x = cx.frame.read(x)?;
    cx.pool.for_rows(cx.frame.write(out)?, 1, width, |index, out| out[0] = first_largest(s, row(x, width, index)));
    Ok(())
}

pub fn add_gumbel<S>(cx: Context<'_, S>, x: Value, settings: Value, out: Value) -> Result<()> {
    let width = x.width;
    let x = cx.frame.read::<f32>(x)?;
    let settings = cx.frame.read::<SamplingRow>(settings)?;
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let settings = settings[index];
        for ((out, &x), token) in out.iter_mut().zip(row(x, width, index)).zip(0..) {
            *out = if settings.temperature == 0.0 || x == MASKED { x } else { x + settings.gumbel(token) };
        }
    });
    Ok(())
}

pub fn filter<S: Simd>(cx: Context<'_, S>, logits: Value, settings: Value, out: Value) -> Result<()> {
    let s = cx.simd;
    let width = logits.width;
    let logits = cx.frame.read(logits)?;
    let settings = cx.frame.read::<SamplingRow>(settings)?;
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let logits = row(logits, width, index);
        let settings = settings[index];
        if settings.temperature == 0.0 {
            return out.copy_from_slice(logits);
        }
        let Some(softmax) = Softmax::of(s, logits, settings.temperature) else { return out.fill(f32::NAN) };
        let cutoff = softmax.cutoff(s, logits, settings, out);
        for (out, &logit) in out.iter_mut().zip(logits) {
            *out = if logit >= cutoff { softmax.scaled(logit) } else { MASKED };
        }
    });
    Ok(())
}

pub fn sample<S: Simd>(cx: Context<'_, S>, logits: Value, settings: Value, out: Value) -> Result<()> {
    let s = cx.simd;
    let width = logits.width;
    let rows = cx.frame.rows(logits);
    let logits = cx.frame.read(logits)?;
    let settings = cx.frame.read::<SamplingRow>(settings)?;
    let out = Disjoint::new(cx.frame.write(out)?);
    cx.pool.run_with_scratch(rows, [width], |index, [scratch]| {
        let logits = row(logits, width, index);
        let settings = settings[index];
        let token = if settings.temperature == 0.0 {
            first_largest(s, logits)
        } else if let Some(softmax) = Softmax::of(s, logits, settings.temperature) {
            softmax.sample(s, logits, settings, scratch)
        } else {
            NO_TOKEN
        };
        // SAFETY: each row is one task.
        unsafe { out.part(index, 1)[0] = token };
    })
}

/// `None` if it is infinite, or if any logit is NaN.
fn largest<S: Simd>(s: S, logits: &[f32]) -> Option<f32> {
    vectorized!(s, {
        let mut top = s.splat(MASKED);
        let mut numbers = u16::MAX;
        for chunk in logits.chunks(LANES) {
            let x = s.load_or(chunk, MASKED);
            (top, numbers) = (s.max(x, top), numbers & s.at_least(x, x));
        }
        Some(s.largest(top)).filter(|top| top.is_finite() && numbers == u16::MAX)
    })
}

fn first_largest<S: Simd>(s: S, logits: &[f32]) -> u32 {
    let Some(top) = largest(s, logits) else { return NO_TOKEN };
    vectorized!(s, {
        for (index, chunk) in logits.chunks(LANES).enumerate() {
            let found = s.at_least(s.load_or(chunk, MASKED), s.splat(top));
            if found != 0 {
                return (index * LANES) as u32 + found.trailing_zeros();
            }
        }
        NO_TOKEN
    })
}

/// The indices of a mask's set bits.
fn set_lanes(mut mask: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// A row's distribution, in which the largest logit has a mass of one.
#[derive(Clone, Copy)]
struct Softmax {
    top: f32,
    temperature: f32,
}

impl Softmax {
    fn of<S: Simd>(s: S, logits: &[f32], temperature: f32) -> Option<Self> {
        Some(Self { top: largest(s, logits)?, temperature })
    }

    fn scaled(self, logit: f32) -> f32 {
        (logit - self.top) / self.temperature
    }

    #[inline(always)]
    fn scaled_lanes<S: Simd>(self, s: S, logits: S::Floats) -> S::Floats {
        (logits - s.splat(self.top)) / s.splat(self.temperature)
    }

    fn mass<S: Simd>(self, s: S, logits: &[f32]) -> f64 {
        vectorized!(s, {
            let mut total = 0.0;
            for run in logits.chunks(RUN) {
                let mut sum = s.zero();
                for chunk in run.chunks(LANES) {
                    sum = sum + s.exp(self.scaled_lanes(s, s.load_or(chunk, MASKED)));
                }
                total += f64::from(s.sum(sum));
            }
            total
        })
    }
}
