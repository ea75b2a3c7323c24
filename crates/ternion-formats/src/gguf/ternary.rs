//! GGUF tensors that are ternary with one scale, as BitNet's products take them.

use std::sync::Arc;

use half::f16;
use ternion_plan::{Layout, Matrix, TernaryScale};

use super::blocks::{LARGEST, QuantBlock};
use super::split::Stored;
use super::types::Type;
use crate::{Result, lazy};

/// The one scale of an `I2_S` tensor.
pub fn stated_scale(tensor: &Stored) -> Result<f32> {
    let mut bytes = [0; 4];
    tensor.read(tensor.shape.iter().product::<usize>() as u64 / 4, &mut bytes)?;
    Ok(f32::from_le_bytes(bytes))
}

/// The scale that all blocks of a two-bit tensor share, if they do. A block of zeros may have a scale of zero instead.
pub fn shared_scale(tensor: &Stored) -> Result<Option<f32>> {
    const BLOCKS_AT_ONCE: usize = 4096;
    let block_bytes = tensor.dtype.block().1;
    let ends_with_scale = matches!(tensor.dtype, Type::TQ1_0 | Type::TQ2_0);
    if !ends_with_scale && !matches!(tensor.dtype, Type::Q2_0 | Type::Q2_0_G128) {
        return Ok(None);
    }
    let scale_at = if ends_with_scale { block_bytes - 2 } else { 0 };
    let (mut shared, mut bytes) = (None, vec![0; BLOCKS_AT_ONCE * block_bytes]);
    for offset in (0..tensor.len).step_by(bytes.len()) {
        bytes.truncate((tensor.len - offset).min(bytes.len() as u64) as usize);
        tensor.read(offset, &mut bytes)?;
        let scales = bytes.chunks(block_bytes).map(|block| f16::from_le_bytes([block[scale_at], block[scale_at + 1]]));
        if scales.filter(|&scale| scale != f16::ZERO).any(|scale| *shared.get_or_insert(scale) != scale) {
            return Ok(None);
        }
    }
    Ok(Some(shared.map_or(0.0, f32::from)))
}

/// The matrix whose rows are these of `tensor`.
pub fn matrix(tensor: Arc<Stored>, rows: Vec<usize>, cols: usize, scale: f32) -> Result<Matrix> {
    if !scale.is_finite() {
        return Err(tensor.error(format_args!("has the scale {scale}, which must be finite")));
    }
    let (count, quarter, (weights, block_bytes)) = (rows.len(), rows.len().div_ceil(4), tensor.dtype.block());
    let data = lazy::by_rows(cols, move |first, out| {
        let (mut block, mut bytes, mut codes) = (QuantBlock::EMPTY, Vec::new(), vec![0; cols + 2 * LARGEST]);
        out.fill(0);
        for (index, out) in (first as usize..).zip(out.chunks_mut(cols)) {
            for (&row, shift) in rows[index..].iter().step_by(quarter).zip([0, 2, 4, 6]) {
                // The blocks of `I2_S` run on across rows.
                let blocks = row * cols / weights..((row + 1) * cols).div_ceil(weights);
                bytes.resize(blocks.len() * block_bytes, 0);
                tensor.read((blocks.start * block_bytes) as u64, &mut bytes)?;
                for (bytes, codes) in bytes.chunks(block_bytes).zip(codes.chunks_mut(weights)) {
                    block.read(tensor.dtype, bytes);
                    let is_zeros = tensor.dtype != Type::I2_S && block.scale() == 0.0;
                    codes.copy_from_slice(if is_zeros { &[1; LARGEST][..weights] } else { &block.codes[..weights] });
                }
                out.iter_mut().zip(&codes[row * cols % weights..]).for_each(|(byte, code)| *byte |= code << shift);
            }
        }
        Ok(())
    });
    Ok(Matrix::new(count, cols, Layout::Ternary(TernaryScale { value: scale, inverted: false }), data))
}
