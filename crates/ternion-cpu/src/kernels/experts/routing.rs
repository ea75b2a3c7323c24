//! Each token's choice of experts.

use ternion_plan::{Error, Result, Routing};

use crate::disjoint::Disjoint;
use crate::kernels::Context;
use crate::kernels::row::row;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

/// Returns what it wrote: the experts, and their shares.
pub fn route<'a, S: Simd>(cx: &mut Context<'a, S>, routing: Routing) -> Result<(&'a [u32], &'a [f32])> {
    /// Ranking a logit is worth about this many additions.
    const COST: usize = 16;
    let (s, experts, count) = (cx.simd, routing.logits.width, routing.chosen.width);
    if !(1..=experts.min(Routing::MAX_CHOSEN)).contains(&count) {
        return Err(Error::Invalid(format!("a token cannot choose {count} of {experts} experts")));
    }
    let logits = cx.frame.read::<f32>(routing.logits)?;
    let (chosen, shares) = (cx.frame.write(routing.chosen)?, cx.frame.write(routing.shares)?);
    let all_shares = Disjoint::new(shares);
    cx.pool.for_rows(chosen, count, COST * experts, |token, chosen| {
        // SAFETY: each row is visited once.
        let (logits, shares) = (row(logits, experts, token), unsafe { all_shares.part(token * count, count) });
        choose(logits, chosen);
        shares.iter_mut().zip(chosen).for_each(|(share, expert)| *share = logits[*expert as usize]);
        vectorized!(s, {
            let (top, mut total) = (s.splat(shares[0]), s.zero());
            for logits in if routing.renormalize { &*shares } else { logits }.chunks(LANES) {
                total = total + s.exp(s.load_or(logits, f32::NEG_INFINITY) - top);
            }
            for shares in shares.chunks_mut(LANES) {
                s.store(s.exp(s.load(shares) - top) / s.splat(s.sum(total)), shares);
            }
        });
    });
    Ok((chosen, shares))
}

/// Keeps the best so far in order. Most experts fail to beat the last of them, and cost one comparison.
fn choose(logits: &[f32], chosen: &mut [u32]) {
    let mut ranks = [0.0; Routing::MAX_CHOSEN];
    for (expert, &logit) in logits.iter().enumerate() {
        let (rank, mut place) = (if logit.is_nan() { f32::INFINITY } else { logit }, expert.min(chosen.len()));
        while place > 0 && rank > ranks[place - 1] {
            if place < chosen.len() {
                (ranks[place], chosen[place]) = (ranks[place - 1], chosen[place - 1]);
            }
            place -= 1;
        }
        if place < chosen.len() {
            (ranks[place], chosen[place]) = (rank, expert as u32);
        }
    }
}
