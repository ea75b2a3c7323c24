//! Reads a matrix from its source into its panels, on all threads.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ternion_plan::{Matrix, Result};

use super::{CODE_MASK, Encoding, MatrixShape, affine, fp8};
use crate::disjoint::Disjoint;
use crate::pool::Pool;
use crate::simd::{LANES, Line, padded};

/// About how much of a source one task reads.
const SLICE_BYTES: usize = 128 << 10;

/// Fills `lines`, which start as zeros. Returns whether the matrix is ternary and has the spare code.
pub fn pack(pool: &mut Pool, matrix: &Matrix, shape: MatrixShape, lines: &mut [Line]) -> Result<bool> {
    let (cols, by_column) = (shape.cols, |lane, col| col * LANES + lane);
    let by_pair = |lane, col| (col / 2 * LANES + lane) * 2 + col % 2;
    let pack_panel: &PackPanel<'_> = match shape.encoding {
        _ if lines.is_empty() => return Ok(false),
        Encoding::F32 => &|rows, panel| pack_dense::<u32>(cols, rows, panel, by_column),
        // Pairs of columns move as words, unless the rows end in half of one.
        Encoding::Bf16 if cols.is_multiple_of(2) => &|rows, panel| pack_dense::<u32>(cols / 2, rows, panel, by_column),
        Encoding::Bf16 => &|rows, panel| pack_dense::<u16>(cols, rows, panel, by_pair),
        Encoding::F16 => &|rows, panel| pack_dense::<u16>(cols, rows, panel, by_column),
        Encoding::Affine(format) => &move |rows, panel| affine::pack_panel(format, cols, rows, panel),
        Encoding::Fp8(format) => &move |rows, panel| fp8::pack_panel(format, cols, rows, panel),
        Encoding::Ternary => return pack_ternary(pool, matrix, lines),
    };
    let lines = Disjoint::new(lines);
    let panel_lines = shape.panel_lines();
    for_slices(pool, matrix, matrix.rows, |expert, first_row, bytes| {
        let panels = bytes.chunks(matrix.layout.bytes(LANES, cols) as usize);
        for (panel, rows) in (expert * shape.panels() + first_row / LANES..).zip(panels) {
            // SAFETY: each panel lies in one slice.
            pack_panel(rows, unsafe { lines.part(panel * panel_lines, panel_lines) });
        }
    })?;
    Ok(false)
}

/// Takes the bytes of up to 16 rows, and their panel.
type PackPanel<'a> = dyn Fn(&[u8], &mut [Line]) + Sync + 'a;

/// Reads each expert's `rows` rows in slices of whole panels, and calls `pack` with a slice's expert, first row and
/// bytes.
fn for_slices(pool: &mut Pool, matrix: &Matrix, rows: usize, pack: impl Fn(usize, usize, &[u8]) + Sync) -> Result<()> {
    let row_bytes = matrix.layout.bytes(1, matrix.cols) as usize;
    let slice_rows = SLICE_BYTES.div_ceil(row_bytes).next_multiple_of(LANES);
    let slices = rows.div_ceil(slice_rows);
    let failure = OnceLock::new();
    pool.run_with_scratch(matrix.experts * slices, [slice_rows * row_bytes / 4], |task, [scratch]| {
        let expert = task / slices;
        let first = task % slices * slice_rows;
        let bytes = &mut cast_slice_mut(scratch)[..slice_rows.min(rows - first) * row_bytes];
        if failure.get().is_none() {
            match matrix.data.read_at((expert * rows + first) as u64 * row_bytes as u64, bytes) {
                Ok(()) => pack(expert, first, bytes),
                Err(error) => _ = failure.set(error),
            }
        }
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}

/// `place` gives the index in the panel of the element in a lane and a column.
fn pack_dense<T: Pod>(cols: usize, rows: &[u8], panel: &mut [Line], place: impl Fn(usize, usize) -> usize) {
    /// Few enough that their lines stay in the first-level cache while each lane is filled.
    const COLUMNS_AT_ONCE: usize = 128;
    let (rows, panel): (&[T], &mut [T]) = (cast_slice(rows), cast_slice_mut(panel));
    for start in (0..cols).step_by(COLUMNS_AT_ONCE) {
        for (lane, row) in rows.chunks(cols).enumerate() {
            for col in start..cols.min(start + COLUMNS_AT_ONCE) {
                panel[place(lane, col)] = row[col];
            }
        }
    }
}

/// Returns whether the matrix has the spare code.
fn pack_ternary(pool: &mut Pool, matrix: &Matrix, lines: &mut [Line]) -> Result<bool> {
    let quarter = matrix.rows.div_ceil(4);
    let panel_words = matrix.cols.div_ceil(16) * LANES;
    let (words, has_spare_code) = (Disjoint::new(cast_slice_mut::<_, u32>(lines)), AtomicBool::new(false));
    for_slices(pool, matrix, quarter, |_, first_row, bytes| {
        let mut both_bits = 0;
        for (source_row, bytes) in (first_row..).zip(bytes.chunks(matrix.cols)) {
            for (row, shift) in (source_row..matrix.rows).step_by(quarter).zip([0, 2, 4, 6]) {
                let first_word = row / LANES * panel_words + row % LANES;
                for (line, columns) in bytes.chunks(16).enumerate() {
                    let fours: [u32; 4] = bytemuck::cast(padded(columns, 0));
                    let word = (0..4).fold(0, |word, i| word | (fours[i] >> shift & CODE_MASK) << (2 * i));
                    both_bits |= word & word >> 1;
                    // SAFETY: the word belongs to `row`, which comes from one row of the source.
                    unsafe { words.part(first_word + line * LANES, 1)[0] = word };
                }
            }
        }
        has_spare_code.fetch_or(both_bits & 0x5555_5555 != 0, Relaxed);
    })?;
    Ok(has_spare_code.into_inner())
}
