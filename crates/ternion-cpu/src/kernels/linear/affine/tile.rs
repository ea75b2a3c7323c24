//! The inner loop of an affine product: `P` panels by `T` tokens over all columns, with the sums in registers.

use bytemuck::{Zeroable, cast};
use ternion_plan::{Affine, DType};

use super::input::Run;
use crate::kernels::linear::format::{Bf16, F16, Format};
use crate::simd::{Line, Simd, VectorMath, prefetch_early};
use crate::weights::affine::{Field, RUN_COLUMNS, RUN_STEPS, fields, header_lines};

/// How far ahead of its reads a stream of weights is prefetched: far enough that memory stays busy through the bursts
/// of arithmetic between reads.
const PREFETCH_LINES: usize = 128;

/// Repeats a block for each step of a run. The compiler would not unroll a loop this long, and each step's shifts
/// must be constants.
macro_rules! for_steps {
    ($step:ident => $body:block) => {
        for_steps!($step => $body, 0 1 2 3 4 5 6 7)
    };
    ($step:ident => $body:block, $($index:literal)+) => {
        $({
            let $step: usize = $index;
            $body
        })+
    };
}

/// The products of the tokens with the panels' rows.
#[inline(always)]
pub fn products<S: Simd, const BITS: usize, const P: usize, const T: usize>(
    s: S,
    affine: Affine,
    mut panels: [&[Line]; P],
    mut tokens: [&[Run]; T],
) -> [[S::Floats; P]; T] {
    // Equal lengths let one check serve them all.
    let (lines, runs, group_runs) = (panels[0].len(), tokens[0].len(), affine.group / RUN_COLUMNS);
    panels.iter_mut().for_each(|panel| *panel = &panel[..lines]);
    tokens.iter_mut().for_each(|token| *token = &token[..runs]);
    let header_lines = header_lines(affine);
    let (mut sums, mut line, mut run) = ([[s.zero(); P]; T], 0, 0);
    while run < runs {
        let mut scales = [s.zero(); P];
        for p in 0..P {
            let biases;
            [scales[p], biases] = read_header(s, affine.scales, &panels[p][line..]);
            for t in 0..T {
                sums[t][p] = s.mul_add(biases, s.splat(tokens[t][run].total), sums[t][p]);
            }
        }
        line += header_lines;
        for _ in 0..group_runs {
            let (mut codes, mut x) = ([&[Line::ZERO; BITS]; P], [&tokens[0][run]; T]);
            for p in 0..P {
                codes[p] = &panels[p][line..].as_chunks().0[0];
                codes[p].iter().for_each(prefetch_after);
            }
            for t in 0..T {
                x[t] = &tokens[t][run];
            }
            let dots = dots::<S, BITS, P, T>(s, codes, x);
            for t in 0..T {
                for p in 0..P {
                    sums[t][p] = s.mul_add(s.to_floats(cast(dots[t][p])), scales[p] * s.splat(x[t].step), sums[t][p]);
                }
            }
            (line, run) = (line + BITS, run + 1);
        }
    }
    sums
}

#[inline(always)]
fn prefetch_after(line: &Line) {
    prefetch_early(std::ptr::from_ref(line).wrapping_add(PREFETCH_LINES));
}

/// The scales and the biases at the start of `lines`.
#[inline(always)]
fn read_header<S: Simd>(s: S, dtype: DType, lines: &[Line]) -> [S::Floats; 2] {
    prefetch_after(&lines[0]);
    match dtype {
        DType::F16 => cast([F16::decode(s, &lines[0], 0), F16::decode(s, &lines[0], 1)]),
        DType::BF16 => cast([Bf16::decode(s, &lines[0], 0), Bf16::decode(s, &lines[0], 1)]),
        DType::F32 | DType::I8 | DType::U32 => {
            prefetch_after(&lines[1]);
            cast([lines[0], lines[1]])
        }
    }
}

/// The exact dot products over one run.
#[inline(always)]
fn dots<S: Simd, const BITS: usize, const P: usize, const T: usize>(
    s: S,
    codes: [&[Line; BITS]; P],
    x: [&Run; T],
) -> [[Line; P]; T] {
    let mut sums = [[Line::ZERO; P]; T];
    if BITS <= S::CODE_BITS {
        add_digit::<S, BITS, P, T>(s, codes, x, (0, BITS as u32), &mut sums);
        return sums;
    }
    // Whole bytes would overflow 16 bits, or be taken as signed, so each half of a byte takes a pass.
    add_digit::<S, BITS, P, T>(s, codes, x, (4, 4), &mut sums);
    for sums in sums.as_flattened_mut() {
        *sums = cast(s.shift_left(cast(*sums), 4));
    }
    add_digit::<S, BITS, P, T>(s, codes, x, (0, 4), &mut sums);
    sums
}

/// Adds to `sums` the dot products with the `width` bits of each code from `place`.
#[inline(always)]
fn add_digit<S: Simd, const BITS: usize, const P: usize, const T: usize>(
    s: S,
    codes: [&[Line; BITS]; P],
    x: [&Run; T],
    (place, width): (u32, u32),
    sums: &mut [[Line; P]; T],
) {
    let steps_at_once = if S::HAS_DOT_PRODUCT { RUN_STEPS } else { RUN_STEPS.min(128 >> width) };
    let mut partial = [[S::Words::zeroed(); P]; T];
    for_steps!(step => {
        for p in 0..P {
            let digits = s.and(s.shift_right(decode(s, codes[p], step), place), ((1 << width) - 1) * 0x0101_0101);
            for t in 0..T {
                let before = if step.is_multiple_of(steps_at_once) { s.begin_dots(&sums[t][p]) } else { partial[t][p] };
                partial[t][p] = s.dot(before, digits, x[t].codes[step]);
                if (step + 1).is_multiple_of(steps_at_once) {
                    s.end_dots(partial[t][p], &mut sums[t][p]);
                }
            }
        }
    });
}

/// A step's codes, one in each byte.
#[inline(always)]
fn decode<S: Simd, const BITS: usize>(s: S, run: &[Line; BITS], step: usize) -> S::Words {
    let mut codes = S::Words::zeroed();
    for Field { line, shift, mask, place } in fields(BITS, step) {
        codes = s.or(codes, s.shift_left(s.and(s.shift_right(cast(run[line]), shift), mask), place));
    }
    codes
}
