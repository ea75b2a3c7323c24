//! Small checkpoints to read.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;
use ternion_models::{Checkpoint, Result};
use ternion_plan::{DType, ExpertShape, Matrix, WeightSource, reference};

pub struct Tensor {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

pub fn raw(name: &str, dtype: &str, shape: &[usize], bytes: &[u8]) -> Tensor {
    Tensor { name: name.into(), dtype: dtype.into(), shape: shape.into(), bytes: bytes.into() }
}

pub fn floats(name: &str, dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    raw(name, &dtype.to_string().to_uppercase(), shape, &dtype.encode(values))
}

pub fn safetensors(tensors: &[Tensor]) -> Vec<u8> {
    let mut header = json!({});
    let mut data = Vec::new();
    for Tensor { name, dtype, shape, bytes } in tensors {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend(bytes);
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

pub struct Folder(TempDir);

impl Folder {
    /// A Llama checkpoint whose config.json has only `keys`.
    pub fn new(mut keys: Value, tensors: &[Tensor]) -> Self {
        keys.as_object_mut().unwrap().entry("model_type").or_insert("llama".into());
        let folder = Self(TempDir::new().unwrap());
        folder.json("config.json", keys).write("model.safetensors", safetensors(tensors)).write("tokenizer.json", "{}");
        folder
    }

    pub fn empty() -> Self {
        Self::new(json!({}), &[])
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(name), contents).unwrap();
        self
    }

    pub fn json(&self, name: &str, value: Value) -> &Self {
        self.write(name, value.to_string())
    }

    pub fn remove(&self, name: &str) -> &Self {
        fs::remove_file(self.path(name)).unwrap();
        self
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(self.root())
    }
}

/// Every weight, row after row.
pub fn values(matrix: &Matrix) -> Vec<f64> {
    reference::unpack(matrix).unwrap()
}

/// Asserts that reads of any length, from any offset, give what reading the whole does.
#[track_caller]
pub fn assert_slices_agree(matrix: &Matrix) {
    let whole = matrix.read().unwrap();
    for (offset, len) in (0..whole.len()).flat_map(|offset| [0, 1, 7, 8, 29, 300].map(|len| (offset, len))) {
        let mut slice = vec![0xff; len.min(whole.len() - offset)];
        matrix.data.read_at(offset as u64, &mut slice).unwrap();
        assert_eq!(slice, whole[offset..][..slice.len()]);
    }
}

/// Asserts that `result` is an error whose message has all of `parts`.
#[track_caller]
pub fn refused<T>(result: Result<T, impl Display>, parts: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {parts:?}") };
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
}

/// The gate, up and down stacks of so many experts, with this hidden size and inner width.
pub fn experts(
    source: &dyn WeightSource,
    block: &str,
    [count, hidden, inner]: [usize; 3],
) -> ternion_plan::Result<[Matrix; 3]> {
    let stacks = source.experts(block, ExpertShape { count, hidden, inner, gated: true, biased: false })?;
    Ok([stacks.gate.unwrap(), stacks.up, stacks.down].map(|stack| stack.matrix))
}
