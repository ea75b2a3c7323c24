//! Where a panel of affine weights keeps its codes, scales and biases.
//!
//! The columns under each stored scale start with a *header*: the scales and the biases, packed as two columns of a
//! dense matrix, and then any factors, four bytes of a row to a line. A symmetric format has its record there
//! instead, a word to a line, except that two f16 scales are also packed as columns. A *run* of `bits` lines follows for every 32 of
//! the columns. A run is read in eight *steps*, each of which gives a row four consecutive codes, one in each byte of
//! its word.
//!
//! Codes never straddle bytes. Those of 3, 5 and 6 bits are cut into two *planes*, of 2 + 1, 4 + 1 and 4 + 2 bits,
//! and each plane has as many of the run's lines as it has bits. A lattice's words are not codes, and lie as they are.

use std::array::from_fn;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use ternion_plan::{Affine, DType, Form};

use super::Encoding;
use crate::simd::{LANES, Line};

pub const RUN_STEPS: usize = 8;
pub const RUN_COLUMNS: usize = 4 * RUN_STEPS;
/// Each serves two runs.
const FACTOR_LINES: usize = Affine::BLOCK / RUN_COLUMNS / 2;

/// Evaluates an expression with a constant bound to one of [`Affine::BITS`].
macro_rules! with_bits {
    ($bits:expr, $name:ident => $body:expr) => {
        $crate::weights::affine::with_bits!($bits, $name => $body, 1 2 3 4 5 6 8)
    };
    ($bits:expr, $name:ident => $body:expr, $($width:literal)+) => {
        match $bits {
            $($width => {
                const $name: usize = $width;
                $body
            })+
            _ => unreachable!("a shape's codes have a known width"),
        }
    };
}
pub(crate) use with_bits;

/// One plane's part of a step's codes.
#[derive(Clone, Copy)]
pub struct Field {
    /// Within the run.
    pub line: usize,
    /// The bit of each byte at which it is stored.
    pub shift: u32,
    /// Selects it in each byte of a word, once shifted down. Zero if there is no such plane.
    pub mask: u32,
    /// The bit of the code at which it belongs.
    pub place: u32,
}

/// The fields of a step, from the low plane.
#[inline(always)]
pub fn fields(bits: usize, step: usize) -> [Field; 2] {
    let low = 1 << bits.ilog2();
    let field = |place: usize, width: usize| Field {
        line: (place + step * width / 8).min(bits - 1),
        shift: (step * width % 8) as u32,
        mask: ((1 << width) - 1) * 0x0101_0101,
        place: place as u32 % 8,
    };
    [field(0, low), field(low, bits - low)]
}

#[inline(always)]
pub fn header_lines(affine: Affine) -> usize {
    affine.record_words().unwrap_or(affine.scales.size() / 2 + affine.factors().map_or(0, |_| FACTOR_LINES))
}

pub fn span_lines(affine: Affine) -> usize {
    header_lines(affine) + affine.span() / RUN_COLUMNS * affine.bits
}

/// The last span may lack a run.
pub fn panel_lines(affine: Affine, cols: usize) -> usize {
    cols.div_ceil(affine.span()) * header_lines(affine) + cols / RUN_COLUMNS * affine.bits
}

/// Packs up to 16 rows of a source.
pub fn pack_panel(affine: Affine, cols: usize, rows: &[u8], panel: &mut [Line]) {
    let size = if affine.record_words().is_some() { 0 } else { affine.scales.size() };
    let row_bytes = affine.row_bytes(cols);
    let mut parts = [[&rows[..0]; 4]; LANES];
    parts.iter_mut().zip(rows.chunks(row_bytes)).for_each(|(parts, row)| *parts = affine.split_row(row, cols));
    let parts = &parts[..rows.len() / row_bytes];
    for (span, lines) in panel.chunks_mut(span_lines(affine)).enumerate() {
        let (header, runs) = lines.split_at_mut(header_lines(affine));
        let (header, factor_lines) = header.split_at_mut(size / 2);
        let header: &mut [[u8; 2]] = cast_slice_mut(header);
        for (lane, [_, scales, biases, factors]) in parts.iter().enumerate() {
            let words = factors.as_chunks().0.iter().skip(span * factor_lines.len());
            for (line, &word) in factor_lines.iter_mut().zip(words) {
                if affine.form == Form::Centred {
                    let halves: &mut [[u8; 2]] = cast_slice_mut(&mut line.0);
                    [halves[lane], halves[LANES + lane]] = cast(word);
                } else {
                    line.0[lane] = u32::from_le_bytes(word);
                }
            }
            for (column, numbers) in [scales, biases].into_iter().enumerate().filter(|_| size > 0) {
                let halves = numbers[span * size..][..size].as_chunks().0;
                match affine.scales {
                    DType::F16 => header[column * LANES + lane] = halves[0],
                    DType::BF16 => header[lane * 2 + column] = halves[0],
                    DType::F32 | DType::I8 | DType::U32 => {
                        header[(column * LANES + lane) * 2..][..2].copy_from_slice(halves);
                    }
                }
            }
        }
        with_bits!(affine.bits, BITS => {
            for (index, run) in (span * affine.span() / RUN_COLUMNS..).zip(runs.as_chunks_mut().0) {
                let words = words_of_run::<BITS>(parts, index);
                *run = if matches!(affine.form, Form::Lattice(_)) { words } else { into_planes(words) };
            }
        });
    }
}

#[inline(always)]
fn words_of_run<const BITS: usize>(rows: &[[&[u8]; 4]], index: usize) -> [Line; BITS] {
    let mut streams = [Line::ZERO; BITS];
    for (lane, [codes, ..]) in rows.iter().enumerate() {
        for (stream, &word) in streams.iter_mut().zip(&codes.as_chunks().0[index * BITS..][..BITS]) {
            stream.0[lane] = u32::from_le_bytes(word);
        }
    }
    streams
}

fn into_planes<const BITS: usize>(streams: [Line; BITS]) -> [Line; BITS] {
    let mut run = [Line::ZERO; BITS];
    for step in 0..RUN_STEPS {
        let word = 4 * BITS * step / 32;
        let shift = 4 * BITS * step % 32;
        let mut codes = streams[word].0;
        let next = streams[(word + 1).min(BITS - 1)].0;
        for (codes, next) in codes.iter_mut().zip(next) {
            *codes = spread::<BITS>(*codes >> shift | next << 1 << (31 - shift));
        }
        for Field { line, shift, mask, place } in fields(BITS, step) {
            run[line].0.iter_mut().zip(codes).for_each(|(word, codes)| *word |= (codes >> place & mask) << shift);
        }
    }
    run
}

/// Gives each of the first four codes in a stream of bits a byte of its own.
#[inline(always)]
fn spread<const BITS: usize>(stream: u32) -> u32 {
    let pair = (1 << (2 * BITS)) - 1;
    let code = ((1 << BITS) - 1) * 0x0001_0001;
    let pairs = stream & pair | (stream >> (2 * BITS) & pair) << 16;
    pairs & code | (pairs >> BITS & code) << 8
}

/// Unpacks the row in one lane of a panel.
pub fn unpack_row(affine: Affine, panel: &[Line], lane: usize, out: &mut [f32]) {
    for (lines, out) in panel.chunks(span_lines(affine)).zip(out.chunks_mut(affine.span())) {
        let (header, runs) = lines.split_at(header_lines(affine));
        let bytes =
            |lines: &[Line]| from_fn::<_, 4, _>(|at| lines.get(at).map_or([0; 4], |it| it.0[lane].to_le_bytes()));
        if let Form::Lattice(lattice) = affine.form {
            for (place, (words, out)) in runs.chunks(affine.bits).zip(out.chunks_mut(RUN_COLUMNS)).enumerate() {
                out.copy_from_slice(&lattice.weights(bytes(words).as_flattened(), bytes(header).as_flattened(), place));
            }
            continue;
        }
        let mut numbers = [0.0; 2];
        if let Some(dense) = Encoding::dense(affine.scales).filter(|_| affine.record_words().is_none()) {
            dense.unpack_row(numbers.len(), header, lane, &mut numbers);
        }
        if affine.form == Form::ZeroPoint {
            numbers[1] *= numbers[0];
        }
        let mut record = bytes(header);
        if affine.form == Form::Centred {
            let halves: &[[u8; 2]] = cast_slice(header);
            record[0] = cast([halves[lane], halves[LANES + lane]]);
        }
        let factors = affine.factors().map(|factors| (factors, bytes(&header[1..])));
        for (index, out) in out.chunks_mut(4).enumerate() {
            let run = &runs[index / RUN_STEPS * affine.bits..];
            let step = index % RUN_STEPS;
            let factors = factors.map_or([1; 2], |(it, bytes)| it.of(bytes.as_flattened(), 4 * index / it.group()));
            let [scale, bias] = match affine.read_record(record.as_flattened(), 4 * index / affine.group) {
                Some([scale, zero]) => [scale, -zero * scale],
                None => [0, 1].map(|at| numbers[at] * f32::from(factors[at])),
            };
            let [low, high] =
                fields(affine.bits, step).map(|it| (run[it.line].0[lane] >> it.shift & it.mask) << it.place);
            for (out, code) in out.iter_mut().zip((low | high).to_le_bytes()) {
                *out = scale * f32::from(affine.level(code)) + bias;
            }
        }
    }
}
