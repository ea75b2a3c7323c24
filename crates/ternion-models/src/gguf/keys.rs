//! The keys that a file may have. GGUF leaves new features to new keys, so an unknown one may change the arithmetic.

use serde_json::Value;
use ternion_formats::Result;

use super::{Metadata, by_layer, ollama};

/// Keys of every family that are applied, or that repeat what the tensors show.
const KNOWN: &str = "attention.head_count attention.head_count_kv attention.key_length attention.layer_norm_epsilon \
    attention.layer_norm_rms_epsilon attention.recurrent_layers attention.value_length block_count classifier.output_labels \
    context_length pooling_type \
    embedding_length expert_count expert_feed_forward_length expert_shared_feed_forward_length expert_used_count \
    feed_forward_length full_attention_interval hidden_activation nextn_predict_layers rope.dimension_count \
    rope.freq_base rope.scale_linear rope.scaling.factor rope.scaling.finetuned rope.scaling.original_context_length \
    rope.scaling.type rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_log_multiplier \
    rope.scaling.yarn_truncate ssm.conv_kernel ssm.group_count ssm.inner_size ssm.state_size ssm.time_step_rank \
    vocab_size";
/// Keys that change no generated text in llama.cpp or in transformers. The first three are for images.
/// The converter copies the last two from `attn_factor` and `extrapolation_factor`, and neither program reads them.
const IGNORED: &str = "deepstack_mapping n_deepstack_layers rope.dimension_sections rope.scaling.yarn_attn_factor rope.scaling.yarn_ext_factor";
/// Keys that change nothing at 1, or when true. Any other changes nothing at 0, or when false.
const NEUTRAL_AT_ONE: &str = "attention.causal attention.rope_pattern expert_gating_func expert_group_count \
    expert_group_used_count expert_weights_scale rope.scaling.attn_factor rope.scaling.extrapolation_factor rope.scaling.mscale";
/// Some quantizers say under keys of their own that they transformed the weights, and want the same of the inputs.
const TRANSFORMS: [&str; 2] = ["hadamard", "rotation"];

impl Metadata<'_> {
    /// Refuses a file that would run wrongly in a family which reads the common keys and its `own`.
    pub fn refuse_other_keys(&self, own: &[&str]) -> Result<()> {
        let entries = self.entries;
        match entries.keys().find(|key| entries.get(key).is_some_and(|value| !self.accepts(own, key, value))) {
            Some(key) => Err(entries.error(key, "changes the model's arithmetic in a way that is not supported")),
            None => Ok(()),
        }
    }

    fn accepts(&self, own: &[&str], key: &str, value: &Value) -> bool {
        if ternion_formats::gguf::describes_rotations(self.entries, key) {
            return true;
        }
        let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
        let Some(suffix) = key.strip_prefix(self.architecture).and_then(|rest| rest.strip_prefix('.')) else {
            return number(value) == Some(0.0) || !TRANSFORMS.iter().any(|word| key.contains(word));
        };
        let suffix = ollama::KEYS.iter().find(|(_, other)| *other == suffix).map_or(suffix, |(usual, _)| usual);
        let is_in = |list: &str| list.split_whitespace().any(|known| known == suffix);
        let neutral = Some(f64::from(is_in(NEUTRAL_AT_ONE)));
        is_in(KNOWN)
            || is_in(IGNORED)
            || own.contains(&suffix)
            || ollama::OTHER_MEDIA.iter().any(|start| suffix.starts_with(start))
            || !by_layer(value).is_empty() && by_layer(value).iter().all(|value| number(value) == neutral)
    }
}
