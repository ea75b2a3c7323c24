//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! One file for each architecture, over shared layers. A model names no device, weight format or cache, and one
//! definition serves prefill, decode and batches.

mod bitnet;
mod decoder;
mod llama;
mod rope;

use ternion_checkpoint::{Architecture, ModelConfig};
use ternion_plan::{Plan, Result, WeightSource};

/// Records the forward pass of the model that `config` describes. No matrix is read yet.
pub fn record(config: &ModelConfig, weights: &dyn WeightSource) -> Result<Plan> {
    let layer = match config.architecture {
        Architecture::Llama => llama::layer,
        Architecture::BitNet => bitnet::layer,
    };
    decoder::Decoder::record(config, weights, layer)
}
