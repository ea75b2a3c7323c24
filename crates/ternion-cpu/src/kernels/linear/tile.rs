//! The inner loop of every product: `P` panels by `T` tokens, with the sums in registers.

use bytemuck::Zeroable;

use super::format::{Format, Math};
use super::input::{SLAB_STEPS, Slab};
use crate::simd::{Line, Simd, prefetch};
use crate::weights::Packed;

/// The most steps that may be summed before [`Math::end`].
pub fn run_steps(matrix: &Packed<'_>) -> usize {
    if matrix.has_spare_code { SLAB_STEPS / 2 } else { SLAB_STEPS }
}

/// Adds the products over one slab to `sums`. `panels` holds each panel's lines for that slab.
/// Unless `AHEAD` is zero, each panel is prefetched that many lines in advance.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers once the loops are unrolled")]
pub fn accumulate<S: Simd, F: Format, const P: usize, const T: usize, const AHEAD: usize>(
    s: S,
    mut panels: [&[Line]; P],
    tokens: &[Slab; T],
    run_steps: usize,
    sums: &mut [[Line; P]; T],
) {
    // Bounding the lengths here removes every check from the loop.
    let lines = panels[0].len().min(SLAB_STEPS / F::STEPS);
    for panel in &mut panels {
        *panel = &panel[..lines];
    }
    let mut start = 0;
    while start < lines {
        let end = lines.min(start + run_steps / F::STEPS);
        let mut runs = [[S::Words::zeroed(); P]; T];
        for t in 0..T {
            for p in 0..P {
                runs[t][p] = F::Math::begin(s, &sums[t][p]);
            }
        }
        for line in start..end {
            for p in 0..if AHEAD > 0 { P } else { 0 } {
                prefetch(panels[p].as_ptr().wrapping_add(line + AHEAD));
            }
            for step in 0..F::STEPS {
                let mut weights = [S::Words::zeroed(); P];
                for p in 0..P {
                    weights[p] = F::decode(s, &panels[p][line], step);
                }
                for t in 0..T {
                    let x = tokens[t][line * F::STEPS + step];
                    for p in 0..P {
                        runs[t][p] = F::Math::step(s, runs[t][p], weights[p], x);
                    }
                }
            }
        }
        for t in 0..T {
            for p in 0..P {
                F::Math::end(s, runs[t][p], &mut sums[t][p]);
            }
        }
        start = end;
    }
}
