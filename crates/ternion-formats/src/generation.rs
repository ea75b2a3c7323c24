//! How a checkpoint's authors want it sampled and stopped.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::json::Object;
use crate::{Result, file};

const STOP_KEY: &str = "eos_token_id";
const MAX_TEMPERATURE: f64 = 1e6;
/// Sampling settings that llama.cpp follows unless they are zero, and that transformers does not read.
const UNSUPPORTED_IN_GGUF: [&str; 2] = ["general.sampling.mirostat", "general.sampling.xtc_probability"];

/// The settings to use where a request gives none.
#[derive(Clone, Debug, PartialEq)]
pub struct GenerationDefaults {
    /// The tokens that end a reply, in ascending order.
    pub stop_tokens: Vec<u32>,
    /// The tokens that are never sampled, in ascending order.
    pub suppress_tokens: Vec<u32>,
    /// 0, which is greedy, unless the checkpoint asks for sampling.
    pub temperature: f32,
    /// How many of the likeliest tokens to keep; 0 keeps all. Transformers' default is 50.
    pub top_k: u32,
    /// The probability mass to keep; 1 keeps all.
    pub top_p: f32,
    /// The least probability to keep, relative to the likeliest token's; 0 keeps all.
    pub min_p: f32,
    /// Scales down the tokens that have occurred, also in greedy decoding; 1 changes nothing.
    pub repetition_penalty: f32,
    /// The system prompt of a conversation that has none. Only Ollama's models have one.
    pub system: Option<String>,
    /// Likewise, the strings that end a reply to a request that names none.
    pub stops: Vec<String>,
}

impl GenerationDefaults {
    /// Greedy, with no filter, penalty or stop token.
    pub const NEUTRAL: Self = Self {
        stop_tokens: Vec::new(),
        suppress_tokens: Vec::new(),
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        system: None,
        stops: Vec::new(),
    };

    /// Those of a folder with this config. `usual_stop_token` ends a reply if no file names a token that does.
    pub fn read(folder: &Path, config: &Object, usual_stop_token: Option<u32>) -> Result<Self> {
        let generation = Object::read_optional(&folder.join(file::GENERATION_CONFIG))?;
        // Older checkpoints keep these settings in config.json.
        let settings = generation.as_ref().unwrap_or(config);

        let mut stop_tokens = [stop_tokens(config)?, stop_tokens(settings)?].concat();
        if generation.is_none() && !config.mentions(STOP_KEY) {
            stop_tokens.extend(usual_stop_token);
        }
        let temperature = match settings.flag("do_sample")? {
            Some(true) => settings.number("temperature", 0.0..=MAX_TEMPERATURE)?.unwrap_or(1.0),
            Some(false) | None => 0.0,
        };
        let top_k = settings.integer("top_k", 0..=u32::MAX as usize)?.map(|count| count as u32);
        Self::new(
            settings,
            ["top_p", "min_p", "repetition_penalty", "suppress_tokens"],
            stop_tokens,
            temperature,
            top_k,
        )
    }

    /// GGUF has no `do_sample`, so a temperature or a filter stands for it.
    pub(crate) fn of_gguf(metadata: &Object, stop_tokens: Vec<u32>) -> Result<Self> {
        let [temperature, top_k, top_p, min_p, penalty] =
            &["temp", "top_k", "top_p", "min_p", "penalty_repeat"].map(|name| format!("general.sampling.{name}"));
        let is_filtered = [top_k, top_p, min_p].iter().any(|key| metadata.get(key).is_some());
        let temperature = metadata.number(temperature, 0.0..=MAX_TEMPERATURE)?.unwrap_or(is_filtered.into());
        // Any count below 1 keeps all.
        let top_k = metadata.typed(top_k, "a whole number", |value| u32::try_from(value.as_i64()?.max(0)).ok())?;
        let is_zero = |key| metadata.get(key).map(|value| value.as_f64() == Some(0.0));
        for key in UNSUPPORTED_IN_GGUF.into_iter().filter(|key| is_zero(key) == Some(false)) {
            tracing::warn!("the model's `{key}` is not supported, and tokens are sampled without it");
        }
        let keys = [top_p, min_p, penalty, "tokenizer.ggml.suppress_tokens"];
        let mut defaults = Self::new(metadata, keys, stop_tokens, temperature, top_k)?;
        // The penalty then looks back over no tokens.
        if is_zero("general.sampling.penalty_last_n") == Some(true) {
            defaults.repetition_penalty = 1.0;
        }
        Ok(defaults)
    }

    /// Reads the settings that the formats differ only in the keys of.
    fn new(
        settings: &Object,
        [top_p, min_p, repetition_penalty, suppress_tokens]: [&str; 4],
        mut stop_tokens: Vec<u32>,
        temperature: f64,
        top_k: Option<u32>,
    ) -> Result<Self> {
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Ok(Self {
            stop_tokens,
            suppress_tokens: suppressed(settings, suppress_tokens)?,
            temperature: temperature as f32,
            top_k: top_k.unwrap_or(50),
            top_p: settings.number(top_p, 0.0..=1.0)?.unwrap_or(1.0) as f32,
            min_p: settings.number(min_p, 0.0..=1.0)?.unwrap_or(0.0) as f32,
            repetition_penalty: settings.number(repetition_penalty, 0.01..=100.0)?.unwrap_or(1.0) as f32,
            ..Self::NEUTRAL
        })
    }
}

/// As in transformers, a number that is no token's id suppresses nothing.
fn suppressed(json: &Object, key: &str) -> Result<Vec<u32>> {
    let list = |value: &Value| value.as_array()?.iter().map(Value::as_i64).collect::<Option<BTreeSet<_>>>();
    let numbers = json.typed(key, "a list of token ids", list)?.unwrap_or_default();
    Ok(numbers.into_iter().filter_map(|number| u32::try_from(number).ok()).collect())
}

fn stop_tokens(json: &Object) -> Result<Vec<u32>> {
    let id = |value: &Value| u32::try_from(value.as_u64()?).ok();
    let ids = json.typed(STOP_KEY, "a token id or a list of them", |value| match value.as_array() {
        Some(list) => list.iter().map(id).collect(),
        None => Some(vec![id(value)?]),
    })?;
    Ok(ids.unwrap_or_default())
}
