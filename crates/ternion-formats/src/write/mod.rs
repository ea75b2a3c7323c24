//! Writing a checkpoint: a folder that appears whole, and safetensors in MLX's layout.

mod draft;
mod safetensors;

use std::path::Path;

pub use self::draft::{Draft, expect_vacant};
pub use self::safetensors::{Item, Tensor, write_weights};
use crate::Error;

/// The refusal to convert a model that is one file.
pub fn refuse_gguf(model: &Path) -> Error {
    Error::file(model, "only a folder of safetensors can be converted; a GGUF file runs as it is")
}
