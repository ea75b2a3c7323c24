//! Reads `messages` and `prompt`.

use serde_json::Value;
use ternion_service::Prompt;
use ternion_text::Message;

use super::unsupported;
use crate::Result;
use crate::fields::Field;

pub fn conversation(messages: Field) -> Result<Prompt> {
    messages.list(message).map(Prompt::Chat)
}

fn message(message: Field) -> Result<Message> {
    let mut message = message.object()?;
    let role = message.require("role")?;
    let role = match role.value.as_str() {
        Some(known @ ("system" | "user" | "assistant")) => known,
        Some("developer") => "system",
        Some("tool" | "function") => return Err(unsupported::refusal(&role, "tool calls are not supported")),
        Some(_) | None => return Err(role.refuse("expected system, developer, user or assistant")),
    };
    unsupported::refuse_any(&mut message, unsupported::IN_MESSAGE)?;
    let content = match role {
        "assistant" => message.get("content", content)?.unwrap_or_default(),
        _ => content(message.require("content")?)?,
    };
    Ok(Message { role: role.into(), content })
}

fn content(content: Field) -> Result<String> {
    match content.value {
        Value::String(text) => Ok(text),
        Value::Array(_) => Ok(content.list(part)?.join("\n")),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::Object(_) => {
            Err(content.expected("a string or a list of text parts"))
        }
    }
}

fn part(part: Field) -> Result<String> {
    let mut part = part.object()?;
    let kind = part.require("type")?;
    if kind.value != "text" {
        return Err(unsupported::refusal(&kind, "only parts of type `text` are supported: no images, audio or files"));
    }
    part.require("text")?.string()
}

/// A text, a list of token ids, or a list of either.
pub fn prompts(prompt: Field, vocabulary: usize) -> Result<Vec<Prompt>> {
    let one = |prompt: Field| match prompt.value {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(_) => prompt.tokens(vocabulary).map(Prompt::Tokens),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::Object(_) => {
            Err(prompt.expected("a string or a list of token ids"))
        }
    };
    let is_batch = prompt.value.get(0).is_some_and(|first| !first.is_number());
    if is_batch { prompt.list(one) } else { Ok(vec![one(prompt)?]) }
}
