//! From logits to tokens and scores, without sorting the vocabulary.
//!
//! Top-k, top-p and min-p together keep the logits at or above one cutoff, which is found by selection.

use bytemuck::cast;
use ternion_plan::{NO_TOKEN, Result, SamplingRow, Value};

use super::Context;
use super::lookup::check_indices;
use super::row::row;
use crate::disjoint::Disjoint;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

const MASKED: f32 = f32::NEG_INFINITY;

pub fn argmax<S: Simd>(cx: Context<'_, S>, x: Value, out: Value) -> Result<()> {
    let (s, width, x) = (cx.simd, x.width, cx.frame.read(x)?);
    cx.pool.for_rows(cx.frame.write(out)?, 1, width, |index, out| out[0] = first_largest(s, row(x, width, index)));
    Ok(())
}

pub fn log_prob<S: Simd>(cx: Context<'_, S>, logits: Value, targets: Value, out: Value) -> Result<()> {
    let (s, width, logits, targets) = (cx.simd, logits.width, cx.frame.read(logits)?, cx.frame.read::<u32>(targets)?);
    check_indices("target token", targets.iter().copied(), width)?;
    cx.pool.for_rows(cx.frame.write(out)?, 1, width, |index, out| {
        let logits = row(logits, width, index);
        out[0] = Softmax::of(s, logits, 1.0).map_or(f32::NAN, |softmax| {
            softmax.scaled(logits[targets[index] as usize]) - softmax.mass(s, logits).ln() as f32
        });
    });
    Ok(())
}

pub fn add_gumbel<S>(cx: Context<'_, S>, x: Value, settings: Value, out: Value) -> Result<()> {
    let (width, x, settings) = (x.width, cx.frame.read::<f32>(x)?, cx.frame.read::<SamplingRow>(settings)?);
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let settings = settings[index];
        for ((out, &x), token) in out.iter_mut().zip(row(x, width, index)).zip(0..) {
            *out = if settings.temperature == 0.0 || x == MASKED { x } else { x + settings.gumbel(token) };
        }
    });
    Ok(())
}

pub fn filter<S: Simd>(cx: Context<'_, S>, logits: Value, settings: Value, out: Value) -> Result<()> {
    let (s, width) = (cx.simd, logits.width);
    let (logits, settings) = (cx.frame.read(logits)?, cx.frame.read::<SamplingRow>(settings)?);
    cx.pool.for_rows(cx.frame.write(out)?, width, width, |index, out| {
        let (logits, settings) = (row(logits, width, index), settings[index]);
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
    let (s, width, rows) = (cx.simd, logits.width, cx.frame.rows(logits));
    let (logits, settings) = (cx.frame.read(logits)?, cx.frame.read::<SamplingRow>(settings)?);
    let out = Disjoint::new(cx.frame.write(out)?);
    cx.pool.run_with_scratch(rows, [width], |index, [scratch]| {
        let (logits, settings) = (row(logits, width, index), settings[index]);
        let token = if settings.temperature == 0.0 {
            first_largest(s, logits)
        } else if let Some(softmax) = Softmax::of(s, logits, settings.temperature) {
            softmax.draw(s, logits, softmax.cutoff(s, logits, settings, scratch), settings)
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
        let (mut top, mut numbers) = (s.splat(MASKED), u16::MAX);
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

/// Moves the `rank` largest logits to the front, and returns the next.
fn select(logits: &mut [f32], rank: usize) -> f32 {
    *logits.select_nth_unstable_by(rank, |a, b| b.total_cmp(a)).1
}

/// Copies the logits that reach the finite `floor` to the start of `scratch`, and returns them.
fn gather<'a, S: Simd>(s: S, logits: &[f32], floor: f32, scratch: &'a mut [f32]) -> &'a mut [f32] {
    vectorized!(s, {
        let mut count = 0;
        for chunk in logits.chunks(LANES) {
            for lane in set_lanes(s.at_least(s.load_or(chunk, MASKED), s.splat(floor))) {
                scratch[count] = chunk[lane];
                count += 1;
            }
        }
        &mut scratch[..count]
    })
}

/// The `k`-th largest logit, or the least finite number if that one is masked. `k` is less than their count.
fn kth_largest<S: Simd>(s: S, logits: &[f32], k: usize, scratch: &mut [f32]) -> f32 {
    // Whenever the candidates fill this room, the best `k` stay and set a bar that few later logits pass.
    let room = (2 * k + 256).min(scratch.len());
    vectorized!(s, {
        let (mut count, mut bar) = (0, f32::MIN);
        for chunk in logits.chunks(LANES) {
            for lane in set_lanes(s.at_least(s.load_or(chunk, MASKED), s.splat(bar))) {
                if count == room {
                    (count, bar) = (k, select(&mut scratch[..room], k - 1));
                }
                scratch[count] = chunk[lane];
                count += 1;
            }
        }
        if count < k { f32::MIN } else { select(&mut scratch[..count], k - 1) }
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

    /// The least finite logit that has this mass, or the largest logit if none has.
    fn logit_with_mass(self, mass: f64) -> f32 {
        let exact = f64::from(self.top) + f64::from(self.temperature) * mass.ln();
        let rounded = exact as f32;
        if f64::from(rounded) < exact { rounded.next_up() } else { rounded }.max(f32::MIN).min(self.top)
    }

    fn mass<S: Simd>(self, s: S, logits: &[f32]) -> f64 {
        vectorized!(s, {
            let mut total = 0.0;
            // Short runs in single precision lose next to nothing of a long tail.
            for run in logits.chunks(16 * LANES) {
                let mut sum = s.zero();
                for chunk in run.chunks(LANES) {
                    sum = sum + s.exp(self.scaled_lanes(s, s.load_or(chunk, MASKED)));
                }
                total += f64::from(s.sum(sum));
            }
            total
        })
    }

    /// The least logit that `settings` keeps, or a finite number below it. `scratch` is as long as `logits`.
    fn cutoff<S: Simd>(self, s: S, logits: &[f32], settings: SamplingRow, scratch: &mut [f32]) -> f32 {
        let (k, top_p) = (settings.top_k as usize, f64::from(settings.top_p));
        let by_rank = (1..logits.len()).contains(&k).then(|| kth_largest(s, logits, k, scratch));
        let floor = self.logit_with_mass(settings.min_p.into()).max(by_rank.unwrap_or(f32::MIN));
        if top_p >= 1.0 {
            return floor;
        }
        let total = self.mass(s, by_rank.map_or(logits, |least| gather(s, logits, least, scratch)));
        // The tokens below this mass cannot together fill what top-p leaves out, so none of them is kept.
        let negligible = self.logit_with_mass(0.5 * (1.0 - top_p) * total / logits.len() as f64);
        self.nucleus(s, gather(s, logits, floor.max(negligible), scratch), top_p * total)
    }

    /// The least of `candidates` above which there is less than the `wanted` mass. Each round halves them.
    fn nucleus<S: Simd>(self, s: S, mut candidates: &mut [f32], wanted: f64) -> f32 {
        let (mut least, mut above) = (self.top, 0.0);
        while !candidates.is_empty() {
            let middle = candidates.len() / 2;
            let median = select(candidates, middle);
            let above_median = above + self.mass(s, &candidates[..middle]);
            if above_median < wanted {
                (least, above) = (median, above_median + self.mass(s, &[median]));
                candidates = &mut candidates[middle + 1..];
            } else {
                candidates = &mut candidates[..middle];
            }
        }
        least
    }

    /// The kept token whose scaled logit is largest once Gumbel noise is added.
    fn draw<S: Simd>(self, s: S, logits: &[f32], cutoff: f32, settings: SamplingRow) -> u32 {
        /// Covers the rounding in the bound below.
        const SLACK: f32 = 1e-3;
        vectorized!(s, {
            let (mut best, mut best_score) = (NO_TOKEN, f32::MIN);
            for (chunk, first) in logits.chunks(LANES).zip((0..).step_by(LANES)) {
                let x = s.load_or(chunk, MASKED);
                let kept = s.at_least(x, s.splat(cutoff));
                if kept == 0 {
                    continue;
                }
                let mut uniforms = [0.0; LANES];
                for (lane, uniform) in uniforms.iter_mut().enumerate() {
                    *uniform = settings.uniform(first + lane as u32);
                }
                // The noise is at most `-ln(uniform)`, which rules out nearly every token without a logarithm.
                let bound = s.exp(self.scaled_lanes(s, x) - s.splat(best_score - SLACK));
                for lane in set_lanes(kept & s.at_least(bound, cast(uniforms))) {
                    let token = first + lane as u32;
                    let score = self.scaled(chunk[lane]) + settings.gumbel(token);
                    if score > best_score {
                        (best, best_score) = (token, score);
                    }
                }
            }
            best
        })
    }
}
