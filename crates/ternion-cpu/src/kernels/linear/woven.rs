//! Integer sums of one panel with an even number of tokens, held in pairs as [`Simd::dot_woven`] takes them.

use bytemuck::{Zeroable, cast};

use crate::simd::{Line, Simd};

/// Takes up the sums of panel `p`.
#[inline(always)]
pub fn begin<S: Simd, const P: usize, const T: usize>(s: S, sums: &[[Line; P]; T], p: usize) -> [S::Words; T] {
    let mut woven = [S::Words::zeroed(); T];
    for (woven, [first, second]) in woven.as_chunks_mut().0.iter_mut().zip(sums.as_chunks().0) {
        *woven = s.weave([cast(first[p]), cast(second[p])]);
    }
    woven
}

/// Adds two steps.
#[inline(always)]
pub fn add<S: Simd, const T: usize>(s: S, woven: &mut [S::Words; T], codes: [S::Words; 2], x: [[u32; 2]; T]) {
    let codes = s.weave(codes);
    for (woven, &x) in woven.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0) {
        *woven = s.dot_woven(*woven, codes, x);
    }
}

#[inline(always)]
pub fn end<S: Simd, const P: usize, const T: usize>(s: S, woven: [S::Words; T], sums: &mut [[Line; P]; T], p: usize) {
    for (&woven, [first, second]) in woven.as_chunks().0.iter().zip(sums.as_chunks_mut().0) {
        [first[p], second[p]] = cast(s.unweave(woven));
    }
}
