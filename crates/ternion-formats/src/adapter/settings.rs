//! An adapter's `adapter_config.json`, as PEFT or mlx-lm writes it.

use std::path::Path;

use fancy_regex::Regex;
use serde_json::{Map, Value};

use super::MERGE;
use crate::Result;
use crate::json::Object;

/// PEFT's settings that change the arithmetic or the base model, and that must be absent, false or empty.
const UNAPPLIED: [&str; 10] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
];
/// Its ways to start an adapter that leave the base weights alone, as `true` and `false` do. Others, such as PiSSA, rewrite them.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

pub enum Settings {
    Peft {
        alpha: f32,
        /// For the modules that a pattern names.
        alphas: Vec<(Regex, f32)>,
        /// Whether alpha is divided by the root of the rank, and not by the rank.
        is_stabilized: bool,
    },
    /// Its matrices have a row for each input.
    Mlx { scale: f32 },
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        let json = Object::read(path)?;
        let refuse = |key: &str| {
            let value = json.get(key).map(Value::to_string).unwrap_or_default();
            Err(json.error(key, format_args!("is {value:.100}, which is not applied; {MERGE}")))
        };
        if let Some(parameters) = json.object("lora_parameters")? {
            return match json.string("fine_tune_type")? {
                _ if json.is_set("use_dora")? => refuse("use_dora"),
                Some("lora") | None => Ok(Self::Mlx { scale: factor(&parameters, "scale")? }),
                Some(_) => refuse("fine_tune_type"),
            };
        }
        let is_on = |value: &Value| *value != false && value.as_array().is_none_or(|list| !list.is_empty());
        let start = json.get("init_lora_weights").and_then(Value::as_str).map(str::to_lowercase);
        let objections = [
            ("peft_type", json.string("peft_type")?.is_some_and(|kind| kind != "LORA")),
            ("bias", json.string("bias")?.is_some_and(|bias| bias != "none")),
            ("init_lora_weights", start.is_some_and(|start| !PLAIN_STARTS.contains(&&*start))),
        ];
        let mut objections = objections.into_iter().chain(UNAPPLIED.map(|key| (key, json.get(key).is_some_and(is_on))));
        if let Some((key, _)) = objections.find(|&(_, holds)| holds) {
            return refuse(key);
        }
        let patterns = json.object("alpha_pattern")?.unwrap_or_else(|| Object::new(path, Map::new()));
        let of_pattern = |pattern: &str| {
            let unreadable = |why| patterns.error(pattern, format_args!("is a pattern that cannot be read: {why}"));
            Ok((Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(unreadable)?, factor(&patterns, pattern)?))
        };
        Ok(Self::Peft {
            alpha: factor(&json, "lora_alpha")?,
            alphas: patterns.keys().map(of_pattern).collect::<Result<_>>()?,
            is_stabilized: json.is_set("use_rslora")?,
        })
    }

    /// That of a module, by its name in the base model.
    pub fn scale(&self, module: &str, rank: usize) -> f32 {
        match self {
            Self::Mlx { scale } => *scale,
            Self::Peft { alpha, alphas, is_stabilized } => {
                let own = alphas.iter().find(|(pattern, _)| pattern.is_match(module).unwrap_or(false));
                own.map_or(alpha, |(_, alpha)| alpha) / if *is_stabilized { (rank as f32).sqrt() } else { rank as f32 }
            }
        }
    }
}

fn factor(json: &Object, key: &str) -> Result<f32> {
    Ok(json.required_number(key, -1e9..=1e9)? as f32)
}
