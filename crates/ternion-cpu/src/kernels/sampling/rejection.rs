//! Sampling by rejection. A token is drawn by Gumbel-max and tested against the settings. If it fails, so do all with a
//! logit no larger, and the next is drawn from the rest with the same noise. The first to pass is therefore the one that
//! filtering first would give.

use bytemuck::cast;
use ternion_plan::{NO_TOKEN, SamplingRow};

use super::cutoff::kth_largest;
use super::{MASKED, RUN, Softmax, largest, set_lanes};
use crate::simd::{LANES, Simd, VectorMath, vectorized};

/// After this many the cutoff is selected, which bounds the time.
const MOST_REJECTIONS: usize = 8;
/// Covers the rounding in a scaled logit with its noise, if that is one that can win.
pub const SLACK: f32 = 1e-3;

impl Softmax {
    /// `scratch` is as long as `logits`.
    pub(super) fn sample<S: Simd>(self, s: S, logits: &[f32], settings: SamplingRow, scratch: &mut [f32]) -> u32 {
        let top_k = Some(settings.top_k as usize).filter(|k| (1..logits.len()).contains(k));
        let top_p = Some(f64::from(settings.top_p)).filter(|&p| p < 1.0);
        let by_rank = match (top_k, top_p) {
            (None, _) => f32::MIN,
            (Some(k), None) => below_kth_largest(s, logits, k),
            // Top-p takes its share of what top-k keeps, which a bound cannot tell.
            (Some(k), Some(_)) => kth_largest(s, logits, k, scratch),
        };
        let mut floor = self.logit_with_mass(settings.min_p.into()).max(by_rank);
        let mut total = None;
        for _ in 0..MOST_REJECTIONS {
            let token = self.draw(s, logits, floor, settings).0;
            let logit = logits[token as usize];
            if logit == self.top || (top_k, top_p) == (None, None) {
                return token;
            }
            floor = logit.next_up();
            let (count, mass) = self.tally(s, logits, floor);
            let within = |p: f64| mass < p * *total.get_or_insert_with(|| self.tally(s, logits, by_rank).1);
            if top_k.is_none_or(|k| count < k) && top_p.is_none_or(within) {
                return token;
            }
        }
        self.draw(s, logits, self.cutoff(s, logits, settings, scratch), settings).0
    }

    /// The count and the mass of the logits that reach the finite `floor`.
    fn tally<S: Simd>(self, s: S, logits: &[f32], floor: f32) -> (usize, f64) {
        vectorized!(s, {
            let mut count = 0;
            let mut mass = 0.0;
            let floor = s.splat(floor);
            for run in logits.chunks(RUN) {
                let mut sum = s.zero();
                for chunk in run.chunks(LANES) {
                    let x = s.load_or(chunk, MASKED);
                    let reached = s.at_least(x, floor);
                    if reached != 0 {
                        count += reached.count_ones() as usize;
                        sum = sum + s.if_less(x, floor, s.zero(), s.exp(self.scaled_lanes(s, x)));
                    }
                }
                mass += f64::from(s.sum(sum));
            }
            (count, mass)
        })
    }

    /// Of the tokens that reach `floor`, the one whose scaled logit is largest once Gumbel noise is added, and that sum.
    pub(super) fn draw<S: Simd>(self, s: S, logits: &[f32], floor: f32, settings: SamplingRow) -> (u32, f32) {
        let mut best = NO_TOKEN;
        let score = self.visit_above(s, logits, [floor, f32::MIN], settings, |token, score| {
            best = token;
            Some(score)
        });
        (best, score)
    }

    /// Visits each token that reaches `floor` and, with its noise, passes `bar`. A visit may give a new bar, and the
    /// last is returned.
    pub(super) fn visit_above<S: Simd>(
        self,
        s: S,
        logits: &[f32],
        [floor, mut bar]: [f32; 2],
        settings: SamplingRow,
        mut visit: impl FnMut(u32, f32) -> Option<f32>,
    ) -> f32 {
        vectorized!(s, {
            for (chunk, first) in logits.chunks(LANES).zip((0..).step_by(LANES)) {
                let x = s.load_or(chunk, MASKED);
                let kept = s.at_least(x, s.splat(floor));
                if kept == 0 {
                    continue;
                }
                let mut uniforms = [0.0; LANES];
                for (lane, uniform) in uniforms.iter_mut().enumerate() {
                    *uniform = settings.uniform(first + lane as u32);
                }
                // The noise is at most `-ln(uniform)`, which rules out nearly every token without a logarithm.
                let bound = s.exp(self.scaled_lanes(s, x) - s.splat(bar - SLACK));
                for lane in set_lanes(kept & s.at_least(bound, cast(uniforms))) {
                    let token = first + lane as u32;
                    let score = self.scaled(chunk[lane]) + settings.gumbel(token);
                    if score > bar {
                        bar = visit(token, score).unwrap_or(bar);
                    }
                }
            }
            bar
        })
    }
}

/// A finite number that the `k`-th largest logit reaches, unless it is masked: each of `k` stretches has one as large.
fn below_kth_largest<S: Simd>(s: S, logits: &[f32], k: usize) -> f32 {
    let stretch = logits.len() / k;
    if stretch < LANES {
        return f32::MIN;
    }
    logits.chunks(stretch).take(k).map(|part| largest(s, part).unwrap_or(f32::MIN)).fold(f32::MAX, f32::min)
}
