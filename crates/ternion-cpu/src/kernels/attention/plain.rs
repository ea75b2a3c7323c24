//! Attention as it is defined, one head of one token at a time. It takes any shape.

use std::ops::Range;

use ternion_plan::Result;

use super::Problem;
use crate::pool::Pool;
use crate::simd::Simd;

pub fn attend<S: Simd>(s: S, pool: &mut Pool, problem: &Problem<'_>, tokens: Range<usize>) -> Result<()> {
    let &Problem { kv_heads, group, head_dim, value_dim, scale, soft_cap, .. } = problem;
    let heads = kv_heads * group;
    let longest = tokens.clone().map(|token| problem.seen(token).len()).max().unwrap_or(0);
    let scratch = [head_dim, head_dim, value_dim, longest];
    pool.run_with_scratch(tokens.len() * heads, scratch, |task, [query, key, value, scores]| {
        let token = tokens.start + task / heads;
        let head = task % heads;
        let seen = problem.seen(token);
        let slot = |position| problem.slot(token, position, head / group);

        problem.q.get(s, token, head, query);
        let scores = &mut scores[..seen.len()];
        for (position, score) in seen.clone().zip(scores.iter_mut()) {
            problem.keys.read(s, slot(position), key);
            let scaled = scale * query.iter().zip(key.iter()).map(|(q, k)| q * k).sum::<f32>();
            *score = soft_cap.map_or(scaled, |cap| cap * (scaled / cap).tanh());
        }
        if let Some(bias) = problem.bias(token, head) {
            seen.clone().zip(scores.iter_mut()).for_each(|(position, score)| *score += bias(position));
        }
        let top = scores.iter().copied().fold(f32::MIN, f32::max);
        scores.iter_mut().for_each(|score| *score = (*score - top).exp());
        let total = scores.iter().sum::<f32>() + problem.sink_weight(head, top);

        // SAFETY: each head of each token is one task.
        let out = unsafe { problem.out(token, head) };
        out.fill(0.0);
        for (position, weight) in seen.zip(scores.iter()) {
            problem.values.read(s, slot(position), value);
            let share = weight / total;
            out.iter_mut().zip(value.iter()).for_each(|(sum, value)| *sum += share * value);
        }
    })
}
