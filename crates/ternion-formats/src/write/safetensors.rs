//! Safetensors files, written a few rows at a time.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use serde_json::{Map, Value, json};
use ternion_plan::{Affine, DType, Form, Layout, Matrix};

use super::draft::Draft;
use crate::{Error, Result, file};

const CHUNK_BYTES: usize = 4 << 20;

/// A matrix and the tensors that its rows are cut into. A vector is a matrix of one row.
pub struct Item {
    /// The contents.
    pub matrix: Matrix,
    /// In the order of their parts of a row.
    pub tensors: Vec<Tensor>,
}

/// An entry of the header.
pub struct Tensor {
    /// Its whole name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// From the outermost axis.
    pub shape: Vec<usize>,
}

impl Item {
    /// `None` if MLX has no such layout. `axes` are those before the columns.
    pub fn module(module: &str, axes: &[usize], matrix: Matrix) -> Option<Self> {
        let tensor = |suffix, dtype: DType, row_bytes: usize| {
            let shape = [axes, &[row_bytes / dtype.size()]].concat();
            Tensor { name: format!("{module}.{suffix}"), dtype, shape }
        };
        let tensors = if let Layout::Dense(dtype) = matrix.layout {
            vec![tensor("weight", dtype, matrix.cols * dtype.size())]
        } else if let Layout::Affine(affine @ Affine { form: Form::Plain, .. }) = matrix.layout {
            let ([codes, scales, biases, _], float) = (affine.row_parts(matrix.cols), affine.scales);
            vec![tensor("weight", DType::U32, codes), tensor("scales", float, scales), tensor("biases", float, biases)]
        } else {
            return None;
        };
        Some(Self { matrix, tensors })
    }

    /// The size of its tensors.
    pub fn bytes(&self) -> u64 {
        self.tensors.iter().map(Tensor::bytes).sum()
    }
}

impl Tensor {
    fn bytes(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product::<u64>() * self.dtype.size() as u64
    }
}

type Advance<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

/// Writes one file, or shards and their index.
pub fn write_weights(draft: &Draft, items: &[Item], shard_bytes: u64, advance: Advance) -> Result<()> {
    let shards = split(items, shard_bytes);
    if let [only] = shards[..] {
        return draft.create(file::WEIGHTS, |file, path| write_shard(file, path, only, advance));
    }
    let mut places = Map::new();
    for (number, shard) in (1..).zip(&shards) {
        let name = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        draft.create(&name, |file, path| write_shard(file, path, shard, advance))?;
        places.extend(shard.iter().flat_map(|item| &item.tensors).map(|tensor| (tensor.name.clone(), json!(name))));
    }
    let index = json!({"metadata": {"total_size": items.iter().map(Item::bytes).sum::<u64>()}, "weight_map": places});
    draft.add(file::WEIGHTS_INDEX, format!("{index:#}\n").as_bytes())
}

fn split(items: &[Item], shard_bytes: u64) -> Vec<&[Item]> {
    let mut shards = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    for (index, item) in items.iter().enumerate() {
        if index > start && bytes + item.bytes() > shard_bytes {
            shards.push(&items[start..index]);
            (start, bytes) = (index, 0);
        }
        bytes += item.bytes();
    }
    shards.push(&items[start..]);
    shards
}

fn write_shard(file: &mut File, path: &Path, items: &[Item], advance: Advance) -> Result<()> {
    let header = header(items);
    // The padding aligns the data.
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    let text = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
    file.write_all(&text).map_err(Error::io(path))?;

    let start = |tensor: &Tensor| text.len() as u64 + header[&tensor.name]["data_offsets"][0].as_u64().unwrap_or(0);
    for Item { matrix, tensors } in items {
        let rows = matrix.experts * matrix.rows;
        let row_bytes = matrix.layout.bytes(1, matrix.cols) as usize;
        let chunk_rows = CHUNK_BYTES.div_ceil(row_bytes);
        for first in (0..rows).step_by(chunk_rows) {
            let mut chunk = vec![0; chunk_rows.min(rows - first) * row_bytes];
            matrix.data.read_at(first as u64 * row_bytes as u64, &mut chunk)?;
            let mut skipped = 0;
            for tensor in tensors {
                let width = (tensor.bytes() / rows as u64) as usize;
                let parts: Vec<_> = chunk.chunks(row_bytes).map(|row| &row[skipped..][..width]).collect();
                write_at(file, start(tensor) + first as u64 * width as u64, &parts.concat())
                    .map_err(Error::io(path))?;
                skipped += width;
            }
            advance(chunk.len() as u64)?;
        }
    }
    Ok(())
}

/// Wider types come first, so that every tensor is aligned.
fn header(items: &[Item]) -> Value {
    let mut tensors: Vec<_> = items.iter().flat_map(|item| &item.tensors).collect();
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size()));
    let mut header = json!({"__metadata__": {"format": "mlx"}});
    let mut end = 0;
    for tensor in tensors {
        let dtype = tensor.dtype.to_string().to_uppercase();
        let offsets = [end, end + tensor.bytes()];
        header[&tensor.name] = json!({"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets});
        end = offsets[1];
    }
    header
}

fn write_at(file: &mut File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)
}
