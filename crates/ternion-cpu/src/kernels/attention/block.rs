//! Decode's inner loops: one block of one key head, for up to four query heads.
//!
//! A vector of scores or weights holds a *quad* of four slots, with a lane for each head in each.

use bytemuck::{Pod, Zeroable, cast};
use ternion_plan::BLOCK_TOKENS;

use super::soft_cap;
use crate::kernels::cache::{Element, GROUP_VECTORS};
use crate::simd::{LANES, Line, Simd, VectorMath, align_spills, prefetch_early, vectorized};

/// The most query heads whose sums fit in registers. A larger group revisits each block while it is in cache.
pub const HEADS_AT_ONCE: usize = 4;
const QUAD: usize = LANES / HEADS_AT_ONCE;

/// The same vector of each head.
pub type Heads = [Line; HEADS_AT_ONCE];
type Quad = [[f32; HEADS_AT_ONCE]; QUAD];
/// By slot and then by head.
pub type Weights = [[f32; HEADS_AT_ONCE]; BLOCK_TOKENS];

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
    /// Keeps pace with a read of this many vectors of `E`.
    #[inline(always)]
    fn follow<E>(&mut self, vectors: usize) {
        let bytes = vectors * LANES * size_of::<E>();
        let step = bytes.min(size_of::<Line>());
        for _ in 0..bytes / step {
            let [this, other] = self.0;
            prefetch_early(this);
            self.0 = [other, this.wrapping_byte_add(step)];
        }
    }
}

/// The keys or the values of a [`KvBlock`], each padded to whole vectors.
#[derive(Clone, Copy)]
pub struct Vectors<'a, E> {
    pub elements: &'a [[E; LANES]],
    /// For codes: one for each group of each slot.
    pub multipliers: &'a [f32],
}

impl<E: Element> Vectors<'_, E> {
    /// Whether it has this many slots, of this many vectors each.
    #[inline(always)]
    fn has(self, slots: usize, vectors: usize) -> bool {
        self.elements.len() == slots * vectors
            && (!E::IS_CODE || self.multipliers.len() == slots * vectors.div_ceil(GROUP_VECTORS))
    }

    /// Vector `at` of a slot.
    ///
    /// # Safety
    /// It must [have](Self::has) more slots than `slot`, each of `vectors`, which is more than `at`.
    #[inline(always)]
    unsafe fn get<S: Simd>(self, s: S, slot: usize, at: usize, vectors: usize) -> S::Floats {
        // SAFETY: the caller vouches for the indices.
        unsafe {
            let numbers = E::widen(s, self.elements.get_unchecked(slot * vectors + at));
            if !E::IS_CODE {
                return numbers;
            }
            let group = slot * vectors.div_ceil(GROUP_VECTORS) + at / GROUP_VECTORS;
            numbers * s.splat(*self.multipliers.get_unchecked(group))
        }
    }
}

/// The slots that a token sees, in one head of one block.
#[derive(Clone, Copy)]
pub struct KvBlock<'a, E> {
    pub keys: Vectors<'a, E>,
    pub values: Vectors<'a, E>,
    /// At least one.
    pub slots: usize,
    pub soft_cap: Option<f32>,
    /// What is added to the scores.
    pub biases: Option<&'a Weights>,
    pub ahead: Ahead,
}

impl<E: Element> KvBlock<'_, E> {
    /// Adds the block to the running results of `H` query heads. `q` and `sums` have an entry for each vector of a head.
    pub fn absorb<S: Simd, const H: usize>(mut self, s: S, q: &[Heads], sums: &mut [Heads], tally: &mut Tally) {
        vectorized!(s, {
            align_spills();
            let mut weights = [[f32::NEG_INFINITY; HEADS_AT_ONCE]; BLOCK_TOKENS];
            self.score::<S, H>(s, q, &mut weights);
            if let Some(cap) = self.soft_cap {
                soft_cap(s, cap, weights.as_flattened_mut());
            }
            if let Some(biases) = self.biases {
                weights.as_flattened_mut().iter_mut().zip(biases.as_flattened()).for_each(|(it, bias)| *it += bias);
            }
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
        assert!(self.slots > 0 && self.keys.has(self.slots, q.len()));
        for (first, scores) in (0..self.slots).step_by(step).zip(scores.chunks_exact_mut(step)) {
            let mut slots = [0; QUAD];
            for k in 0..step {
                // The last slot stands in for any past it.
                slots[k] = (first + k).min(self.slots - 1);
            }
            if const { S::ROOMY } {
                scores.copy_from_slice(&self.score_quad::<S, H>(s, q, slots));
            } else if const { H <= 2 } {
                self.score_pairs::<S, H, 2>(s, q, slots, scores);
            } else {
                self.score_pairs::<S, H, 1>(s, q, slots, scores);
            }
        }
        scores[self.slots..].fill([f32::NEG_INFINITY; _]);
    }

    /// Only [`Self::score`] calls this and the next, with slots that it has checked.
    #[inline(always)]
    fn score_quad<S: Simd, const H: usize>(&mut self, s: S, q: &[Heads], slots: [usize; QUAD]) -> Quad {
        let mut products = [[s.zero(); HEADS_AT_ONCE]; QUAD];
        for at in 0..q.len() {
            self.ahead.follow::<E>(QUAD);
            for k in 0..QUAD {
                // SAFETY: the keys have these slots, each with a vector for every one of `q`.
                let key = unsafe { self.keys.get(s, slots[k], at, q.len()) };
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
        slots: [usize; QUAD],
        scores: &mut [[f32; HEADS_AT_ONCE]],
    ) {
        let mut products = [[s.zero(); HEADS_AT_ONCE]; K];
        for at in 0..q.len() {
            self.ahead.follow::<E>(2 * K);
            for half in 0..2 {
                for k in 0..K {
                    // SAFETY: as in `score_quad`.
                    let pair = unsafe {
                        [self.keys.get(s, slots[2 * k], at, q.len()), self.keys.get(s, slots[2 * k + 1], at, q.len())]
                    };
                    let [first, second]: [[[f32; LANES / 2]; 2]; 2] = cast(pair);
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
        assert!(self.values.has(self.slots, vectors));
        for sums in sums[first..].as_chunks_mut::<V>().0 {
            let mut running = [[s.zero(); H]; V];
            for v in 0..V {
                for h in 0..H {
                    running[v][h] = s.splat(decays[h]) * cast(sums[v][h]);
                }
            }
            let mut slot = 0;
            macro_rules! add_slot {
                ($weights:expr) => {
                    for v in 0..V {
                        // SAFETY: there is a slot for each of the weights, and `first + v` lies within a head.
                        let value = unsafe { self.values.get(s, slot, first + v, vectors) };
                        for h in 0..H {
                            running[v][h] = s.mul_add(value, s.splat($weights[h]), running[v][h]);
                        }
                    }
                    slot += 1;
                };
            }
            for pair in pairs {
                self.ahead.follow::<E>(2 * V);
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
    let quads = scores.as_chunks_mut::<QUAD>().0;
    let earlier = cast(tally.tops);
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
