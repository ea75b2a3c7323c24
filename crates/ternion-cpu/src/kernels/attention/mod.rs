//! Causal attention over the paged cache, for any shape.
//!
//! A sequence with many tokens in the step goes to [`prefill`], and each token of the others to [`decode`]. Both
//! serve all the query heads of a key head in one pass, a block at a time, with a running softmax.

mod block;
mod decode;
mod prefill;

use std::ops::Range;

use half::f16;
use ternion_plan::{Attention, BLOCK_TOKENS, Error, Incoming, Result, RowClass};

use super::Context;
use super::paging::Paging;
use super::rope::{Heads, receive};
use super::row::row;
use crate::disjoint::Disjoint;
use crate::simd::{LANES, Simd};

pub fn name(class: RowClass) -> &'static str {
    match class {
        RowClass::One | RowClass::Few => "attention_split",
        RowClass::Many => "attention_tiled",
    }
}

/// The operands of one op.
struct Problem<'a> {
    q: Heads<'a>,
    keys: &'a [f16],
    values: &'a [f16],
    paging: Paging<'a>,
    kv_heads: usize,
    /// Query heads for each key head.
    group: usize,
    head_dim: usize,
    scale: f32,
    window: usize,
    out: Disjoint<'a, f32>,
}

impl Problem<'_> {
    /// The keys and the values of one head in one block.
    #[inline(always)]
    fn block(&self, block: u32, kv_head: usize) -> [&[f16]; 2] {
        let (len, index) = (BLOCK_TOKENS * self.head_dim, block as usize * self.kv_heads + kv_head);
        [row(self.keys, len, index), row(self.values, len, index)]
    }

    /// The blocks of its table that a token attends to.
    fn blocks(&self, token: usize) -> Range<usize> {
        let position = self.paging.position(token);
        (position + 1).saturating_sub(self.window) / BLOCK_TOKENS..position / BLOCK_TOKENS + 1
    }

    /// The slots that a token at `position` attends to, in the block at `index` of its table.
    #[inline(always)]
    fn slots(&self, position: usize, index: usize) -> Range<usize> {
        let slot = |position: usize| position.saturating_sub(index * BLOCK_TOKENS).min(BLOCK_TOKENS);
        slot((position + 1).saturating_sub(self.window))..slot(position + 1)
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
        unsafe { self.out.part((token * self.kv_heads * self.group + head) * self.head_dim, self.head_dim) }
    }
}

/// Whether a sequence with this many tokens in the step fills enough of a tile.
fn is_tiled(tokens: usize) -> bool {
    RowClass::of(tokens) == RowClass::Many
}

pub fn attend<S: Simd>(mut cx: Context<'_, S>, attention: Attention, incoming: Option<Incoming>) -> Result<()> {
    let Attention { q, cache, batch, scale, window, out } = attention;
    if window == Some(0) {
        return Err(Error::Invalid("attention needs a window of at least one position".into()));
    }
    let paging = Paging::read(cx.frame, batch, cache.keys)?;
    let [keys, values] = match incoming {
        Some(incoming) => receive(&mut cx, incoming, cache, paging)?,
        None => [cx.frame.read(cache.keys)?, cx.frame.read(cache.values)?],
    };
    let problem = Problem {
        q: Heads::queries(cx.frame, q, cache.head_dim, incoming)?,
        keys,
        values,
        paging,
        kv_heads: cache.heads,
        group: attention.heads() / cache.heads,
        head_dim: cache.head_dim,
        scale,
        window: window.unwrap_or(usize::MAX),
        out: Disjoint::new(cx.frame.write(out)?),
    };
    prefill::attend(cx.simd, cx.pool, cx.workspace, &problem)?;
    decode::attend(cx.simd, cx.pool, cx.workspace, &problem)
}
