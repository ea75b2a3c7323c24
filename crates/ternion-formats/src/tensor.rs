//! A tensor in a safetensors or GGUF file, read by position.
//!
//! The file is not mapped: mapped pages would count as a second copy of the weights, and a file truncated while in
//! use would raise a signal instead of an error.

use std::fmt::Display;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use safetensors::Dtype;
use ternion_plan::{ByteSource, DType, Layout, Matrix};

use crate::{Error, Result, file};

/// An open file of tensors.
pub struct Shard {
    pub path: PathBuf,
    pub file: File,
}

/// A named range of a file, with its type and shape.
pub struct Tensor<Type = Dtype> {
    pub name: String,
    pub dtype: Type,
    /// From the outermost axis.
    pub shape: Vec<usize>,
    pub shard: Arc<Shard>,
    pub start: u64,
    pub len: u64,
}

impl Tensor {
    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        if self.shape != shape {
            return Err(self.error(format_args!("has shape {:?}, but config.json implies {shape:?}", self.shape)));
        }
        Ok(())
    }

    pub fn expect_float(&self) -> Result<DType> {
        let floats = [(Dtype::F32, DType::F32), (Dtype::F16, DType::F16), (Dtype::BF16, DType::BF16)];
        let dtype = floats.into_iter().find_map(|(stored, dtype)| (stored == self.dtype).then_some(dtype));
        dtype.ok_or_else(|| self.error(format_args!("is {}, but must be F32, F16 or BF16", self.dtype)))
    }

    /// Every element of a small tensor.
    pub fn read_floats(&self) -> Result<Vec<f32>> {
        self.read_as(self.expect_float()?)
    }

    /// Whether `other` has the same type, shape and bytes.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        const CHUNK: usize = 1 << 20;
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        let (mut ours, mut theirs) = (vec![0; CHUNK], vec![0; CHUNK]);
        for offset in (0..self.len).step_by(CHUNK) {
            let len = (self.len - offset).min(CHUNK as u64) as usize;
            self.read(offset, &mut ours[..len])?;
            other.read(offset, &mut theirs[..len])?;
            if ours[..len] != theirs[..len] {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl<Type> Tensor<Type> {
    /// `problem` continues a sentence that starts with the tensor's name.
    pub fn error(&self, problem: impl Display) -> Error {
        Error::file(&self.shard.path, format_args!("tensor `{}` {problem}", self.name))
    }

    /// Every element of a small tensor, which is of `dtype`.
    pub fn read_as(&self, dtype: DType) -> Result<Vec<f32>> {
        let mut bytes = vec![0; self.len as usize];
        self.read(0, &mut bytes)?;
        Ok(dtype.decode(&bytes).into_iter().map(|element| element as f32).collect())
    }

    /// Every element of a small tensor of 64-bit integers.
    pub fn read_longs(&self) -> Result<Vec<i64>> {
        let mut bytes = vec![0; self.len as usize];
        self.read(0, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        if offset.saturating_add(out.len() as u64) > self.len {
            return Err(self.error(format_args!("has {} bytes, and was read past its end", self.len)));
        }
        file::read_exact_at(&self.shard.file, self.start + offset, out)
            .map_err(|error| self.error(format_args!("cannot be read: {error}; did the file change while loading?")))
    }
}

impl<Type: Send + Sync + 'static> Tensor<Type> {
    /// With a row for each run of its last axis. It has floats of `dtype`.
    pub fn in_rows(self: &Arc<Self>, dtype: DType) -> Matrix {
        let (&cols, rows) = self.shape.split_last().unwrap_or((&1, &[]));
        Matrix::new(rows.iter().product(), cols, Layout::Dense(dtype), self.clone())
    }
}

impl<Type: Send + Sync> ByteSource for Tensor<Type> {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> ternion_plan::Result<()> {
        Ok(self.read(offset, out)?)
    }
}
