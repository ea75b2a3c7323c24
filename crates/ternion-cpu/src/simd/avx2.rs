//! AVX2, FMA and F16C, with or without AVX-VNNI's dot products. A vector is a pair of registers.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use super::{LANES, Line, Simd, is_amd, operator};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool> {
    is_amd: bool,
}

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let found =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (found && (!VNNI || is_x86_feature_detected!("avxvnni"))).then(|| Self { is_amd: is_amd() })
    }
}

/// Calls intrinsics that take no pointers.
macro_rules! avx2 {
    ($body:expr) => {
        // SAFETY: other modules can name this one's types only through an `Avx2`, which proves the features.
        unsafe { $body }
    };
}

/// Applies an intrinsic to each half of its arguments.
macro_rules! halves {
    ($intrinsic:expr, $($x:expr),+) => {
        avx2!([$intrinsic($($x[0]),+), $intrinsic($($x[1]),+)])
    };
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Floats([__m256; 2]);

operator!(Add, add, |a, b| halves!(_mm256_add_ps, a, b));
operator!(Sub, sub, |a, b| halves!(_mm256_sub_ps, a, b));
operator!(Mul, mul, |a, b| halves!(_mm256_mul_ps, a, b));
operator!(Div, div, |a, b| halves!(_mm256_div_ps, a, b));

type Words = [__m256i; 2];

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const ROOMY: bool = false;
    const HAS_DOT_PRODUCT: bool = VNNI;
    const CODE_BITS: usize = if VNNI { 8 } else { 7 };

    type Floats = Floats;
    type Words = Words;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        if VNNI { avx2!(with_vnni(work)) } else { avx2!(enabled(work)) }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Floats {
        Floats([avx2!(_mm256_set1_ps(x)); 2])
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(halves!(_mm256_fmadd_ps, a.0, b.0, c.0))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(halves!(_mm256_max_ps, a.0, b.0))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        Floats(halves!(_mm256_min_ps, a.0, b.0))
    }

    #[inline(always)]
    fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
        let less = halves!(_mm256_cmp_ps::<_CMP_LT_OQ>, a.0, b.0);
        Floats(halves!(_mm256_blendv_ps, otherwise.0, then.0, less))
    }

    #[inline(always)]
    fn at_least(self, a: Floats, b: Floats) -> u16 {
        let holds = halves!(_mm256_cmp_ps::<_CMP_GE_OQ>, a.0, b.0);
        let [low, high] = halves!(_mm256_movemask_ps, holds);
        (low | high << 8) as u16
    }

    #[inline(always)]
    fn sums(self, [a, b, c, d]: [Floats; 4]) -> [f32; 4] {
        let [a, b] = halves!(_mm256_add_ps, [a.0[0], b.0[0]], [a.0[1], b.0[1]]);
        let [c, d] = halves!(_mm256_add_ps, [c.0[0], d.0[0]], [c.0[1], d.0[1]]);
        let both = avx2!(_mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d)));
        cast(avx2!(_mm_add_ps(_mm256_castps256_ps128(both), _mm256_extractf128_ps::<1>(both))))
    }

    #[inline(always)]
    fn half_sums(self, [a, b, c, d]: [Floats; 4]) -> [[f32; 4]; 2] {
        /// Adds two shuffles of the same vectors.
        macro_rules! fold {
            ($first:expr, $second:expr, $a:expr, $b:expr) => {
                halves!(
                    _mm256_add_ps,
                    [$first($a[0], $b[0]), $first($a[1], $b[1])],
                    [$second($a[0], $b[0]), $second($a[1], $b[1])]
                )
            };
        }
        let ab = fold!(_mm256_unpacklo_ps, _mm256_unpackhi_ps, a.0, b.0);
        let cd = fold!(_mm256_unpacklo_ps, _mm256_unpackhi_ps, c.0, d.0);
        let [low, high] = fold!(_mm256_shuffle_ps::<0b01_00_01_00>, _mm256_shuffle_ps::<0b11_10_11_10>, ab, cd);
        cast(avx2!(_mm256_add_ps(_mm256_blend_ps::<0xf0>(low, high), _mm256_permute2f128_ps::<0x21>(low, high))))
    }

    #[inline(always)]
    fn maxima(self, [a, b, c, d]: [Floats; 4]) -> [f32; 4] {
        let ac = halves!(_mm256_max_ps, [a.0[0], c.0[0]], [a.0[1], c.0[1]]);
        let bd = halves!(_mm256_max_ps, [b.0[0], d.0[0]], [b.0[1], d.0[1]]);
        let low = halves!(_mm256_unpacklo_ps, ac, bd);
        let high = halves!(_mm256_unpackhi_ps, ac, bd);
        let [ab, cd] = halves!(_mm256_max_ps, low, high);
        cast(avx2!({
            let both =
                _mm256_max_ps(_mm256_shuffle_ps::<0b01_00_01_00>(ab, cd), _mm256_shuffle_ps::<0b11_10_11_10>(ab, cd));
            _mm_max_ps(_mm256_castps256_ps128(both), _mm256_extractf128_ps::<1>(both))
        }))
    }

    #[inline(always)]
    fn widen_f16(self, x: &[f16; LANES]) -> Floats {
        let x: [__m128i; 2] = cast(*x);
        Floats(halves!(_mm256_cvtph_ps, x))
    }

    #[inline(always)]
    fn narrow_f16(self, x: Floats) -> [f16; LANES] {
        cast(halves!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, x.0))
    }

    #[inline(always)]
    fn narrow_i8(self, x: Floats) -> [i8; LANES] {
        let [low, high] = halves!(_mm256_cvtps_epi32, x.0);
        // Packing works within 128 bits, which leaves the groups of four in the order 0, 2, 1, 3.
        let shorts = avx2!(_mm256_packs_epi32(low, high));
        let bytes = avx2!(_mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256::<1>(shorts)));
        cast(avx2!(_mm_shuffle_epi32::<0b11_01_10_00>(bytes)))
    }

    #[inline(always)]
    fn to_floats(self, x: Words) -> Floats {
        Floats(halves!(_mm256_cvtepi32_ps, x))
    }

    #[inline(always)]
    fn shift_left(self, x: Words, bits: u32) -> Words {
        halves!(_mm256_sllv_epi32, x, [_mm256_set1_epi32(bits as i32); 2])
    }

    #[inline(always)]
    fn shift_right(self, x: Words, bits: u32) -> Words {
        halves!(_mm256_srlv_epi32, x, [_mm256_set1_epi32(bits as i32); 2])
    }

    #[inline(always)]
    fn and(self, x: Words, mask: u32) -> Words {
        halves!(_mm256_and_si256, x, [_mm256_set1_epi32(mask as i32); 2])
    }

    #[inline(always)]
    fn or(self, a: Words, b: Words) -> Words {
        halves!(_mm256_or_si256, a, b)
    }

    #[inline(always)]
    fn look_up(self, table: [f32; 4], x: Words) -> Floats {
        let table: [__m256; 2] = cast([table; 4]);
        Floats(halves!(_mm256_permutevar_ps, table, x))
    }

    #[inline(always)]
    fn look_up_bytes(self, table: [u8; 16], x: Words) -> Words {
        let table: Words = cast([table; 4]);
        halves!(_mm256_shuffle_epi8, table, x)
    }

    #[inline(always)]
    fn look_up_shorts(self, table: &[Line], x: Words) -> Words {
        assert!(table.len() >= 2);
        let last = 2 * LANES as u32 * (table.len() as u32 - 1) - 1;
        let mut found = [self.and(x, last), self.and(self.shift_right(x, 16), last)];
        for indices in found.as_flattened_mut() {
            // SAFETY: the indices have been cut to the entries, and the spare line has what is read beyond the last.
            *indices = unsafe { _mm256_i32gather_epi32::<2>(table.as_ptr().cast(), *indices) };
        }
        self.or(self.and(found[0], 0xffff), self.shift_left(found[1], 16))
    }

    #[inline(always)]
    fn add_shorts(self, a: Words, b: Words) -> Words {
        halves!(_mm256_add_epi16, a, b)
    }

    #[inline(always)]
    fn sub_shorts(self, a: Words, b: Words) -> Words {
        halves!(_mm256_sub_epi16, a, b)
    }

    #[inline(always)]
    fn begin_dots(self, sums: &Line) -> Words {
        if VNNI { cast(*sums) } else { Words::zeroed() }
    }

    #[inline(always)]
    fn dot(self, run: Words, codes: Words, x: u32) -> Words {
        if VNNI {
            return halves!(_mm256_dpbusd_avx_epi32, run, codes, [_mm256_set1_epi32(x as i32); 2]);
        }
        let pairs = halves!(_mm256_maddubs_epi16, codes, [_mm256_set1_epi32(x as i32); 2]);
        halves!(_mm256_add_epi16, run, pairs)
    }

    #[inline(always)]
    fn end_dots(self, run: Words, sums: &mut Line) {
        let (widened, before) = (halves!(_mm256_madd_epi16, run, [_mm256_set1_epi16(1); 2]), cast::<_, Words>(*sums));
        *sums = cast(if VNNI { run } else { halves!(_mm256_add_epi32, before, widened) });
    }

    #[inline(always)]
    fn follows_streams(self) -> bool {
        self.is_amd
    }

    #[inline(always)]
    fn settle<const T: usize>(self, sum: Words) -> Words {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn hide(mut sum: __m256i) -> __m256i {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
            sum
        }
        if T > 1 { halves!(hide, sum) } else { sum }
    }
}
