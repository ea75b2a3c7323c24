//! Ternary weights by one token, where shifting the codes would make the product slower than memory.
//!
//! Each of a byte's four codes is masked where it lies, and has a sum of its own, which is shifted once at the end.

use bytemuck::{Zeroable, cast};

use super::input::{Input, SLAB_STEPS};
use crate::simd::{LANES, Line, Simd, prefetch_streams};
use crate::weights::{CODE_MASK, Encoding, Packed};

const STEPS: usize = 4;
/// With more, the sum of the highest codes could overflow.
const MOST_COLUMNS: usize = i32::MAX as usize / (0xc0 * 128) * STEPS;

#[inline(always)]
pub fn suits<S: Simd>(matrix: &Packed<'_>) -> bool {
    S::ROOMY && S::CODE_BITS == 8 && matrix.shape.encoding == Encoding::Ternary && matrix.shape.cols <= MOST_COLUMNS
}

/// Adds the integer products of `token` with the panels' codes to `sums`.
#[inline(always)]
pub fn add<S: Simd, const P: usize>(s: S, input: &Input<'_>, token: usize, panels: [&[Line]; P], sums: &mut [Line; P]) {
    const SLAB_LINES: usize = SLAB_STEPS / STEPS;
    let mut runs = [[S::Words::zeroed(); STEPS]; P];
    let lines = panels[0].len();
    assert!(panels.iter().all(|panel| panel.len() == lines));
    for (slab, start) in (0..lines).step_by(SLAB_LINES).enumerate() {
        for (line, x) in (start..lines).zip(input.slab(slab)[token].as_chunks::<STEPS>().0) {
            for p in 0..P {
                prefetch_streams::<S, 1, 1>(s, [&panels[p][line]]);
                for step in 0..STEPS {
                    runs[p][step] =
                        s.dot(runs[p][step], s.and(cast(panels[p][line]), CODE_MASK << (2 * step)), x[step]);
                }
            }
        }
    }
    for p in 0..P {
        for step in 0..STEPS {
            let run: [i32; LANES] = cast(runs[p][step]);
            for lane in 0..LANES {
                sums[p].0[lane] = sums[p].0[lane].wrapping_add_signed(run[lane] >> (2 * step));
            }
        }
    }
}
