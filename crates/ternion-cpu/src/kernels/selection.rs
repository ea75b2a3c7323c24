//! The choice of the groups of positions that sparse attention sees.

use std::cmp::Reverse;

use bytemuck::cast_slice_mut;
use ternion_plan::{BLOCK_TOKENS, Result, Select};

use super::Context;
use super::cache::{StoreReader, first_slot};
use super::paging::Paging;
use super::row::{mean_product, row};
use crate::disjoint::Disjoint;
use crate::simd::{Simd, vectorized};

/// So many tokens' scores are held at once, and read each key while it is in cache.
const TOKENS_AT_ONCE: usize = 32;
const GROUPS_PER_TASK: usize = 128;

/// It is off by a constant factor, which changes no order.
fn score<S: Simd>(s: S, heads: &[f32], key: &[f32]) -> f32 {
    vectorized!(s, {
        let mut score = 0.0;
        for head in heads.chunks(key.len()) {
            score += mean_product(s, head, key).clamp(0.0, f32::INFINITY);
        }
        score
    })
}

pub fn select<S: Simd>(cx: Context<'_, S>, it: Select) -> Result<()> {
    let (s, Select { q, keys: store, batch, selection }) = (cx.simd, it);
    let (width, size, head_dim) = (selection.groups.width, selection.size, store.head_dim);
    let paging = Paging::read(cx.frame, batch, store)?;
    let (queries, keys) = (cx.frame.read::<f32>(q)?, StoreReader::open(cx.frame, store)?);
    let scored = |token| Some((paging.position(token) + 1) / size).filter(|&it| it > selection.kept()).unwrap_or(0);
    for (index, out) in cx.frame.write::<u32>(selection.groups)?.chunks_mut(TOKENS_AT_ONCE * width).enumerate() {
        let (first, tokens) = (index * TOKENS_AT_ONCE, out.len() / width);
        let stride = (first..first + tokens).map(scored).max().unwrap_or(0);
        // A score's bits, which are ordered as it is with NaN last, and then its group.
        let ranks = Disjoint::<[u32; 2]>::new(cast_slice_mut(cx.workspace.words(2 * tokens * stride)?));
        cx.pool.run_with_scratch(stride.div_ceil(GROUPS_PER_TASK) * tokens, [head_dim], |task, [key]| {
            let (token, start) = (first + task % tokens, task / tokens * GROUPS_PER_TASK);
            let groups = start..scored(token).clamp(start, start + GROUPS_PER_TASK);
            // SAFETY: each run of each token's groups is one task.
            let ranks = unsafe { ranks.part(task % tokens * stride + start, groups.len()) };
            for (group, rank) in groups.zip(ranks) {
                let last = (group + 1) * size - 1;
                keys.read(s, first_slot(paging.table(token)[last / BLOCK_TOKENS], 0, 1) + last % BLOCK_TOKENS, key);
                *rank = [score(s, row(queries, q.width, token), key).abs().to_bits(), group as u32];
            }
        })?;
        cx.pool.for_rows(out, width, width + stride, |token, out| {
            out.iter_mut().zip(0..).for_each(|(out, group)| *out = group);
            // SAFETY: each token is one task.
            let ranks = unsafe { ranks.part(token * stride, scored(first + token)) };
            if !ranks.is_empty() {
                ranks.select_nth_unstable_by_key(selection.kept(), |&[score, group]| (Reverse(score), group));
                out.iter_mut().zip(&*ranks).for_each(|(out, &[_, group])| *out = group);
                out[selection.kept()] = ranks.len() as u32;
                out.sort_unstable();
            }
        });
    }
    Ok(())
}
