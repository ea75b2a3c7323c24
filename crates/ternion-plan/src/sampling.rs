//! Sampling settings as they lie in a buffer, and the random numbers that every back end must reproduce.

use bytemuck::{Pod, Zeroable};

/// Stands for the token of a row that has a NaN logit, or whose largest logit is infinite.
pub const NO_TOKEN: u32 = u32::MAX;

/// How to choose one row's token. The zeroed value is greedy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct SamplingRow {
    /// Divides the logits. Zero picks the first largest logit, whatever the other fields say.
    pub temperature: f32,
    /// Keeps a token if fewer than this many have a larger logit. Zero keeps all.
    pub top_k: u32,
    /// Then keeps a token if those with a larger logit hold less than this share of what `top_k` kept.
    /// One keeps all, and the largest logit is always kept.
    pub top_p: f32,
    /// Keeps a token if its probability is at least this share of the largest.
    pub min_p: f32,
    /// The request's seed, low word first.
    pub seed: [u32; 2],
    /// The position of the token being chosen.
    pub position: u32,
}

impl SamplingRow {
    /// The width of a `U32` value that holds one of these in each row.
    pub const WORDS: usize = size_of::<Self>() / 4;

    /// A number strictly between 0 and 1 that depends only on the seed, the position and `token`.
    /// It uses 32-bit integers alone, since shading languages have no others.
    #[inline]
    pub fn uniform(&self, token: u32) -> f32 {
        let first = mix(mix(self.seed[0] ^ 0x9e37_79b9).wrapping_add(self.position));
        let second = mix(mix(self.seed[1] ^ 0x85eb_ca6b).wrapping_add(first));
        let bits = mix(mix(token ^ first).wrapping_add(second));
        ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0f32.next_down())
    }

    /// Gumbel noise for `token`. Large values come from small uniforms, which floats resolve finely, so that
    /// improbable tokens keep their due chance.
    #[inline]
    pub fn gumbel(&self, token: u32) -> f32 {
        -(-(-self.uniform(token)).ln_1p()).ln()
    }
}

/// A bijection on words in which each input bit flips about half of the output bits.
#[inline]
fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}
