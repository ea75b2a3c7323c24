//! The inner loop of a product: `P` panels by `T` tokens, with the sums in registers.

use bytemuck::Zeroable;

use super::format::{Format, Lines, Math};
use super::input::{SLAB_STEPS, Slab};
use super::woven;
use crate::simd::{Line, Simd, prefetch, prefetch_streams};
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
    if const { S::HAS_WOVEN_PRODUCT && F::Math::INTEGER && T.is_multiple_of(2) } {
        for p in 0..P {
            accumulate_woven::<S, F, P, T>(s, (&panels[p], p), tokens, streamed, sums);
        }
        return;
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
                Streamed::Weights => prefetch_streams::<S, P, T>(s, std::array::from_fn(|p| &panels[p].weights[line])),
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

/// The same for one of the panels. Ternary weights come in whole lines of four steps, even once they are decoded.
#[inline(always)]
fn accumulate_woven<S: Simd, F: Format, const P: usize, const T: usize>(
    s: S,
    (panel, p): (&Lines<'_>, usize),
    tokens: &[Slab; T],
    streamed: Streamed,
    sums: &mut [[Line; P]; T],
) {
    let mut woven = woven::begin(s, sums, p);
    for four in 0..panel.weights.len() * F::STEPS / 4 {
        if let Streamed::Weights = streamed {
            prefetch_streams::<S, 1, T>(s, [&panel.weights[4 * four / F::STEPS]]);
        }
        for at in [4 * four, 4 * four + 2] {
            let codes = [
                panel.step::<S, F>(s, at / F::STEPS, at % F::STEPS),
                panel.step::<S, F>(s, (at + 1) / F::STEPS, (at + 1) % F::STEPS),
            ];
            woven::add(s, &mut woven, codes, std::array::from_fn(|t| [tokens[t][at], tokens[t][at + 1]]));
        }
    }
    woven::end(s, woven, sums, p);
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
