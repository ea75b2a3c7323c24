//! Rotary position settings, in the spellings of transformers 4 and 5.

use std::ops::RangeInclusive;

use super::MAX_CONTEXT;
use crate::Result;
use crate::json::Object;

const THETA: RangeInclusive<f64> = 1.0..=1e15;
const FACTOR: RangeInclusive<f64> = 1e-6..=1e6;

/// Rotary position encoding over the whole of each head, pairing its first half with its second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// The base of the frequencies.
    pub theta: f64,
    /// How the frequencies are then adjusted.
    pub scaling: RopeScaling,
}

/// An adjustment of the rotary frequencies, for contexts longer than the model first learned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    /// The frequencies are used as they are.
    None,
    /// Llama 3.1: long wavelengths are stretched, short ones kept, and those between blended.
    Llama3 {
        /// How much the long wavelengths are stretched.
        factor: f64,
        /// Wavelengths above `original_context / low_freq_factor` are long.
        low_freq_factor: f64,
        /// Wavelengths below `original_context / high_freq_factor` are short. Never below `low_freq_factor`.
        high_freq_factor: f64,
        /// The context before it was extended.
        original_context: usize,
    },
}

impl Rope {
    pub(super) fn parse(config: &Object, default_theta: f64, context: usize) -> Result<Self> {
        // A `rope_scaling` with anything in it replaces `rope_parameters` whole.
        let parameters = match config.object("rope_scaling")?.filter(|scaling| scaling.keys().next().is_some()) {
            Some(scaling) => Some(scaling),
            None => config.object("rope_parameters")?,
        };
        let innermost = |key| parameters.as_ref().filter(|inner| inner.get(key).is_some()).unwrap_or(config);

        let key = "partial_rotary_factor";
        let whole_head = "1 (rotating only part of a head is not supported yet)";
        innermost(key).typed(key, whole_head, |value| value.as_f64().filter(|&factor| factor == 1.0))?;

        let theta = innermost("rope_theta").number("rope_theta", THETA)?.unwrap_or(default_theta);
        let scaling = match &parameters {
            Some(parameters) => scaling(config, parameters, context)?,
            None => RopeScaling::None,
        };
        Ok(Self { theta, scaling })
    }
}

fn scaling(config: &Object, parameters: &Object, context: usize) -> Result<RopeScaling> {
    if let Some(key) = parameters.keys().find(|key| parameters.get(key).is_some_and(|value| value.is_object())) {
        return Err(parameters.error(key, "is an object; RoPE settings for each layer type are not supported yet"));
    }
    let key = if parameters.get("rope_type").is_some() { "rope_type" } else { "type" };
    match parameters.string(key)? {
        None | Some("default") => Ok(RopeScaling::None),
        Some("llama3") => llama3(config, parameters, context),
        Some(other) => {
            Err(parameters.error(key, format_args!("is `{other}`; only `default` and `llama3` RoPE are supported")))
        }
    }
}

fn llama3(config: &Object, parameters: &Object, context: usize) -> Result<RopeScaling> {
    let factor = |key| parameters.number(key, FACTOR)?.ok_or_else(|| parameters.missing(key));
    let (low_freq_factor, high_freq_factor) = (factor("low_freq_factor")?, factor("high_freq_factor")?);
    if high_freq_factor < low_freq_factor {
        return Err(parameters.error("high_freq_factor", "must not be less than `low_freq_factor`"));
    }
    // For this key alone, the outer value wins.
    let original = |json: &Object| json.integer("original_max_position_embeddings", 1..=MAX_CONTEXT);
    let original_context = original(config)?.or(original(parameters)?).unwrap_or(context);
    Ok(RopeScaling::Llama3 { factor: factor("factor")?, low_freq_factor, high_freq_factor, original_context })
}
