//! Collects a request's messages, as real clients send them.

use serde_json::Value;
use ternion_text::Message;

use super::{Allowance, Field, Fields, unsupported};
use crate::{ApiError, Result};

/// Some clients start the system prompt with this and a value that changes with each request, which would leave the
/// prefix cache nothing.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    /// For the arguments of its calls.
    pub allowance: Allowance,
    /// For the first part of the newest message that is not text. An older one must not fail the conversation for good.
    refusal: Option<ApiError>,
    /// True within a tool's result, and in a user's message right after one, where clients put the result's images.
    /// No user is there to take such a part back, so it is never refused.
    is_in_result: bool,
}

impl History {
    /// Reads a message's role. `developer` is OpenAI's newer name for `system`.
    pub fn role(&mut self, message: &mut Fields, known: &[&'static str]) -> Result<&'static str> {
        let role = message.require("role")?.one_of(known)?;
        if ["user", "tool"].contains(&role) {
            self.refusal = None;
        }
        self.is_in_result = role == "tool" || self.messages.last().is_some_and(|last| last.role == "tool");
        Ok(if role == "developer" { "system" } else { role })
    }

    /// Begins a tool's result, which makes everything so far history.
    pub fn begin_result(&mut self) {
        self.refusal = None;
        self.is_in_result = true;
    }

    /// A string, or parts, which are joined with new lines.
    pub fn text(&mut self, content: Field) -> Result<String> {
        match content.value {
            Value::String(text) => Ok(text),
            Value::Array(_) => Ok(content.list(|part| self.part(part.object()?))?.join("\n")),
            Value::Null | Value::Bool(_) | Value::Number(_) | Value::Object(_) => {
                Err(content.expected("a string or a list of parts"))
            }
        }
    }

    /// Its text, or a notice that stands for it.
    pub fn part(&mut self, mut part: Fields) -> Result<String> {
        let kind = part.require("type")?;
        let noun = match kind.value.as_str().ok_or_else(|| kind.expected("a string"))? {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                return part.require("text")?.string();
            }
            "refusal" => return part.require("refusal")?.string(),
            "tool_reference" => return part.require("tool_name")?.string(),
            "search_result" => return self.text(part.require("content")?),
            "document" if part.peek("source")["type"] == "content" => {
                return self.text(part.require("source")?.object()?.require("content")?);
            }
            "document" if part.peek("source")["type"] == "text" => {
                return part.require("source")?.object()?.require("data")?.string();
            }
            kind if kind.contains("image") => "An image",
            _ => "An attachment",
        };
        if !self.is_in_result {
            let problem = "this model reads only text: no images, audio or files";
            self.refusal.get_or_insert_with(|| unsupported::refusal(&kind, problem));
        }
        Ok(notice(noun))
    }

    /// The assistant's turn that is last so far, or a new one. Some protocols send one turn as several items.
    pub fn assistant(&mut self) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != "assistant") {
            self.messages.push(Message::new("assistant", ""));
        }
        self.messages.last_mut().expect("there is one now")
    }

    pub fn finish(mut self) -> Result<Vec<Message>> {
        if let Some(first) = self.messages.first_mut().filter(|first| first.role == "system")
            && first.content.trim_start().starts_with(BILLING_LINE)
        {
            let rest = first.content.trim_start().split_once('\n').map_or("", |(_, rest)| rest.trim_start());
            match rest {
                "" => drop(self.messages.remove(0)),
                _ => first.content = rest.into(),
            }
        }
        self.refusal.map_or(Ok(self.messages), Err)
    }
}

/// What the model reads in place of something that is not text.
pub fn notice(noun: &str) -> String {
    format!("[{noun} was here, which you cannot see.]")
}
