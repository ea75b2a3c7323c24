//! AVX-512 with VNNI. A vector is one register.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use super::{Amx, LANES, Line, Simd, is_amd, operator};

#[derive(Clone, Copy)]
pub struct Avx512 {
    is_amd: bool,
    has_bf16: bool,
    has_amx: bool,
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        found.then(|| Self { is_amd: is_amd(), has_bf16: false, has_amx: false })
    }

    pub fn with_bf16(self) -> Option<Self> {
        is_x86_feature_detected!("avx512bf16").then_some(Self { has_bf16: true, ..self })
    }

    pub fn with_amx(self) -> Option<Self> {
        Amx::is_granted().then_some(Self { has_amx: true, ..self })
    }
}

/// Calls intrinsics that take no pointers.
macro_rules! avx512 {
    ($body:expr) => {
        // SAFETY: other modules can name this one's types only through an `Avx512`, which proves the features.
        unsafe { $body }
    };
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Floats(__m512);

operator!(Add, add, |a, b| avx512!(_mm512_add_ps(a, b)));
operator!(Sub, sub, |a, b| avx512!(_mm512_sub_ps(a, b)));
operator!(Mul, mul, |a, b| avx512!(_mm512_mul_ps(a, b)));
operator!(Div, div, |a, b| avx512!(_mm512_div_ps(a, b)));

/// Transposes four vectors while combining their lanes, until each 128 bits hold a partial result of each vector.
macro_rules! interleave {
    ($x:expr, $whole:ident) => {{
        let [a, b, c, d] = $x;
        let ab = $whole(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
        let cd = $whole(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
        $whole(_mm512_shuffle_ps::<0b01_00_01_00>(ab, cd), _mm512_shuffle_ps::<0b11_10_11_10>(ab, cd))
    }};
}

/// Combines the lanes of each of four vectors, given an operation at three widths.
macro_rules! reduce {
    ($x:expr, $whole:ident, $half:ident, $quarter:ident) => {
        cast(avx512!({
            let four = interleave!($x, $whole);
            let two = $half(_mm512_castps512_ps256(four), _mm512_extractf32x8_ps::<1>(four));
            $quarter(_mm256_castps256_ps128(two), _mm256_extractf128_ps::<1>(two))
        }))
    };
}

/// Adds neighbouring runs of 128 bits: those of `a` into the low half, and those of `b` into the high.
macro_rules! add_neighbours {
    ($a:expr, $b:expr) => {{
        let a = $a;
        let b = $b;
        _mm512_add_ps(_mm512_shuffle_f32x4::<0b10_00_10_00>(a, b), _mm512_shuffle_f32x4::<0b11_01_11_01>(a, b))
    }};
}

impl Simd for Avx512 {
    const ROOMY: bool = true;
    const HAS_DOT_PRODUCT: bool = true;
    const CODE_BITS: usize = 8;

    type Floats = Floats;
    type Words = __m512i;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        avx512!(enabled(work))
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Floats {
        Floats(avx512!(_mm512_set1_ps(x)))
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(avx512!(_mm512_fmadd_ps(a.0, b.0, c.0)))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(avx512!(_mm512_max_ps(a.0, b.0)))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        Floats(avx512!(_mm512_min_ps(a.0, b.0)))
    }

    #[inline(always)]
    fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
        Floats(avx512!(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a.0, b.0), otherwise.0, then.0)))
    }

    #[inline(always)]
    fn at_least(self, a: Floats, b: Floats) -> u16 {
        avx512!(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(a.0, b.0))
    }

    #[inline(always)]
    fn sums(self, x: [Floats; 4]) -> [f32; 4] {
        reduce!(x, _mm512_add_ps, _mm256_add_ps, _mm_add_ps)
    }

    #[inline(always)]
    fn sums_in_lanes(self, [a, b, c, d]: [[Floats; 4]; 4]) -> Floats {
        Floats(avx512!(add_neighbours!(
            add_neighbours!(interleave!(a, _mm512_add_ps), interleave!(b, _mm512_add_ps)),
            add_neighbours!(interleave!(c, _mm512_add_ps), interleave!(d, _mm512_add_ps))
        )))
    }

    #[inline(always)]
    fn maxima(self, x: [Floats; 4]) -> [f32; 4] {
        reduce!(x, _mm512_max_ps, _mm256_max_ps, _mm_max_ps)
    }

    #[inline(always)]
    fn widen_f16(self, x: &[f16; LANES]) -> Floats {
        // The plain intrinsic suppresses exceptions. That form cannot read memory, and costs Intel a shuffle more.
        Floats(avx512!(_mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(cast(*x))))
    }

    #[inline(always)]
    fn narrow_f16(self, x: Floats) -> [f16; LANES] {
        cast(avx512!(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x.0)))
    }

    #[inline(always)]
    fn narrow_i8(self, x: Floats) -> [i8; LANES] {
        cast(avx512!(_mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x.0))))
    }

    #[inline(always)]
    fn to_floats(self, x: __m512i) -> Floats {
        Floats(avx512!(_mm512_cvtepi32_ps(x)))
    }

    #[inline(always)]
    fn shift_left(self, x: __m512i, bits: u32) -> __m512i {
        avx512!(_mm512_sllv_epi32(x, _mm512_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    fn shift_right(self, x: __m512i, bits: u32) -> __m512i {
        avx512!(_mm512_srlv_epi32(x, _mm512_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    fn and(self, x: __m512i, mask: u32) -> __m512i {
        avx512!(_mm512_and_si512(x, _mm512_set1_epi32(mask as i32)))
    }

    #[inline(always)]
    fn or(self, a: __m512i, b: __m512i) -> __m512i {
        avx512!(_mm512_or_si512(a, b))
    }

    #[inline(always)]
    fn look_up(self, table: [f32; 4], x: __m512i) -> Floats {
        Floats(avx512!(_mm512_permutevar_ps(cast([table; 4]), x)))
    }

    #[inline(always)]
    fn pin<const T: usize>(self, sum: Self::Floats) -> Self::Floats {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn hide(mut sum: __m512) -> __m512 {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
            sum
        }
        if T > 1 { cast(avx512!(hide(cast(sum)))) } else { sum }
    }

    #[inline(always)]
    fn look_up_bytes(self, table: [u8; 16], x: __m512i) -> __m512i {
        avx512!(_mm512_shuffle_epi8(cast([table; 4]), x))
    }

    #[inline(always)]
    fn look_up_shorts(self, table: &[Line], x: __m512i) -> __m512i {
        // A permutation picks from two lines, and beyond so many of those two gathers are sooner done.
        const MOST_PAIRS: usize = 16;
        let (pairs, last) = (table.len() / 2, 2 * LANES as u32 * (table.len() as u32 - 1) - 1);
        if pairs > MOST_PAIRS {
            let [low, high] = [self.and(x, last), self.and(self.shift_right(x, 16), last)];
            // SAFETY: the indices have been cut to the entries, and the spare line has what is read beyond the last.
            let [low, high] = unsafe {
                [
                    _mm512_i32gather_epi32::<2>(low, table.as_ptr().cast()),
                    _mm512_i32gather_epi32::<2>(high, table.as_ptr().cast()),
                ]
            };
            return self.or(self.and(low, 0xffff), self.shift_left(high, 16));
        }
        let mut found = [x; MOST_PAIRS];
        for pair in 0..pairs {
            found[pair] = avx512!(_mm512_permutex2var_epi16(cast(table[2 * pair]), x, cast(table[2 * pair + 1])));
        }
        for level in 0..pairs.ilog2() {
            let is_odd = avx512!(_mm512_test_epi16_mask(x, _mm512_set1_epi16(64 << level)));
            for at in 0..pairs >> (level + 1) {
                found[at] = avx512!(_mm512_mask_blend_epi16(is_odd, found[2 * at], found[2 * at + 1]));
            }
        }
        found[0]
    }

    #[inline(always)]
    fn add_shorts(self, a: __m512i, b: __m512i) -> __m512i {
        avx512!(_mm512_add_epi16(a, b))
    }

    #[inline(always)]
    fn sub_shorts(self, a: __m512i, b: __m512i) -> __m512i {
        avx512!(_mm512_sub_epi16(a, b))
    }

    #[inline(always)]
    fn begin_dots(self, sums: &Line) -> __m512i {
        cast(*sums)
    }

    #[inline(always)]
    fn dot(self, run: __m512i, codes: __m512i, x: u32) -> __m512i {
        avx512!(_mm512_dpbusd_epi32(run, codes, _mm512_set1_epi32(x as i32)))
    }

    #[inline(always)]
    fn end_dots(self, run: __m512i, sums: &mut Line) {
        *sums = cast(run);
    }

    #[inline(always)]
    fn amx(self) -> Option<Amx> {
        self.has_amx.then_some(Amx(self))
    }

    #[inline(always)]
    fn has_bf16_products(self) -> bool {
        self.has_bf16
    }

    #[inline(always)]
    fn dot_pairs(self, sums: __m512i, pairs: __m512i, x: u32) -> __m512i {
        // The intrinsic would need its feature in `enter`, which processors without it use too.
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn dot(mut sums: __m512i, pairs: __m512i, x: __m512i) -> __m512i {
            // SAFETY: it touches only these registers, and callers have checked that the processor has it.
            unsafe {
                asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) pairs, in(zmm_reg) x, options(pure, nomem, nostack, preserves_flags));
            }
            sums
        }
        avx512!(dot(sums, pairs, _mm512_set1_epi32(x as i32)))
    }

    #[inline(always)]
    fn follows_streams(self) -> bool {
        self.is_amd
    }

    /// AMD has four vector units, of which two multiply. Intel has two at this width, which do both.
    #[inline(always)]
    fn has_idle_adders(self) -> bool {
        self.is_amd
    }

    #[inline(always)]
    fn add_bytes(self, a: __m512i, x: u32) -> __m512i {
        avx512!(_mm512_add_epi8(a, _mm512_set1_epi32(x as i32)))
    }

    #[inline(always)]
    fn dot_lanes(self, sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
        avx512!(_mm512_dpbusd_epi32(sums, unsigned, signed))
    }
}
