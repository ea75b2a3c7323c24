//! A table that is stored in runs of its rows.

use safetensors::Dtype;
use ternion_plan::Matrix;

use super::{Folder, StackShape};
use crate::Result;

/// What MLX calls a shard of the table `module`.
pub fn shard_name(module: &str, index: usize) -> String {
    format!("{module}.shards.{index}")
}

impl Folder {
    pub(super) fn table_shards(&self, module: &str, rows: usize, cols: usize) -> Result<Vec<Matrix>> {
        if self.has_matrix(module) {
            return Ok(vec![self.matrix(module, StackShape::new(rows, cols))?]);
        }
        let is_mlx = self.has_matrix(&shard_name(module, 0));
        let (mut shards, mut left) = (Vec::new(), rows);
        while left > 0 {
            let index = shards.len();
            let own = if is_mlx { shard_name(module, index) } else { format!("{module}.shard_{index}") };
            let tensor = self.tensors.require(&format!("{own}.weight"))?;
            let stored_rows = tensor.shape.first().copied().filter(|stored| (1..=left).contains(stored));
            let problem = || {
                tensor.error(format_args!("has shape {:?}, but config.json leaves it 1 to {left} rows", tensor.shape))
            };
            let shape = StackShape::new(stored_rows.ok_or_else(problem)?, cols);
            // In FP8, all of them may have one scale.
            shards.push(if tensor.dtype == Dtype::F8_E4M3 && self.tensors.has(&format!("{module}.weight_scale")) {
                tensor.expect_shape(&shape.dimensions())?;
                self.fp8(&format!("{module}.weight"), tensor, shape)?
            } else {
                self.matrix(&own, shape)?
            });
            left -= shape.rows;
        }
        Ok(shards)
    }
}
