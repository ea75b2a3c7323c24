//! Arrays, in loops that the compiler vectorizes for the build's target.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use super::{LANES, Line, Simd, operator};

#[derive(Clone, Copy)]
pub struct Portable;

/// An array with the expression's value for each lane. Unlike `array::from_fn`, it is certain to be inlined.
macro_rules! lanes {
    ($lane:ident => $value:expr) => {{
        let mut lanes = [Zeroable::zeroed(); _];
        for ($lane, slot) in lanes.iter_mut().enumerate() {
            *slot = $value;
        }
        lanes
    }};
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Floats([f32; LANES]);

operator!(Add, add, |a, b| lanes!(i => a[i] + b[i]));
operator!(Sub, sub, |a, b| lanes!(i => a[i] - b[i]));
operator!(Mul, mul, |a, b| lanes!(i => a[i] * b[i]));
operator!(Div, div, |a, b| lanes!(i => a[i] / b[i]));

type Words = [u32; LANES];
type Shorts = [i16; 2 * LANES];

impl Simd for Portable {
    const ROOMY: bool = false;
    const HAS_DOT_PRODUCT: bool = false;
    const CODE_BITS: usize = 7;

    type Floats = Floats;
    type Words = Words;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Floats {
        Floats([x; LANES])
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        // Without the instruction, `f32::mul_add` is a slow library call.
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            Floats(lanes!(i => a.0[i].mul_add(b.0[i], c.0[i])))
        } else {
            a * b + c
        }
    }

    #[inline(always)]
    fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
        Floats(lanes!(i => if a.0[i] < b.0[i] { then.0[i] } else { otherwise.0[i] }))
    }

    #[inline(always)]
    fn at_least(self, a: Floats, b: Floats) -> u16 {
        (0..LANES).fold(0, |bits, i| bits | u16::from(a.0[i] >= b.0[i]) << i)
    }

    #[inline(always)]
    fn sums(self, x: [Floats; 4]) -> [f32; 4] {
        lanes!(vector => {
            let x = x[vector].0;
            let four: [f32; 4] = lanes!(i => (x[i] + x[i + 4]) + (x[i + 8] + x[i + 12]));
            (four[0] + four[2]) + (four[1] + four[3])
        })
    }

    #[inline(always)]
    fn maxima(self, x: [Floats; 4]) -> [f32; 4] {
        let max = |a: f32, b: f32| if a > b { a } else { b };
        lanes!(vector => {
            let x = x[vector].0;
            let four: [f32; 4] = lanes!(i => max(max(x[i], x[i + 4]), max(x[i + 8], x[i + 12])));
            max(max(four[0], four[2]), max(four[1], four[3]))
        })
    }

    #[inline(always)]
    fn widen_f16(self, x: &[f16; LANES]) -> Floats {
        // The gap between the two types' exponent biases. Multiplying by it also normalizes subnormals.
        const REBIAS: f32 = (1u128 << 112) as f32;
        Floats(lanes!(i => {
            let bits = u32::from(x[i].to_bits());
            let magnitude = f32::from_bits((bits & 0x7fff) << 13) * REBIAS;
            let not_finite = if magnitude >= 65_536.0 { f32::INFINITY.to_bits() } else { 0 };
            f32::from_bits(magnitude.to_bits() | not_finite | (bits & 0x8000) << 16)
        }))
    }

    #[inline(always)]
    fn narrow_f16(self, x: Floats) -> [f16; LANES] {
        lanes!(i => f16::from_f32_const(x.0[i]))
    }

    #[inline(always)]
    fn narrow_i8(self, x: Floats) -> [i8; LANES] {
        // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
        lanes!(i => (x.0[i] + 12_582_912.0).to_bits() as i8)
    }

    #[inline(always)]
    fn to_floats(self, x: Words) -> Floats {
        Floats(lanes!(i => x[i] as i32 as f32))
    }

    #[inline(always)]
    fn shift_left(self, x: Words, bits: u32) -> Words {
        lanes!(i => x[i] << bits)
    }

    #[inline(always)]
    fn shift_right(self, x: Words, bits: u32) -> Words {
        lanes!(i => x[i] >> bits)
    }

    #[inline(always)]
    fn and(self, x: Words, mask: u32) -> Words {
        lanes!(i => x[i] & mask)
    }

    #[inline(always)]
    fn or(self, a: Words, b: Words) -> Words {
        lanes!(i => a[i] | b[i])
    }

    #[inline(always)]
    fn look_up(self, table: [f32; 4], x: Words) -> Floats {
        Floats(lanes!(i => table[x[i] as usize & 3]))
    }

    #[inline(always)]
    fn look_up_bytes(self, table: [u8; 16], x: Words) -> Words {
        let bytes: [u8; 4 * LANES] = cast(x);
        cast::<[u8; 4 * LANES], _>(lanes!(i => table[usize::from(bytes[i] & 15)]))
    }

    #[inline(always)]
    fn add_shorts(self, a: Words, b: Words) -> Words {
        let (a, b): (Shorts, Shorts) = (cast(a), cast(b));
        cast::<Shorts, _>(lanes!(i => a[i].wrapping_add(b[i])))
    }

    #[inline(always)]
    fn sub_shorts(self, a: Words, b: Words) -> Words {
        let (a, b): (Shorts, Shorts) = (cast(a), cast(b));
        cast::<Shorts, _>(lanes!(i => a[i].wrapping_sub(b[i])))
    }

    #[inline(always)]
    fn begin_dots(self, _: &Line) -> Words {
        [0; LANES]
    }

    #[inline(always)]
    fn dot(self, run: Words, codes: Words, x: u32) -> Words {
        let (run, codes, x): (Shorts, Shorts, Shorts) = (cast(run), cast(codes), cast([x; LANES]));
        let sums: Shorts = lanes!(i => {
            let low = (codes[i] & 0xff).wrapping_mul(x[i] << 8 >> 8);
            run[i].wrapping_add(low).wrapping_add((codes[i] >> 8).wrapping_mul(x[i] >> 8))
        });
        cast(sums)
    }

    #[inline(always)]
    fn end_dots(self, run: Words, sums: &mut Line) {
        sums.0 = lanes!(i => sums.0[i].wrapping_add_signed(i32::from(run[i] as i16) + (run[i] as i32 >> 16)));
    }
}
