//! Rotary position settings, in the spellings of transformers 4 and 5.

use std::ops::RangeInclusive;

use super::MAX_CONTEXT;
use crate::Result;
use crate::json::Object;

const THETA: RangeInclusive<f64> = 1.0..=1e15;
const FACTOR: RangeInclusive<f64> = 1e-6..=1e6;

/// Rotary position encoding, which pairs the first half of what it turns with the second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// How many of a head's leading elements turn: an even number.
    pub width: usize,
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
    /// Every wavelength is stretched alike.
    Linear {
        /// By how much.
        factor: f64,
    },
    /// YaRN: like `Llama3`, but blended by the pair's index, and with longer queries and keys.
    Yarn(Yarn),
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

/// The settings of [`RopeScaling::Yarn`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// How much the long wavelengths are stretched.
    pub factor: f64,
    /// Pairs that turn more often than this within the original context are kept.
    pub beta_fast: f64,
    /// Pairs that turn less often than this are stretched in full.
    pub beta_slow: f64,
    /// Whether the blend starts and ends at whole pairs.
    pub truncate: bool,
    /// Multiplies the cosines and sines.
    pub attention_factor: f64,
    /// The context before it was extended.
    pub original_context: usize,
}

impl Rope {
    /// `partial` says whether the architecture can turn less than a whole head.
    pub(super) fn parse(config: &Object, head_dim: usize, partial: bool, context: usize) -> Result<Self> {
        // A `rope_scaling` with anything in it replaces `rope_parameters` whole.
        let parameters = match config.object("rope_scaling")?.filter(|scaling| scaling.keys().next().is_some()) {
            Some(scaling) => Some(scaling),
            None => config.object("rope_parameters")?,
        };
        let innermost = |key| parameters.as_ref().filter(|inner| inner.get(key).is_some()).unwrap_or(config);

        let key = "partial_rotary_factor";
        let expected = if partial { "a fraction that turns whole pairs of a head" } else { "1 in this architecture" };
        let width = innermost(key).typed(key, expected, |value| {
            let fraction = value.as_f64().filter(|&fraction| fraction == 1.0 || partial && fraction < 1.0)?;
            Some((head_dim as f64 * fraction) as usize).filter(|&width| width > 0 && width.is_multiple_of(2))
        })?;

        let theta = innermost("rope_theta").required_number("rope_theta", THETA)?;
        let scaling = match &parameters {
            Some(parameters) => scaling(config, parameters, context)?,
            None => RopeScaling::None,
        };
        Ok(Self { width: width.unwrap_or(head_dim), theta, scaling })
    }

    /// Publishers tell users to add YaRN without raising `max_position_embeddings`, so it implies a context.
    pub(super) fn extended_context(&self) -> Option<usize> {
        let RopeScaling::Yarn(yarn) = self.scaling else { return None };
        Some(((yarn.original_context as f64 * yarn.factor) as usize).min(MAX_CONTEXT))
    }
}

fn scaling(config: &Object, parameters: &Object, context: usize) -> Result<RopeScaling> {
    if let Some(key) = parameters.keys().find(|key| parameters.get(key).is_some_and(|value| value.is_object())) {
        return Err(parameters.error(key, "is an object; RoPE settings for each layer type are not supported yet"));
    }
    // For this key alone, the outer value wins.
    let original = |json: &Object| json.integer("original_max_position_embeddings", 1..=MAX_CONTEXT);
    let original_context = original(config)?.or(original(parameters)?).unwrap_or(context);

    let key = if parameters.get("rope_type").is_some() { "rope_type" } else { "type" };
    match parameters.string(key)? {
        None | Some("default") => Ok(RopeScaling::None),
        Some("linear") => Ok(RopeScaling::Linear { factor: parameters.required_number("factor", FACTOR)? }),
        Some("llama3") => llama3(parameters, original_context),
        Some("yarn") => yarn(parameters, original_context, context).map(RopeScaling::Yarn),
        Some(other) => {
            let problem =
                format_args!("is `{other}`; only `default`, `linear`, `llama3` and `yarn` RoPE are supported");
            Err(parameters.error(key, problem))
        }
    }
}

fn llama3(parameters: &Object, original_context: usize) -> Result<RopeScaling> {
    let factor = |key| parameters.required_number(key, FACTOR);
    let (low_freq_factor, high_freq_factor) = (factor("low_freq_factor")?, factor("high_freq_factor")?);
    if high_freq_factor < low_freq_factor {
        return Err(parameters.error("high_freq_factor", "must not be less than `low_freq_factor`"));
    }
    Ok(RopeScaling::Llama3 { factor: factor("factor")?, low_freq_factor, high_freq_factor, original_context })
}

fn yarn(parameters: &Object, original_context: usize, context: usize) -> Result<Yarn> {
    // Transformers takes a zero for an absent key.
    let nonzero = |key| parameters.number(key, 0.0..=1e6).map(|number| number.filter(|&number| number > 0.0));
    let factor = parameters.number("factor", FACTOR)?.unwrap_or(context as f64 / original_context as f64);
    let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(turned), Some(all)) => growth(turned) / growth(all),
        _ => growth(1.0),
    };
    Ok(Yarn {
        factor,
        beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
        beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
        truncate: parameters.is_set("truncate")? || !parameters.mentions("truncate"),
        attention_factor: parameters.number("attention_factor", FACTOR)?.unwrap_or(implied),
        original_context,
    })
}
