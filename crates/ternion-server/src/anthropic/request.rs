//! Reads the body of a request for a message.

use serde_json::json;
use ternion_service::{Prompt, Request, ToolChoice};
use ternion_text::{Call, Conversation, Message};

use crate::read::tools::{self, Dialect, Offer};
use crate::read::{Field, Fields, History, formats, join, settings, unsupported};
use crate::{Api, Result};

const DIALECT: Dialect = Dialect { kind: "custom", schema_field: "input_schema" };

pub fn read(mut body: Fields, api: &Api) -> Result<Request> {
    unsupported::refuse_any(&mut body, unsupported::IN_MESSAGES)?;
    let mut history = History::new(api);
    let system = body.get("system", |system| history.message("system", system))?;
    history.messages.extend(system.filter(|system| !system.content.is_empty() || !system.images.is_empty()));
    body.require("messages")?.list(|it| message(it.object()?, &mut history))?;
    let mut messages = history.finish()?;
    // A last message of the assistant's is the beginning of the answer.
    let beginning =
        messages.pop_if(|last| last.role == "assistant" && last.calls.is_empty()).unwrap_or_default().content;

    let Offer { tools, choice, is_parallel } = offer(&mut body)?;
    let mut conversation = Conversation { messages, tools, beginning, ..Conversation::default() };
    let mut format = None;
    if let Some(mut config) = body.get("output_config", Field::object)? {
        settings::apply_effort(&mut conversation, config.take("effort"))?;
        format = config.get("format", formats::format)?.flatten();
    }
    // Here only `thinking` switches it on, whatever the effort.
    conversation.thinking = Some(false);
    let request = Request {
        // Clients ask for none to warm the cache.
        max_tokens: settings::max_tokens(&mut body, 0)?.map(|tokens| tokens.max(1)),
        stop: body.get("stop_sequences", settings::stops)?.unwrap_or_default(),
        tool_choice: choice,
        parallel_calls: is_parallel,
        format,
        separates_reasoning: true,
        ..Request::new(Prompt::Chat(conversation))
    };
    settings::common(request, &mut body)
}

fn offer(body: &mut Fields) -> Result<Offer> {
    let (mut choice, mut is_parallel) = (ToolChoice::Auto, true);
    if let Some(mut fields) = body.get("tool_choice", Field::object)? {
        is_parallel = !fields.flag("disable_parallel_tool_use")?;
        match fields.require("type")?.one_of(&["auto", "any", "tool", "none"])? {
            "none" => return Ok(Offer::default()),
            "any" => choice = ToolChoice::Required,
            "tool" => choice = ToolChoice::Named(fields.require("name")?.string()?),
            _ => {}
        }
    }
    Ok(Offer { tools: tools::functions(body, &DIALECT)?, choice, is_parallel })
}

/// Tools' results arrive inside a user's message, and become messages of their own before it.
fn message(mut message: Fields, history: &mut History) -> Result<()> {
    let role = history.role(&mut message, &["user", "assistant", "system"])?;
    let content = message.require("content")?;
    let (mut parts, mut reasoning, mut calls, before) = (Vec::new(), String::new(), Vec::new(), history.messages.len());
    let read_block = |block: Field| {
        let mut block = block.object()?;
        match block.peek("type").as_str() {
            Some("tool_result") => add_result(block, history)?,
            Some("tool_use") => calls.push(Call {
                id: block.require("id")?.string()?,
                name: block.require("name")?.string()?,
                arguments: block.get("input", Field::json_object)?.unwrap_or_else(|| json!({})),
            }),
            Some("thinking") => reasoning += &block.require("thinking")?.string()?,
            // The traces of the vendor's own tools, and its sealed thinking.
            Some(kind) if role == "assistant" && kind != "text" => {}
            Some(_) | None => parts.extend(history.part(block)?),
        }
        Ok(())
    };
    if content.value.is_array() {
        content.list(read_block)?;
    } else {
        parts = history.parts(content)?;
    }
    if !parts.is_empty() || history.messages.len() == before {
        history.messages.push(Message { reasoning, calls, ..join(role, parts) });
    }
    Ok(())
}

fn add_result(mut block: Fields, history: &mut History) -> Result<()> {
    history.begin_result();
    let mut result = join("tool", block.get("content", |content| history.parts(content))?.unwrap_or_default());
    if block.flag("is_error")? {
        result.content.insert_str(0, "Error: ");
    }
    history.messages.push(Message { call_id: block.require("tool_use_id")?.string()?, ..result });
    Ok(())
}
