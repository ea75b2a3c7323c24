//! Whatever vectors the build's target always has, through `wide`: SSE2 on x86-64, and arrays where there are none.
//!
//! Loops over lanes would do, but the compiler vectorizes them only at times, and takes minutes over kernels that inline
//! hundreds. For the same reason nothing here forces inlining, so that it is simplified once and not in each kernel.

use bytemuck::cast;
use half::f16;
use half::slice::HalfFloatSliceExt;
use wide::{f32x4, f32x16, i16x32, i32x16, u16x8, u32x8, u32x16};

use super::{LANES, Line, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

#[inline]
fn signed(x: u32x16) -> i32x16 {
    cast(x)
}

#[inline]
fn shorts(x: u32x16) -> i16x32 {
    cast(x)
}

/// Combines the lanes of each of four vectors, in pairs.
#[inline]
fn reduce(x: [f32x16; 4], combine: impl Fn(f32x4, f32x4) -> f32x4) -> [f32; 4] {
    let pairs = |[a, b, c, d]: [f32x4; 4]| combine(combine(a, b), combine(c, d));
    let [a, b, c, d] = f32x4::transpose([pairs(cast(x[0])), pairs(cast(x[1])), pairs(cast(x[2])), pairs(cast(x[3]))]);
    pairs([a, c, b, d]).to_array()
}

impl Simd for Portable {
    const ROOMY: bool = false;
    const HAS_DOT_PRODUCT: bool = false;
    const CODE_BITS: usize = 7;

    type Floats = f32x16;
    type Words = u32x16;

    #[inline]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline]
    fn splat(self, x: f32) -> f32x16 {
        f32x16::splat(x)
    }

    #[inline]
    fn mul_add(self, a: f32x16, b: f32x16, c: f32x16) -> f32x16 {
        a.mul_add(b, c)
    }

    #[inline]
    fn if_less(self, a: f32x16, b: f32x16, then: f32x16, otherwise: f32x16) -> f32x16 {
        a.simd_lt(b).select(then, otherwise)
    }

    #[inline]
    fn at_least(self, a: f32x16, b: f32x16) -> u16 {
        a.simd_ge(b).to_bitmask() as u16
    }

    #[inline]
    fn sums(self, x: [f32x16; 4]) -> [f32; 4] {
        reduce(x, |a, b| a + b)
    }

    #[inline]
    fn maxima(self, x: [f32x16; 4]) -> [f32; 4] {
        reduce(x, f32x4::fast_max)
    }

    #[inline]
    fn widen_f16(self, x: &[f16; LANES]) -> f32x16 {
        // The gap between the two types' exponent biases. Multiplying by it also normalizes subnormals.
        const REBIAS: f32 = (1u128 << 112) as f32;
        let [low, high]: [u16x8; 2] = cast(*x);
        let bits: u32x16 = cast([u32x8::from(low), u32x8::from(high)]);
        let magnitude = cast::<_, f32x16>(self.and(bits, 0x7fff) << 13) * REBIAS;
        let not_finite = magnitude.simd_ge(self.splat(65_536.0)) & self.splat(f32::INFINITY);
        magnitude | not_finite | cast::<_, f32x16>(self.and(bits, 0x8000) << 16)
    }

    fn narrow_f16(self, x: f32x16) -> [f16; LANES] {
        let mut narrow = [f16::ZERO; LANES];
        narrow.convert_from_f32_slice(x.as_array());
        narrow
    }

    #[inline]
    fn narrow_i8(self, x: f32x16) -> [i8; LANES] {
        // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
        (x + 12_582_912.0).to_array().map(|lane| lane.to_bits() as i8)
    }

    #[inline]
    fn to_floats(self, x: u32x16) -> f32x16 {
        signed(x).round_float()
    }

    #[inline]
    fn shift_left(self, x: u32x16, bits: u32) -> u32x16 {
        x << bits
    }

    #[inline]
    fn shift_right(self, x: u32x16, bits: u32) -> u32x16 {
        x >> bits
    }

    #[inline]
    fn and(self, x: u32x16, mask: u32) -> u32x16 {
        x & u32x16::splat(mask)
    }

    #[inline]
    fn or(self, a: u32x16, b: u32x16) -> u32x16 {
        a | b
    }

    #[inline]
    fn look_up(self, [a, b, c, d]: [f32; 4], x: u32x16) -> f32x16 {
        let [is_odd, is_high]: [f32x16; 2] = cast([signed(x << 31) >> 31, signed(x << 30) >> 31]);
        is_high.select(is_odd.select(self.splat(d), self.splat(c)), is_odd.select(self.splat(b), self.splat(a)))
    }

    // SSE2 cannot shuffle bytes, and 64 look-ups are too many to repeat in every step of a kernel.
    #[inline(never)]
    fn look_up_bytes(self, table: [u8; 16], x: u32x16) -> u32x16 {
        cast(cast::<_, [u8; 4 * LANES]>(x).map(|byte| table[usize::from(byte & 15)]))
    }

    #[inline]
    fn add_shorts(self, a: u32x16, b: u32x16) -> u32x16 {
        cast(shorts(a) + shorts(b))
    }

    #[inline]
    fn sub_shorts(self, a: u32x16, b: u32x16) -> u32x16 {
        cast(shorts(a) - shorts(b))
    }

    #[inline]
    fn begin_dots(self, _: &Line) -> u32x16 {
        u32x16::splat(0)
    }

    #[inline]
    fn dot(self, run: u32x16, codes: u32x16, x: u32) -> u32x16 {
        let x = shorts(u32x16::splat(x));
        let low = shorts(self.and(codes, 0x00ff_00ff)) * (x << 8 >> 8);
        cast(shorts(run) + low + (shorts(codes) >> 8) * (x >> 8))
    }

    #[inline]
    fn end_dots(self, run: u32x16, sums: &mut Line) {
        *sums = cast(cast::<_, i32x16>(*sums) + shorts(run).dot(i16x32::splat(1)));
    }
}
