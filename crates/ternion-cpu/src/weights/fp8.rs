//! FP8 weights in a panel: the lines of its codes, and then a line for each of a row's scales.
//!
//! Half `h` of a line has 16 bits for each row, with the line's columns `2 * h` and `2 * h + 1`. The first code's bits lie
//! where an `f16` has them, and the second's fill the gaps. As an `f16`, a code is 256 times too small, which the stored
//! scale makes up for.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use ternion_plan::Fp8;

use crate::simd::{LANES, Line};

/// The columns in a line.
pub const LINE_COLS: usize = 4;
/// Where an `f16` has a code's sign, and its other bits.
pub const SIGN: u16 = 0x8000;
pub const MAGNITUDE: u16 = 0x3f80;
/// How far left the second code's sign and other bits must move to get there.
pub const SECOND_SHIFTS: [u32; 2] = [1, 7];

fn place(lane: usize, col: usize) -> usize {
    col / 2 * LANES + lane
}

/// Takes the bytes of up to 16 rows.
pub fn pack_panel(format: Fp8, cols: usize, rows: &[u8], panel: &mut [Line]) {
    let (codes, scales) = panel.split_at_mut(cols.div_ceil(LINE_COLS));
    let pairs: &mut [u16] = cast_slice_mut(codes);
    for (lane, row) in rows.chunks(format.row_bytes(cols)).enumerate() {
        for (index, pair) in row[..cols].chunks(2).enumerate() {
            let [first, second] = [pair[0], pair.get(1).copied().unwrap_or(0)].map(u16::from);
            pairs[place(lane, 2 * index)] =
                (first & 0x80) << 8 | (first & 0x7f) << 7 | (second & 0x80) << 7 | second & 0x7f;
        }
        for (line, (_, scale)) in scales.iter_mut().zip(format.runs(row, cols)) {
            line.0[lane] = (256.0 * scale).to_bits();
        }
    }
}

/// Of the panel's `scales`, the line for a column.
#[inline(always)]
pub fn scales_at(scales: &[Line], col: usize) -> &Line {
    &scales[(col / Fp8::BLOCK).min(scales.len() - 1)]
}

/// Unpacks the first columns of the row in one lane.
pub fn unpack_row(cols: usize, panel: &[Line], lane: usize, out: &mut [f32]) {
    let (codes, scales) = panel.split_at(cols.div_ceil(LINE_COLS));
    for (col, out) in out.iter_mut().enumerate() {
        let pair = cast_slice::<_, u16>(codes)[place(lane, col)];
        let [sign, rest] = if col % 2 == 0 { [pair; 2] } else { SECOND_SHIFTS.map(|shift| pair << shift) };
        *out = f16::from_bits(sign & SIGN | rest & MAGNITUDE).to_f32() * f32::from_bits(scales_at(scales, col).0[lane]);
    }
}
