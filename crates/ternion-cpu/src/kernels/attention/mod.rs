//! Attention over the paged cache.
//!
//! A sequence with many tokens in the step goes to [`prefill`], and each token of the others to [`decode`], as does one that
//! sees only a selection. Both
//! serve all the query heads of a key head in one pass, a block at a time, with a running softmax. The fallback
//! is [`plain`], which shares no arithmetic with them.

mod block;
mod decode;
mod plain;
mod prefill;

use std::ops::Range;

use ternion_plan::{Activation, Attention, BLOCK_TOKENS, BiasLayout, Error, NewKv, Result, RowClass, Selection};

use super::Context;
use super::activation::activate;
use super::cache::{StoreReader, first_slot};
use super::lookup::check_indices;
use super::paging::Paging;
use super::rope::{Heads, receive};
use super::row::row;
use crate::disjoint::Disjoint;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

pub fn name(attention: &Attention, class: RowClass) -> &'static str {
    match class {
        _ if attention.cache.common_head_dim().is_none() => "plain_attention",
        RowClass::One | RowClass::Few => "attention_split",
        RowClass::Many => "attention_tiled",
    }
}

/// The operands of one op.
struct Problem<'a> {
    q: Heads<'a>,
    keys: StoreReader<'a>,
    values: StoreReader<'a>,
    paging: Paging<'a>,
    kv_heads: usize,
    /// Query heads for each key head.
    group: usize,
    /// Of the queries and the keys.
    head_dim: usize,
    value_dim: usize,
    scale: f32,
    window: Option<usize>,
    soft_cap: Option<f32>,
    sinks: Option<&'a [f32]>,
    relative_bias: Option<(&'a [f32], BiasLayout)>,
    /// With each token's groups.
    selection: Option<(&'a [u32], Selection)>,
    out: Disjoint<'a, f32>,
}

impl Problem<'_> {
    /// The slot of the first position of one head, in the block at `index` of `table`.
    #[inline(always)]
    fn first_slot(&self, table: &[u32], index: usize, kv_head: usize) -> usize {
        first_slot(table[index], kv_head, self.kv_heads)
    }

    /// The slot of one head at a position that a token has [seen](Self::seen).
    #[inline(always)]
    fn slot(&self, token: usize, seen: usize, kv_head: usize) -> usize {
        let position = self.selection.map_or(seen, |(groups, Selection { groups: value, size })| {
            row(groups, value.width, token)[seen / size] as usize * size + seen % size
        });
        self.first_slot(self.paging.table(token), position / BLOCK_TOKENS, kv_head) + position % BLOCK_TOKENS
    }

    /// Whether a token has more groups than it sees.
    fn is_sparse(&self, token: usize) -> bool {
        self.selection.is_some() && self.seen(token).end <= self.paging.position(token)
    }

    /// Each sequence's tokens that go to [`prefill`], and those that go to [`decode`].
    fn shares(&self) -> impl Iterator<Item = [Range<usize>; 2]> {
        self.paging.spans().map(|(first, count)| {
            let dense = (first..first + count).take_while(|&token| !self.is_sparse(token)).count();
            let middle = first + if is_tiled(dense) { dense } else { 0 };
            [first..middle, middle..first + count]
        })
    }

    /// The positions that a token attends to. Those of a selection are counted as if they had no gaps.
    #[inline(always)]
    fn seen(&self, token: usize) -> Range<usize> {
        if let Some((_, selection)) = self.selection {
            return 0..selection.seen(self.paging.position(token));
        }
        let seen = Attention::seen(self.window, self.paging.position(token), self.paging.horizon(token));
        *seen.start()..seen.end() + 1
    }

    /// The blocks of its table that hold those.
    fn blocks(&self, token: usize) -> Range<usize> {
        let seen = self.seen(token);
        seen.start / BLOCK_TOKENS..seen.end.div_ceil(BLOCK_TOKENS)
    }

    /// What a head's sink adds to the total of a softmax whose weights are relative to the score `top`.
    fn sink_weight(&self, head: usize, top: f32) -> f32 {
        self.sinks.map_or(0.0, |sinks| (sinks[head] - top).exp())
    }

    /// What one head of a token adds to the score of each position, if it adds anything.
    #[inline(always)]
    fn bias(&self, token: usize, head: usize) -> Option<impl Fn(usize) -> f32> {
        let (all, BiasLayout { entries, own, token_stride }) = self.relative_bias?;
        let (of_head, of_token) = (row(&all[token * token_stride..], entries, head), self.paging.position(token));
        Some(move |position: usize| of_head[(position + own).saturating_sub(of_token).min(entries - 1)])
    }

    /// A head's length in whole vectors' worth of elements.
    #[inline(always)]
    fn padded_dim(&self) -> usize {
        self.head_dim.next_multiple_of(LANES)
    }

    /// # Safety
    /// No other thread may be using the same head of the same token.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that the head is its own")]
    unsafe fn out(&self, token: usize, head: usize) -> &mut [f32] {
        // SAFETY: the caller vouches for it.
        unsafe { self.out.part((token * self.kv_heads * self.group + head) * self.value_dim, self.value_dim) }
    }
}

/// Whether a sequence with this many tokens in the step fills enough of a tile.
fn is_tiled(tokens: usize) -> bool {
    RowClass::of(tokens) == RowClass::Many
}

/// Which of `positions` lie in the block at `index` of a table, counted from its start.
#[inline(always)]
fn within_block(positions: &Range<usize>, index: usize) -> Range<usize> {
    let slot = |position: usize| position.saturating_sub(index * BLOCK_TOKENS).min(BLOCK_TOKENS);
    slot(positions.start)..slot(positions.end)
}

/// Turns each of `scores` into `cap * tanh(score / cap)`, except those of minus infinity, which are masked.
fn soft_cap<S: Simd>(s: S, cap: f32, scores: &mut [f32]) {
    vectorized!(s, {
        for scores in scores.chunks_mut(LANES) {
            let x = s.load(scores);
            let capped = activate(s, Activation::Tanh, x * s.splat(cap.recip())) * s.splat(cap);
            s.store(s.if_less(x, s.splat(f32::MIN), x, capped), scores);
        }
    })
}

pub fn attend<S: Simd>(mut cx: Context<'_, S>, attention: Attention, incoming: Option<NewKv>) -> Result<()> {
    let problem = prepare(&mut cx, attention, incoming)?;
    if problem.head_dim != problem.value_dim {
        return plain::attend(cx.simd, cx.pool, &problem, 0..problem.paging.tokens());
    }
    prefill::attend(cx.simd, cx.pool, cx.workspace, &problem)?;
    decode::attend(cx.simd, cx.pool, cx.workspace, &problem)
}

pub fn attend_plainly<S: Simd>(mut cx: Context<'_, S>, attention: Attention) -> Result<()> {
    let problem = prepare(&mut cx, attention, None)?;
    plain::attend(cx.simd, cx.pool, &problem, 0..problem.paging.tokens())
}

/// Checks the operands, and appends `incoming`.
fn prepare<'a, S: Simd>(cx: &mut Context<'a, S>, attention: Attention, incoming: Option<NewKv>) -> Result<Problem<'a>> {
    let Attention { q, cache, batch, scale, window, horizons, soft_cap, sinks, relative_bias, selection, out } =
        attention;
    if window == Some(0) {
        return Err(Error::Invalid("attention needs a window of at least one position".into()));
    }
    let paging = Paging::read(cx.frame, batch, cache.keys)?.with_horizons(cx.frame, horizons)?;
    let [keys, values] = match incoming {
        Some(incoming) => receive(cx, incoming, cache, paging)?,
        None => [StoreReader::open(cx.frame, cache.keys)?, StoreReader::open(cx.frame, cache.values)?],
    };
    let selection = selection.map(|it| cx.frame.read::<u32>(it.groups).map(|groups| (groups, it))).transpose()?;
    if let Some((groups, it)) = selection {
        for (token, groups) in groups.chunks(it.groups.width).enumerate() {
            let position = paging.position(token);
            let whole = groups[..it.seen(position) / it.size].iter().copied();
            check_indices("selected group", whole, (position + 1) / it.size)?;
            let last = groups[it.seen(position) / it.size..].iter().take(1).copied();
            check_indices("selected group", last, (position + 1) / it.size + 1)?;
        }
    }
    Ok(Problem {
        q: Heads::queries(cx.frame, q, cache.keys.head_dim, incoming)?,
        keys,
        values,
        paging,
        kv_heads: cache.heads,
        group: attention.heads() / cache.heads,
        head_dim: cache.keys.head_dim,
        value_dim: cache.values.head_dim,
        scale,
        window,
        soft_cap,
        sinks: sinks.map(|sinks| cx.frame.read(sinks)).transpose()?,
        relative_bias: relative_bias.map(|bias| cx.frame.read(bias)).transpose()?.zip(attention.bias_layout()),
        selection,
        out: Disjoint::new(cx.frame.write(out)?),
    })
}
