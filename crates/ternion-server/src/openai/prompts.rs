//! Reads `messages` and `prompt`.

use serde_json::Value;
use ternion_service::{Prompt, Request};
use ternion_text::{Conversation, Message};

use crate::read::tools::{self, Offer};
use crate::read::{Field, Fields, History, unsupported};
use crate::{Api, ApiError, Result};

/// A request with the conversation in `body`, and the choice among its tools.
pub fn chat(body: &mut Fields, api: &Api) -> Result<Request> {
    let mut history = History::new(api);
    body.require("messages")?.list(|it| add_message(it.object()?, &mut history))?;
    let Offer { tools, choice, is_parallel } = Offer::of_openai(body)?;
    let mut conversation = Conversation { tools, ..history.finish()?.into() };
    apply_ending(&mut conversation, body)?;
    let request = Request::new(Prompt::Chat(conversation));
    Ok(Request { tool_choice: choice, parallel_calls: is_parallel, separates_reasoning: true, ..request })
}

/// A prompt ends with the header of a new reply, within the last message, or after that message.
fn apply_ending(conversation: &mut Conversation, body: &mut Fields) -> Result<()> {
    const CONTINUE: &str = "continue_final_message";
    let adds_header = body.get("add_generation_prompt", Field::boolean)?;
    if !body.flag(CONTINUE)? {
        conversation.omits_generation_prompt = adds_header == Some(false);
        return Ok(());
    }
    if adds_header == Some(true) {
        return Err(ApiError::field(CONTINUE, "this and `add_generation_prompt` cannot both be true"));
    }
    let last = conversation.messages.pop_if(|last| last.role == "assistant" && last.calls.is_empty());
    let problem = || ApiError::field(CONTINUE, "the last message must be the assistant's, with no calls");
    conversation.beginning = last.ok_or_else(problem)?.content;
    Ok(())
}

fn add_message(mut fields: Fields, history: &mut History) -> Result<()> {
    let role = history.role(&mut fields, &["system", "developer", "user", "assistant", "tool"])?;
    unsupported::refuse_any(&mut fields, unsupported::IN_MESSAGE)?;
    let may_be_empty = matches!(role, "assistant" | "tool");
    let mut content = if may_be_empty { fields.take("content") } else { Some(fields.require("content")?) };
    let mut message = Message::new(role, "");
    if let ("assistant", Some(Field { value: Value::Array(parts), .. })) = (role, &mut content) {
        message.reasoning = take_thinking(parts);
    }
    if let Some(content) = content.or_else(|| fields.take("refusal")) {
        message = Message { reasoning: message.reasoning, ..history.message(role, content)? };
    }
    if let Some(reasoning) = fields.take("reasoning_content").or_else(|| fields.take("reasoning")) {
        message.reasoning = reasoning.string()?;
    }
    let call = |call: Field| tools::past_call(call.object()?, "id", &mut history.allowance);
    message.calls = fields.get("tool_calls", |calls| calls.list(call))?.unwrap_or_default();
    message.call_id = fields.get("tool_call_id", Field::string)?.unwrap_or_default();
    history.messages.push(message);
    Ok(())
}

/// Frameworks leave other vendors' thinking among an answer's parts, and their calls, which `tool_calls` repeats.
fn take_thinking(parts: &mut Vec<Value>) -> String {
    let kinds = ["thinking", "redacted_thinking", "reasoning", "tool_use"];
    let taken: Vec<_> = parts.extract_if(.., |part| kinds.iter().any(|kind| part["type"] == *kind)).collect();
    taken
        .iter()
        .filter_map(|part| ["thinking", "reasoning", "text"].iter().find_map(|key| part[key].as_str()))
        .collect()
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
