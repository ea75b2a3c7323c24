//! How the files that Ollama's converter writes, or once wrote, differ from llama.cpp's.

use ternion_formats::json::Object;
use ternion_formats::{Result, gguf};

/// llama.cpp's keys, and Ollama's for the same.
pub const KEYS: [(&str, &str); 8] = [
    ("attention.key_length", "attention.head_dim"),
    ("attention.temperature_scale", "rope.scaling_beta"),
    ("expert_weights_norm", "norm_top_k_prob"),
    ("rope.freq_base", "rope.global.freq_base"),
    ("rope.freq_base_swa", "rope.local.freq_base"),
    ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
    ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
];

/// Its files hold a model's vision and audio towers too. These start the keys that matter only to those.
pub const OTHER_MEDIA: [&str; 9] = [
    "vision",
    "audio.",
    "mm.",
    "image_token_",
    "spatial_merge_size",
    "mrope_sections",
    "rope.mrope_",
    "video_token_",
    "boi_token_",
];

/// Its older files name no pattern for splitting text, or a wrong one. A template's markers show the right one.
pub fn name_pre_tokenizer(
    _: &Object,
    id_of: &dyn Fn(&str) -> Option<u32>,
    text: &mut gguf::Conventions<'_>,
) -> Result<()> {
    let by_marker = [
        ("<|start_header_id|>", "llama-bpe"),
        ("[SYSTEM_PROMPT]", "tekken"),
        ("<|channel|>", "gpt-4o"),
        ("<|tool_call_start|>", "lfm2"),
    ];
    if text.is_byte_level && matches!(text.pre_tokenizer, None | Some("default")) {
        let known = by_marker.into_iter().find(|(marker, _)| id_of(marker).is_some());
        text.pre_tokenizer = known.map(|(_, name)| name).or(text.pre_tokenizer);
    }
    Ok(())
}
