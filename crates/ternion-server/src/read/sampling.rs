//! Reads how tokens are chosen.

use serde_json::Value;
use ternion_service::Sampling;

use super::{Field, Fields, unsupported};
use crate::Result;

/// The service holds these to their ranges. Only the temperature has a narrower one in the protocols.
pub fn read(body: &mut Fields) -> Result<Sampling> {
    let temperature = |field: Field| match field.value.as_f64() {
        Some(0.0..=2.0) => field.number(),
        Some(_) | None => Err(field.expected("a number from 0 to 2")),
    };
    // vLLM's clients switch top-k off with -1.
    let top_k = |field: Field| Ok(field.integer(-1..=u32::MAX.into())?.max(0) as u32);
    let sampling = Sampling {
        temperature: body.get("temperature", temperature)?,
        top_k: body.get("top_k", top_k)?,
        top_p: body.get("top_p", Field::number)?,
        min_p: body.get("min_p", Field::number)?,
        seed: body.get("seed", seed)?,
        repetition_penalty: body.get_any(&["repetition_penalty", "repeat_penalty"], Field::number)?,
        frequency_penalty: body.get("frequency_penalty", Field::number)?,
        presence_penalty: body.get("presence_penalty", Field::number)?,
        logit_bias: body.get("logit_bias", biases)?,
    };
    body.get("samplers", |samplers| check_order(samplers, sampling.temperature))?;
    let Some(window) = body.take("repeat_last_n") else { return Ok(sampling) };
    within_window(sampling, window)
}

/// OpenAI's seeds are signed. In vLLM and llama.cpp, -1 asks for a random one.
fn seed(field: Field) -> Result<u64> {
    let seed = field.integer(i64::MIN.into()..=u64::MAX.into())?;
    Ok(if seed == -1 { Sampling::random_seed() } else { seed as u64 })
}

/// llama.cpp's list of the samplers to apply, in order. Those that Ternion lacks do nothing unless they are switched on,
/// which is refused. A temperature of 0 or 1 gives the same tokens wherever it comes.
fn check_order(samplers: Field, temperature: Option<f32>) -> Result<()> {
    const ORDER: [&str; 4] = ["temperature", "top_k", "top_p", "min_p"];
    let refusal = unsupported::refusal(&samplers, &format!("{} are not supported", unsupported::SAMPLERS));
    let names = samplers.list(Field::string).map_err(|_| refusal.clone())?;
    let order = &ORDER[usize::from(matches!(temperature, Some(0.0 | 1.0)))..];
    let given = names.iter().map(String::as_str).filter(|name| order.contains(name));
    if names.is_empty() || given.eq(order.iter().copied()) { Ok(()) } else { Err(refusal) }
}

/// llama.cpp's penalties look at the last so many tokens: at none with 0, and at all with -1.
fn within_window(sampling: Sampling, window: Field) -> Result<Sampling> {
    let penalizes = sampling.repetition_penalty.is_some_and(|penalty| penalty != 1.0)
        || [sampling.frequency_penalty, sampling.presence_penalty].iter().flatten().any(|&penalty| penalty != 0.0);
    let refusal = unsupported::refusal(&window, "penalties look at all tokens, so this must be -1, or 0 for none");
    match window.integer(-1..=u32::MAX.into())? {
        0 => Ok(Sampling {
            repetition_penalty: Some(1.0),
            frequency_penalty: Some(0.0),
            presence_penalty: Some(0.0),
            ..sampling
        }),
        1.. if penalizes => Err(refusal),
        _ => Ok(sampling),
    }
}

/// An object from token ids to biases, or llama.cpp's list of pairs. There, `false` bans a token.
fn biases(field: Field) -> Result<Vec<(u32, f32)>> {
    let problem = field.refuse("expected token ids, each with a number or `false`, as an object or a list of pairs");
    let bias = |token: Option<u32>, bias: &Value| {
        let bias = if *bias == false { Some(f32::NEG_INFINITY) } else { bias.as_f64().map(|bias| bias as f32) };
        token.zip(bias)
    };
    let pair = |pair: &Value| match pair.as_array()?.as_slice() {
        [token, value] => bias(token.as_u64()?.try_into().ok(), value),
        _ => None,
    };
    let biases = match &field.value {
        Value::Object(biases) => biases.iter().map(|(token, value)| bias(token.parse().ok(), value)).collect(),
        Value::Array(pairs) => pairs.iter().map(pair).collect(),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => None,
    };
    biases.ok_or(problem)
}
