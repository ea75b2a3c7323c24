//! Decode's inner loops: one block of one key head, for up to four query heads.
//!
//! A vector of scores or weights holds a *quad* of four slots, with a lane for each head in each.

use bytemuck::{Pod, Zeroable, cast};
use half::f16;
use ternion_plan::BLOCK_TOKENS;

use crate::simd::{LANES, Line, Simd, VectorMath, align_spills, prefetch_early, vectorized};

/// The most query heads whose sums fit in registers. A larger group revisits each block while it is in cache.
pub const HEADS_AT_ONCE: usize = 4;
const QUAD: usize = LANES / HEADS_AT_ONCE;

pub type Halves = [f16; LANES];
/// The same vector of each head.
pub type Heads = [Line; HEADS_AT_ONCE];
type Quad = [[f32; HEADS_AT_ONCE]; QUAD];
/// By slot and then by head.
type Weights = [[f32; HEADS_AT_ONCE]; BLOCK_TOKENS];

/// The running softmax of up to four heads.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Tally {
    /// The largest score so far, to which the weights are relative. It is the same for each slot of a quad.
    tops: Quad,
    totals: Quad,
}

impl Tally {
    pub const EMPTY: Self = Self { tops: [[f32::MIN; _]; _], totals: [[0.0; _]; _] };

    /// One head's largest score, and its total weight.
    pub fn of(&self, head: usize) -> (f32, f32) {
        (self.tops[0][head], self.totals.iter().map(|totals| totals[head]).sum())
    }
}

/// Asks for the next block's keys and values, a line for each that is read of this one's. Blocks are scattered, so the
/// hardware cannot guess them. Two streams come faster in turn than one after the other.
#[derive(Clone, Copy)]
pub struct Ahead(pub [*const Line; 2]);

impl Ahead {
    /// Keeps pace with a read of this many [`Halves`].
    #[inline(always)]
    fn follow(&mut self, halves: usize) {
        for _ in 0..halves * size_of::<Halves>() / size_of::<Line>() {
            let [this, other] = self.0;
            prefetch_early(this);
            self.0 = [other, this.wrapping_add(1)];
        }
    }
}

/// The slots that a token sees, in one head of one block.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub keys: &'a [Halves],
    pub values: &'a [Halves],
    /// At least one.
    pub slots: usize,
    pub ahead: Ahead,
}

impl Block<'_> {
    /// Adds the block to the running results of `H` query heads. `q` and `sums` have an entry for each vector of a head.
    pub fn absorb<S: Simd, const H: usize>(mut self, s: S, q: &[Heads], sums: &mut [Heads], tally: &mut Tally) {
        vectorized!(s, {
            align_spills();
            let mut weights = [[f32::NEG_INFINITY; HEADS_AT_ONCE]; BLOCK_TOKENS];
            self.score::<S, H>(s, q, &mut weights);
            let decays = weigh(s, &mut weights, tally);
            let mut first = 0;
            if const { S::ROOMY || H == 1 } {
                first = self.add_values::<S, H, 4>(s, first, &weights, decays, sums);
            }
            if const { S::ROOMY || H <= 2 } {
                first = self.add_values::<S, H, 2>(s, first, &weights, decays, sums);
            }
            self.add_values::<S, H, 1>(s, first, &weights, decays, sums);
        })
    }

    /// Fills in the scores of the slots that are seen.
    #[inline(always)]
    fn score<S: Simd, const H: usize>(&mut self, s: S, q: &[Heads], scores: &mut Weights) {
        let step = if S::ROOMY || H <= 2 { QUAD } else { 2 };
        assert!(self.slots > 0 && self.keys.len() == self.slots * q.len());
        for (first, scores) in (0..self.slots).step_by(step).zip(scores.chunks_exact_mut(step)) {
            let mut keys = [self.keys; QUAD];
            for k in 0..step {
                // The last slot stands in for any past it.
                let start = (first + k).min(self.slots - 1) * q.len();
                // SAFETY: there is a head for each slot, as was asserted.
                keys[k] = unsafe { self.keys.get_unchecked(start..start + q.len()) };
            }
            if const { S::ROOMY } {
                scores.copy_from_slice(&self.score_quad::<S, H>(s, q, keys));
            } else if const { H <= 2 } {
                self.score_pairs::<S, H, 2>(s, q, keys, scores);
            } else {
                self.score_pairs::<S, H, 1>(s, q, keys, scores);
            }
        }
        scores[self.slots..].fill([f32::NEG_INFINITY; _]);
    }

    #[inline(always)]
    fn score_quad<S: Simd, const H: usize>(&mut self, s: S, q: &[Heads], keys: [&[Halves]; QUAD]) -> Quad {
        let mut products = [[s.zero(); HEADS_AT_ONCE]; QUAD];
        for at in 0..q.len() {
            self.ahead.follow(QUAD);
            for k in 0..QUAD {
                let key = s.widen_f16(&keys[k][at]);
                for h in 0..H {
                    products[k][h] = s.mul_add(key, cast(q[at][h]), products[k][h]);
                }
            }
        }
        cast(s.sums_in_lanes(products))
    }

    /// Scores `K` pairs of slots, where a vector is several registers. With one key in each half it serves both slots,
    /// and leaves half as many lanes to sum for each.
    #[inline(always)]
    fn score_pairs<S: Simd, const H: usize, const K: usize>(
        &mut self,
        s: S,
        q: &[Heads],
        keys: [&[Halves]; QUAD],
        scores: &mut [[f32; HEADS_AT_ONCE]],
    ) {
        let mut products = [[s.zero(); HEADS_AT_ONCE]; K];
        for at in 0..q.len() {
            self.ahead.follow(2 * K);
            for half in 0..2 {
                for k in 0..K {
                    let [first, second]: [[[f32; LANES / 2]; 2]; 2] =
                        cast([s.widen_f16(&keys[2 * k][at]), s.widen_f16(&keys[2 * k + 1][at])]);
                    let keys = cast([first[half], second[half]]);
                    for h in 0..H {
                        let query = cast::<_, [[f32; LANES / 2]; 2]>(q[at][h])[half];
                        products[k][h] = s.mul_add(keys, cast([query; 2]), products[k][h]);
                    }
                }
            }
        }
        for k in 0..K {
            scores[2 * k..][..2].copy_from_slice(&s.half_sums(products[k]));
        }
    }

    /// Updates each head's sum from vector `first`, for as long as `V` vectors are left. Returns where it stopped.
    #[inline(always)]
    fn add_values<S: Simd, const H: usize, const V: usize>(
        &mut self,
        s: S,
        mut first: usize,
        weights: &Weights,
        decays: [f32; HEADS_AT_ONCE],
        sums: &mut [Heads],
    ) -> usize {
        let (vectors, (pairs, odd)) = (sums.len(), weights[..self.slots].as_chunks::<2>());
        assert_eq!(self.values.len(), self.slots * vectors);
        for sums in sums[first..].as_chunks_mut::<V>().0 {
            let mut running = [[s.zero(); H]; V];
            for v in 0..V {
                for h in 0..H {
                    running[v][h] = s.splat(decays[h]) * cast(sums[v][h]);
                }
            }
            let mut at = first;
            macro_rules! add_slot {
                ($weights:expr) => {
                    for v in 0..V {
                        // SAFETY: `at` moves on a head for each slot, and `first + v` lies within a head.
                        let value = s.widen_f16(unsafe { self.values.get_unchecked(at + v) });
                        for h in 0..H {
                            running[v][h] = s.mul_add(value, s.splat($weights[h]), running[v][h]);
                        }
                    }
                    at += vectors;
                };
            }
            for pair in pairs {
                self.ahead.follow(2 * V);
                add_slot!(pair[0]);
                add_slot!(pair[1]);
            }
            for weights in odd {
                add_slot!(weights);
            }
            for v in 0..V {
                for h in 0..H {
                    sums[v][h] = cast(running[v][h]);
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
        let slots: Quad = cast(top);
        top = s.max(cast([slots[distance], slots[1 ^ distance], slots[2 ^ distance], slots[3 ^ distance]]), top);
    }
    let decay = s.exp(earlier - top);
    let mut total = decay * cast(tally.totals);
    for two in quads.as_chunks_mut::<2>().0 {
        let [first, second]: [S::Floats; 2] = cast(*two);
        let weights = s.exps([first - top, second - top]);
        (*two, total) = (cast(weights), total + weights[0] + weights[1]);
    }
    *tally = Tally { tops: cast(top), totals: cast(total) };
    cast::<_, Quad>(decay)[0]
}
