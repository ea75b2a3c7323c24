//! The tensors of one safetensors file, read by position.
//!
//! The file is not mapped: mapped pages would count as a second copy of the weights, and a file truncated while in
//! use would raise a signal instead of an error.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use ternion_plan::{ByteSource, DType};

use crate::{Error, Result, file};

/// The header's length comes first, as a little-endian u64.
const LENGTH_BYTES: u64 = 8;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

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

/// Reads the header of a safetensors file, and checks it against the file's length.
pub fn read_header(path: &Path) -> Result<HashMap<String, Arc<Tensor>>> {
    let (file, file_len) = file::open(path)?;
    let truncated = |needed: u64| {
        let problem = format!("the file is truncated: it has {file_len} bytes but needs {needed}; download it again");
        Error::file(path, problem)
    };
    if file_len < LENGTH_BYTES {
        return Err(truncated(LENGTH_BYTES));
    }
    let mut length = [0; LENGTH_BYTES as usize];
    read_exact_at(&file, 0, &mut length).map_err(Error::io(path))?;
    let header_len = u64::from_le_bytes(length);
    if header_len > MAX_HEADER_BYTES {
        return Err(Error::file(path, "this is not a safetensors file"));
    }
    let data_start = LENGTH_BYTES + header_len;
    if file_len < data_start {
        return Err(truncated(data_start));
    }
    let mut header = vec![0; header_len as usize];
    read_exact_at(&file, LENGTH_BYTES, &mut header).map_err(Error::io(path))?;
    // Parsing also checks that the tensors tile the data, and that each one's size fits its shape.
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| Error::file(path, format_args!("the safetensors header is malformed: {error}")))?;

    let needed = data_start.saturating_add(metadata.data_len() as u64);
    if file_len < needed {
        return Err(truncated(needed));
    }
    if file_len > needed {
        let problem =
            format_args!("the file has {file_len} bytes but its header describes {needed}; download it again");
        return Err(Error::file(path, problem));
    }

    let shard = Arc::new(Shard { path: path.into(), file });
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let tensor = Tensor {
            name: name.clone(),
            dtype: info.dtype,
            shape: info.shape.clone(),
            shard: shard.clone(),
            start: data_start + start as u64,
            len: (end - start) as u64,
        };
        (name, Arc::new(tensor))
    });
    Ok(tensors.collect())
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

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        if offset.saturating_add(out.len() as u64) > self.len {
            return Err(self.error(format_args!("has {} bytes, and was read past its end", self.len)));
        }
        read_exact_at(&self.shard.file, self.start + offset, out)
            .map_err(|error| self.error(format_args!("cannot be read: {error}; did the file change while loading?")))
    }
}

impl<Type: Send + Sync> ByteSource for Tensor<Type> {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> ternion_plan::Result<()> {
        Ok(self.read(offset, out)?)
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut filled = 0;
    while filled < out.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[filled..], offset + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => filled += read,
        }
    }
    Ok(())
}
