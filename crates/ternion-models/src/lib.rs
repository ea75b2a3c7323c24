//! Model families, from their checkpoints to plans.
//!
//! Each family is one file in `families`, and a line in `registry`. The file has its config and defaults, its GGUF keys
//! and tensor names, its quirks and its forward pass. It is built from `layers`, which take explicit arguments. A
//! forward pass names no device, weight format or cache, and one definition serves prefill, decode and batches.
//!
//! This crate is internal to Ternion, and its API may change in any release.

mod checkpoint;
mod config;
mod convert;
mod encoding;
mod families;
mod family;
mod gguf;
mod heads;
mod layers;
mod model;
mod presets;
mod random;
mod registry;
mod summary;
mod towers;

pub use checkpoint::{Checkpoint, check_config, check_gguf};
pub use convert::{Conversion, check_conversion};
pub use encoding::record_encoder;
pub use heads::{DraftHead, check_draft_config, check_draft_gguf, runs_gguf_head};
pub use model::{ModelConfig, record, record_on};
pub use random::{RandomFormat, RandomWeights};
pub use summary::Summary;
pub use ternion_formats::{Bits, Error, Result};
pub use towers::{Markup, Run, TowerInput, TowerSpec, VisionTower, check_mmproj};
