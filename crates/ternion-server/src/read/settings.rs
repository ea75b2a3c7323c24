//! Reads the settings that every protocol takes: how an answer ends, whether the model thinks, and what is cached.

use std::sync::Arc;

use ternion_service::{Prompt, Request, unique_id};
use ternion_text::Conversation;

use super::{Field, Fields, formats, sampling, unsupported};
use crate::{ApiError, Result};

const MAX_STOP_TOKENS: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;
/// The limit's names in the protocols and in llama.cpp. The first that is given counts.
const LENGTHS: [&str; 4] = ["max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict"];
/// vLLM's name, and llama.cpp's two.
const BUDGETS: [&str; 3] = ["thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"];

/// Completes `request` with the fields that every protocol takes, beyond those that it has read itself.
pub fn common(mut request: Request, body: &mut Fields) -> Result<Request> {
    unsupported::refuse_any(body, unsupported::IN_REQUEST)?;
    request.max_tokens = request.max_tokens.or(max_tokens(body, 1)?);
    request.min_tokens = body.get("min_tokens", |field| field.count(0..=u32::MAX))?.unwrap_or(0);
    request.sampling = sampling::read(body)?;
    request.stop.extend(body.get("stop", stops)?.into_iter().flatten());
    request.stop_tokens = body.get("stop_token_ids", stop_tokens)?.unwrap_or_default();
    request.ignore_eos = body.flag("ignore_eos")?;
    request.format = formats::read(request.format, body)?;
    request.cache_salt = cache_salt(body)?;
    if let Prompt::Chat(conversation) = &mut request.prompt {
        let budget = thinking(conversation, body)?;
        request.thinking_budget = body.get_any(&BUDGETS, limit(0))?.or(budget).filter(|&tokens| tokens != usize::MAX);
        apply_variables(conversation, body)?;
    }
    // What is left of these is in a protocol that has no place for it.
    unsupported::refuse_any(body, unsupported::UNLESS_READ)?;
    Ok(request)
}

/// The most tokens of an answer, which must be at least `least`.
pub fn max_tokens(body: &mut Fields, least: u32) -> Result<Option<usize>> {
    let given = LENGTHS.map(|name| body.get(name, limit(least)));
    Ok(given.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().next())
}

/// Reads a number of tokens. As in llama.cpp and vLLM, -1 means no limit.
fn limit(least: u32) -> impl Fn(Field) -> Result<usize> {
    move |field| if field.value.as_f64() == Some(-1.0) { Ok(usize::MAX) } else { field.count(least..=u32::MAX) }
}

/// A string or a list of them. A form whose field was left blank sends an empty one.
pub fn stops(stops: Field) -> Result<Vec<String>> {
    let stops = if stops.value.is_array() { stops.list(Field::string)? } else { vec![stops.string()?] };
    Ok(stops.into_iter().filter(|stop| !stop.is_empty()).collect())
}

fn stop_tokens(list: Field) -> Result<Vec<u32>> {
    if list.value.get(MAX_STOP_TOKENS).is_some() {
        return Err(list.refuse(format!("the limit is {MAX_STOP_TOKENS} tokens")));
    }
    list.list(|token| Ok(token.count(0..=u32::MAX)? as u32))
}

/// llama.cpp's `cache_prompt: false` is a salt that no other request has.
fn cache_salt(body: &mut Fields) -> Result<Option<Arc<str>>> {
    let read = |field: Field| match field.value.as_str().map(str::len) {
        Some(1..=MAX_SALT_BYTES) => field.string(),
        Some(_) | None => Err(field.refuse(format!("expected a string of 1 to {MAX_SALT_BYTES} bytes"))),
    };
    let salt = body.get("cache_salt", read)?;
    let is_uncached = body.get("cache_prompt", Field::boolean)? == Some(false);
    Ok(if is_uncached { Some(unique_id("")) } else { salt }.map(Arc::from))
}

/// Applies the protocols' switches for thinking, which clients also send to one another's routes. Gives its budget.
fn thinking(conversation: &mut Conversation, body: &mut Fields) -> Result<Option<usize>> {
    apply_effort(conversation, body.take("reasoning_effort"))?;
    let mut budget = None;
    // Some clients send a word or a flag under these names, which no protocol gives a meaning.
    let mut object = |name| body.take(name).filter(|field| field.value.is_object()).map(Field::object).transpose();
    if let Some(mut reasoning) = object("reasoning")? {
        apply_effort(conversation, reasoning.take("effort"))?;
        conversation.thinking = reasoning.get("enabled", Field::boolean)?.or(conversation.thinking);
        budget = reasoning.get("max_tokens", limit(0))?;
    }
    if let Some(mut thinking) = object("thinking")? {
        conversation.thinking = Some(!matches!(&*thinking.require("type")?.string()?, "disabled" | "between_tools"));
        budget = thinking.get("budget_tokens", limit(0))?.or(budget);
    }
    Ok(budget)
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

/// vLLM's `documents`, and `chat_template_kwargs`, whose switch for thinking overrides any other.
fn apply_variables(conversation: &mut Conversation, body: &mut Fields) -> Result<()> {
    if let Some(documents) = body.get("documents", |documents| documents.list(Field::json_object))? {
        conversation.variables.insert("documents".into(), documents.into());
    }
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
