//! GGUF files to read.

use std::path::Path;

use serde_json::{Value, json};
use ternion_models::{Checkpoint, Result};

pub const F32: u32 = 0;
pub const Q4_0: u32 = 2;
pub const TQ2_0: u32 = 35;
pub const I2_S: u32 = 36;
pub const Q2_0: u32 = 42;

/// A model with a vocabulary and an embedding.
pub struct Gguf {
    keys: Value,
    /// Each has its name, type, shape from the outermost axis, and data.
    tensors: Vec<(String, u32, Vec<u64>, Vec<u8>)>,
}

impl Gguf {
    pub fn new(architecture: &str) -> Self {
        let keys = json!({
            "general.architecture": architecture,
            format!("{architecture}.attention.layer_norm_rms_epsilon"): 1e-5,
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": ["a", "b", "c"],
        });
        let sizes = [
            ("block_count", 1),
            ("context_length", 8),
            ("embedding_length", 8),
            ("attention.head_count", 2),
            ("feed_forward_length", 8),
        ];
        let file = Self { keys, tensors: Vec::new() }.tensor("token_embd.weight", F32, &[3, 8], &[0; 96]);
        sizes.iter().fold(file, |file, (key, size)| file.key(&format!("{architecture}.{key}"), json!(size)))
    }

    pub fn key(mut self, key: &str, value: Value) -> Self {
        self.keys[key] = value;
        self
    }

    pub fn tensor(mut self, name: &str, kind: u32, shape: &[u64], data: &[u8]) -> Self {
        self.tensors.push((name.into(), kind, shape.into(), data.into()));
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let keys = self.keys.as_object().unwrap();
        let mut header = [b"GGUF\x03\0\0\0".to_vec(), count(self.tensors.len()), count(keys.len())].concat();
        for (key, value) in keys {
            let (kind, bytes) = encode(value);
            header.extend([string(key), kind.to_le_bytes().into(), bytes].concat());
        }
        let mut data = Vec::new();
        for (name, kind, shape, bytes) in &self.tensors {
            header.extend([string(name), (shape.len() as u32).to_le_bytes().into()].concat());
            header.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()));
            data.resize(data.len().next_multiple_of(32), 0);
            header.extend([kind.to_le_bytes().into(), count(data.len())].concat());
            data.extend(bytes);
        }
        header.resize(header.len().next_multiple_of(32), 0);
        [header, data].concat()
    }

    pub fn save(&self, path: &Path) {
        std::fs::write(path, self.bytes()).unwrap();
    }

    pub fn open(&self) -> Result<Checkpoint> {
        open(&self.bytes())
    }
}

/// The name does not say what the file is. It stays open once it is gone.
pub fn open(bytes: &[u8]) -> Result<Checkpoint> {
    let file = tempfile::Builder::new().prefix("sha256 é").tempfile().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Checkpoint::open(file.path())
}

fn count(count: usize) -> Vec<u8> {
    (count as u64).to_le_bytes().into()
}

fn string(text: &str) -> Vec<u8> {
    [count(text.len()), text.into()].concat()
}

/// A value's type, and its bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::Number(number) => match number.as_u64() {
            Some(whole) => (4, (whole as u32).to_le_bytes().into()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
        Value::String(text) => (8, string(text)),
        Value::Array(list) => {
            let (kinds, elements): (Vec<_>, Vec<_>) = list.iter().map(encode).unzip();
            (9, [kinds[0].to_le_bytes().into(), count(list.len()), elements.concat()].concat())
        }
        Value::Null | Value::Object(_) => panic!("GGUF has no {value}"),
    }
}
