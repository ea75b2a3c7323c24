//! The architectures by name, and what transformers assumes for the keys that their configs leave out.

use serde_json::{Value, json};

use crate::Result;
use crate::json::Object;

/// The graph that the weights belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named after its `model_type`")]
pub enum Architecture {
    BitNet,
    /// The 1bitLLM models: BitNet's graph, under Llama's `model_type` and defaults.
    BitNetLlama,
    Granite,
    GraniteMoe,
    GraniteMoeHybrid,
    Llama,
    Mamba2,
    Mistral,
    Mixtral,
    Qwen2,
    Qwen2Moe,
    Qwen3,
    Qwen3Moe,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
}

impl Architecture {
    const MODEL_TYPES: [(&str, Self); 18] = [
        ("bitnet", Self::BitNet),
        ("granite", Self::Granite),
        ("granitemoe", Self::GraniteMoe),
        ("granitemoehybrid", Self::GraniteMoeHybrid),
        ("llama", Self::Llama),
        ("mamba2", Self::Mamba2),
        ("ministral", Self::Mistral),
        ("mistral", Self::Mistral),
        ("mixtral", Self::Mixtral),
        ("qwen2", Self::Qwen2),
        ("qwen2_moe", Self::Qwen2Moe),
        ("qwen3", Self::Qwen3),
        ("qwen3_5", Self::Qwen35),
        ("qwen3_5_moe", Self::Qwen35Moe),
        ("qwen3_5_moe_text", Self::Qwen35Moe),
        ("qwen3_5_text", Self::Qwen35),
        ("qwen3_moe", Self::Qwen3Moe),
        ("qwen3_next", Self::Qwen3Next),
    ];

    pub(super) fn parse(json: &Object) -> Result<Self> {
        let name = json.string("model_type")?.ok_or_else(|| json.missing("model_type"))?;
        if name == "llama" && json.strings("architectures")?.is_some_and(|names| names.contains(&"BitnetForCausalLM")) {
            return Ok(Self::BitNetLlama);
        }
        Self::MODEL_TYPES.into_iter().find_map(|(known, found)| (known == name).then_some(found)).ok_or_else(|| {
            let known = Self::MODEL_TYPES.map(|(known, _)| known).join(", ");
            json.error("model_type", format_args!("is `{name}`; the supported ones are {known}"))
        })
    }

    pub(crate) fn is_granite(self) -> bool {
        matches!(self, Self::Granite | Self::GraniteMoe | Self::GraniteMoeHybrid)
    }

    pub(crate) fn has_delta_rule(self) -> bool {
        matches!(self, Self::Qwen3Next | Self::Qwen35 | Self::Qwen35Moe)
    }

    /// The token that ends a reply when no file names one.
    pub(crate) fn default_stop_token(self) -> Option<u32> {
        match self {
            Self::BitNet => Some(128_001),
            Self::Granite | Self::GraniteMoe | Self::GraniteMoeHybrid => Some(2),
            Self::BitNetLlama | Self::Llama | Self::Mamba2 | Self::Mistral | Self::Mixtral => Some(2),
            Self::Qwen2 | Self::Qwen2Moe | Self::Qwen3 | Self::Qwen3Moe => None,
            Self::Qwen3Next | Self::Qwen35 | Self::Qwen35Moe => None,
        }
    }

    /// `json`, with the defaults of this architecture's class for its absent keys.
    pub(crate) fn complete(self, json: Object) -> Object {
        let (relative, differences) = self.defaults();
        let json = json.with_defaults(&differences);
        match relative {
            Some(relative) => relative.complete(json),
            None => json,
        }
    }

    /// A relative, and the defaults that differ from its. Flags are false unless they are listed.
    fn defaults(self) -> (Option<Self>, Value) {
        let like = |relative, differences| (Some(relative), differences);
        match self {
            Self::Llama => (
                None,
                json!({"vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
                    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
                    "rope_theta": 1e4}),
            ),
            Self::BitNet => like(
                Self::Llama,
                json!({"vocab_size": 128_256, "hidden_size": 2560, "intermediate_size": 6912, "num_hidden_layers": 30,
                    "num_attention_heads": 20, "num_key_value_heads": 5, "rms_norm_eps": 1e-5, "hidden_act": "relu2",
                    "rope_theta": 5e5}),
            ),
            Self::BitNetLlama => like(Self::Llama, json!({})),
            Self::Granite => like(
                Self::Llama,
                json!({"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1,
                    "logits_scaling": 1}),
            ),
            Self::GraniteMoe => like(Self::Granite, json!({"num_experts": 8, "num_experts_per_tok": 2})),
            Self::GraniteMoeHybrid => like(
                Self::GraniteMoe,
                json!({"shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1,
                    "mamba_d_state": 256, "mamba_d_head": "auto", "mamba_d_conv": 4, "mamba_expand": 2,
                    "mamba_conv_bias": true}),
            ),
            // It has no positions, so its context is only a limit of ours.
            Self::Mamba2 => (
                None,
                json!({"vocab_size": 32_768, "hidden_size": 4096, "num_hidden_layers": 64, "num_heads": 128,
                    "head_dim": 64, "state_size": 128, "n_groups": 8, "expand": 2, "conv_kernel": 4,
                    "use_conv_bias": true, "layer_norm_epsilon": 1e-5, "max_position_embeddings": 1 << 20}),
            ),
            Self::Mistral => like(
                Self::Llama,
                json!({"intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
                    "sliding_window": 4096}),
            ),
            Self::Mixtral => like(
                Self::Mistral,
                json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null, "num_experts": 8,
                    "num_experts_per_tok": 2}),
            ),
            Self::Qwen2 => like(
                Self::Llama,
                json!({"vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
                    "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}),
            ),
            Self::Qwen2Moe => like(
                Self::Qwen2,
                json!({"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
                    "num_attention_heads": 16, "num_key_value_heads": 16, "qkv_bias": true, "num_experts": 60,
                    "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}),
            ),
            Self::Qwen3 => like(Self::Qwen2, json!({"head_dim": 128})),
            Self::Qwen3Moe => like(
                Self::Qwen2,
                json!({"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                    "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
                    "moe_intermediate_size": 768}),
            ),
            Self::Qwen3Next => like(
                Self::Qwen2,
                json!({"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
                    "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
                    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16,
                    "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
                    "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true, "moe_intermediate_size": 512,
                    "shared_expert_intermediate_size": 512}),
            ),
            Self::Qwen35 => like(
                Self::Qwen3Next,
                json!({"vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288,
                    "num_hidden_layers": 32, "num_key_value_heads": 4}),
            ),
            Self::Qwen35Moe => like(
                Self::Qwen3Next,
                json!({"vocab_size": 248_320, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}),
            ),
        }
    }
}
