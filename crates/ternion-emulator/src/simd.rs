//! The few hot loops that the compiler does not vectorize well by itself.
//!
//! Only actions call these, and there are no actions on a processor without AVX2, FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref};

use crate::gpu::wave::Lanes;

/// Each lane gets one of its two values, by its bit of `mask`.
#[inline(always)]
pub fn select(mask: u32, if_set: &Lanes, if_clear: &Lanes) -> Lanes {
    const TO_SIGN: [i32; 8] = [31, 30, 29, 28, 27, 26, 25, 24];
    let (if_set, mut result): ([__m256; 4], [__m256; 4]) = (cast(*if_set), cast(*if_clear));
    for (part, eight) in result.iter_mut().enumerate() {
        // SAFETY: the processor has AVX2.
        unsafe {
            let signs = _mm256_sllv_epi32(_mm256_set1_epi32((mask >> (8 * part)) as i32), cast(TO_SIGN));
            *eight = _mm256_blendv_ps(*eight, if_set[part], cast(signs));
        }
    }
    cast(result)
}

/// Each lane gets the value of the lane that `from` names, modulo 32.
#[inline(always)]
pub fn permute(values: &Lanes, from: &Lanes) -> Lanes {
    let (values, mut result): ([__m256; 4], [__m256i; 4]) = (cast(*values), cast(*from));
    for from in &mut result {
        // SAFETY: the processor has AVX2.
        unsafe {
            // A blend goes by the sign, so bits 3 and 4 of the lane's number are moved there.
            let bit3 = cast(_mm256_slli_epi32::<28>(*from));
            let bit4 = cast(_mm256_slli_epi32::<27>(*from));
            let mut halves = [_mm256_setzero_ps(); 2];
            for (half, [first, second]) in halves.iter_mut().zip(cast_ref::<_, [[__m256; 2]; 2]>(&values)) {
                *half = _mm256_blendv_ps(
                    _mm256_permutevar8x32_ps(*first, *from),
                    _mm256_permutevar8x32_ps(*second, *from),
                    bit3,
                );
            }
            *from = cast(_mm256_blendv_ps(halves[0], halves[1], bit4));
        }
    }
    cast(result)
}

/// The values of the f16 in the low bits of each word, whose high bits are clear.
#[inline(always)]
pub fn widen_all(words: [u32; 16]) -> [f32; 16] {
    let [a, b, c, d]: [__m128i; 4] = cast(words);
    // SAFETY: the processor has F16C.
    cast(unsafe { [_mm256_cvtph_ps(_mm_packus_epi32(a, b)), _mm256_cvtph_ps(_mm_packus_epi32(c, d))] })
}

/// The transpose of `a`, times `b`. Four rows at a time keep enough sums in flight.
#[inline(always)]
pub fn multiply<const DEPTH: usize>(a: &[[f32; 16]; DEPTH], b: &[[f32; 16]; DEPTH]) -> [[f32; 16]; 16] {
    let mut product = [[[0f32; 16]; 4]; 4];
    for (block, rows) in product.iter_mut().enumerate() {
        let mut sums: [[__m256; 2]; 4] = cast(*rows);
        for (a, b) in a.iter().zip(b) {
            let b: [__m256; 2] = cast(*b);
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the processor has FMA.
                unsafe {
                    let a = _mm256_set1_ps(a[4 * block + row]);
                    *sums = [_mm256_fmadd_ps(a, b[0], sums[0]), _mm256_fmadd_ps(a, b[1], sums[1])];
                }
            }
        }
        *rows = cast(sums);
    }
    cast(product)
}

/// Four words from each lane's pointer, a register for each.
///
/// # Safety
/// Every pointer is valid for 16 bytes.
#[inline(always)]
pub unsafe fn load_quads(pointers: &[u64; 32]) -> [Lanes; 4] {
    // SAFETY: the caller's promise, and the processor has AVX2.
    unsafe {
        let mut registers = [[_mm256_setzero_si256(); 4]; 4];
        for (part, eight) in pointers.as_chunks::<8>().0.iter().enumerate() {
            let mut quads = [_mm256_setzero_si256(); 4];
            for (lane, quad) in quads.iter_mut().enumerate() {
                *quad = _mm256_loadu2_m128i(eight[lane + 4] as *const _, eight[lane] as *const _);
            }
            let [a, b, c, d] = quads;
            let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
            let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
            for (word, [first, second]) in [(0, low), (2, high)] {
                registers[word][part] = _mm256_unpacklo_epi64(first, second);
                registers[word + 1][part] = _mm256_unpackhi_epi64(first, second);
            }
        }
        cast(registers)
    }
}

/// The least and the greatest of the lanes.
#[inline(always)]
pub fn bounds(values: &Lanes) -> (u32, u32) {
    let [a, b, c, d]: [__m256i; 4] = cast(*values);
    // SAFETY: the processor has AVX2.
    unsafe {
        let least = _mm256_min_epu32(_mm256_min_epu32(a, b), _mm256_min_epu32(c, d));
        let most = _mm256_max_epu32(_mm256_max_epu32(a, b), _mm256_max_epu32(c, d));
        // The greatest is the complement of the least complement, so both finish together, 128 bits each.
        let most = _mm256_xor_si256(most, _mm256_set1_epi32(-1));
        let low = _mm256_permute2x128_si256::<0x20>(least, most);
        let high = _mm256_permute2x128_si256::<0x31>(least, most);
        let fours = _mm256_min_epu32(low, high);
        let twos = _mm256_min_epu32(fours, _mm256_shuffle_epi32::<0b01_00_11_10>(fours));
        let ones: [u32; 8] = cast(_mm256_min_epu32(twos, _mm256_shuffle_epi32::<0b10_11_00_01>(twos)));
        (ones[0], !ones[4])
    }
}

/// A mask of the lanes' highest bits.
#[inline(always)]
pub fn sign_mask(values: &Lanes) -> u32 {
    let mut mask = 0;
    for (part, eight) in cast::<_, [__m256; 4]>(*values).into_iter().enumerate() {
        // SAFETY: the processor has AVX.
        mask |= (unsafe { _mm256_movemask_ps(eight) } as u32) << (8 * part);
    }
    mask
}
