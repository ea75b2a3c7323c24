//! One file for each family. Each opens with how it differs from its nearest relative.

pub mod bert;
pub mod bitnet;
pub mod deepseek_v2;
pub mod deepseek_v3;
pub mod embedding_gemma2;
pub mod gemma2;
pub mod gemma3;
pub mod gemma4;
pub mod glm4;
pub mod glm4_moe;
pub mod glm4_moe_lite;
pub mod gpt2;
pub mod gpt_oss;
pub mod granite;
pub mod granitemoe;
pub mod granitemoehybrid;
pub mod inkling;
pub mod lfm2;
pub mod llama;
pub mod mamba2;
pub mod maple;
pub mod minimax_m2;
pub mod ministral3;
pub mod mistral;
pub mod mistral4;
pub mod mixtral;
pub mod modernbert;
pub mod mpnet;
pub mod muse_glimmer;
pub mod nemotron_h;
pub mod nomic_bert;
pub mod olmo2;
pub mod phi3;
pub mod qwen2;
pub mod qwen2_moe;
pub mod qwen3;
pub mod qwen3_5;
pub mod qwen3_moe;
pub mod qwen3_next;
pub mod qwen4;
pub mod roberta;
pub mod smollm3;

/// What families are written in.
mod prelude {
    pub use serde::Deserialize;
    pub use serde_json::{Value as Json, json};
    pub use ternion_formats::json::Object;
    pub use ternion_formats::{Result, folder, gguf};
    pub use ternion_plan::{Activation, Pooling, Value};

    pub use crate::config::values::*;
    pub(crate) use crate::config::{self, Rotary, inherit, mixers};
    pub use crate::convert::Export;
    pub use crate::family::{Family, GgufForm, Network};
    pub use crate::gguf::Metadata;
    pub use crate::layers::{Attention, Decoder, Experts, FeedForward, Mixer, Mixers, Net, Recorded};
}
