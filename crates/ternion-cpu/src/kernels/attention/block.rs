//! Decode's inner loops: one block of one key head, for up to four query heads.
//!
//! A vector of scores or weights holds a *quad* of four slots, with a lane for each head in each.

use bytemuck::{Pod, Zeroable, cast};
use half::f16;
use ternion_plan::BLOCK_TOKENS;

use crate::kernels::row::row;
use crate::simd::{LANES, Line, Simd, VectorMath, prefetch_early, vectorized};

/// The most query heads whose sums fit in registers. A larger group revisits each block while it is in cache.
pub const HEADS_AT_ONCE: usize = 4;
const QUAD: usize = LANES / HEADS_AT_ONCE;

pub type Halves = [f16; LANES];
/// By slot and then by head.
type Weights = [[f32; HEADS_AT_ONCE]; BLOCK_TOKENS];

/// The running softmax of up to four heads.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Tally {
    /// The largest score so far, to which the weights are relative. It is the same for each slot of a quad.
    tops: [[f32; HEADS_AT_ONCE]; QUAD],
    totals: [[f32; HEADS_AT_ONCE]; QUAD],
}

impl Tally {
    pub const EMPTY: Self = Self { tops: [[f32::MIN; _]; _], totals: [[0.0; _]; _] };

    /// One head's largest score, and its total weight.
    pub fn of(&self, head: usize) -> (f32, f32) {
        (self.tops[0][head], self.totals.iter().map(|totals| totals[head]).sum())
    }
}

/// The slots that a token sees, in one head of one block.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub keys: &'a [Halves],
    pub values: &'a [Halves],
    /// The vectors in a head.
    pub vectors: usize,
    /// The keys and the values to prefetch. Blocks are scattered, so the hardware cannot guess them.
    pub next: [*const Line; 2],
}

impl Block<'_> {
    /// Adds the block to the running results of `H` query heads.
    pub fn absorb<S: Simd, const H: usize>(self, s: S, q: &[Line], sums: &mut [Line], tally: &mut Tally) {
        vectorized!(s, {
            let mut weights = [[f32::NEG_INFINITY; HEADS_AT_ONCE]; BLOCK_TOKENS];
            self.score::<S, H>(s, q, &mut weights);
            let decays = weigh(s, &mut weights, tally);
            let mut first = 0;
            if const { S::ROOMY } {
                first = self.add_values::<S, H, 4>(s, first, &weights, decays, sums);
            }
            if const { S::ROOMY || H <= 2 } {
                first = self.add_values::<S, H, 2>(s, first, &weights, decays, sums);
            }
            self.add_values::<S, H, 1>(s, first, &weights, decays, sums);
        })
    }

    /// Keeps pace with reads of `STRIDE` vectors, after `done` of them. Two streams come faster than one and then the
    /// other, so every four vectors that are read ask for a line of each.
    #[inline(always)]
    fn prefetch<const STRIDE: usize>(self, done: usize) {
        if STRIDE == 4 || done.is_multiple_of(4) {
            self.next.into_iter().for_each(|next| prefetch_early(next.wrapping_add(done / 4)));
        }
    }

    /// Fills in the scores of the slots that are seen.
    #[inline(always)]
    fn score<S: Simd, const H: usize>(self, s: S, q: &[Line], scores: &mut Weights) {
        let (slots, mut heads) = ((self.keys.len() / self.vectors).min(BLOCK_TOKENS), [q; H]);
        for h in 0..H {
            heads[h] = row(q, self.vectors, h);
        }
        let quads = if S::ROOMY { slots / QUAD } else { 0 };
        for (quad, scores) in scores.as_chunks_mut::<QUAD>().0.iter_mut().enumerate().take(quads) {
            *scores = cast(s.sums_in_lanes(self.products::<S, H, QUAD>(s, heads, QUAD * quad)));
        }
        for slot in QUAD * quads..slots {
            scores[slot] = s.sums(self.products::<S, H, 1>(s, heads, slot)[0]);
        }
    }

    /// The products with `K` keys from `first`, yet to be summed over the lanes.
    #[inline(always)]
    fn products<S: Simd, const H: usize, const K: usize>(
        self,
        s: S,
        heads: [&[Line]; H],
        first: usize,
    ) -> [[S::Floats; HEADS_AT_ONCE]; K] {
        let (mut keys, mut products) = ([self.keys; K], [[s.zero(); HEADS_AT_ONCE]; K]);
        for k in 0..K {
            keys[k] = row(self.keys, self.vectors, first + k);
        }
        for at in 0..self.vectors {
            self.prefetch::<K>(first * self.vectors + at * K);
            for k in 0..K {
                let key = s.widen_f16(&keys[k][at]);
                for h in 0..H {
                    products[k][h] = s.mul_add(key, cast(heads[h][at]), products[k][h]);
                }
            }
        }
        products
    }

    /// Updates each head's sum from vector `first`, for as long as `V` vectors are left. Returns where it stopped.
    #[inline(always)]
    fn add_values<S: Simd, const H: usize, const V: usize>(
        self,
        s: S,
        mut first: usize,
        weights: &Weights,
        decays: [f32; HEADS_AT_ONCE],
        sums: &mut [Line],
    ) -> usize {
        while first + V <= self.vectors {
            let mut running = [[s.zero(); V]; H];
            for h in 0..H {
                for v in 0..V {
                    running[h][v] = s.splat(decays[h]) * cast(sums[h * self.vectors + first + v]);
                }
            }
            for (slot, value) in (0..BLOCK_TOKENS).zip(self.values.chunks_exact(self.vectors)) {
                self.prefetch::<V>((self.vectors + first) * BLOCK_TOKENS + slot * V);
                for v in 0..V {
                    let value = s.widen_f16(&value[first + v]);
                    for h in 0..H {
                        running[h][v] = s.mul_add(value, s.splat(weights[slot][h]), running[h][v]);
                    }
                }
            }
            for h in 0..H {
                for v in 0..V {
                    sums[h * self.vectors + first + v] = cast(running[h][v]);
                }
            }
            first += V;
        }
        first
    }
}

/// Turns scores into weights, and returns what each head's earlier sums must be multiplied by.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut Weights, tally: &mut Tally) -> [f32; HEADS_AT_ONCE] {
    let (quads, earlier) = (scores.as_chunks_mut::<QUAD>().0, cast(tally.tops));
    let mut top = earlier;
    for &quad in &*quads {
        top = s.max(cast(quad), top);
    }
    for distance in [1, 2] {
        let slots: [[f32; HEADS_AT_ONCE]; QUAD] = cast(top);
        top = s.max(cast([slots[distance], slots[1 ^ distance], slots[2 ^ distance], slots[3 ^ distance]]), top);
    }
    let decay = s.exp(earlier - top);
    let mut total = decay * cast(tally.totals);
    for quad in quads {
        let weights = s.exp(cast::<_, S::Floats>(*quad) - top);
        (*quad, total) = (cast(weights), total + weights);
    }
    *tally = Tally { tops: cast(top), totals: cast(total) };
    cast::<_, [[f32; HEADS_AT_ONCE]; QUAD]>(decay)[0]
}
