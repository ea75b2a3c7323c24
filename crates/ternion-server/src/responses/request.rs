//! Reads the body of a request for a response.

use serde_json::{Value, json};
use ternion_service::{Prompt, Request};
use ternion_text::{Call, Conversation, Message, json};

use super::namespaces::{self, Namespaces};
use super::stored::{ATTACHMENTS, Input};
use crate::read::tools::{self, Offer};
use crate::read::{Field, Fields, History, formats, join, notice, settings, unsupported};
use crate::{Api, Result};

pub fn read(mut body: Fields, api: &Api) -> Result<(Request, Input, Namespaces)> {
    let mut input = Input::begin(&mut body, api)?;
    unsupported::refuse_any(&mut body, unsupported::IN_RESPONSES)?;
    let Items { history, added_tools, skipped } = Items::read(&mut body, &mut input, api)?;
    if skipped > 0 {
        tracing::warn!("skipped {skipped} items of input, which are the traces of tools that only their vendor runs");
    }
    let flatten = |tools: &mut Value, choice: &mut Value| Namespaces::flatten(tools, added_tools, choice);
    let namespaces = body.rewrite(["tools", "tool_choice"], flatten);
    let Offer { tools, choice, is_parallel } = Offer::of_openai(&mut body)?;
    let request = Request {
        tool_choice: choice,
        parallel_calls: is_parallel,
        format: body.get("text", |text| text.object()?.get("format", formats::format))?.flatten().flatten(),
        separates_reasoning: true,
        ..Request::new(Prompt::Chat(Conversation { tools, ..history.finish()?.into() }))
    };
    Ok((settings::common(request, &mut body)?, input, namespaces))
}

/// What a conversation's items come to.
struct Items {
    history: History,
    added_tools: Vec<Value>,
    skipped: usize,
}

impl Items {
    /// A previous response leaves its items to the next, but not its instructions.
    fn read(body: &mut Fields, input: &mut Input, api: &Api) -> Result<Self> {
        let mut items = Self { history: History::new(api), added_tools: Vec::new(), skipped: 0 };
        let instructions = body.get("instructions", Field::string)?.filter(|text| !text.is_empty());
        items.history.messages.extend(instructions.map(|text| Message::new("system", text)));
        let own = match input.earlier() {
            Some(mut earlier) => {
                earlier.try_for_each(|item| items.add(item?))?;
                body.take("input")
            }
            None => Some(body.require("input")?),
        };
        match own {
            Some(list) if list.value.is_array() => drop(list.list(|item| items.add(input.add(item, api)?))?),
            Some(text) => {
                let path = text.path.clone();
                let value = json!({"role": "user", "content": text.string()?});
                items.add(input.add(Field { path, value }, api)?)?;
            }
            None => {}
        }
        Ok(items)
    }

    fn add(&mut self, mut item: Field) -> Result<()> {
        if item.value["type"] == "additional_tools" {
            self.added_tools.extend(namespaces::members(&mut item.value));
            return Ok(());
        }
        namespaces::join_name(&mut item.value);
        let mut item = item.object()?;
        let history = &mut self.history;
        let kind = item.take("type");
        let has_call_id = item.peek("call_id").is_string();
        match kind.as_ref().map_or("message", |kind| kind.value.as_str().unwrap_or_default()) {
            "message" => add_message(item, history)?,
            "reasoning" => {
                let mut text = |name| item.get(name, |it| history.text(it)).map(|it| it.filter(|it| !it.is_empty()));
                if let Some(reasoning) = text("content")?.or(text("summary")?) {
                    history.assistant().reasoning += &reasoning;
                }
            }
            "function_call" | "custom_tool_call" => {
                let call = tools::past_call(item, "call_id", &mut history.allowance)?;
                history.assistant().calls.push(call);
            }
            "function_call_output" | "custom_tool_call_output" => {
                history.begin_result();
                let id = item.require("call_id")?.string()?;
                let result = history.message("tool", item.require("output")?)?;
                history.messages.push(Message { call_id: id, ..result });
            }
            "computer_call_output" if has_call_id && item.peek("output")["type"] == "computer_screenshot" => {
                history.begin_result();
                let result = join("tool", history.part(item.require("output")?.object()?)?);
                history.messages.push(Message { call_id: item.require("call_id")?.string()?, ..result });
            }
            // A client ran one of OpenAI's own tools, such as its shell, for another model.
            other if other.ends_with("_call") && has_call_id => {
                let (id, arguments) = foreign_fields(item)?;
                history.assistant().calls.push(Call { id, name: other.trim_end_matches("_call").into(), arguments });
            }
            other if other.ends_with("_output") && has_call_id => {
                history.begin_result();
                let (id, fields) = foreign_fields(item)?;
                let text = fields["output"].as_str().map_or_else(|| json::to_string(&fields), String::from);
                history.messages.push(Message::result(id, text));
            }
            // The traces of tools that only their vendor runs. What came of them is in the message that follows.
            other if other.ends_with("_call") || other.ends_with("_output") || other.starts_with("mcp_") => {
                self.skipped += 1;
            }
            _ => {
                let problem = "expected message, reasoning, function_call, custom_tool_call, the output of a call, \
                               or item_reference with an id";
                return Err(unsupported::refusal(&kind.expect("a message needs no type"), problem));
            }
        }
        Ok(())
    }
}

fn add_message(mut message: Fields, history: &mut History) -> Result<()> {
    let role = history.role(&mut message, &["system", "developer", "user", "assistant"])?;
    let message = history.message(role, message.require("content")?)?;
    match role {
        "assistant" => history.assistant().append(&message.content),
        _ => history.messages.push(message),
    }
    Ok(())
}

/// The id of the call that an item belongs to, and an object of all that the item says.
fn foreign_fields(mut item: Fields) -> Result<(String, Value)> {
    let id = item.require("call_id")?.string()?;
    let fields = item.into_entries().filter(|(name, _)| !matches!(&**name, "id" | "status"));
    let mut fields = fields.map(|(name, field)| (name, field.value)).collect();
    hide_attachments(&mut fields);
    Ok((id, fields))
}

/// A screenshot's data would fill the prompt with text that means nothing.
fn hide_attachments(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(hide_attachments),
        Value::Object(entries) => {
            for (key, value) in entries {
                match ATTACHMENTS.contains(&key.as_str()) {
                    true => *value = notice("An attachment").into(),
                    false => hide_attachments(value),
                }
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => {}
    }
}
