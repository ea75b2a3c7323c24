//! Published shapes that are known without a file, for benchmarks.

use serde_json::json;
use ternion_formats::json::Object;

use crate::ModelConfig;

impl ModelConfig {
    /// The names that [`Self::preset`] knows.
    pub const PRESETS: &[&str] = &[
        "bitnet-2b",
        "gemma4-26b-a4b",
        "gemma4-31b",
        "glm-4.7-flash",
        "gpt-oss-20b",
        "inkling-2-mini",
        "llama-1b",
        "llama-8b",
        "qwen3-30b-a3b",
        "qwen3.5-4b",
        "qwen3.5-27b",
        "qwen3.5-35b-a3b",
        "qwen3.8-flash-next",
    ];

    /// The shape of BitNet b1.58 2B4T, Gemma 4 26B-A4B or 31B, GLM-4.7-Flash, gpt-oss-20b, Inkling-2-Mini, Llama 3.2 1B,
    /// Llama 3.1 8B, Qwen3-30B-A3B, Qwen3.5 4B, 27B or 35B-A3B, or Qwen3.8-Flash-Next.
    pub fn preset(name: &str) -> Option<Self> {
        let llama3 = |factor: f64| {
            let scaling = json!({"rope_type": "llama3", "factor": factor, "low_freq_factor": 1, "high_freq_factor": 4,
                "original_max_position_embeddings": 8192});
            json!({"model_type": "llama", "vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8,
                "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "rope_scaling": scaling})
        };
        let gemma4 = json!({"model_type": "gemma4_text", "max_position_embeddings": 262_144, "sliding_window": 1024,
            "attention_k_eq_v": true, "final_logit_softcapping": 30, "hidden_size_per_layer_input": 0});
        let qwen3_5 = json!({"model_type": "qwen3_5_text", "max_position_embeddings": 262_144, "mtp_num_hidden_layers": 1,
            "rope_theta": 1e7});
        let keys = |keys| Object::literal(name, &keys);
        let json = match name {
            "bitnet-2b" => {
                keys(json!({"model_type": "bitnet", "max_position_embeddings": 4096, "tie_word_embeddings": true}))
            }
            "gemma4-26b-a4b" => keys(json!({"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16,
                "num_key_value_heads": 8, "num_global_key_value_heads": 2, "enable_moe_block": true, "num_experts": 128,
                "top_k_experts": 8, "moe_intermediate_size": 704}))
            .with_defaults(&gemma4),
            "gemma4-31b" => keys(json!({"hidden_size": 5376, "intermediate_size": 21_504, "num_hidden_layers": 60,
                "num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}))
            .with_defaults(&gemma4),
            "glm-4.7-flash" => keys(json!({"model_type": "glm4_moe_lite", "rope_theta": 1e6})),
            "gpt-oss-20b" => keys(json!({"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32})),
            "inkling-2-mini" => keys(json!({"model_type": "inkling2_loop_text"})),
            "llama-1b" => keys(json!({"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
                "tie_word_embeddings": true}))
            .with_defaults(&llama3(32.0)),
            "llama-8b" => keys(llama3(8.0)),
            "qwen3-30b-a3b" => keys(json!({"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128,
                "max_position_embeddings": 40_960, "norm_topk_prob": true, "rope_theta": 1e6})),
            "qwen3.5-4b" => keys(json!({"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": true}))
                .with_defaults(&qwen3_5),
            "qwen3.5-27b" => keys(json!({"hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 64,
                "num_attention_heads": 24, "linear_num_value_heads": 48}))
            .with_defaults(&qwen3_5),
            "qwen3.5-35b-a3b" => keys(json!({"model_type": "qwen3_5_moe_text"})).with_defaults(&qwen3_5),
            "qwen3.8-flash-next" => {
                keys(json!({"model_type": "qwen4_exp_text", "hidden_size": 2560, "num_hidden_layers": 48,
                "num_attention_heads": 24, "linear_num_value_heads": 48, "moe_intermediate_size": 640,
                "shared_expert_intermediate_size": 640, "partial_rotary_factor": 0.25, "output_gate_type": "sigmoid",
                "indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4,
                "ple_layer_ids": [2], "eos_token_id": 248_044}))
                .with_defaults(&qwen3_5)
            }
            _ => return None,
        };
        Some(Self::parse(&json).expect("every preset is valid"))
    }
}
