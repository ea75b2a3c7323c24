//! GGUF: a model's shape, tokenizer and weights in one file, or in a split of them.

mod blocks;
mod header;
mod lattices;
mod names;
mod reader;
mod rotations;
mod side;
mod split;
mod ternary;
mod text;
mod types;
mod weights;

use std::path::{Path, PathBuf};

pub use header::{Entry, Header};
pub(crate) use names::Part;
pub use names::{Fused, Names, TensorMap};
pub use rotations::describes_rotations;
pub use side::SideFile;
pub use split::Tensors;
pub(crate) use split::{Stored, read as read_parts};
pub(crate) use text::describe_byte_level;
pub use text::{Conventions, Repair};
pub(crate) use weights::expect_float;
pub use weights::floats;

use crate::json::Object;
use crate::{GenerationDefaults, Result, Sources, TextFiles, Weights};

/// A model's file, or all parts of its split, with the headers read.
pub struct Gguf {
    /// That of the first part.
    pub metadata: Object,
    /// Those of all parts.
    pub tensors: Tensors,
    path: PathBuf,
    parts: Vec<PathBuf>,
}

impl Gguf {
    /// `path` may be any part. A file that only goes with a model is refused.
    pub fn open(path: &Path) -> Result<Self> {
        let file = Self::open_any(path)?;
        file.side().map_or(Ok(file), |side| side.refuse(path))
    }

    /// Likewise, whatever it holds.
    pub fn open_any(path: &Path) -> Result<Self> {
        let (metadata, tensors, parts) = split::read(path)?;
        Ok(Self { metadata, tensors, path: path.into(), parts })
    }

    /// What it holds, if that only goes with a model.
    pub fn side(&self) -> Option<SideFile> {
        SideFile::of(&self.metadata, self.tensors.keys().map(String::as_str))
    }

    /// The tokenizer, the chat template and the defaults for sampling.
    pub fn text(&self, repair: Option<Repair>) -> Result<(TextFiles, GenerationDefaults)> {
        text::read(&self.metadata, repair)
    }

    /// The files that it is read from.
    pub fn sources(&self) -> Sources {
        Sources { texts: Vec::new(), weights: self.parts.clone() }
    }

    /// The tensors, under the names that a model asks for.
    pub fn into_weights(self, map: TensorMap) -> Result<Box<dyn Weights + Send>> {
        let rotations = rotations::Rotations::read(&self.metadata)?;
        Ok(Box::new(weights::Mapped {
            path: self.path,
            map,
            tensors: self.tensors,
            rotations,
            used: Default::default(),
        }))
    }
}
