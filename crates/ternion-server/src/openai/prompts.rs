//! Reads `messages` and `prompt`.

use serde_json::Value;
use ternion_service::{Prompt, Request};
use ternion_text::{Conversation, Message};

use crate::Result;
use crate::read::tools::{self, Offer};
use crate::read::{Field, Fields, History, settings, unsupported};

/// A request with everything in `body` that goes into the prompt, and the choice among its tools.
pub fn chat(body: &mut Fields) -> Result<Request> {
    let mut history = History::default();
    history.messages = body.require("messages")?.list(|it| message(it.object()?, &mut history))?;
    let Offer { tools, choice, is_parallel } = Offer::of_openai(body)?;
    let mut conversation = Conversation { tools, ..history.finish()?.into() };
    settings::apply_effort(&mut conversation, body.take("reasoning_effort"))?;
    settings::apply_variables(&mut conversation, body)?;
    let request = Request::new(Prompt::Chat(conversation));
    Ok(Request { tool_choice: choice, parallel_calls: is_parallel, separates_reasoning: true, ..request })
}

fn message(mut message: Fields, history: &mut History) -> Result<Message> {
    let role = history.role(&mut message, &["system", "developer", "user", "assistant", "tool"])?;
    unsupported::refuse_any(&mut message, unsupported::IN_MESSAGE)?;
    let may_be_empty = matches!(role, "assistant" | "tool");
    let mut content = if may_be_empty { message.take("content") } else { Some(message.require("content")?) };
    // Frameworks leave other vendors' thinking and calls among an answer's parts.
    if let ("assistant", Some(Field { value: Value::Array(parts), .. })) = (role, &mut content) {
        parts.retain(|part| !["thinking", "reasoning", "tool_use"].iter().any(|kind| part["type"] == *kind));
    }
    let reasoning = message.take("reasoning_content").or_else(|| message.take("reasoning"));
    let call =
        |call: Field| (call.value["type"] != "custom").then(|| tools::past_call(call.object()?, "id")).transpose();
    let calls = message.get("tool_calls", |calls| calls.list(call))?;
    Ok(Message {
        role: role.into(),
        content: content.map(|content| history.text(content)).transpose()?.unwrap_or_default(),
        reasoning: reasoning.map(Field::string).transpose()?.unwrap_or_default(),
        calls: calls.into_iter().flatten().flatten().collect(),
        call_id: message.get("tool_call_id", Field::string)?.unwrap_or_default(),
    })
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
