//! NEON, with or without the dot products of Armv8.2 and the int8 matrix products of Armv8.6. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use super::{LANES, Line, Simd, operator};

#[derive(Clone, Copy)]
pub struct Neon<const DOT_PRODUCT: bool, const I8MM: bool>(());

impl<const DOT_PRODUCT: bool, const I8MM: bool> Neon<DOT_PRODUCT, I8MM> {
    pub fn detect() -> Option<Self> {
        let found = (!DOT_PRODUCT || is_aarch64_feature_detected!("dotprod"))
            && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        found.then_some(Self(()))
    }
}

/// Calls intrinsics that take no pointers, or transmutes between types for which any bits are valid.
macro_rules! neon {
    ($body:expr) => {
        // SAFETY: NEON is part of every AArch64 target, and a `Neon` proves the features that its parameters name.
        unsafe { $body }
    };
}

/// Applies an intrinsic to each quarter of its arguments.
macro_rules! quarters {
    ($intrinsic:expr, $($x:expr),+) => {
        neon!([$intrinsic($($x[0]),+), $intrinsic($($x[1]),+), $intrinsic($($x[2]),+), $intrinsic($($x[3]),+)])
    };
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Floats([float32x4_t; 4]);

operator!(Add, add, |a, b| quarters!(vaddq_f32, a, b));
operator!(Sub, sub, |a, b| quarters!(vsubq_f32, a, b));
operator!(Mul, mul, |a, b| quarters!(vmulq_f32, a, b));
operator!(Div, div, |a, b| quarters!(vdivq_f32, a, b));

type Words = [uint32x4_t; 4];
type Shorts = [int16x8_t; 4];

#[inline(always)]
fn splat_word(word: u32) -> Words {
    [neon!(vdupq_n_u32(word)); 4]
}

/// Defines an instruction that adds products of bytes to its first operand. Their intrinsics are not stable yet.
macro_rules! byte_product {
    ($name:ident, $feature:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
            // SAFETY: it touches only its operands, and the function's feature is the instruction's.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {0:v}.4s, {1:v}.16b, {2:v}.16b"),
                    inout(vreg) sums, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack),
                );
            }
            sums
        }
    };
}
byte_product!(sdot, "dotprod");
byte_product!(usdot, "i8mm");
byte_product!(usmmla, "i8mm");

impl<const DOT_PRODUCT: bool, const I8MM: bool> Simd for Neon<DOT_PRODUCT, I8MM> {
    const ROOMY: bool = false;
    const HAS_DOT_PRODUCT: bool = DOT_PRODUCT;
    const HAS_WOVEN_PRODUCT: bool = I8MM;
    // `sdot` takes the codes as signed.
    const CODE_BITS: usize = if I8MM { 8 } else { 7 };

    type Floats = Floats;
    type Words = Words;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        match (DOT_PRODUCT, I8MM) {
            (_, true) => neon!(with_i8mm(work)),
            (true, false) => neon!(enabled(work)),
            (false, false) => work(),
        }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Floats {
        Floats([neon!(vdupq_n_f32(x)); 4])
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(quarters!(vfmaq_f32, c.0, a.0, b.0))
    }

    #[inline(always)]
    fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
        let less = quarters!(vcltq_f32, a.0, b.0);
        Floats(quarters!(vbslq_f32, less, then.0, otherwise.0))
    }

    #[inline(always)]
    fn at_least(self, a: Floats, b: Floats) -> u16 {
        let bits: Words = cast(std::array::from_fn::<u32, LANES, _>(|lane| 1 << lane));
        let holds = quarters!(vcgeq_f32, a.0, b.0);
        let [a, b, c, d] = quarters!(vandq_u32, holds, bits);
        neon!(vaddvq_u32(vorrq_u32(vorrq_u32(a, b), vorrq_u32(c, d)))) as u16
    }

    #[inline(always)]
    fn sums(self, x: [Floats; 4]) -> [f32; 4] {
        #[inline(always)]
        fn fold(Floats([a, b, c, d]): Floats) -> float32x4_t {
            neon!(vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d)))
        }
        cast(neon!(vpaddq_f32(vpaddq_f32(fold(x[0]), fold(x[1])), vpaddq_f32(fold(x[2]), fold(x[3])))))
    }

    #[inline(always)]
    fn maxima(self, x: [Floats; 4]) -> [f32; 4] {
        #[inline(always)]
        fn fold(Floats([a, b, c, d]): Floats) -> float32x4_t {
            neon!(vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d)))
        }
        cast(neon!(vpmaxq_f32(vpmaxq_f32(fold(x[0]), fold(x[1])), vpmaxq_f32(fold(x[2]), fold(x[3])))))
    }

    #[inline(always)]
    fn widen_f16(self, x: &[f16; LANES]) -> Floats {
        // The intrinsics that reinterpret these need a later feature, and would not be inlined.
        let halves = neon!(transmute::<[f16; LANES], [float16x4_t; 4]>(*x));
        Floats(quarters!(vcvt_f32_f16, halves))
    }

    #[inline(always)]
    fn narrow_f16(self, x: Floats) -> [f16; LANES] {
        let halves = quarters!(vcvt_f16_f32, x.0);
        neon!(transmute::<[float16x4_t; 4], [f16; LANES]>(halves))
    }

    #[inline(always)]
    fn narrow_i8(self, x: Floats) -> [i8; LANES] {
        let [a, b, c, d]: Shorts = cast(quarters!(vcvtnq_s32_f32, x.0));
        let [low, high]: [int8x16_t; 2] = cast(neon!([vuzp1q_s16(a, b), vuzp1q_s16(c, d)]));
        cast(neon!(vuzp1q_s8(low, high)))
    }

    #[inline(always)]
    fn to_floats(self, x: Words) -> Floats {
        let signed: [int32x4_t; 4] = cast(x);
        Floats(quarters!(vcvtq_f32_s32, signed))
    }

    #[inline(always)]
    fn shift_left(self, x: Words, bits: u32) -> Words {
        quarters!(vshlq_u32, x, [vdupq_n_s32(bits as i32); 4])
    }

    #[inline(always)]
    fn shift_right(self, x: Words, bits: u32) -> Words {
        quarters!(vshlq_u32, x, [vdupq_n_s32(-(bits as i32)); 4])
    }

    #[inline(always)]
    fn and(self, x: Words, mask: u32) -> Words {
        quarters!(vandq_u32, x, splat_word(mask))
    }

    #[inline(always)]
    fn or(self, a: Words, b: Words) -> Words {
        quarters!(vorrq_u32, a, b)
    }

    #[inline(always)]
    fn look_up(self, table: [f32; 4], x: Words) -> Floats {
        // Entry `i` is bytes `4 i` to `4 i + 3` of the table.
        let (table, entries): ([uint8x16_t; 4], _) = (cast([table; 4]), self.and(x, 3));
        let bytes: [uint8x16_t; 4] =
            cast(quarters!(vmlaq_u32, splat_word(0x0302_0100), entries, splat_word(0x0404_0404)));
        cast(quarters!(vqtbl1q_u8, table, bytes))
    }

    #[inline(always)]
    fn look_up_bytes(self, table: [u8; 16], x: Words) -> Words {
        let [table, bytes]: [[uint8x16_t; 4]; 2] = [cast([table; 4]), cast(x)];
        cast(quarters!(vqtbl1q_u8, table, bytes))
    }

    #[inline(always)]
    fn add_shorts(self, a: Words, b: Words) -> Words {
        let [a, b]: [Shorts; 2] = cast([a, b]);
        cast(quarters!(vaddq_s16, a, b))
    }

    #[inline(always)]
    fn sub_shorts(self, a: Words, b: Words) -> Words {
        let [a, b]: [Shorts; 2] = cast([a, b]);
        cast(quarters!(vsubq_s16, a, b))
    }

    #[inline(always)]
    fn begin_dots(self, sums: &Line) -> Words {
        if DOT_PRODUCT { cast(*sums) } else { Words::zeroed() }
    }

    #[inline(always)]
    fn dot(self, run: Words, codes: Words, x: u32) -> Words {
        if I8MM {
            return quarters!(usdot, run, codes, splat_word(x));
        }
        if DOT_PRODUCT {
            return quarters!(sdot, run, codes, splat_word(x));
        }
        // Each half of a lane takes its low byte's product, and then its high byte's.
        let [run, low, codes, x]: [Shorts; 4] = cast([run, self.and(codes, 0x00ff_00ff), codes, splat_word(x)]);
        let [low_x, high_x] = neon!([vshrq_n_s16::<8>(vshlq_n_s16::<8>(x[0])), vshrq_n_s16::<8>(x[0])]);
        let (run, high) = (quarters!(vmlaq_s16, run, low, [low_x; 4]), quarters!(vshrq_n_s16::<8>, codes));
        cast(quarters!(vmlaq_s16, run, high, [high_x; 4]))
    }

    #[inline(always)]
    fn weave(self, [a, b]: [Words; 2]) -> [Words; 2] {
        [quarters!(vzip1q_u32, a, b), quarters!(vzip2q_u32, a, b)]
    }

    #[inline(always)]
    fn unweave(self, [a, b]: [Words; 2]) -> [Words; 2] {
        [quarters!(vuzp1q_u32, a, b), quarters!(vuzp2q_u32, a, b)]
    }

    #[inline(always)]
    fn dot_woven(self, sums: [Words; 2], codes: [Words; 2], x: [[u32; 2]; 2]) -> [Words; 2] {
        let x: Words = [cast(x); 4];
        [quarters!(usmmla, sums[0], codes[0], x), quarters!(usmmla, sums[1], codes[1], x)]
    }

    #[inline(always)]
    fn end_dots(self, run: Words, sums: &mut Line) {
        let (before, halves): ([int32x4_t; 4], Shorts) = (cast(*sums), cast(run));
        *sums = if DOT_PRODUCT { cast(run) } else { cast(quarters!(vpadalq_s16, before, halves)) };
    }
}
