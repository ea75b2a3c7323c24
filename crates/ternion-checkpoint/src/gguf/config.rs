//! A GGUF model's shape. Its keys are respelled as those of a `config.json`, so that one parser checks both.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::family::Family;
use super::split::Tensors;
use super::weights::floats;
use crate::json::Object;
use crate::{Error, ModelConfig, Result};

/// A family's keys, and those of transformers that take their values.
const KEYS: [(&str, &[&str]); 19] = [
    ("attention.head_count", &["num_attention_heads"]),
    ("attention.head_count_kv", &["num_key_value_heads"]),
    ("attention.key_length", &["head_dim"]),
    ("attention.layer_norm_rms_epsilon", &["rms_norm_eps", "layer_norm_epsilon"]),
    ("attention.scale", &["attention_multiplier"]),
    ("attention.sliding_window", &["sliding_window"]),
    ("block_count", &["num_hidden_layers"]),
    ("context_length", &["max_position_embeddings"]),
    ("embedding_length", &["hidden_size"]),
    ("embedding_scale", &["embedding_multiplier"]),
    ("expert_count", &["num_experts"]),
    ("expert_used_count", &["num_experts_per_tok"]),
    ("logit_scale", &["logits_scaling"]),
    ("residual_scale", &["residual_multiplier"]),
    ("rope.freq_base", &["rope_theta"]),
    ("ssm.conv_kernel", &["conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim"]),
    ("ssm.group_count", &["n_groups", "mamba_n_groups", "linear_num_key_heads"]),
    ("ssm.state_size", &["state_size", "mamba_d_state", "linear_key_head_dim"]),
    ("ssm.time_step_rank", &["num_heads", "mamba_n_heads", "linear_num_value_heads"]),
];
/// Likewise within `rope_scaling`.
const SCALING_KEYS: [(&str, &str); 7] = [
    ("rope.scale_linear", "factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];
const MAX_SIZE: usize = 1 << 20;
const MAX_BLOCKS: usize = 1 << 11;

pub fn read(path: &Path, metadata: &Object, family: Family, tensors: &Tensors) -> Result<ModelConfig> {
    let source = Source { path, metadata, family, tensors };
    let mut config = ModelConfig::parse(&Object::new(path, source.respell()?)).map_err(|error| source.reword(error))?;
    config.recurrence.shape.alternating = family.name.starts_with("qwen35");
    if let (Some(tensor), Some(rope)) = (tensors.get("rope_freqs.weight"), config.attention.rope) {
        config.rope_divisors = floats(tensor, rope.width / 2)?;
        if !config.rope_divisors.iter().all(|&divisor| divisor >= 1e-6) {
            return Err(tensor.error("must be positive"));
        }
    }
    // Ministral 3 scales its queries by 1 + scale * ln(1 + floor(position / original context)), which is 1 up to there.
    if source.value("attention.temperature_scale")?.is_some() {
        let original = source.size("rope.scaling.original_context_length")?;
        let original = original.or(source.size("context_length")?).unwrap_or(config.context);
        if original < config.context {
            let key = family.key("attention.temperature_scale");
            tracing::warn!("the context is held to {original} tokens, since `{key}` is not supported beyond them");
            config.context = original;
        }
    }
    Ok(config)
}

struct Source<'a> {
    path: &'a Path,
    metadata: &'a Object,
    family: Family,
    tensors: &'a Tensors,
}

impl Source<'_> {
    /// A zero means that the key does not apply. A list by layer counts if the layers that it applies to agree.
    fn value(&self, suffix: &str) -> Result<Option<Value>> {
        let key = self.family.key(suffix);
        let Some(value) = self.metadata.get(&key) else { return Ok(None) };
        let by_layer = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let mut values = by_layer.iter().filter(|value| value.as_f64() != Some(0.0));
        let first = values.next();
        match values.all(|value| Some(value) == first) {
            true => Ok(first.cloned()),
            false => Err(self.metadata.error(&key, "differs between layers, which is not supported")),
        }
    }

    fn size(&self, suffix: &str) -> Result<Option<usize>> {
        let key = self.family.key(suffix);
        let entries = self.value(suffix)?.map(|value| (key.clone(), value));
        Object::new(self.path, Map::from_iter(entries)).integer(&key, 1..=MAX_SIZE)
    }

    fn has(&self, layer: usize, name: &str) -> bool {
        self.tensors.contains_key(&format!("blk.{layer}.{name}"))
    }

    /// The columns of the first layer's tensor with this name. Older files state no widths for experts.
    fn cols(&self, layers: usize, name: &str) -> Option<usize> {
        (0..layers).find_map(|layer| self.tensors.get(&format!("blk.{layer}.{name}.weight")))?.shape.last().copied()
    }

    fn respell(&self) -> Result<Map<String, Value>> {
        let Self { metadata, family, .. } = self;
        // A null keeps the architecture's default out, which a GGUF file never means.
        let mut json = Map::new();
        for (suffix, keys) in KEYS {
            let value = self.value(suffix)?.unwrap_or_default();
            json.extend(keys.iter().map(|&key| (key.into(), value.clone())));
        }
        let blocks = metadata.size(&family.key("block_count"), MAX_BLOCKS)?;
        let layers = blocks - metadata.integer(&family.key("nextn_predict_layers"), 0..=blocks - 1)?.unwrap_or(0);
        let hidden = metadata.size(&family.key("embedding_length"), MAX_SIZE)?;
        let embedding = self.tensors.get("token_embd.weight");
        let embedding = embedding.ok_or_else(|| Error::file(self.path, "tensor `token_embd.weight` is missing"))?;

        let model_type = self.model_type(layers)?;
        let kind = |layer| if self.has(layer, "ssm_a") { "linear_attention" } else { "full_attention" };
        let is_recurrent = (0..layers).any(|layer| self.has(layer, "ssm_a"));
        let [dense, routed, shared] =
            ["ffn_down", "ffn_down_exps", "ffn_down_shexp"].map(|name| self.cols(layers, name));
        let inner = if matches!(model_type, "mixtral" | "granitemoehybrid") { routed } else { dense };
        let derived = json!({
            "model_type": model_type,
            "vocab_size": embedding.shape[0],
            "tie_word_embeddings": !self.tensors.contains_key("output.weight"),
            "num_hidden_layers": layers,
            "layer_types": (is_recurrent || model_type == "granitemoehybrid").then(|| Vec::from_iter((0..layers).map(kind))),
            "full_attention_interval": 1,
            "hidden_act": self.activation()?,
            "intermediate_size": if inner.is_some() { inner } else { self.size("feed_forward_length")? },
            "moe_intermediate_size": routed,
            "shared_expert_intermediate_size": shared,
            "shared_intermediate_size": shared.or(dense),
            "mlp_only_layers": Vec::from_iter((0..layers).filter(|&layer| self.has(layer, "ffn_down.weight"))),
            "norm_topk_prob": model_type != "qwen2_moe",
        });
        let parts = [derived, self.attention(hidden, &json)?, self.recurrence(hidden, layers, model_type)?];
        parts.into_iter().filter_map(|part| part.as_object().cloned()).for_each(|part| json.extend(part));
        for (key, usual) in
            [("rope_theta", 1e4), ("embedding_multiplier", 1.0), ("residual_multiplier", 1.0), ("logits_scaling", 1.0)]
        {
            if json[key].is_null() {
                json[key] = usual.into();
            }
        }
        Ok(json)
    }

    fn model_type(&self, layers: usize) -> Result<&'static str> {
        Ok(match self.family.model_type {
            "mistral" if self.size("expert_count")?.is_some() => "mixtral",
            // Newer files keep the delta rule's inputs apart, as Qwen3.5 does.
            "qwen3_next" if self.cols(layers, "ssm_in").is_none() => "qwen3_5_moe",
            usual => usual,
        })
    }

    fn activation(&self) -> Result<&str> {
        let stated = self.metadata.string(&self.family.key("hidden_activation"))?;
        if stated.is_none() && self.family.name.starts_with("bitnet-") {
            tracing::info!(
                "the file names no activation; using squared ReLU, which `{}` was trained with",
                self.family.name
            );
            return Ok("relu2");
        }
        Ok(stated.unwrap_or("silu"))
    }

    fn attention(&self, hidden: usize, json: &Map<String, Value>) -> Result<Value> {
        let Self { metadata, family, .. } = self;
        let Some(heads) = self.size("attention.head_count")? else { return Ok(Value::Null) };
        let head_dim = self.size("attention.key_length")?.unwrap_or(hidden / heads).max(1);
        if self.size("attention.value_length")?.is_some_and(|width| width != head_dim) {
            return Err(metadata.error(&family.key("attention.value_length"), "must equal the length of the keys"));
        }
        let mut scaling = json!({"rope_type": "linear"});
        for (suffix, key) in SCALING_KEYS {
            self.value(suffix)?.into_iter().for_each(|value| scaling[key] = value);
        }
        if let Some(weight) = self.value("rope.scaling.yarn_log_multiplier")? {
            (scaling["mscale"], scaling["mscale_all_dim"]) = (1.into(), weight);
        }
        let needs_factor = scaling["rope_type"] == "linear" || scaling["rope_type"] == "yarn";
        if scaling["rope_type"] == "none" || needs_factor && scaling["factor"].is_null() {
            scaling = Value::Null;
        }
        // Granite says with this key whether it has RoPE at all.
        let has_rope = metadata.flag(&family.key("rope.scaling.finetuned"))? != Some(false);
        let turned = self.size("rope.dimension_count")?.unwrap_or(head_dim);
        Ok(json!({
            "rope_scaling": scaling,
            // The half keeps the product with the head's size from rounding down.
            "partial_rotary_factor": if turned == head_dim { 1.0 } else { (turned as f64 + 0.5) / head_dim as f64 },
            "position_embedding_type": if has_rope { "rope" } else { "nope" },
            "attention_multiplier": json["attention_multiplier"].as_f64().unwrap_or((head_dim as f64).sqrt().recip()),
        }))
    }

    fn recurrence(&self, hidden: usize, layers: usize, model_type: &str) -> Result<Value> {
        let (Some(inner), Some(heads)) = (self.size("ssm.inner_size")?, self.size("ssm.time_step_rank")?) else {
            return Ok(Value::Null);
        };
        let (head_dim, expansion) = (inner / heads, inner / hidden);
        let is_biased = (0..layers).any(|layer| self.has(layer, "ssm_conv1d.bias"));
        Ok(match model_type {
            "mamba2" => json!({"head_dim": head_dim, "expand": expansion, "use_conv_bias": is_biased}),
            "granitemoehybrid" => {
                json!({"mamba_d_head": head_dim, "mamba_expand": expansion, "mamba_conv_bias": is_biased})
            }
            _ => json!({"linear_value_head_dim": head_dim}),
        })
    }

    /// Gives the keys in a message the names that the file has.
    fn reword(&self, error: Error) -> Error {
        let Error::File { path, mut problem } = error else { return error };
        let plain = KEYS.iter().flat_map(|&(suffix, keys)| keys.iter().map(move |&key| (suffix, key.to_owned())));
        let scaling = SCALING_KEYS.iter().rev().map(|&(suffix, key)| (suffix, format!("rope_scaling.{key}")));
        let others = [
            ("feed_forward_length", "intermediate_size"),
            ("hidden_activation", "hidden_act"),
            ("rope.dimension_count", "partial_rotary_factor"),
        ];
        for (suffix, key) in plain.chain(scaling).chain(others.map(|(suffix, key)| (suffix, key.to_owned()))) {
            problem = problem.replace(&format!("`{key}`"), &format!("`{}`", self.family.key(suffix)));
        }
        Error::File { path, problem }
    }
}
