//! The log-probabilities of a given token and of the most probable ones.

use ternion_plan::{FROM_SAMPLED, LogProb, NO_TOKEN, Query, Result};

use super::{MASKED, Softmax, set_lanes};
use crate::disjoint::Disjoint;
use crate::kernels::Context;
use crate::kernels::lookup::check_indices;
use crate::kernels::row::row;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

pub fn log_prob<S: Simd>(cx: Context<'_, S>, op: LogProb) -> Result<()> {
    let s = cx.simd;
    let width = op.logits.width;
    let places = op.top_tokens.width;
    let logits = cx.frame.read(op.logits)?;
    let queries = cx.frame.read::<Query>(op.queries)?;
    let sampled = cx.frame.read::<u32>(op.sampled)?;
    let sampled_row = |it: &Query| it.target.checked_sub(FROM_SAMPLED);
    check_indices("sampled row", queries.iter().filter_map(sampled_row), sampled.len())?;
    let top_tokens = Disjoint::new(cx.frame.write::<u32>(op.top_tokens)?);
    cx.pool.for_rows(cx.frame.write::<f32>(op.out)?, 1 + places, width, |index, out| {
        // SAFETY: each row belongs to one task.
        let tokens = unsafe { top_tokens.part(index * places, places) };
        let logits = row(logits, width, index);
        let query = &queries[index];
        tokens.fill(NO_TOKEN);
        out.fill(MASKED);
        let Some(softmax) = Softmax::of(s, logits, 1.0) else { return out[0] = f32::NAN };
        let total = softmax.mass(s, logits).ln() as f32;
        let logprob = |token: u32| logits.get(token as usize).map_or(f32::NAN, |&logit| softmax.scaled(logit) - total);
        out[0] = logprob(sampled_row(query).map_or(query.target, |row| sampled[row as usize]));
        let best = &mut tokens[..places.min(width).min(query.top as usize)];
        rank(s, logits, best);
        out[1..].iter_mut().zip(&*best).for_each(|(out, &token)| *out = logprob(token));
    });
    Ok(())
}

/// Fills `best` with the tokens of the largest logits, in order. Few logits pass the bar that the last of them sets.
fn rank<S: Simd>(s: S, logits: &[f32], best: &mut [u32]) {
    let Some(last) = best.len().checked_sub(1) else { return };
    vectorized!(s, {
        let mut count = 0;
        let mut bar = MASKED;
        for (index, chunk) in logits.chunks(LANES).enumerate() {
            for lane in set_lanes(s.at_least(s.load_or(chunk, f32::NAN), s.splat(bar))) {
                let place = best[..count].partition_point(|&token| logits[token as usize] >= chunk[lane]);
                if place <= last {
                    best.copy_within(place..last, place + 1);
                    best[place] = (index * LANES + lane) as u32;
                    count = best.len().min(count + 1);
                    bar = if count > last { logits[best[last] as usize] } else { MASKED };
                }
            }
        }
    });
}
