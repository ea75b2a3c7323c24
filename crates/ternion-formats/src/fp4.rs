//! The scales of four-bit floats: MXFP4's byte of exponent, and NVFP4's records.

use half::bf16;
use ternion_plan::{Affine, Matrix, Table};

use crate::lazy;

/// The bytes of the scale and the bias that give `2^(exponent - 127)` times an E2M1 float. The table has them doubled.
pub fn terms(exponent: u8) -> [[u8; 2]; 2] {
    // The two smallest are subnormal.
    let scale = bf16::from_bits(if exponent < 2 { 0x20 << exponent } else { u16::from(exponent - 1) << 7 });
    [scale, bf16::from_f32(-scale.to_f32() * f32::from(Table::Fp4.zero()))].map(bf16::to_le_bytes)
}

/// The record for `scale` times each factor times an E2M1 float.
pub fn record(scale: f32, factors: [u8; 4]) -> [u8; 8] {
    (u64::from((scale / 2.0).to_bits()) | u64::from(u32::from_le_bytes(factors)) << 32).to_le_bytes()
}

/// `stack` of NVFP4, with one of `scales` in the records of each of its matrices.
pub fn with_scales(stack: Matrix, scales: Vec<f32>) -> Matrix {
    let (source, Matrix { rows, cols, .. }) = (stack.data.clone(), stack.clone());
    let row_bytes = Affine::NVFP4.row_bytes(cols);
    let data = lazy::by_rows(row_bytes, move |first, out| {
        source.read_at(first * row_bytes as u64, out)?;
        for (index, row) in (first as usize..).zip(out.chunks_mut(row_bytes)) {
            let [.., records] = Affine::NVFP4.split_row_mut(row, cols);
            let scale = record(scales[index / rows], [0; 4]);
            records.chunks_mut(scale.len()).for_each(|record| record[..4].copy_from_slice(&scale[..4]));
        }
        Ok(())
    });
    Matrix { data, ..stack }
}
