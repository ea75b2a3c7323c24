//! Reads how tokens are chosen, whether the model thinks, and the format of its answer.

use serde_json::json;
use ternion_service::{Request, Sampling};
use ternion_text::{Conversation, Format};

use super::{Field, Fields};
use crate::{ApiError, Result};

/// Completes `request` with the fields that every protocol takes, beyond its own.
pub fn common(request: Request, body: &mut Fields) -> Result<Request> {
    Ok(Request { sampling: sampling(body)?, ..request })
}

/// The service holds these to their ranges. Only the temperature has a narrower one in the protocols.
pub fn sampling(body: &mut Fields) -> Result<Sampling> {
    let temperature = |field: Field| match field.value.as_f64() {
        Some(0.0..=2.0) => field.number(),
        Some(_) | None => Err(field.expected("a number from 0 to 2")),
    };
    // vLLM's clients switch top-k off with -1, and OpenAI's seeds are signed.
    let top_k = |field: Field| Ok(field.integer(-1..=u32::MAX.into())?.max(0) as u32);
    let seed = |field: Field| Ok(field.integer(i64::MIN.into()..=u64::MAX.into())? as u64);
    Ok(Sampling {
        temperature: body.get("temperature", temperature)?,
        top_k: body.get("top_k", top_k)?,
        top_p: body.get("top_p", Field::number)?,
        min_p: body.get("min_p", Field::number)?,
        seed: body.get("seed", seed)?,
        repetition_penalty: body.get("repetition_penalty", Field::number)?,
        frequency_penalty: body.get("frequency_penalty", Field::number)?,
        presence_penalty: body.get("presence_penalty", Field::number)?,
        logit_bias: body.get("logit_bias", |field| field.object()?.into_entries().map(bias).collect())?,
    })
}

fn bias((token, bias): (String, Field)) -> Result<(u32, f32)> {
    Ok((token.parse().map_err(|_| bias.refuse("each key must be a token id"))?, bias.number()?))
}

/// A string or a list of them. A form whose field was left blank sends an empty one.
pub fn stops(stops: Field) -> Result<Vec<String>> {
    let stops = if stops.value.is_array() { stops.list(Field::string)? } else { vec![stops.string()?] };
    Ok(stops.into_iter().filter(|stop| !stop.is_empty()).collect())
}

/// Most templates have only a switch, and the others find the effort among their variables.
pub fn apply_effort(conversation: &mut Conversation, effort: Option<Field>) -> Result<()> {
    let Some(effort) = effort else { return Ok(()) };
    let effort = effort.one_of(&["none", "minimal", "low", "medium", "high", "xhigh", "max"])?;
    let thinks = !matches!(effort, "none" | "minimal");
    conversation.thinking = Some(thinks);
    conversation.variables.extend(thinks.then(|| ("reasoning_effort".into(), effort.into())));
    Ok(())
}

/// `chat_template_kwargs`, whose switch for thinking overrides any other.
pub fn apply_variables(conversation: &mut Conversation, body: &mut Fields) -> Result<()> {
    let Some(variables) = body.get("chat_template_kwargs", Field::object)? else { return Ok(()) };
    for (name, Field { path, value }) in variables.into_entries().filter(|(_, field)| !field.value.is_null()) {
        match &*name {
            "messages" | "tools" | "add_generation_prompt" => {
                return Err(ApiError::field(path, format!("`{name}` comes from the request itself")));
            }
            "enable_thinking" | "thinking" => {
                conversation.thinking = Some(Field { path: format!("{path}.{name}"), value }.boolean()?);
            }
            _ => drop(conversation.variables.insert(name, value)),
        }
    }
    Ok(())
}

/// A format as the protocols give it. Chat completions have the schema one level further down than the other two.
pub fn format(format: Field) -> Result<Option<Format>> {
    let mut format = format.object()?;
    let kind = format.require("type")?.one_of(&["text", "json_object", "json_schema"])?;
    let mut format = format.get("json_schema", Field::object)?.unwrap_or(format);
    let is_strict = format.flag("strict")?;
    let schema = match kind {
        "text" => None,
        // llama.cpp's clients give a schema here too.
        "json_object" => Some(format.get("schema", Field::json_object)?.unwrap_or_else(|| json!({"type": "object"}))),
        _ => Some(format.require("schema")?.json_object()?),
    };
    Ok(schema.map(|schema| Format::Json { schema, is_strict }))
}
