//! Model files in, named weights and one configuration type out.
//!
//! [`locate`] turns a path or a hub name into a path, and [`Checkpoint::open`] reads it. Keys, defaults and tensor
//! names mean what they mean to transformers.
//!
//! This crate is internal to Ternion, and its API may change in any release.

mod adapter;
mod checkpoint;
mod config;
mod convert;
mod digest;
mod error;
mod file;
mod folder;
mod fp4;
mod generation;
mod gguf;
mod hub;
mod json;
mod lazy;
mod numbers;
mod quantize;
mod random;
mod rows;
mod shards;
mod tensor;
mod text_files;

pub use checkpoint::{Checkpoint, Weights};
pub use config::{
    Architecture, AttentionConfig, ExpertsConfig, LayerConfig, Mixer, ModelConfig, Multipliers, RecurrenceConfig, Rope,
    RopeScaling, Yarn,
};
pub use convert::Conversion;
pub use error::{Error, Result};
pub use generation::GenerationDefaults;
pub use hub::{Cached, Progress, Purpose, list_cache, locate, remove_from_cache};
pub use quantize::{Bits, Quantizer};
pub use random::{RandomFormat, RandomWeights};
pub use rows::select_rows;
pub use text_files::{TextFiles, TokenizerSource};
