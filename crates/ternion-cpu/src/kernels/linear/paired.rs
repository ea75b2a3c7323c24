//! Ternary products with many tokens and half of the multiplications, for processors with adders to spare.
//!
//! By Winograd's identity, `(v + y) * (w + x) = v * x + w * y + v * w + x * y`, so one product serves two columns. The
//! third term depends only on the row and the last only on the token, and each is taken off once. The sums are exact.
//!
//! Both factors must fit in a byte. The first is made unsigned by adding 128 to `v`. A code of 127 would overflow with a
//! weight of one, so the input is *capped* at 126. What that leaves out is added at the end, usually for one column.

use std::array;
use std::ops::Range;

use bytemuck::{Zeroable, cast};
use ternion_plan::Result;

use super::format::{Format, Integer, TernaryByInt8};
use super::gemm::{BLOCK_TOKENS, Strip, blocked};
use super::input::{Input, SLAB_STEPS, Slab};
use super::output::Outputs;
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, prefetch, vectorized};
use crate::weights::{PANEL_GROUP, Packed, ternary_shift};

/// The sums take 16 registers, and a pair of steps' weights 8.
const TILE_TOKENS: usize = 4;
const P: usize = PANEL_GROUP;
/// Added to each byte of the codes of even and of odd steps, these give `v + 128` and `w`.
const OFFSETS: [u32; 2] = [0x7f7f_7f7f, 0xffff_ffff];

/// Caps a token's codes, and returns what its sums must start from. It leaves in `capped` how many have changed, and
/// then their columns.
pub fn cap<S: Simd>(s: S, codes: &mut [i8], capped: &mut [u32]) -> u32 {
    vectorized!(s, {
        let mut count = 0;
        for (first, codes) in (0..).step_by(4 * LANES).zip(codes.as_chunks_mut::<{ 4 * LANES }>().0) {
            if codes.iter().fold(false, |any, &code| any | (code == i8::MAX)) {
                for (column, code) in (first..).zip(codes).filter(|(_, code)| **code == i8::MAX) {
                    count += 1;
                    (capped[count], *code) = (column, i8::MAX - 1);
                }
            }
        }
        capped[0] = count as u32;
        let mut totals = Line::ZERO;
        for words in codes.as_chunks::<{ 4 * LANES }>().0 {
            // Each even lane meets the step after it, and the odd lanes are not used.
            let evens: [u64; LANES / 2] = cast(*words);
            let odds = evens.map(|pair| pair >> 32 ^ 0x8080_8080);
            totals = cast(s.dot_lanes(cast(totals), cast(odds), cast(evens)));
        }
        // The codes of the weights that make up for the caps are each one too large.
        totals.0.iter().fold(capped[0].wrapping_neg(), |start, &total| start.wrapping_sub(total))
    })
}

pub fn multiply<S: Simd>(s: S, pool: &mut Pool, input: &Input<'_>, outputs: &Outputs<'_>) -> Result<()> {
    let blocks = outputs.token_blocks(BLOCK_TOKENS, TILE_TOKENS);
    blocked::<S, Integer, Strip<P>, P>(s, pool, input.scalings, outputs, blocks, &|matrix, block, strip, sums| {
        sum(s, input, matrix, block, strip, sums)
    })
}

fn sum<S: Simd>(
    s: S,
    input: &Input<'_>,
    matrix: &Packed<'_>,
    [tokens, panels]: [Range<usize>; 2],
    strip: &mut Strip<P>,
    sums: &mut [[Line; P]],
) {
    let mut row_terms = [[Line::ZERO; P]; 2];
    let panel_lines = matrix.shape.panel_lines();
    let slab_lines = SLAB_STEPS / TernaryByInt8::STEPS;
    for (slab, start) in (0..panel_lines).step_by(slab_lines).enumerate() {
        let lines = start..panel_lines.min(start + slab_lines);
        let x = &input.slab(slab)[tokens.clone()];
        let strips = panels.clone().step_by(P).zip(sums.chunks_mut(tokens.len()));
        for ((first, sums), row_terms) in strips.zip(&mut row_terms) {
            for (p, decoded) in strip.iter_mut().enumerate() {
                decode(s, &matrix.panel(first + p)[lines.clone()], decoded, &mut row_terms[p]);
            }
            let steps = lines.len() * TernaryByInt8::STEPS;
            let ((x, x_left), (sums, sums_left)) = (x.as_chunks::<TILE_TOKENS>(), sums.as_chunks_mut());
            tiles(s, strip, steps, x, sums);
            tiles::<S, 1>(s, strip, steps, x_left.as_chunks().0, sums_left.as_chunks_mut().0);
        }
    }
    for ((first, sums), row_terms) in panels.step_by(P).zip(sums.chunks_mut(tokens.len())).zip(&row_terms) {
        let panels = array::from_fn(|p| matrix.panel(first + p));
        let tokens = tokens.clone();
        vectorized!(s, {
            for (token, sums) in tokens.zip(sums) {
                correct(s, panels, row_terms, input.capped(token), sums);
            }
        });
    }
}

fn decode<S: Simd>(s: S, lines: &[Line], decoded: &mut [Line; SLAB_STEPS], row_terms: &mut Line) {
    vectorized!(s, {
        let mut terms = cast(*row_terms);
        for (line, decoded) in lines.iter().zip(decoded.as_chunks_mut::<{ TernaryByInt8::STEPS }>().0) {
            prefetch(std::ptr::from_ref(line).wrapping_add(lines.len()));
            for step in 0..TernaryByInt8::STEPS {
                decoded[step] = cast(s.add_bytes(TernaryByInt8::decode(s, line, step), OFFSETS[step % 2]));
            }
            for &[even, odd] in decoded.as_chunks().0 {
                terms = s.dot_lanes(terms, cast(even), cast(odd));
            }
        }
        *row_terms = cast(terms);
    })
}

fn tiles<S: Simd, const T: usize>(s: S, strip: &Strip<P>, steps: usize, x: &[[Slab; T]], sums: &mut [[[Line; P]; T]]) {
    vectorized!(s, {
        for (x, sums) in x.iter().zip(sums) {
            let mut runs: [[S::Words; P]; T] = cast(*sums);
            for pair in 0..steps.min(SLAB_STEPS) / 2 {
                let mut weights = [[S::Words::zeroed(); 2]; P];
                for p in 0..P {
                    weights[p] = cast([strip[p][2 * pair], strip[p][2 * pair + 1]]);
                }
                for t in 0..T {
                    for p in 0..P {
                        let unsigned = s.add_bytes(weights[p][0], x[t][2 * pair + 1]);
                        runs[t][p] = s.dot_lanes(runs[t][p], unsigned, s.add_bytes(weights[p][1], x[t][2 * pair]));
                    }
                }
                // Over a whole slab, this covers the next tile's tokens.
                prefetch(x.as_ptr_range().end.cast::<[u32; T]>().wrapping_add(2 * pair));
            }
            *sums = cast(runs);
        }
    })
}

/// Takes off the rows' terms, and adds the codes of the columns that were capped.
#[inline(always)]
fn correct<S: Simd>(s: S, panels: [&[Line]; P], row_terms: &[Line; P], capped: &[u32], sums: &mut [Line; P]) {
    for p in 0..P {
        let mut totals = cast(array::from_fn::<_, LANES, _>(|row| sums[p].0[row].wrapping_sub(row_terms[p].0[row])));
        for column in capped.iter().map(|&column| column as usize) {
            let codes = s.and(s.shift_right(cast(panels[p][column / 16]), ternary_shift(column % 16)), 3);
            totals = s.dot_lanes(totals, codes, cast([1u32; LANES]));
        }
        sums[p] = cast(totals);
    }
}
