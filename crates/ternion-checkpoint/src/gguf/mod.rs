//! GGUF: a model's shape, tokenizer and weights in one file, or in a split of them.

mod header;
mod reader;
mod text;
mod types;

use std::path::Path;

pub use header::Header;

use crate::{Checkpoint, Error, Result, file};

pub fn open(path: &Path) -> Result<Checkpoint> {
    let (file, len) = file::open(path)?;
    Header::read(path, file, len)?;
    Err(Error::file(path, "GGUF files are not supported yet; give a folder with config.json and safetensors weights"))
}
