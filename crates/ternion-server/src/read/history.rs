//! Collects a request's messages, as real clients send them.

use serde_json::Value;
use ternion_image::Image;
use ternion_service::MAX_IMAGES;
use ternion_text::Message;

use super::{Allowance, Field, Fields, images, unsupported};
use crate::{Api, ApiError, Result};

/// Some clients start the system prompt with this and a value that changes with each request, which would leave the
/// prefix cache nothing.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub struct History {
    pub messages: Vec<Message>,
    /// For the arguments of its calls.
    pub allowance: Allowance,
    /// Why the model takes no images, if it does not.
    blindness: Option<String>,
    /// Those that have been read.
    images: usize,
    /// For the first part of the newest message that the model cannot be given. An older one must not fail the conversation for good.
    refusal: Option<ApiError>,
    /// True within a tool's result, and in a user's message right after one, where clients put the result's images.
    /// No user is there to take such a part back, so it is never refused.
    is_in_result: bool,
}

impl History {
    pub fn new(api: &Api) -> Self {
        let blindness = api.service.prompter().vision().err().map(String::from);
        Self {
            messages: Vec::new(),
            allowance: Allowance::default(),
            blindness,
            images: 0,
            refusal: None,
            is_in_result: false,
        }
    }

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

    /// A message whose content is a string or a list of parts.
    pub fn message(&mut self, role: &str, content: Field) -> Result<Message> {
        let parts = self.parts(content)?;
        Ok(join(role, parts))
    }

    /// Likewise, where only text has a place.
    pub fn text(&mut self, content: Field) -> Result<String> {
        Ok(self.message("assistant", content)?.content)
    }

    pub fn parts(&mut self, content: Field) -> Result<Vec<Part>> {
        match content.value {
            Value::String(text) => Ok(vec![Part::Text(text)]),
            Value::Array(_) => Ok(content.list(|part| self.part(part.object()?))?.into_iter().flatten().collect()),
            Value::Null | Value::Bool(_) | Value::Number(_) | Value::Object(_) => {
                Err(content.expected("a string or a list of parts"))
            }
        }
    }

    /// What it holds, or a notice that stands for it.
    pub fn part(&mut self, mut part: Fields) -> Result<Vec<Part>> {
        let kind = part.require("type")?;
        let text = match kind.value.as_str().ok_or_else(|| kind.expected("a string"))? {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.require("text")?,
            "refusal" => part.require("refusal")?,
            "tool_reference" => part.require("tool_name")?,
            "search_result" => return self.parts(part.require("content")?),
            "document" if part.peek("source")["type"] == "content" => {
                return self.parts(part.require("source")?.object()?.require("content")?);
            }
            "document" if part.peek("source")["type"] == "text" => part.require("source")?.object()?.require("data")?,
            name if name.contains("image") || name == "computer_screenshot" => {
                return Ok(vec![self.image(images::source_of(&mut part).as_ref(), &kind)?]);
            }
            name => {
                let medium = ["audio", "video"].into_iter().find(|medium| name.contains(medium));
                let problem = medium.map_or("files are not supported, but for images and plain text".into(), |it| {
                    format!("{it} is not supported")
                });
                self.refuse(unsupported::refusal(&kind, &problem));
                return Ok(vec![Part::Text(notice("An attachment"))]);
            }
        };
        Ok(vec![Part::Text(text.string()?)])
    }

    /// The image whose data is in `source`, or a notice that stands for it. `place` is blamed if it has no data.
    pub fn image(&mut self, source: Option<&Field>, place: &Field) -> Result<Part> {
        if let Some(why) = self.blindness.clone() {
            self.refuse(unsupported::refusal(place, &why));
            return Ok(Part::Text(notice("An image")));
        }
        self.images += 1;
        if self.images > MAX_IMAGES {
            return Err(place.refuse(format!("a request may have at most {MAX_IMAGES} images")));
        }
        Ok(images::decode(source).map(Part::Image).unwrap_or_else(|why| {
            self.refuse(source.unwrap_or(place).refuse(&why).with_code("invalid_image"));
            Part::Text(format!("[An image was here, which you cannot see: {why}.]"))
        }))
    }

    fn refuse(&mut self, refusal: ApiError) {
        if !self.is_in_result {
            self.refusal.get_or_insert(refusal);
        }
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
                "" if first.images.is_empty() => drop(self.messages.remove(0)),
                _ => first.content = rest.into(),
            }
        }
        self.refusal.map_or(Ok(self.messages), Err)
    }
}

/// A piece of a message's content.
pub enum Part {
    Text(String),
    Image(Image),
}

/// A new line parts neighbouring texts. No model was trained on images in its own turns, which get a notice.
pub fn join(role: &str, parts: impl IntoIterator<Item = Part>) -> Message {
    let mut message = Message::new(role, "");
    let mut follows_text = false;
    for part in parts {
        let text = match part {
            Part::Text(text) => text,
            Part::Image(_) if role == "assistant" => notice("An image"),
            Part::Image(image) => {
                message.images.push((image, String::new()));
                follows_text = false;
                continue;
            }
        };
        message.last_text().extend([if follows_text { "\n" } else { "" }, &text]);
        follows_text = true;
    }
    message
}

/// What the model reads in place of something that is not text.
pub fn notice(noun: &str) -> String {
    format!("[{noun} was here, which you cannot see.]")
}
