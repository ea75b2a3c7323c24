//! Matrices as the kernels read them: row after row, each padded with zero bits to a multiple of [`COLUMN_MULTIPLE`]
//! columns.
//!
//! Codes lie in planes of one, two, four or eight bits. In a plane of P bits, column 4q + b is in byte b of word
//! q * P / 8, at shift q * P % 8, so one shift and mask gives four columns as bytes. A ternary row is one such plane.
//!
//! An affine row is its codes, and then its [scalings](scaling). The codes of every 32 columns, a unit, are split into a
//! low plane of 1, 2, 4 or 8 bits and a high plane with the rest. Every four units have their low planes together, and
//! then their high ones. A lattice's words lie in the same places, as they are.
//!
//! An FP8 row is its codes, and then its scales.

use std::ops::Range;

use ternion_plan::{Affine, Form, Fp8, Lattice, Layout, Matrix, Result, Weight};

use crate::in_parallel;

/// One stage of the tensor-core product.
pub const COLUMN_MULTIPLE: usize = 128;
/// About how much of a matrix is held in host memory at once, by each thread.
pub(crate) const SLAB_BYTES: usize = 2 << 20;

/// The columns that a row of `cols` has once it is packed.
pub fn padded(cols: usize) -> usize {
    cols.next_multiple_of(COLUMN_MULTIPLE)
}

/// The bytes of a whole matrix, or stack of them.
pub fn bytes(weight: Weight) -> u64 {
    (weight.experts * weight.rows) as u64 * row_bytes(weight.layout, weight.cols) as u64
}

/// The bytes of a packed row, which are a multiple of 16.
pub fn row_bytes(layout: Layout, cols: usize) -> usize {
    match layout {
        Layout::Dense(dtype) => padded(cols) * dtype.size(),
        // The next row starts on a whole 16-byte chunk.
        Layout::Affine(affine) => (padded(cols) / COLUMN_MULTIPLE * stage_bytes(affine)).next_multiple_of(16),
        Layout::Ternary(_) => padded(cols) / 4,
        // A product reads a line of each row at a time, so rows start on one where that wastes little.
        Layout::Fp8(fp8) => (padded(cols) + 4 * fp8.scales(cols)).next_multiple_of(if cols >= 2048 { 128 } else { 32 }),
    }
}

/// The columns that share a scaling, and its bytes: a record, or a scale, a bias and any factors. A nested block repeats its
/// scale and bias beside every word of factors, so that a kernel needs one load. Three-bit codes would grow by a sixth that way,
/// and so have them beside every two.
pub fn scaling(affine: Affine) -> (usize, usize) {
    if let Some(words) = affine.record_words() {
        return (affine.span(), 4 * words);
    }
    match affine.factors() {
        None => (affine.group, 2 * affine.scales.size()),
        Some(_) if affine.bits == 3 => (128, 12),
        Some(_) => (64, 8),
    }
}

/// The codes and the scalings of [`COLUMN_MULTIPLE`] columns.
pub fn stage_bytes(affine: Affine) -> usize {
    let (cols, bytes) = scaling(affine);
    COLUMN_MULTIPLE * affine.bits / 8 + COLUMN_MULTIPLE / cols * bytes
}

/// The bytes of an affine row that come before its scales.
pub fn code_bytes(affine: Affine, cols: usize) -> usize {
    affine.row_parts(padded(cols))[0]
}

/// Packs `matrices` on all cores. Whole rows go to `take`, in no particular order, after their matrix's index and
/// their offset in it.
pub fn pack_all(matrices: &[Matrix], mut take: impl FnMut(usize, u64, &[u8]) -> Result<()>) -> Result<()> {
    let jobs = matrices.iter().enumerate().flat_map(|(index, matrix)| slabs(matrix).map(move |slab| (index, slab)));
    in_parallel(
        jobs.collect(),
        |(index, slab)| Ok((index, pack(&matrices[index], slab)?)),
        |(index, pieces)| pieces.iter().try_for_each(|(offset, bytes)| take(index, *offset, bytes)),
    )
}

/// Ranges of the rows that the matrix has at its source, which together cover it.
fn slabs(matrix: &Matrix) -> impl Iterator<Item = Range<usize>> {
    let source_row_bytes = matrix.layout.bytes(1, matrix.cols) as usize;
    let rows = matrix.experts * matrix.layout.bytes(matrix.rows, matrix.cols) as usize / source_row_bytes;
    let step = SLAB_BYTES.div_ceil(source_row_bytes);
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// Reads one slab, and gives its packed pieces with their offsets in the matrix.
fn pack(matrix: &Matrix, slab: Range<usize>) -> Result<Vec<(u64, Vec<u8>)>> {
    let source_row_bytes = matrix.layout.bytes(1, matrix.cols) as usize;
    let row_bytes = row_bytes(matrix.layout, matrix.cols);
    let mut source = vec![0; slab.len() * source_row_bytes];
    matrix.data.read_at(slab.start as u64 * source_row_bytes as u64, &mut source)?;
    let piece = |first_row: usize, pack_row: &dyn Fn(&[u8], &mut [u8])| {
        let mut packed = vec![0; slab.len().min((matrix.experts * matrix.rows).saturating_sub(first_row)) * row_bytes];
        source.chunks(source_row_bytes).zip(packed.chunks_mut(row_bytes)).for_each(|(from, to)| pack_row(from, to));
        (first_row as u64 * row_bytes as u64, packed)
    };
    Ok(match matrix.layout {
        Layout::Affine(affine) => vec![piece(slab.start, &|from, to| pack_affine(affine, matrix.cols, from, to))],
        Layout::Fp8(fp8) => vec![piece(slab.start, &|from, to| pack_fp8(fp8, matrix.cols, from, to))],
        Layout::Dense(_) => {
            vec![piece(slab.start, &|from, to| to[..from.len()].copy_from_slice(from))]
        }
        Layout::Ternary(_) => (0..4)
            .map(|quarter| {
                piece(quarter * matrix.rows.div_ceil(4) + slab.start, &|from, to| pack_codes(from, 2 * quarter, to))
            })
            .collect(),
    })
}

fn pack_fp8(fp8: Fp8, cols: usize, source: &[u8], packed: &mut [u8]) {
    let (codes, scales) = packed.split_at_mut(padded(cols));
    codes[..cols].copy_from_slice(&source[..cols]);
    fp8.runs(source, cols).zip(scales.as_chunks_mut().0).for_each(|((_, scale), place)| *place = scale.to_le_bytes());
}

fn pack_affine(affine: Affine, cols: usize, source: &[u8], packed: &mut [u8]) {
    let [codes, scales, biases, factors] = affine.split_row(source, cols);
    let (planes, scalings) = packed.split_at_mut(code_bytes(affine, cols));
    match affine.bits {
        _ if matches!(affine.form, Form::Lattice(_)) => place_words(codes, affine.bits, planes),
        1 => pack_planes::<1, 1>(codes, planes),
        2 => pack_planes::<2, 2>(codes, planes),
        3 => pack_planes::<3, 2>(codes, planes),
        4 => pack_planes::<4, 4>(codes, planes),
        5 => pack_planes::<5, 4>(codes, planes),
        6 => pack_planes::<6, 4>(codes, planes),
        _ => pack_planes::<8, 8>(codes, planes),
    }
    if affine.record_words().is_some() {
        return scalings[..factors.len()].copy_from_slice(factors);
    }
    let (size, (scaling_cols, scaling_bytes)) = (affine.scales.size(), scaling(affine));
    for (index, scaling) in scalings.chunks_mut(scaling_bytes).take(cols / scaling_cols).enumerate() {
        let (stored, (floats, rest)) = (index * scaling_cols / affine.span() * size, scaling.split_at_mut(2 * size));
        floats[..size].copy_from_slice(&scales[stored..][..size]);
        floats[size..].copy_from_slice(&biases[stored..][..size]);
        rest.copy_from_slice(&factors[index * rest.len()..][..rest.len()]);
    }
}

/// Where a unit's `word` lies among those of a row.
pub(crate) fn word_place(bits: usize, unit: usize, word: usize) -> usize {
    let low = 1 << bits.ilog2();
    unit / 4 * 4 * bits + if word < low { unit % 4 * low + word } else { 3 * low + unit % 4 * (bits - low) + word }
}

fn place_words(words: &[u8], bits: usize, planes: &mut [u8]) {
    for (unit, words) in words.as_chunks::<4>().0.chunks(bits).enumerate() {
        words.iter().enumerate().for_each(|(at, &word)| planes.as_chunks_mut().0[word_place(bits, unit, at)] = word);
    }
}

/// A lattice's points as the kernels look them up: a word for every four coordinates, each a byte that is 128 more than its value
/// with a plus.
pub fn lattice_words(lattice: Lattice) -> Vec<u32> {
    let byte = |rank: u8| lattice.values()[usize::from(rank)] as u8 ^ 0x80;
    lattice.ranks().as_chunks().0.iter().map(|quad| u32::from_le_bytes(quad.map(byte))).collect()
}

/// Splits a stream of codes of `BITS` bits into planes, of which the low one has `LOW`.
fn pack_planes<const BITS: usize, const LOW: usize>(codes: &[u8], planes: &mut [u8]) {
    // Eight codes take `BITS` bytes, and a unit is four times that.
    for (index, unit) in codes.as_chunks::<BITS>().0.as_chunks::<4>().0.iter().enumerate() {
        let mut words = [0u32; BITS];
        for (quad, octet) in (0..8).map(|quad| (quad, &unit[quad / 2])) {
            let stream =
                octet.iter().rev().fold(0, |stream, &byte| stream << 8 | u64::from(byte)) >> (quad % 2 * 4 * BITS);
            let bytes = u32::from_le_bytes(std::array::from_fn(|at| (stream >> (at * BITS) & ((1 << BITS) - 1)) as u8));
            for (start, bits) in [(0, LOW), (LOW, BITS - LOW)].into_iter().filter(|&(_, bits)| bits > 0) {
                words[start + quad * bits / 8] |=
                    (bytes >> start & (((1 << bits) - 1) * 0x0101_0101)) << (quad * bits % 8);
            }
        }
        for (at, word) in words.into_iter().enumerate() {
            planes.as_chunks_mut().0[word_place(BITS, index, at)] = word.to_le_bytes();
        }
    }
}

/// Gathers the codes at `shift` of each source byte into words.
fn pack_codes(source: &[u8], shift: usize, packed: &mut [u8]) {
    let word = |bytes: &[u8; 16]| {
        let quads = bytes.as_chunks().0.iter().map(|&quad| u32::from_le_bytes(quad) >> shift & 0x0303_0303);
        quads.rev().fold(0, |word, quad| word << 2 | quad).to_le_bytes()
    };
    let ((whole, rest), words) = (source.as_chunks(), packed.as_chunks_mut().0);
    whole.iter().zip(&mut *words).for_each(|(from, to)| *to = word(from));
    if !rest.is_empty() {
        words[whole.len()] = word(&std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ternion_plan::TernaryScale;

    use super::*;

    #[test]
    fn every_ternary_code_lands_where_the_kernels_read_it() {
        let rows = 4 * 700 - 1;
        let cols = 4099;
        let source: Vec<u8> = (0..700 * cols as u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8).collect();
        let layout = Layout::Ternary(TernaryScale { value: 1.0, inverted: false });
        let matrix = Matrix::new(rows, cols, layout, Arc::new(source.clone()));
        let stride = row_bytes(layout, cols);
        let mut packed = vec![0xff; rows * stride];
        assert!(slabs(&matrix).count() > 1);
        for (offset, bytes) in slabs(&matrix).flat_map(|slab| pack(&matrix, slab).unwrap()) {
            packed[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        for (row, col) in (0..rows).flat_map(|row| (0..padded(cols)).map(move |col| (row, col))) {
            let expected = if col < cols { source[row % 700 * cols + col] >> (2 * (row / 700)) & 3 } else { 0 };
            assert_eq!(
                packed[row * stride + col / 16 * 4 + col % 4] >> (col % 16 / 4 * 2) & 3,
                expected,
                "{row}, {col}"
            );
        }
    }
}
