//! Each token's choice of experts.

use ternion_plan::{Activation, Error, ExpertGroups, Result, Routing, ScoreFunction, Value};

use crate::disjoint::Disjoint;
use crate::kernels::Context;
use crate::kernels::activation::activate;
use crate::kernels::row::row;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

/// Returns what it wrote: the experts, and their shares.
pub fn route<'a, S: Simd>(cx: &mut Context<'a, S>, routing: Routing) -> Result<(&'a [u32], &'a [f32])> {
    /// Ranking a logit is worth about this many additions.
    const COST: usize = 16;
    let s = cx.simd;
    let experts = routing.logits.width;
    let count = routing.chosen.width;
    if !(1..=experts.min(Routing::MAX_CHOSEN)).contains(&count) || experts > Routing::MAX_EXPERTS {
        return Err(Error::Invalid(format!("a token cannot choose {count} of {experts} experts")));
    }
    let logits = cx.frame.read::<f32>(routing.logits)?;
    let ranking = routing.ranking.map_or(Ok(logits), |ranking| cx.frame.read(ranking))?;
    let bias = routing.bias.map(|bias| cx.frame.read::<f32>(bias)).transpose()?;
    let factors = routing.factors.map(|factors| cx.frame.read::<f32>(factors)).transpose()?;
    let chosen = cx.frame.write(routing.chosen)?;
    let shares = cx.frame.write(routing.shares)?;
    let all_shares = Disjoint::new(shares);
    cx.pool.for_rows(chosen, count, COST * experts, |token, chosen| {
        let logits = row(logits, experts, token);
        // SAFETY: each row is visited once.
        let shares = unsafe { all_shares.part(token * count, count) };
        let ranks = row(ranking, experts, token);
        if let Some(bias) = bias {
            let biased = &mut [0.0; Routing::MAX_EXPERTS][..experts];
            biased.copy_from_slice(ranks);
            sigmoid(s, false, biased);
            biased.iter_mut().zip(bias).for_each(|(rank, bias)| *rank += bias);
            choose(biased, chosen);
        } else {
            choose(ranks, chosen);
        }
        shares.iter_mut().zip(&*chosen).for_each(|(share, expert)| *share = logits[*expert as usize]);
        match routing.score {
            ScoreFunction::Softmax => softmax(s, (!routing.renormalize).then_some(logits), shares),
            ScoreFunction::Sigmoid => sigmoid(s, routing.renormalize, shares),
        }
        if let Some(factors) = factors {
            shares.iter_mut().zip(chosen).for_each(|(share, expert)| *share *= factors[*expert as usize]);
        }
    });
    Ok((chosen, shares))
}

/// Turns the chosen experts' logits into their shares: of a softmax over `all`, or else over themselves.
fn softmax<S: Simd>(s: S, all: Option<&[f32]>, shares: &mut [f32]) {
    let top = shares.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    vectorized!(s, {
        let mut total = s.zero();
        for logits in all.unwrap_or(shares).chunks(LANES) {
            total = total + s.exp(s.load_or(logits, f32::NEG_INFINITY) - s.splat(top));
        }
        for shares in shares.chunks_mut(LANES) {
            s.store(s.exp(s.load(shares) - s.splat(top)) / s.splat(s.sum(total)), shares);
        }
    })
}

fn sigmoid<S: Simd>(s: S, renormalize: bool, shares: &mut [f32]) {
    vectorized!(s, {
        for shares in shares.chunks_mut(LANES) {
            s.store(activate(s, Activation::Sigmoid, s.load(shares)), shares);
        }
        let total = if renormalize { shares.iter().sum::<f32>() + Routing::LEAST_TOTAL } else { 1.0 };
        shares.iter_mut().for_each(|share| *share /= total);
    })
}

pub fn keep_groups<S>(cx: Context<'_, S>, x: Value, groups: ExpertGroups, out: Value) -> Result<()> {
    let size = x.width / groups.count;
    let worth = |group: &[f32]| {
        let [best, second] = group.iter().fold([f32::NEG_INFINITY; 2], |[best, second], &score| match score > best {
            true => [score, best],
            false => [best, second.max(score)],
        });
        if groups.sums_best_two { best + second } else { best }
    };
    let scores = cx.frame.read::<f32>(x)?;
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, x.width, groups.count * x.width, |token, out| {
        let scores = row(scores, x.width, token);
        out.copy_from_slice(scores);
        for (index, group) in out.chunks_mut(size).enumerate() {
            let own = worth(group);
            let others = scores.chunks(size).map(worth).enumerate();
            if others.filter(|&(other, its)| its > own || (its == own && other < index)).count() >= groups.kept {
                group.iter_mut().filter(|score| !score.is_nan()).for_each(|score| *score = f32::NEG_INFINITY);
            }
        }
    });
    Ok(())
}

/// Keeps the best so far in order. Most experts fail to beat the last of them, and cost one comparison.
fn choose(logits: &[f32], chosen: &mut [u32]) {
    let mut ranks = [0.0; Routing::MAX_CHOSEN];
    for (expert, &logit) in logits.iter().enumerate() {
        let rank = if logit.is_nan() { f32::INFINITY } else { logit };
        let mut place = expert.min(chosen.len());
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
