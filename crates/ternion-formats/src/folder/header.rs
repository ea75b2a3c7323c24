//! The header of one safetensors file: where each tensor lies.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::Metadata;

use crate::tensor::{Shard, Tensor};
use crate::{Error, Result, file};

/// The header's length comes first, as a little-endian u64.
const LENGTH_BYTES: u64 = 8;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Reads the header of a safetensors file, and checks it against the file's length.
pub fn read_header(path: &Path) -> Result<HashMap<String, Arc<Tensor>>> {
    let (file, file_len) = file::open(path)?;
    let truncated = |needed: u64| {
        let problem = format!("the file is truncated: it has {file_len} bytes but needs {needed}; download it again");
        Error::damaged(path, problem)
    };
    if file_len < LENGTH_BYTES {
        return Err(truncated(LENGTH_BYTES));
    }
    let mut length = [0; LENGTH_BYTES as usize];
    file::read_exact_at(&file, 0, &mut length).map_err(Error::io(path))?;
    let header_len = u64::from_le_bytes(length);
    if header_len > MAX_HEADER_BYTES {
        return Err(Error::damaged(path, "this is not a safetensors file"));
    }
    let data_start = LENGTH_BYTES + header_len;
    if file_len < data_start {
        return Err(truncated(data_start));
    }
    let mut header = vec![0; header_len as usize];
    file::read_exact_at(&file, LENGTH_BYTES, &mut header).map_err(Error::io(path))?;
    // Parsing also checks that the tensors tile the data, and that each one's size fits its shape.
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| Error::damaged(path, format_args!("the safetensors header is malformed: {error}")))?;

    let needed = data_start.saturating_add(metadata.data_len() as u64);
    if file_len < needed {
        return Err(truncated(needed));
    }
    if file_len > needed {
        let problem =
            format_args!("the file has {file_len} bytes but its header describes {needed}; download it again");
        return Err(Error::damaged(path, problem));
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
