//! Temporary memory that kernels borrow for the length of one op.

use std::mem::take;

use bytemuck::cast_slice_mut;
use ternion_plan::Result;

use crate::region::{Pages, Region};
use crate::simd::LANES;

/// It grows to the largest need that it has met, and never shrinks.
pub struct Workspace(Region);

impl Workspace {
    /// Reserves address space, which costs no memory until it is used.
    pub fn with_capacity(bytes: usize) -> Result<Self> {
        Region::new(bytes as u64, Pages::Huge).map(Self)
    }

    /// `len` words with unspecified contents, starting on a cache line.
    pub fn words(&mut self, len: usize) -> Result<&mut [f32]> {
        let bytes = len * size_of::<f32>();
        if bytes > self.0.len() {
            *self = Self::with_capacity(bytes.next_power_of_two())?;
        }
        Ok(cast_slice_mut(&mut self.0[..bytes]))
    }

    /// Slices of these lengths, each like one from [`Self::words`].
    pub fn slices<const N: usize>(&mut self, lens: [usize; N]) -> Result<[&mut [f32]; N]> {
        Ok(carve(self.words(room_for(lens))?, lens))
    }
}

/// The words that [`carve`] needs.
pub fn room_for<const N: usize>(lens: [usize; N]) -> usize {
    lens.iter().map(|len| len.next_multiple_of(LANES)).sum()
}

/// Cuts slices of these lengths from `words`, a whole number of cache lines apart.
pub fn carve<const N: usize>(mut words: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| {
        let (slice, rest) = take(&mut words).split_at_mut(len.next_multiple_of(LANES));
        words = rest;
        &mut slice[..len]
    })
}
