//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! One file for each architecture, over shared layers. A model names no device, weight format or cache, and one
//! definition serves prefill, decode and batches.

mod bitnet;
mod decoder;
mod granite;
mod granitemoe;
mod granitemoehybrid;
mod llama;
mod mamba2;
mod mistral;
mod mixtral;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;

use ternion_checkpoint::{Architecture, ModelConfig};
use ternion_plan::{Builder, Plan, Result, WeightSource};

/// Records the forward pass of the model that `config` describes. No matrix is read yet.
pub fn record(config: &ModelConfig, weights: &dyn WeightSource) -> Result<Plan> {
    record_on(Builder::default(), config, weights)
}

/// Likewise, on a builder that may have another model's operands already.
pub fn record_on(builder: Builder, config: &ModelConfig, weights: &dyn WeightSource) -> Result<Plan> {
    let layer = match config.architecture {
        Architecture::BitNet | Architecture::BitNetLlama => bitnet::layer,
        Architecture::Granite => granite::layer,
        Architecture::GraniteMoe => granitemoe::layer,
        Architecture::GraniteMoeHybrid => granitemoehybrid::layer,
        Architecture::Llama => llama::layer,
        Architecture::Mamba2 => mamba2::layer,
        Architecture::Mistral => mistral::layer,
        Architecture::Mixtral => mixtral::layer,
        Architecture::Qwen2 => qwen2::layer,
        Architecture::Qwen2Moe => qwen2_moe::layer,
        Architecture::Qwen3 => qwen3::layer,
        Architecture::Qwen3Moe => qwen3_moe::layer,
        Architecture::Qwen3Next => qwen3_next::layer,
        Architecture::Qwen35 | Architecture::Qwen35Moe => qwen3_5::layer,
    };
    decoder::Decoder::record(builder, config, weights, layer)
}
