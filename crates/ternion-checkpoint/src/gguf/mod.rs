//! GGUF: a model's shape, tokenizer and weights in one file, or in a split of them.

mod blocks;
mod config;
mod family;
mod header;
mod names;
mod reader;
mod side;
mod split;
mod ternary;
mod text;
mod types;
mod weights;

use std::path::Path;

use family::Family;
pub use header::Header;
pub use side::SideFile;
use weights::Gguf;

use crate::digest::Sources;
use crate::{Checkpoint, Result};

pub fn open(path: &Path) -> Result<Checkpoint> {
    let (metadata, tensors, parts) = split::read(path)?;
    if let Some(side) = SideFile::of(&metadata, tensors.keys().map(String::as_str)) {
        return side.refuse(path);
    }
    let family = Family::of(&metadata)?;
    let config = config::read(path, &metadata, family, &tensors)?;
    let (text, generation) = text::read(&metadata)?;
    let weights = Gguf { path: path.into(), family, config: config.clone(), tensors, used: Default::default() };
    let sources = Sources { texts: Vec::new(), weights: parts };
    Ok(Checkpoint { config, generation, text, weights: Box::new(weights), sources })
}

/// Refuses a model whose first header shows that it cannot run.
pub fn check(header: &Header) -> Result<()> {
    match SideFile::of_part(header) {
        Some(side) => side.refuse(header.metadata.path()),
        None => Family::of(&header.metadata).map(drop),
    }
}
