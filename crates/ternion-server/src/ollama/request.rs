//! Reads the bodies of `/api/chat` and `/api/generate`.

use serde_json::{Value, json};
use ternion_service::{Prompt, Request};
use ternion_text::{Conversation, Format, Message};

use crate::read::tools::{self, Offer};
use crate::read::{Field, Fields, History, Part, notice, settings, unsupported};
use crate::{Api, ApiError, Result};

pub fn chat(mut body: Fields, api: &Api) -> Result<Request> {
    let mut history = History::new(api);
    body.require("messages")?.list(|message| add_message(message.object()?, &mut history))?;
    let mut messages = history.finish()?;
    // A last message of the assistant's is the beginning of the answer.
    let beginning =
        messages.pop_if(|last| last.role == "assistant" && last.calls.is_empty()).unwrap_or_default().content;
    let Offer { tools, choice, is_parallel } = Offer::of_openai(&mut body)?;
    let request = answering(Conversation { messages, tools, beginning, ..Conversation::default() }, &mut body)?;
    with_settings(Request { tool_choice: choice, parallel_calls: is_parallel, ..request }, body)
}

pub fn generate(mut body: Fields, api: &Api) -> Result<Request> {
    let prompter = api.service.prompter();
    if let Some(field) = body.take("template").filter(|field| field.value != "" && field.value != json!([])) {
        return Err(unsupported::refusal(&field, "Go templates are not supported"));
    }
    let prompt = body.get("prompt", Field::string)?.unwrap_or_default();
    let system = body.get("system", Field::string)?.filter(|system| !system.is_empty());
    let suffix = body.get("suffix", Field::string)?.filter(|suffix| !suffix.is_empty());
    let earlier = body.get("context", |tokens| tokens.tokens(api.service.shape().vocabulary))?.unwrap_or_default();
    let is_raw = body.flag("raw")? || suffix.is_some() || !prompter.has_template();
    let (mut history, mut question) = (History::new(api), Message::new("user", prompt));
    add_images(&mut question, &mut body, &mut history)?;
    history.finish()?;
    if !question.images.is_empty() && (is_raw || !earlier.is_empty()) {
        return Err(ApiError::field(
            "images",
            "these need the chat template, and no `raw`, `suffix` or `context`; /api/chat takes earlier turns",
        ));
    }
    let mut request = if is_raw {
        Request { suffix, ..Request::new(Prompt::Text(question.content)) }
    } else {
        let messages = system.map(|system| Message::new("system", system)).into_iter().chain([question]);
        answering(Vec::from_iter(messages).into(), &mut body)?
    };
    if !earlier.is_empty() {
        let own = prompter.encode(&request.prompt, api.service.shape().context);
        let own = own.map_err(|error| ApiError::of_service(error, super::NAMES[0]))?;
        let start = prompter.tokenizer().encode("")?.first().is_some_and(|bos| own.first() == Some(bos));
        request.prompt = Prompt::Tokens([&earlier, &own[usize::from(start)..]].concat());
    }
    with_settings(request, body)
}

fn answering(mut conversation: Conversation, body: &mut Fields) -> Result<Request> {
    match body.take("think") {
        Some(Field { value: Value::Bool(thinks), .. }) => conversation.thinking = Some(thinks),
        level => settings::apply_effort(&mut conversation, level)?,
    }
    Ok(Request { separates_reasoning: true, ..Request::new(Prompt::Chat(conversation)) })
}

/// Most of its options have llama.cpp's names. Those for loading a model, such as `num_ctx`, are the server's to choose.
fn with_settings(mut request: Request, mut body: Fields) -> Result<Request> {
    unsupported::refuse_any(&mut body, unsupported::UNLESS_READ)?;
    request.format = body.get("format", format)?.flatten();
    let mut options = body.take("options").unwrap_or(Field { path: "options".into(), value: json!({}) }).object()?;
    let limit = options.get("num_predict", |limit| limit.integer(-2..=u32::MAX.into()))?;
    request.max_tokens = limit.map(|limit| if limit > 0 { limit as usize } else { usize::MAX });
    settings::common(request, &mut options)
}

fn format(field: Field) -> Result<Option<Format>> {
    let schema = match field.value.as_str() {
        Some("") => return Ok(None),
        Some("json") => json!({"type": "object"}),
        None if field.value.is_object() => field.value,
        Some(_) | None => return Err(field.refuse("expected `json`, or a schema as an object")),
    };
    Ok(Some(Format::Json { schema, is_strict: false }))
}

fn add_message(mut fields: Fields, history: &mut History) -> Result<()> {
    let role = history.role(&mut fields, &["system", "user", "assistant", "tool"])?;
    let mut message = Message::new(role, fields.get("content", Field::string)?.unwrap_or_default());
    add_images(&mut message, &mut fields, history)?;
    message.reasoning = fields.get("thinking", Field::string)?.unwrap_or_default();

    let call = |call: Field| tools::past_call(call.object()?, "id", &mut history.allowance);
    message.calls = fields.get("tool_calls", |calls| calls.list(call))?.unwrap_or_default();
    // Most clients send no ids. These are the same in every later request, which the prefix cache needs.
    for (index, call) in message.calls.iter_mut().enumerate().filter(|(_, call)| call.id.is_empty()) {
        call.id = format!("call_{}_{index}", history.messages.len());
    }
    if role == "tool" {
        let name = fields.get("tool_name", Field::string)?;
        let id = fields.get("tool_call_id", Field::string)?.filter(|id| !id.is_empty());
        message.call_id = id.or_else(|| unanswered_call(&history.messages, name.as_deref())).unwrap_or_default();
    }
    history.messages.push(message);
    Ok(())
}

/// They come before the message's text, as in Ollama.
fn add_images(message: &mut Message, fields: &mut Fields, history: &mut History) -> Result<()> {
    let list = fields.take("images").filter(|list| list.value != "");
    let mut images = Vec::new();
    for part in list.map(|list| list.list(|it| history.image(Some(&it), &it))).transpose()?.into_iter().flatten() {
        match part {
            Part::Image(image) if message.role != "assistant" => images.push(image),
            Part::Image(_) => message.append(&notice("An image")),
            Part::Text(notice) => message.append(&notice),
        }
    }
    message.begin_with_images(images);
    Ok(())
}

/// The id of the first call in the last turn that has no result yet, and is of the tool `name` if any is.
fn unanswered_call(messages: &[Message], name: Option<&str>) -> Option<String> {
    /// A result is not matched against more, so that a long list of them takes no quadratic time.
    const MOST_CALLS: usize = 128;
    let results = messages.iter().rev().take(MOST_CALLS).take_while(|message| message.role == "tool").count();
    let (earlier, results) = messages.split_at(messages.len() - results);
    let calls = earlier.last()?.calls.iter().take(MOST_CALLS);
    let open = calls.filter(|call| results.iter().all(|result| result.call_id != call.id));
    open.min_by_key(|call| Some(call.name.as_str()) != name).map(|call| call.id.clone())
}
