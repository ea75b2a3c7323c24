//! Configurations known without a file: published shapes, for benchmarks, and the values of absent keys.

use ternion_plan::Activation;

use super::{Architecture, ModelConfig, Rope, RopeScaling};

const LLAMA_DEFAULTS: ModelConfig = ModelConfig {
    architecture: Architecture::Llama,
    vocab_size: 32_000,
    hidden_size: 4096,
    intermediate_size: 11_008,
    layers: 32,
    heads: 32,
    kv_heads: 32,
    head_dim: 128,
    context: 2048,
    rms_norm_eps: 1e-6,
    activation: Activation::Silu,
    rope: Rope { theta: 1e4, scaling: RopeScaling::None },
    tied_head: false,
    attention_bias: false,
    mlp_bias: false,
};

const BITNET_DEFAULTS: ModelConfig = ModelConfig {
    architecture: Architecture::BitNet,
    vocab_size: 128_256,
    hidden_size: 2560,
    intermediate_size: 6912,
    layers: 30,
    heads: 20,
    kv_heads: 5,
    head_dim: 128,
    context: 2048,
    rms_norm_eps: 1e-5,
    activation: Activation::Relu2,
    rope: Rope { theta: 5e5, scaling: RopeScaling::None },
    tied_head: false,
    attention_bias: false,
    mlp_bias: false,
};

const BITNET_2B: ModelConfig = ModelConfig { context: 4096, tied_head: true, ..BITNET_DEFAULTS };

const LLAMA_8B: ModelConfig = ModelConfig {
    vocab_size: 128_256,
    intermediate_size: 14_336,
    kv_heads: 8,
    context: 131_072,
    rms_norm_eps: 1e-5,
    rope: llama3_rope(8.0),
    ..LLAMA_DEFAULTS
};

const LLAMA_1B: ModelConfig = ModelConfig {
    hidden_size: 2048,
    intermediate_size: 8192,
    layers: 16,
    head_dim: 64,
    rope: llama3_rope(32.0),
    tied_head: true,
    ..LLAMA_8B
};

const fn llama3_rope(factor: f64) -> Rope {
    let scaling = RopeScaling::Llama3 { factor, low_freq_factor: 1.0, high_freq_factor: 4.0, original_context: 8192 };
    Rope { theta: 5e5, scaling }
}

impl ModelConfig {
    /// The names that [`Self::preset`] knows.
    pub const PRESETS: &[&str] = &["bitnet-2b", "llama-1b", "llama-8b"];

    /// The shape of BitNet b1.58 2B4T, Llama 3.2 1B or Llama 3.1 8B.
    pub fn preset(name: &str) -> Option<Self> {
        match name {
            "bitnet-2b" => Some(BITNET_2B),
            "llama-1b" => Some(LLAMA_1B),
            "llama-8b" => Some(LLAMA_8B),
            _ => None,
        }
    }

    /// What transformers assumes for the keys that a `config.json` leaves out.
    pub(super) fn class_defaults(architecture: Architecture) -> Self {
        match architecture {
            Architecture::Llama => LLAMA_DEFAULTS,
            Architecture::BitNet => BITNET_DEFAULTS,
        }
    }
}
