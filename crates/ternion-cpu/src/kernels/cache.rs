//! Reading and writing a layer's keys or values, whatever their type. A *slot* here is one head of one position.

use std::ops::Range;

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use half::f16;
use ternion_plan::{BLOCK_TOKENS, Result, Store};

use super::row::{row, widen_f16};
use crate::disjoint::Disjoint;
use crate::frame::Frame;
use crate::simd::{LANES, Simd, VectorMath, padded, store_lanes, vectorized};

/// The vectors that share a scale.
pub const GROUP_VECTORS: usize = Store::GROUP / LANES;
/// The code that would stand for a whole scale.
const FULL_CODE: f32 = 128.0;

/// What a cache is made of.
pub trait Element: Pod + Sync {
    /// Whether it must be multiplied by a scale.
    const IS_CODE: bool;

    fn widen<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::Floats;
}

impl Element for f16 {
    const IS_CODE: bool = false;

    #[inline(always)]
    fn widen<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::Floats {
        s.widen_f16(lanes)
    }
}

impl Element for i8 {
    const IS_CODE: bool = true;

    #[inline(always)]
    fn widen<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::Floats {
        let mut words = [0; LANES];
        for lane in 0..LANES {
            words[lane] = i32::from(lanes[lane]);
        }
        s.to_floats(cast(words))
    }
}

/// The slot of a block's first position.
#[inline(always)]
pub fn first_slot(block: u32, head: usize, heads: usize) -> usize {
    (block as usize * heads + head) * BLOCK_TOKENS
}

#[derive(Clone, Copy)]
pub struct StoreReader<'a> {
    bytes: &'a [u8],
    scales: Option<&'a [f16]>,
    store: Store,
}

impl<'a> StoreReader<'a> {
    pub fn open(frame: &Frame<'a>, store: Store) -> Result<Self> {
        let scales = store.scales.map(|scales| frame.read(scales)).transpose()?;
        Ok(Self { bytes: frame.read(store.elements)?, scales, store })
    }

    pub fn is_quantized(self) -> bool {
        self.scales.is_some()
    }

    /// The elements of some slots, as they are stored.
    #[inline(always)]
    pub fn elements<E: Element>(self, slots: Range<usize>) -> &'a [E] {
        &cast_slice(self.bytes)[slots.start * self.store.head_dim..slots.end * self.store.head_dim]
    }

    /// Their scales, if they have any.
    #[inline(always)]
    pub fn scales(self, slots: Range<usize>) -> &'a [f16] {
        let groups = self.store.groups();
        self.scales.map_or(&[], |scales| &scales[slots.start * groups..slots.end * groups])
    }

    /// Writes to the start of `out` what the codes of some slots must be multiplied by.
    pub fn multipliers<S: Simd>(self, s: S, slots: Range<usize>, out: &mut [f32]) -> &[f32] {
        let scales = self.scales(slots);
        let out = &mut out[..scales.len()];
        vectorized!(s, {
            for (scales, out) in scales.chunks(LANES).zip(out.chunks_mut(LANES)) {
                s.store(s.widen_f16(&padded(scales, f16::ZERO)) * s.splat(FULL_CODE.recip()), out);
            }
            out
        })
    }

    /// Writes the numbers of one slot to the start of `out`.
    pub fn read<S: Simd>(self, s: S, slot: usize, out: &mut [f32]) {
        let Some(scales) = self.scales else { return widen_f16(s, self.elements(slot..slot + 1), out) };
        let scales = row(scales, self.store.groups(), slot);
        let codes = self.elements::<i8>(slot..slot + 1);
        vectorized!(s, {
            for (vector, (codes, out)) in codes.chunks(LANES).zip(out.chunks_mut(LANES)).enumerate() {
                let scale = s.widen_f16(&[scales[vector / GROUP_VECTORS]; LANES]) * s.splat(FULL_CODE.recip());
                s.store(i8::widen(s, &padded(codes, 0)) * scale, out);
            }
        })
    }
}

/// A store whose slots several threads write.
pub struct StoreWriter<'a> {
    bytes: &'a mut [u8],
    scales: Option<&'a mut [f16]>,
    store: Store,
}

/// See [`StoreWriter::shared`].
pub struct Slots<'a> {
    bytes: Disjoint<'a, u8>,
    scales: Option<Disjoint<'a, f16>>,
    store: Store,
}

impl<'a> StoreWriter<'a> {
    pub fn open(frame: &Frame<'a>, store: Store) -> Result<Self> {
        let scales = store.scales.map(|scales| frame.write(scales)).transpose()?;
        Ok(Self { bytes: frame.write(store.elements)?, scales, store })
    }

    /// Lends it to all threads.
    pub fn shared(&mut self) -> Slots<'_> {
        Slots {
            bytes: Disjoint::new(self.bytes),
            scales: self.scales.as_deref_mut().map(Disjoint::new),
            store: self.store,
        }
    }

    pub fn into_reader(self) -> StoreReader<'a> {
        StoreReader { bytes: self.bytes, scales: self.scales.map(|scales| &*scales), store: self.store }
    }
}

impl Slots<'_> {
    /// # Safety
    /// No other thread may be writing the same slot.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, s: S, slot: usize, head: &[f32]) {
        let bytes = self.store.head_dim * self.store.elements.dtype.size();
        // SAFETY: the caller vouches for the slot.
        let out = unsafe { self.bytes.part(slot * bytes, bytes) };
        let Some(scales) = &self.scales else {
            for (x, out) in head.chunks(LANES).zip(cast_slice_mut(out).chunks_mut(LANES)) {
                store_lanes(s.narrow_f16(within(s, f16::MAX.to_f32_const(), s.load(x))), out);
            }
            return;
        };
        // SAFETY: as above.
        let scales = unsafe { scales.part(slot * self.store.groups(), self.store.groups()) };
        for ((group, codes), scale) in head.chunks(Store::GROUP).zip(out.chunks_mut(Store::GROUP)).zip(scales) {
            *scale = quantize_group(s, group, cast_slice_mut(codes));
        }
    }
}

/// A NaN stays one.
#[inline(always)]
fn within<S: Simd>(s: S, limit: f32, x: S::Floats) -> S::Floats {
    s.min(s.splat(limit), s.max(s.splat(-limit), x))
}

/// Fills in the codes of one group, and returns its scale.
#[inline(always)]
fn quantize_group<S: Simd>(s: S, group: &[f32], codes: &mut [i8]) -> f16 {
    // These bits are ordered like the magnitudes, with NaN last.
    let largest = f32::from_bits(group.iter().fold(0, |top, x| x.abs().to_bits().max(top)));
    let scale = f16::from_f32((largest * (FULL_CODE / 127.0)).clamp(Store::LEAST_SCALE, f16::MAX.to_f32_const()));
    let step = s.splat(scale.to_f32() / FULL_CODE);
    for (x, codes) in group.chunks(LANES).zip(codes.chunks_mut(LANES)) {
        store_lanes(s.narrow_i8(within(s, 127.0, s.load(x) / step)), codes);
    }
    scale
}
