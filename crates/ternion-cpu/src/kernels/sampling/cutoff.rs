//! Top-k, top-p and min-p together keep the logits at or above one cutoff. This finds it by selection.

use ternion_plan::SamplingRow;

use super::{MASKED, Softmax, set_lanes};
use crate::simd::{LANES, Simd, VectorMath, vectorized};

impl Softmax {
    /// The least finite logit that has this mass, or the largest logit if none has.
    pub(super) fn logit_with_mass(self, mass: f64) -> f32 {
        let exact = f64::from(self.top) + f64::from(self.temperature) * mass.ln();
        let rounded = exact as f32;
        if f64::from(rounded) < exact { rounded.next_up() } else { rounded }.max(f32::MIN).min(self.top)
    }

    /// The least logit that `settings` keeps, or a finite number below it. `scratch` is as long as `logits`.
    pub(super) fn cutoff<S: Simd>(self, s: S, logits: &[f32], settings: SamplingRow, scratch: &mut [f32]) -> f32 {
        let k = settings.top_k as usize;
        let top_p = f64::from(settings.top_p);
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
        let mut least = self.top;
        let mut above = 0.0;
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
pub fn kth_largest<S: Simd>(s: S, logits: &[f32], k: usize, scratch: &mut [f32]) -> f32 {
    // Whenever the candidates fill this room, the best `k` stay and set a bar that few later logits pass.
    let room = (2 * k + 256).min(scratch.len());
    vectorized!(s, {
        let mut count = 0;
        let mut bar = f32::MIN;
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
