//! Which logits the sampler needs, when each is only known to lie between two bounds.

use ternion_plan::SamplingRow;

use super::cutoff::kth_largest;
use super::rejection::SLACK;
use super::{MASKED, Softmax, largest, set_lanes};
use crate::simd::{LANES, Simd, VectorMath, vectorized};

/// Below any Gumbel noise, and so below what the largest logit scores.
const LEAST_NOISE: f32 = -3.0;

/// Visits tokens, some of them twice, such that masking any of the others changes nothing. Returns false if it can
/// rule none out. `scratch` is as long as the bounds.
pub fn contenders<S: Simd>(
    s: S,
    [lower, upper]: [&[f32]; 2],
    settings: SamplingRow,
    scratch: &mut [f32],
    mut visit: impl FnMut(usize),
) -> bool {
    let (Some(least_top), Some(most_top)) = (largest(s, lower), largest(s, upper)) else { return false };
    let kept = settings.top_k as usize;
    let temperature = settings.temperature;
    let floor = if temperature == 0.0 {
        least_top
    } else if (1..lower.len()).contains(&kept) {
        kth_largest(s, lower, kept, scratch)
    } else if settings.top_p >= 1.0 {
        // A token must beat each that min-p is sure to keep. The largest logit is needed too, since it scales them.
        let [least, most] = [least_top, most_top].map(|top| Softmax { top, temperature });
        let [may_be_kept, is_kept] = [least, most].map(|softmax| softmax.logit_with_mass(settings.min_p.into()));
        let bar = least.draw(s, lower, is_kept, settings).1.max(LEAST_NOISE) - SLACK;
        least.visit_above(s, upper, [may_be_kept, bar], settings, |token, _| {
            visit(token as usize);
            None
        });
        least_top
    } else {
        return false;
    };
    vectorized!(s, {
        for (index, chunk) in upper.chunks(LANES).enumerate() {
            set_lanes(s.at_least(s.load_or(chunk, MASKED), s.splat(floor)))
                .for_each(|lane| visit(index * LANES + lane));
        }
    });
    true
}
