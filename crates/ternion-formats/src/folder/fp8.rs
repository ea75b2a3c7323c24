//! E4M3 matrices, and the scales that are stored beside them.

use std::sync::Arc;

use safetensors::Dtype;
use ternion_plan::{Fp8, Layout, Matrix};

use super::{Folder, StackShape};
use crate::packing::Scheme;
use crate::tensor::Tensor;
use crate::{Result, lazy};

/// What follows a matrix's name in that of its scales. Both multiply.
const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];
/// The ends of tensors that calibrate inputs and caches. Each token's own range serves better.
pub const CALIBRATIONS: [&str; 8] = [
    "input_scale",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
];

/// The scales of a stack, as a grid for each of its matrices.
struct Scales {
    tensor: Arc<Tensor>,
    /// The rows and the columns of weights under one scale.
    block: [usize; 2],
    /// Of one matrix.
    grid: [usize; 2],
}

impl Folder {
    /// `codes` is the tensor that was asked for as `name`, and has the right shape.
    pub(super) fn fp8(&self, name: &str, codes: &Arc<Tensor>, shape: StackShape) -> Result<Matrix> {
        let names = SCALE_SUFFIXES.map(|suffix| format!("{name}{suffix}"));
        let scales = self.tensors.require(names.iter().find(|name| self.tensors.has(name)).unwrap_or(&names[1]))?;
        let module = codes.name.strip_suffix(".weight").unwrap_or(&codes.name);
        // ModelOpt may say nothing in config.json, but calibrates the inputs that it rounds.
        let shown = || {
            let rounds_input = self.tensors.has(&format!("{}input_scale", name.trim_end_matches("weight")));
            Scheme { block: Scheme::USUAL_BLOCK, rounds_input }
        };
        let scheme = self.config.quantization.fp8.as_ref().and_then(|schemes| schemes.of(module)).unwrap_or_else(shown);
        let scales = Scales::new(scales, shape, scheme.block)?;
        let format = Fp8 { blocked: scales.grid[1] > 1, rounds_input: scheme.rounds_input };
        let (codes, StackShape { rows, cols, .. }) = (codes.clone(), shape);
        let row_bytes = format.row_bytes(cols);
        let data = lazy::by_rows(row_bytes, move |first, out| {
            let count = out.len() / row_bytes;
            let mut stored = vec![0; count * cols];
            codes.read(first * cols as u64, &mut stored)?;
            let grid_row = |row: usize| row / rows * scales.grid[0] + row % rows / scales.block[0];
            let start = grid_row(first as usize);
            let numbers = scales.read(start, grid_row(first as usize + count - 1) + 1 - start)?;
            for (index, (out, stored)) in out.chunks_mut(row_bytes).zip(stored.chunks(cols)).enumerate() {
                let of_row = &numbers[(grid_row(first as usize + index) - start) * scales.grid[1]..];
                out[..cols].copy_from_slice(stored);
                for (block, out) in out[cols..].as_chunks_mut().0.iter_mut().enumerate() {
                    *out = of_row[block * Fp8::BLOCK / scales.block[1]].to_le_bytes();
                }
            }
            Ok(())
        });
        Ok(shape.matrix(Layout::Fp8(format), data))
    }
}

impl Scales {
    fn new(tensor: &Arc<Tensor>, shape: StackShape, block: [usize; 2]) -> Result<Self> {
        if !is_exponents(tensor) {
            tensor.expect_float()?;
        }
        // Programs differ in the axes of length one that they keep.
        let squeezed = |axes: &[usize]| Vec::from_iter(axes.iter().copied().filter(|&length| length != 1));
        let StackShape { rows, cols, .. } = shape;
        let grid =
            |block: [usize; 2]| StackShape { rows: rows.div_ceil(block[0]), cols: cols.div_ceil(block[1]), ..shape };
        let blocks = [[rows, cols], [1, cols], block].map(|block| block.map(|length| length.max(1)));
        let Some(block) = blocks.into_iter().find(|&it| squeezed(&grid(it).dimensions()) == squeezed(&tensor.shape))
        else {
            return Err(tensor.error(format_args!(
                "has shape {:?}, but must have a scale for the matrix, for each of its {rows} rows, or for each block of \
                 {block:?}, which makes {:?}",
                tensor.shape,
                grid(block).dimensions()
            )));
        };
        Ok(Self { tensor: tensor.clone(), block, grid: [grid(block).rows, grid(block).cols] })
    }

    /// Some rows of the grids.
    fn read(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        let dtype = if is_exponents(&self.tensor) { None } else { Some(self.tensor.expect_float()?) };
        let row_bytes = self.grid[1] * dtype.map_or(1, |dtype| dtype.size());
        let mut bytes = vec![0; count * row_bytes];
        self.tensor.read((first * row_bytes) as u64, &mut bytes)?;
        Ok(match dtype {
            Some(dtype) => dtype.decode(&bytes).into_iter().map(|scale| scale as f32).collect(),
            None => bytes.into_iter().map(|exponent| (f32::from(exponent) - 127.0).exp2()).collect(),
        })
    }
}

fn is_exponents(scales: &Tensor) -> bool {
    matches!(scales.dtype, Dtype::U8 | Dtype::F8_E8M0)
}
