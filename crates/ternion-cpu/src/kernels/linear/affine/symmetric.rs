//! Decodes NVFP4 and the lattices. A code is its value plus that format's largest, which seven bits hold.

use std::sync::LazyLock;

use bytemuck::{cast, cast_slice_mut};
use half::f16;
use ternion_plan::{Affine, Form, Lattice, Table};

use super::block::{Decode, Decoded};
use super::codes::{Codes, digits};
use super::tile::for_steps;
use crate::simd::{LANES, Line, Simd, prefetch_stream, vectorized};

const LOW_BITS: u32 = 0x0101_0101;

/// For [`Simd::look_up_shorts`]. A point has a nibble for each byte of a step, in the order 0, 2, 1, 3. That has one rank, or if the
/// point takes two steps, one in each half.
static POINTS: LazyLock<[Vec<Line>; Lattice::ALL.len()]> = LazyLock::new(|| {
    Lattice::ALL.map(|lattice| {
        let points = lattice.ranks().chunks(lattice.width());
        let mut lines = vec![Line::ZERO; points.len() / (2 * LANES) + 1];
        for (entry, ranks) in cast_slice_mut::<_, u16>(&mut lines).iter_mut().zip(points) {
            *entry = ranks
                .iter()
                .enumerate()
                .map(|(at, &rank)| u16::from(rank) << ([0, 8, 4, 12][at % 4] + at / 4 * 2))
                .sum();
        }
        lines
    })
});

struct Fp4;

impl Codes for Fp4 {
    const BITS: usize = 4;
    const FORM: Form = Form::Nvfp4;
}

pub fn is_decoded_in_blocks(affine: Affine) -> bool {
    matches!(affine.form, Form::Nvfp4 | Form::Lattice(_))
}

/// `None` if the format is decoded in registers.
pub fn decoder<S: Simd>(affine: Affine) -> Option<Decode<S>> {
    let lattices: [Decode<S>; Lattice::ALL.len()] = [
        decode_lattice::<S, 0>,
        decode_lattice::<S, 1>,
        decode_lattice::<S, 2>,
        decode_lattice::<S, 3>,
        decode_lattice::<S, 4>,
        decode_lattice::<S, 5>,
        decode_lattice::<S, 6>,
    ];
    let decode = if let Form::Lattice(lattice) = affine.form { lattices[lattice as usize] } else { decode_nvfp4::<S> };
    is_decoded_in_blocks(affine).then_some(decode)
}

/// The f16 in the low half of each lane.
#[inline(always)]
fn low_halves<S: Simd>(s: S, words: S::Words) -> S::Floats {
    let (words, mut halves): ([u32; LANES], _) = (cast(words), [f16::ZERO; LANES]);
    for lane in 0..LANES {
        halves[lane] = f16::from_bits(words[lane] as u16);
    }
    s.widen_f16(&halves)
}

#[inline(always)]
fn set_scales<S: Simd>(s: S, decoded: &mut Decoded, group: usize, scales: S::Floats, zero: u8) {
    (decoded.scales[group], decoded.biases[group]) = (cast(scales), cast(scales * s.splat(-f32::from(zero))));
}

fn decode_nvfp4<S: Simd>(s: S, _: Affine, lines: &[Line], decoded: &mut Decoded) {
    vectorized!(s, {
        for (span, lines) in lines.as_chunks::<10>().0.iter().enumerate() {
            lines.iter().for_each(prefetch_stream);
            for group in 0..4 {
                // In the places of an f16's bits, an E4M3 number is 256 times too small.
                let bits = s.shift_left(s.and(s.shift_right(cast(lines[1]), 8 * group as u32), 255), 7);
                let scales = low_halves(s, bits) * s.splat(256.0) * cast(lines[0]);
                set_scales(s, decoded, 4 * span + group, scales, Table::Fp4.zero());
            }
            for run in 0..2 {
                for_steps!(step => {
                    decoded.codes[2 * span + run][step] = cast(digits::<S, Fp4>(s, &lines[2 + 4 * run..], step, (0, 5)));
                });
            }
        }
    })
}

/// Each value plus the largest, and that largest.
const fn raised_values(lattice: Lattice) -> ([u8; 16], u8) {
    let values = lattice.values();
    let largest = values[if lattice.width() == 4 { 7 } else { 2 }];
    let (mut raised, mut at) = ([0; 16], 0);
    while at < 16 {
        raised[at] = (values[at] + largest) as u8;
        at += 1;
    }
    (raised, largest as u8)
}

fn decode_lattice<S: Simd, const KIND: usize>(s: S, _: Affine, lines: &[Line], decoded: &mut Decoded) {
    let points = &POINTS[KIND];
    vectorized!(s, {
        let (lattice, (raised, zero)) = const { (Lattice::ALL[KIND], raised_values(Lattice::ALL[KIND])) };
        let (words, record_words, groups) =
            (lattice.words(), lattice.record_words(), Affine::lattice(lattice).unit_groups());
        let points = &points[..=(256 << lattice.high_bits()) / (2 * LANES)];
        for (span, lines) in lines.chunks_exact(record_words + 4 * words).enumerate() {
            let (record, runs) = lines.split_at(record_words);
            record.iter().for_each(prefetch_stream);
            let scales = low_halves(s, cast(record[0])) * s.splat(lattice.step());
            for (place, lines) in (0..4).zip(runs.chunks_exact(words)) {
                let run = 4 * span + place as usize;
                lines.iter().for_each(prefetch_stream);
                let mut extras = s.and(s.shift_right(cast(record[0]), 16 + 4 * place), 15);
                for (word, &line) in (1..).zip(&record[1..]) {
                    extras = s.or(extras, s.shift_left(s.and(s.shift_right(cast(line), 8 * place), 255), 8 * word - 4));
                }
                for group in 0..groups {
                    let factors = s.to_floats(s.and(s.shift_right(extras, lattice.factor_place(group) as u32), 15));
                    let factors = s.mul_add(factors, s.splat(2.0), s.splat(1.0));
                    set_scales(s, decoded, run * groups + group, scales * factors, zero);
                }
                let signs = if lattice.has_signs() {
                    cast(lines[words - 1])
                } else {
                    let of_points = s.and(s.shift_right(extras, lattice.signs_place() as u32), 15);
                    let doubled = s.or(of_points, s.shift_left(of_points, 8));
                    s.or(doubled, s.shift_left(doubled, 16))
                };
                let mut ranks = [
                    ranks_of(s, lattice, points, (lines, extras), 0),
                    ranks_of(s, lattice, points, (lines, extras), 1),
                ];
                for_steps!(step => {
                    let point = step * 4 / lattice.width();
                    if (point, step) == (4, 4) {
                        ranks = [ranks_of(s, lattice, points, (lines, extras), 4), ranks_of(s, lattice, points, (lines, extras), 5)];
                    }
                    let (within, mask) = if lattice.width() == 4 { (0, 7) } else { (step % 2 * 2, 3) };
                    let ranks = s.and(s.shift_right(ranks[point % 2], (point / 2 % 2 * 4 + within) as u32), mask * LOW_BITS);
                    let minus = moved(s, signs, if lattice.has_signs() { step } else { point }, 3);
                    decoded.codes[run][step] = cast(s.look_up_bytes(raised, s.or(ranks, s.and(minus, 8 * LOW_BITS))));
                });
            }
        }
    })
}

/// Shifts bit `from` of each lane to `to`.
#[inline(always)]
fn moved<S: Simd>(s: S, x: S::Words, from: usize, to: usize) -> S::Words {
    if from > to { s.shift_right(x, (from - to) as u32) } else { s.shift_left(x, (to - from) as u32) }
}

/// The nibbles of a run's `point` in the low halves of the bytes, and those of the point after next in the high halves.
#[inline(always)]
fn ranks_of<S: Simd>(
    s: S,
    lattice: Lattice,
    points: &[Line],
    (lines, extras): (&[Line], S::Words),
    point: usize,
) -> S::Words {
    let (bits, mut indices) =
        (lattice.high_bits(), s.and(s.shift_right(cast(lines[point / 4]), point as u32 % 2 * 8), 0x00ff_00ff));
    for (point, place) in [(point, 8), (point + 2, 24)] {
        indices = s.or(indices, s.and(moved(s, extras, 4 + point * bits, place), ((1 << bits) - 1) << place));
    }
    let both = s.look_up_shorts(points, indices);
    let swapped = s.or(s.and(s.shift_right(both, 12), 0x0000_f0f0), s.and(s.shift_left(both, 12), 0x0f0f_0000));
    s.or(s.and(both, 0xf0f0_0f0f), swapped)
}
