//! The inner loop of a product: `P` panels by `T` tokens, with the sums in registers.

use bytemuck::Zeroable;

use super::format::{Format, Lines, Math};
use super::input::{SLAB_STEPS, Slab};
use crate::simd::{Line, Simd, prefetch, prefetch_stream};
use crate::weights::Packed;

/// The operand that comes from far away, and so is prefetched.
#[derive(Clone, Copy)]
pub enum Streamed {
    Weights,
    Tokens,
}

/// The most steps that may be summed before [`Math::end`].
pub fn run_steps(matrix: &Packed<'_>) -> usize {
    if matrix.has_spare_code { SLAB_STEPS / 2 } else { SLAB_STEPS }
}

/// Adds the products over one slab to `sums`. Each of `panels` starts at that slab.
#[inline(always)]
pub fn accumulate<S: Simd, F: Format, const P: usize, const T: usize>(
    s: S,
    mut panels: [Lines<'_>; P],
    tokens: &[Slab; T],
    streamed: Streamed,
    run_steps: usize,
    sums: &mut [[Line; P]; T],
) {
    // Bounding the lengths here removes the checks from the loop.
    let lines = panels[0].weights.len().min(SLAB_STEPS / F::STEPS);
    for panel in &mut panels {
        panel.weights = &panel.weights[..lines];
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
            add_line::<S, F, P, T>(s, &panels, tokens, line, &mut runs);
            match streamed {
                Streamed::Weights => panels.iter().for_each(|panel| prefetch_stream(&panel.weights[line])),
                // Over a whole slab, this covers the next tile's tokens.
                Streamed::Tokens => {
                    prefetch(tokens.as_ptr_range().end.cast::<[u32; T]>().wrapping_add(line * F::STEPS))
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

#[inline(always)]
fn add_line<S: Simd, F: Format, const P: usize, const T: usize>(
    s: S,
    panels: &[Lines<'_>; P],
    tokens: &[Slab; T],
    line: usize,
    runs: &mut [[S::Words; P]; T],
) {
    if T == 1 {
        // Finishing one panel before the next keeps fewer registers live.
        for p in 0..P {
            for step in 0..F::STEPS {
                let weights = panels[p].step::<S, F>(s, line, step);
                let x = tokens[0][line * F::STEPS + step];
                runs[0][p] = F::Math::step(s, runs[0][p], weights, x);
            }
        }
        return;
    }
    for step in 0..F::STEPS {
        let mut weights = [S::Words::zeroed(); P];
        for p in 0..P {
            weights[p] = panels[p].step::<S, F>(s, line, step);
        }
        for t in 0..T {
            for p in 0..P {
                let run = F::Math::step(s, runs[t][p], weights[p], tokens[t][line * F::STEPS + step]);
                runs[t][p] = if F::Math::INTEGER { s.settle::<T>(run) } else { run };
            }
        }
    }
}
