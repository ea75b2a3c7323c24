//! GGUF's architectures, and the metadata that each may have.

use serde_json::Value;

use crate::Result;
use crate::json::Object;

/// What a value of `general.architecture` means.
#[derive(Clone, Copy)]
pub struct Family {
    /// The value, which also starts the keys of the model's shape.
    pub name: &'static str,
    /// The graph, unless the tensors call for a relative of it.
    pub model_type: &'static str,
    /// Whether each head's query and key have the two halves that RoPE pairs interleaved.
    pub interleaved: bool,
}

const FAMILIES: [(&str, &str, bool); 16] = [
    ("bitnet", "bitnet", false),
    ("bitnet-25", "bitnet", false),
    ("bitnet-b1.58", "bitnet", false),
    ("granite", "granitemoehybrid", true),
    ("granitehybrid", "granitemoehybrid", true),
    ("granitemoe", "granitemoehybrid", true),
    ("llama", "mistral", true),
    ("mamba2", "mamba2", false),
    ("mistral3", "mistral", true),
    ("qwen2", "qwen2", false),
    ("qwen2moe", "qwen2_moe", false),
    ("qwen3", "qwen3", false),
    ("qwen35", "qwen3_5", false),
    ("qwen35moe", "qwen3_5_moe", false),
    ("qwen3moe", "qwen3_moe", false),
    ("qwen3next", "qwen3_next", false),
];

/// Keys of every family that are applied, or that repeat what the tensors show.
const KNOWN: &str = "attention.head_count attention.head_count_kv attention.key_length attention.layer_norm_epsilon \
    attention.layer_norm_rms_epsilon attention.recurrent_layers attention.value_length block_count context_length \
    embedding_length expert_count expert_feed_forward_length expert_shared_feed_forward_length expert_used_count \
    feed_forward_length full_attention_interval hidden_activation nextn_predict_layers rope.dimension_count \
    rope.freq_base rope.scale_linear rope.scaling.factor rope.scaling.finetuned rope.scaling.original_context_length \
    rope.scaling.type rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_log_multiplier \
    rope.scaling.yarn_truncate ssm.conv_kernel ssm.group_count ssm.inner_size ssm.state_size ssm.time_step_rank \
    vocab_size";
/// Keys that change no generated text in llama.cpp or in transformers. The first three are for images and embeddings.
/// The converter copies the last two from `attn_factor` and `extrapolation_factor`, and neither program reads them.
const IGNORED: &str =
    "deepstack_mapping pooling_type rope.dimension_sections rope.scaling.yarn_attn_factor rope.scaling.yarn_ext_factor";
const OF_GRANITE: &str = "attention.scale embedding_scale logit_scale residual_scale";
/// Keys that change nothing at 1, or when true. Any other changes nothing at 0, or when false.
const NEUTRAL_AT_ONE: &str = "attention.causal attention.rope_pattern expert_gating_func expert_group_count \
    expert_group_used_count expert_weights_scale rope.scaling.attn_factor";
/// Under keys of their own, some quantizers say that they have transformed the weights, and want the same of the inputs.
const TRANSFORMS: [&str; 2] = ["hadamard", "rotation"];

impl Family {
    /// Refuses a file that is no model, or has one that would run wrongly.
    pub fn of(metadata: &Object) -> Result<Self> {
        if let Some(kind) = metadata.string("general.type")?.filter(|&kind| kind != "model") {
            return Err(
                metadata.error("general.type", format_args!("is `{kind}`, so this file is not a language model"))
            );
        }
        let key = "general.architecture";
        let stated = metadata.string(key)?.ok_or_else(|| metadata.missing(key))?;
        let &(name, model_type, interleaved) = FAMILIES.iter().find(|entry| entry.0 == stated).ok_or_else(|| {
            let known = FAMILIES.map(|entry| entry.0).join(", ");
            metadata.error(key, format_args!("is `{stated:.100}`; the supported ones are {known}"))
        })?;
        let family = Self { name, model_type, interleaved };
        match metadata.keys().find(|key| metadata.get(key).is_some_and(|value| !family.accepts(key, value))) {
            Some(key) => Err(metadata.error(key, "changes the model's arithmetic in a way that is not supported")),
            None => Ok(family),
        }
    }

    /// The whole name of one of its keys.
    pub fn key(self, suffix: &str) -> String {
        format!("{}.{suffix}", self.name)
    }

    pub fn is_bitnet(self) -> bool {
        self.model_type == "bitnet"
    }

    fn accepts(self, key: &str, value: &Value) -> bool {
        let by_layer = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
        let Some(suffix) = key.strip_prefix(self.name).and_then(|rest| rest.strip_prefix('.')) else {
            return number(value) == Some(0.0) || !TRANSFORMS.iter().any(|word| key.contains(word));
        };
        let is_in = |list: &str| list.split_whitespace().any(|known| known == suffix);
        is_in(KNOWN)
            || is_in(IGNORED)
            || is_in(OF_GRANITE) && self.model_type == "granitemoehybrid"
            || suffix == "attention.sliding_window" && self.model_type == "mistral"
            || suffix == "attention.temperature_scale" && self.name == "mistral3"
            || suffix.starts_with("vision.")
            || !by_layer.is_empty() && by_layer.iter().all(|it| number(it) == Some(f64::from(is_in(NEUTRAL_AT_ONE))))
    }
}
