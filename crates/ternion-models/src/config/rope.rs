//! Rotary position settings, in the spellings of transformers 4 and 5.

use serde_json::Value;
use ternion_formats::Result;
use ternion_formats::json::Object;

use super::Rotary;
use super::values::{Context, Correction, Stretch, Theta};
use crate::layers::{Rope, RopeScaling, Yarn};

/// A `rope_scaling` with anything in it replaces `rope_parameters` whole.
pub fn parameters(config: &Object) -> Result<Option<Object>> {
    match config.object("rope_scaling")?.filter(|scaling| scaling.keys().next().is_some()) {
        Some(scaling) => Ok(Some(scaling)),
        None => config.object("rope_parameters"),
    }
}

/// `context` is `max_position_embeddings`.
pub fn read(config: &Object, head_dim: usize, rotary: Rotary, context: usize) -> Result<Rope> {
    let partial = rotary == Rotary::Partial;
    let parameters = parameters(config)?;
    let innermost = |key| parameters.as_ref().filter(|inner| inner.get(key).is_some()).unwrap_or(config);

    let key = "partial_rotary_factor";
    let expected = if partial { "a fraction that turns whole pairs of a head" } else { "1 in this architecture" };
    let width = innermost(key).typed(key, expected, |value| {
        let fraction = value.as_f64().filter(|&fraction| fraction == 1.0 || partial && fraction < 1.0)?;
        Some((head_dim as f64 * fraction) as usize).filter(|&width| width > 0 && width.is_multiple_of(2))
    })?;

    of_width(config, width.unwrap_or(head_dim), context)
}

/// Likewise, where another key says how many elements turn.
pub fn of_width(config: &Object, width: usize, context: usize) -> Result<Rope> {
    let parameters = parameters(config)?;
    let holder = parameters.as_ref().filter(|inner| inner.get("rope_theta").is_some()).unwrap_or(config);
    let Theta(theta) = holder.require("rope_theta")?;
    let scaling = match &parameters {
        Some(parameters) => scaling(config, parameters, width, context)?,
        None => RopeScaling::None,
    };
    Ok(Rope { width, theta, scaling, divisors: Vec::new() })
}

/// The RoPE of one type of layer, where `rope_parameters` has an entry for each. Transformers 4 has its base under
/// `theta_key`, and any scaling under `rope_scaling`, which is for full attention alone.
pub fn of_layer_type(
    config: &Object,
    layer_type: &str,
    theta_key: &str,
    head_dim: usize,
    context: usize,
) -> Result<Rope> {
    let own = config.object("rope_parameters")?.map(|all| all.object(layer_type)).transpose()?.flatten();
    let older = config.object("rope_scaling")?.filter(|_| layer_type == "full_attention");
    let own_keys = config.get("rope_parameters").map_or(&Value::Null, |all| &all[layer_type]);
    let parameters = older.map(|older| older.with_defaults(own_keys)).or(own);
    let stated = parameters.as_ref().map(|it| it.field("rope_theta")).transpose()?.flatten();
    let Theta(theta) = stated.map_or_else(|| config.require(theta_key), Ok)?;
    let Some(parameters) = parameters else { return Ok(Rope::plain(head_dim, theta)) };
    if parameters.string("rope_type")? == Some("proportional") {
        return proportional(&parameters, head_dim, theta);
    }
    super::expect(&parameters, "partial_rotary_factor", &1.0.into())?;
    Ok(Rope { scaling: scaling(config, &parameters, head_dim, context)?, ..Rope::plain(head_dim, theta) })
}

/// The pairs and their frequencies are those of the whole head, but only the first of them turn.
fn proportional(parameters: &Object, head_dim: usize, theta: f64) -> Result<Rope> {
    let turning =
        (parameters.number("partial_rotary_factor", 0.0..=1.0)?.unwrap_or(1.0) * head_dim as f64) as usize / 2;
    let factor = parameters.field::<Stretch>("factor")?.map_or(1.0, |factor| factor.0 as f32);
    let divisors = (0..head_dim / 2).map(|pair| if pair < turning { factor } else { f32::INFINITY }).collect();
    Ok(Rope { divisors, ..Rope::plain(head_dim, theta) })
}

/// LongRoPE, whose `attention_factor` follows from how far it stretches the context unless it is stated.
pub fn long(
    divisors: [Vec<f32>; 2],
    attention_factor: Option<f64>,
    stretch: f64,
    original_context: usize,
) -> RopeScaling {
    let implied = (1.0 + stretch.max(1.0).ln() / (original_context.max(2) as f64).ln()).sqrt();
    RopeScaling::Long { divisors, attention_factor: attention_factor.unwrap_or(implied), original_context }
}

fn read_long(parameters: &Object, width: usize, original_context: usize, context: usize) -> Result<RopeScaling> {
    let list = |key| {
        let divisor = |value: &Value| value.as_f64().filter(|it| (1e-6..=1e6).contains(it)).map(|it| it as f32);
        let convert =
            |list: &Value| list.as_array().filter(|list| list.len() == width / 2)?.iter().map(divisor).collect();
        parameters
            .typed(key, format_args!("a list of {} positive numbers", width / 2), convert)?
            .ok_or_else(|| parameters.missing(key))
    };
    let number = |key| parameters.field::<Stretch>(key).map(|it| it.map(|it| it.0));
    let stretch = number("factor")?.unwrap_or(context as f64 / original_context as f64);
    Ok(long([list("short_factor")?, list("long_factor")?], number("attention_factor")?, stretch, original_context))
}

fn scaling(config: &Object, parameters: &Object, width: usize, context: usize) -> Result<RopeScaling> {
    if let Some(key) = parameters.keys().find(|key| parameters.get(key).is_some_and(|value| value.is_object())) {
        return Err(parameters.error(key, "is an object; this architecture has no RoPE settings for each layer type"));
    }
    // For this key alone, the outer value wins.
    let original = |json: &Object| json.field::<Context>("original_max_position_embeddings");
    let original_context = original(config)?.or(original(parameters)?).map_or(context, |it| it.0);

    let key = if parameters.get("rope_type").is_some() { "rope_type" } else { "type" };
    match parameters.string(key)? {
        None | Some("default") => Ok(RopeScaling::None),
        Some("linear") => Ok(RopeScaling::Linear { factor: parameters.require::<Stretch>("factor")?.0 }),
        Some("llama3") => llama3(parameters, original_context),
        // The first Phi-3 models have the older names.
        Some("longrope" | "su") => read_long(parameters, width, original_context, context),
        Some("yarn") if parameters.get("long_factor").is_some() => {
            read_long(parameters, width, original_context, context)
        }
        Some("yarn") => yarn(parameters, original_context, context).map(RopeScaling::Yarn),
        Some(other) => {
            let problem = format_args!(
                "is `{other}`; only `default`, `linear`, `llama3`, `yarn` and `longrope` RoPE are supported"
            );
            Err(parameters.error(key, problem))
        }
    }
}

fn llama3(parameters: &Object, original_context: usize) -> Result<RopeScaling> {
    let factor = |key| parameters.require(key).map(|Stretch(factor)| factor);
    let low_freq_factor = factor("low_freq_factor")?;
    let high_freq_factor = factor("high_freq_factor")?;
    if high_freq_factor < low_freq_factor {
        return Err(parameters.error("high_freq_factor", "must not be less than `low_freq_factor`"));
    }
    Ok(RopeScaling::Llama3 { factor: factor("factor")?, low_freq_factor, high_freq_factor, original_context })
}

fn yarn(parameters: &Object, original_context: usize, context: usize) -> Result<Yarn> {
    // Transformers takes a zero for an absent key.
    let nonzero = |key| parameters.field::<Correction>(key).map(|it| it.map(|it| it.0).filter(|&it| it > 0.0));
    let factor = parameters.field::<Stretch>("factor")?.map_or(context as f64 / original_context as f64, |it| it.0);
    let usual = Yarn::new(factor, original_context);
    let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(turned), Some(all)) => Yarn::growth(factor, turned) / Yarn::growth(factor, all),
        _ => usual.attention_factor,
    };
    Ok(Yarn {
        beta_fast: nonzero("beta_fast")?.unwrap_or(usual.beta_fast),
        beta_slow: nonzero("beta_slow")?.unwrap_or(usual.beta_slow),
        truncate: parameters.is_set("truncate")? || !parameters.mentions("truncate"),
        attention_factor: parameters.field::<Stretch>("attention_factor")?.map_or(implied, |it| it.0),
        ..usual
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config;
    use crate::families::llama;

    /// The RoPE and the context of a Llama with these keys.
    fn read(keys: Value) -> (Rope, usize) {
        let json = Object::literal("config.json", &keys).with_defaults(&llama::defaults());
        let mut decoder = config::decoder(&json, config::values::Epsilon(1e-6)).unwrap();
        (config::attention(&json, &mut decoder, Rotary::Whole).unwrap().rope.unwrap(), decoder.context)
    }

    fn llama3(factor: f64) -> Value {
        json!({"rope_type": "llama3", "factor": factor, "low_freq_factor": 1, "high_freq_factor": 4.0,
           "original_max_position_embeddings": 8192})
    }

    #[test]
    fn rope_is_read_in_either_spelling() {
        let rope = |keys| read(keys).0;
        let plain = |theta| Rope { width: 128, theta, scaling: RopeScaling::None, divisors: Vec::new() };
        let scaled = |theta, original_context| Rope {
            width: 128,
            theta,
            scaling: RopeScaling::Llama3 { factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_context },
            divisors: Vec::new(),
        };
        assert_eq!(rope(json!({"rope_theta": 100000, "rope_scaling": null})), plain(1e5));
        assert_eq!(
            rope(json!({"rope_theta": 2, "rope_scaling": {}, "rope_parameters": {"rope_theta": 3}})),
            plain(3.0)
        );
        assert_eq!(rope(json!({"rope_theta": 5e5, "rope_parameters": llama3(8.0)})), scaled(5e5, 8192));
        assert_eq!(rope(json!({"rope_scaling": llama3(8.0), "rope_parameters": {"rope_theta": 3}})), scaled(1e4, 8192));
        assert_eq!(rope(json!({"rope_scaling": llama3(8.0), "original_max_position_embeddings": 64})), scaled(1e4, 64));
        let old = json!({"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4});
        assert_eq!(rope(json!({"rope_scaling": old, "max_position_embeddings": 512})), scaled(1e4, 512));
    }

    #[test]
    fn yarn_fills_in_what_is_left_out() {
        let yarn = |mut keys: Value| {
            keys["type"] = "yarn".into();
            let (rope, context) = read(json!({"max_position_embeddings": 1000, "rope_scaling": keys}));
            let RopeScaling::Yarn(yarn) = rope.scaling else { panic!("not YaRN") };
            (yarn.factor, (yarn.attention_factor * 1e4).round(), yarn.beta_fast, yarn.truncate, context)
        };
        assert_eq!(yarn(json!({"factor": 4})), (4.0, 11386.0, 32.0, true, 4000));
        assert_eq!(
            yarn(json!({"factor": null, "original_max_position_embeddings": 250})),
            (4.0, 11386.0, 32.0, true, 1000)
        );
        assert_eq!(yarn(json!({"factor": 0.5, "beta_fast": 0, "truncate": null})), (0.5, 10000.0, 32.0, false, 1000));
        assert_eq!(yarn(json!({"factor": 4, "mscale": 2})).1, 11386.0);
        assert_eq!(yarn(json!({"factor": 4, "mscale": 2, "mscale_all_dim": 2})).1, 10000.0);
    }
}
