//! Model files as tensors and metadata by name: safetensors, MLX's packings of them, and GGUF.
//!
//! This crate knows formats and no model family. A family says where its tensors are with a [`folder::TensorMap`] or a
//! [`gguf::TensorMap`], and then asks for each by name and shape.
//!
//! It is internal to Ternion, and its API may change in any release.

pub mod adapter;
mod codes;
mod digest;
mod error;
pub mod file;
pub mod folder;
mod fp4;
mod generation;
pub mod gguf;
pub mod json;
pub mod latent;
pub mod lazy;
mod numbers;
pub mod packing;
pub mod pipeline;
mod quantize;
pub mod rows;
pub mod shards;
mod tensor;
mod text_files;
mod tiktoken;
mod transpose;
pub mod write;

pub use digest::Sources;
pub use error::{Error, Result};
pub use generation::GenerationDefaults;
pub use quantize::{Bits, Quantizer, group_for};
pub use text_files::{TextFiles, TokenizerSource};
pub use transpose::transpose;

/// A model's weights, from files or drawn at random.
pub trait Weights: ternion_plan::WeightSource {
    /// Once a model has been recorded: warns of the tensors that it did not ask for, or refuses them.
    fn check_unused(&self) -> Result<()> {
        Ok(())
    }

    /// Whether there is a matrix for `module`, which a model may do without.
    fn has_module(&self, _module: &str) -> bool {
        true
    }

    /// A tensor of floats that has one of these `shapes`, and which of them. Each run of its last axis is a row.
    fn tensor(&self, name: &str, _shapes: &[&[usize]]) -> Result<(ternion_plan::Matrix, usize)> {
        Err(Error::file(name.as_ref(), "only files have such a tensor"))
    }

    /// Set if they are those of a GGUF file, whose names and order an adapter may follow.
    fn gguf_map(&self) -> Option<&gguf::TensorMap> {
        None
    }

    /// Promises that the weights will only be planned for, so that a ternary matrix's scale need not be read.
    fn outline(&mut self) {}
}
