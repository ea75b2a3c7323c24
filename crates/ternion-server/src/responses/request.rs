//! Reads the body of a request for a response. Nothing is stored, so each one brings its whole conversation.

use ternion_service::{Prompt, Request};
use ternion_text::{Conversation, Message};

use crate::Result;
use crate::read::tools::{self, Offer};
use crate::read::{Field, Fields, History, settings, unsupported};

pub fn read(mut body: Fields) -> Result<Request> {
    unsupported::refuse_any(&mut body, unsupported::IN_RESPONSES)?;
    let mut history = History::default();
    let instructions = body.get("instructions", Field::string)?.filter(|text| !text.is_empty());
    history.messages.extend(instructions.map(|text| Message::new("system", text)));
    let input = body.require("input")?;
    if input.value.is_array() {
        input.list(|it| item(it.object()?, &mut history))?;
    } else {
        history.messages.push(Message::new("user", input.string()?));
    }

    let Offer { tools, choice, is_parallel } = Offer::of_openai(&mut body)?;
    let mut conversation = Conversation { tools, ..history.finish()?.into() };
    let effort = body.get("reasoning", |reasoning| Ok(reasoning.object()?.take("effort")))?.flatten();
    settings::apply_effort(&mut conversation, effort)?;
    settings::apply_variables(&mut conversation, &mut body)?;
    let request = Request {
        max_tokens: body.get("max_output_tokens", |tokens| tokens.count(1..=u32::MAX))?,
        tool_choice: choice,
        parallel_calls: is_parallel,
        format: body.get("text", |text| text.object()?.get("format", settings::format))?.flatten().flatten(),
        separates_reasoning: true,
        ..Request::new(Prompt::Chat(conversation))
    };
    settings::common(request, &mut body)
}

fn item(mut item: Fields, history: &mut History) -> Result<()> {
    let kind = item.take("type");
    match kind.as_ref().map_or(Some("message"), |kind| kind.value.as_str()) {
        Some("message") => {
            let role = history.role(&mut item, &["system", "developer", "user", "assistant"])?;
            let text = history.text(item.require("content")?)?;
            match role {
                "assistant" => history.assistant().append(&text),
                _ => history.messages.push(Message::new(role, text)),
            }
        }
        Some("reasoning") => {
            let mut text =
                |name| Ok::<_, crate::ApiError>(item.get(name, |it| history.text(it))?.filter(|it| !it.is_empty()));
            if let Some(reasoning) = text("content")?.or(text("summary")?) {
                history.assistant().reasoning += &reasoning;
            }
        }
        Some("function_call") => history.assistant().calls.push(tools::past_call(item, "call_id")?),
        Some("function_call_output") => {
            history.begin_input();
            let result = Message::result(item.require("call_id")?.string()?, history.text(item.require("output")?)?);
            history.messages.push(result);
        }
        // The traces of tools that were skipped.
        Some(other) if other.ends_with("_call") || other.ends_with("_output") || other.starts_with("mcp_") => {
            tracing::warn!("skipped an input of type {:.80}", format!("{other:?}"));
        }
        Some(_) | None => {
            let problem = "expected message, reasoning, function_call or function_call_output; nothing is stored to \
                           refer to, so set the client's `store` to false, and it will send whole items";
            return Err(unsupported::refusal(&kind.expect("a message needs no type"), problem));
        }
    }
    Ok(())
}
