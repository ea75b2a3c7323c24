//! The inner loop of an affine product: `P` panels by `T` tokens over all columns, with the sums in registers.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::{Zeroable, cast};
use ternion_plan::{Affine, DType, Factors, Form};

use super::codes::{Codes, digits, has_run_scales};
use super::input::Run;
use crate::kernels::linear::format::{Bf16, F16, Format};
use crate::kernels::linear::woven;
use crate::simd::{Line, Simd, VectorMath, prefetch_streams};
use crate::weights::affine::{RUN_COLUMNS, RUN_STEPS, header_lines};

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
pub(crate) use for_steps;

/// The products of the tokens with the panels' rows.
#[inline(always)]
pub fn products<S: Simd, C: Codes, const P: usize, const T: usize>(
    s: S,
    affine: Affine,
    panels: [&[Line]; P],
    tokens: [&[Run]; T],
) -> [[S::Floats; P]; T] {
    let affine = match C::FORM {
        Form::Plain | Form::ZeroPoint | Form::Trits | Form::Nvfp4 | Form::Lattice(_) => affine,
        Form::Nested(_) => Affine::nested(C::BITS),
        Form::Iq4Nl => Affine::IQ4_NL,
        Form::Iq4Xs => Affine::IQ4_XS,
        Form::Centred => Affine::centred(C::BITS),
        Form::Mxfp4 => Affine::MXFP4,
    };
    let is_nested = const { matches!(C::FORM, Form::Nested(_)) };
    let has_run_scales = const { has_run_scales(C::FORM) };
    let may_end_early = const { C::FORM.has_paired_scales() };
    let runs = tokens[0].len();
    let span_runs = affine.span() / RUN_COLUMNS;
    let header_lines = header_lines(affine);
    // Checked once, because with a single token the loop is short of time for more.
    let lines = runs.div_ceil(span_runs) * header_lines + runs * C::BITS;
    assert!((may_end_early || runs.is_multiple_of(span_runs)) && tokens.iter().all(|token| token.len() == runs));
    assert!(header_lines >= 1 && panels.iter().all(|panel| panel.len() == lines));
    let (mut sums, mut line, mut run) = ([[s.zero(); P]; T], 0, 0);
    while run < runs {
        // SAFETY: `run` starts a span, and the panels have a header for each span that the tokens start.
        let (headers, x) = unsafe { (parts(panels, line, header_lines), parts(tokens, run, 1)) };
        let stored = read_headers::<S, P, T>(s, affine, headers);
        if is_nested {
            prefetch_lines::<S, P, T>(s, headers, 1..header_lines);
        } else if !has_run_scales {
            add_biases(s, stored, x, &mut sums);
        }
        line += header_lines;
        for within in 0..span_runs {
            if may_end_early && run == runs {
                break;
            }
            // SAFETY: the run is in the same span, which is whole unless the row's end was just looked for.
            let (codes, x) = unsafe { (parts(panels, line, C::BITS), parts(tokens, run, 1)) };
            let mut terms = stored;
            if has_run_scales {
                for p in 0..P {
                    terms[p] = group_terms::<S, C>(s, stored[p], headers[p], within, 0);
                }
                // After the dot products, there would be too few registers for this.
                add_biases(s, terms, x, &mut sums);
                for at in 0..T * P {
                    sums[at / P][at % P] = s.pin::<T>(sums[at / P][at % P]);
                }
            }
            // A run has one group, or a part of one, or else two.
            macro_rules! add_group {
                ($half:expr, $steps:expr) => {{
                    let dots = dots::<S, C, P, T>(s, codes, x, $steps);
                    for p in 0..P {
                        let [mut scales, mut biases] = terms[p];
                        if is_nested {
                            [scales, biases] = group_terms::<S, C>(s, [scales, biases], headers[p], within, $half);
                            for t in 0..T {
                                sums[t][p] = s.mul_add(biases, s.splat(x[t][0].totals[$half]), sums[t][p]);
                            }
                        }
                        for t in 0..T {
                            let scales = scales * s.splat(x[t][0].step);
                            sums[t][p] = s.mul_add(s.to_floats(cast(dots[t][p])), scales, sums[t][p]);
                        }
                    }
                }};
            }
            if const { matches!(C::FORM, Form::Nested(factors) if factors.group() < RUN_COLUMNS) } {
                add_group!(0, 0..RUN_STEPS / 2);
                add_group!(1, RUN_STEPS / 2..RUN_STEPS);
            } else {
                add_group!(0, 0..RUN_STEPS);
            }
            (line, run) = (line + C::BITS, run + 1);
        }
    }
    sums
}

#[inline(always)]
fn add_biases<S: Simd, const P: usize, const T: usize>(
    s: S,
    terms: [[S::Floats; 2]; P],
    x: [&[Run]; T],
    sums: &mut [[S::Floats; P]; T],
) {
    for p in 0..P {
        for t in 0..T {
            sums[t][p] = s.mul_add(terms[p][1], s.splat(x[t][0].totals[0]), sums[t][p]);
        }
    }
}

/// The scales and the biases in one half of a span's `run`. `stored` is what [`read_headers`] gave. A symmetric format's scales serve
/// as its biases, since the input's [totals](Run::totals) have the rest.
#[inline(always)]
pub fn group_terms<S: Simd, C: Codes>(
    s: S,
    stored: [S::Floats; 2],
    header: &[Line],
    run: usize,
    half: u32,
) -> [S::Floats; 2] {
    match C::FORM {
        Form::Plain | Form::ZeroPoint | Form::Trits | Form::Iq4Nl | Form::Nvfp4 | Form::Lattice(_) => stored,
        Form::Nested(kind) => {
            let [of_scale, of_bias] = factors(s, kind, header, run, half);
            [stored[0] * of_scale, stored[1] * of_bias]
        }
        Form::Iq4Xs => [raised_bytes(s, cast(header[1]), run as u32) * (stored[0] * s.splat(LOWERING)); 2],
        Form::Centred => [cast(F16::decode(s, &header[0], run)); 2],
        Form::Mxfp4 => [cast(s.and(s.shift_left(cast(header[0]), 16 - 16 * run as u32), 0xffff_0000)); 2],
    }
}

/// What undoes the shift of [`raised_bytes`].
const LOWERING: f32 = 1.0 / 16_777_216.0;

/// Byte `index` of each lane, at the top of its word, where it has the word's sign.
#[inline(always)]
fn raised_bytes<S: Simd>(s: S, words: S::Words, index: u32) -> S::Floats {
    s.to_floats(s.and(s.shift_left(words, 24 - 8 * index), 0xff00_0000))
}

/// Those of the scales and of the biases in one half of a span's `run`.
#[inline(always)]
fn factors<S: Simd>(s: S, kind: Factors, header: &[Line], run: usize, half: u32) -> [S::Floats; 2] {
    let bytes = s.shift_right(cast(header[1 + run / 2]), run as u32 % 2 * 16);
    let (place, width) = match kind {
        Factors::Bytes => (0, 8),
        Factors::Nibbles => (8 * half, 4),
        Factors::Signed => return [raised_bytes(s, bytes, half) * s.splat(LOWERING); 2],
    };
    let mask = (1 << width) - 1;
    [
        s.to_floats(s.and(s.shift_right(bytes, place), mask)),
        s.to_floats(s.and(s.shift_right(bytes, place + width), mask)),
    ]
}

/// # Safety
/// Each of `slices` must have `len` elements from `start`.
#[inline(always)]
unsafe fn parts<E, const N: usize>(mut slices: [&[E]; N], start: usize, len: usize) -> [&[E]; N] {
    for slice in &mut slices {
        // SAFETY: the caller vouches for it.
        *slice = unsafe { slice.get_unchecked(start..start + len) };
    }
    slices
}

#[inline(always)]
fn prefetch_lines<S: Simd, const P: usize, const T: usize>(s: S, panels: [&[Line]; P], lines: Range<usize>) {
    for line in lines {
        prefetch_streams::<S, P, T>(s, std::array::from_fn(|p| &panels[p][line]));
    }
}

/// The scales and the biases that start each of `headers`. A record of several groups is left to [`group_terms`].
#[inline(always)]
pub fn read_headers<S: Simd, const P: usize, const T: usize>(
    s: S,
    affine: Affine,
    headers: [&[Line]; P],
) -> [[S::Floats; 2]; P] {
    let mut stored = [[s.zero(); 2]; P];
    prefetch_lines::<S, P, T>(s, headers, 0..1);
    macro_rules! read {
        ($lines:ident => $numbers:expr) => {
            for p in 0..P {
                let $lines = headers[p];
                stored[p] = cast($numbers);
            }
        };
    }
    match affine.scales {
        DType::F16 => read!(lines => [F16::decode(s, &lines[0], 0), F16::decode(s, &lines[0], 1)]),
        DType::BF16 => read!(lines => [Bf16::decode(s, &lines[0], 0), Bf16::decode(s, &lines[0], 1)]),
        DType::F32 if affine.form == Form::Trits => read!(lines => [cast(lines[0]), s.splat(-1.0) * cast(lines[0])]),
        DType::F32 | DType::I8 | DType::U32 => {
            prefetch_lines::<S, P, T>(s, headers, 1..2);
            read!(lines => [lines[0], lines[1]]);
        }
    }
    if affine.form == Form::ZeroPoint {
        for [scales, biases] in &mut stored {
            *biases = *biases * *scales;
        }
    }
    stored
}

/// The exact dot products over some of a run's steps.
#[inline(always)]
fn dots<S: Simd, C: Codes, const P: usize, const T: usize>(
    s: S,
    codes: [&[Line]; P],
    x: [&[Run]; T],
    steps: Range<usize>,
) -> [[Line; P]; T] {
    let mut sums = [[Line::ZERO; P]; T];
    let fits_one_pass = const { C::LEVEL_BITS <= if S::HAS_DOT_PRODUCT { S::CODE_BITS } else { 4 } };
    if const { T == 1 && C::BITS.is_power_of_two() } && fits_one_pass && steps.len() == RUN_STEPS {
        add_line_by_line::<S, C, P>(s, codes, &x[0][0], &mut sums[0]);
        return sums;
    }
    if steps.start == 0 {
        prefetch_lines::<S, P, T>(s, codes, 0..C::BITS);
    }
    if const { C::LEVEL_BITS <= S::CODE_BITS } {
        add_digit::<S, C, P, T>(s, codes, x, &steps, (0, C::LEVEL_BITS as u32), &mut sums);
        return sums;
    }
    // Whole bytes would overflow 16 bits, or be taken as signed, so each half of a byte takes a pass.
    add_digit::<S, C, P, T>(s, codes, x, &steps, (4, 4), &mut sums);
    for sums in sums.as_flattened_mut() {
        *sums = cast(s.shift_left(cast(*sums), 4));
    }
    add_digit::<S, C, P, T>(s, codes, x, &steps, (0, 4), &mut sums);
    sums
}

/// A whole run for one token, whose pace is that of memory. Reads come faster evenly than in a burst for each run.
#[inline(always)]
fn add_line_by_line<S: Simd, C: Codes, const P: usize>(s: S, codes: [&[Line]; P], x: &Run, sums: &mut [Line; P]) {
    let (mut partial, line_steps) = ([S::Words::zeroed(); P], RUN_STEPS / C::BITS);
    for p in 0..P {
        partial[p] = s.begin_dots(&sums[p]);
    }
    // If the compiler knew the count, it would unroll the loop and gather the reads.
    for line in 0..black_box(C::BITS).min(C::BITS) {
        prefetch_lines::<S, P, 1>(s, codes, line..line + 1);
        for p in 0..P {
            for step in 0..line_steps {
                let digits = digits::<S, C>(s, &codes[p][line..], step, (0, C::LEVEL_BITS as u32));
                partial[p] = s.dot(partial[p], digits, x.codes[line * line_steps + step]);
            }
        }
    }
    for p in 0..P {
        s.end_dots(partial[p], &mut sums[p]);
    }
}

/// Adds to `sums` the dot products with the `width` bits of each code from `place`.
#[inline(always)]
pub fn add_digit<S: Simd, C: Codes, const P: usize, const T: usize>(
    s: S,
    codes: [&[Line]; P],
    x: [&[Run]; T],
    steps: &Range<usize>,
    (place, width): (u32, u32),
    sums: &mut [[Line; P]; T],
) {
    if const { S::HAS_WOVEN_PRODUCT && T.is_multiple_of(2) } {
        for p in 0..P {
            let mut woven = woven::begin(s, sums, p);
            for_steps!(step => {
                if steps.contains(&step) {
                    let codes = [digits::<S, C>(s, codes[p], step, (place, width)), digits::<S, C>(s, codes[p], step + 1, (place, width))];
                    woven::add(s, &mut woven, codes, std::array::from_fn(|t| [x[t][0].codes[step], x[t][0].codes[step + 1]]));
                }
            }, 0 2 4 6);
            woven::end(s, woven, sums, p);
        }
        return;
    }
    let steps_at_once = if S::HAS_DOT_PRODUCT { steps.len() } else { steps.len().min(128 >> width) };
    let mut partial = [[S::Words::zeroed(); P]; T];
    for_steps!(step => {
        for p in 0..if steps.contains(&step) { P } else { 0 } {
            let digits = digits::<S, C>(s, codes[p], step, (place, width));
            for t in 0..T {
                let before = if step.is_multiple_of(steps_at_once) { s.begin_dots(&sums[t][p]) } else { partial[t][p] };
                partial[t][p] = s.settle::<T>(s.dot(before, digits, x[t][0].codes[step]));
                if (step + 1).is_multiple_of(steps_at_once) {
                    s.end_dots(partial[t][p], &mut sums[t][p]);
                    if steps_at_once < steps.len() {
                        sums[t][p] = cast(s.settle::<T>(cast(sums[t][p])));
                    }
                }
            }
        }
    });
}
