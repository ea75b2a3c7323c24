//! Ollama's API. A stream is one object on each line.

pub mod embed;
pub mod listing;
mod request;

use jiff::Timestamp;
use serde_json::{Value, json};
use ternion_service::Request;
use ternion_text::json;

use crate::blocks::{Change, ContentBlock, Event, Kind, Outcome, ProtocolWriter};
use crate::error::Names;
use crate::read::{Field, Fields};
use crate::{Api, Result};

/// Errors under this path have Ollama's shape.
pub const PATH: &str = "/api/";
/// Of `/api/generate`, and of `/api/chat`.
const NAMES: [Names; 2] = [
    Names { prompt: "prompt", schema: "format", stop: "options.stop" },
    Names { prompt: "messages", schema: "format", stop: "options.stop" },
];

/// An answer of `/api/chat`, or else of `/api/generate`.
pub struct Answer<const IS_CHAT: bool> {
    /// As the request named it.
    model: String,
    /// Whether its tokens are given back, for the next request to go on from.
    gives_context: bool,
}

/// What one object says.
#[derive(Default)]
struct Part {
    text: String,
    thinking: String,
    calls: Vec<Value>,
}

impl Part {
    fn add_text(&mut self, kind: &Kind, text: &str) {
        match kind {
            Kind::Reasoning => self.thinking += text,
            Kind::Text => self.text += text,
            Kind::Call(_) => {}
        }
    }

    /// A call comes whole or not at all, since its arguments are an object.
    fn add_call(&mut self, earlier: &[ContentBlock], block: &ContentBlock) {
        if let (Kind::Call(call), true) = (&block.kind, block.is_whole) {
            let index = earlier.iter().filter(|it| matches!(it.kind, Kind::Call(_)) && it.is_whole).count();
            let arguments = json::parse(&block.text).unwrap_or_else(|_| json!({}));
            self.calls
                .push(json!({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}));
        }
    }
}

impl<const IS_CHAT: bool> Answer<IS_CHAT> {
    /// Whether `body` asks for nothing but to load or unload its model.
    pub fn asks_nothing(body: &Value) -> bool {
        let is_empty = |value: &Value| value.is_null() || *value == "" || *value == json!([]);
        if IS_CHAT {
            is_empty(&body["messages"])
        } else {
            ["prompt", "suffix", "images"].iter().all(|key| is_empty(&body[key]))
        }
    }

    /// The answer to that. `reason` is `load` or `unload`.
    pub fn empty(model: String, reason: &str) -> Value {
        let mut object = Self { model, gives_context: false }.object(Part::default());
        (object["done"], object["done_reason"]) = (true.into(), reason.into());
        object
    }

    fn object(&self, Part { text, thinking, calls }: Part) -> Value {
        let mut said = if IS_CHAT { json!({"role": "assistant", "content": text}) } else { json!({"response": text}) };
        if !thinking.is_empty() {
            said["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            said["tool_calls"] = calls.into();
        }
        let mut object = if IS_CHAT { json!({"message": said}) } else { said };
        object["model"] = self.model.as_str().into();
        object["created_at"] = Timestamp::now().to_string().into();
        object["done"] = false.into();
        object
    }

    fn last_object(&self, part: Part, outcome: &Outcome) -> Value {
        let Outcome { reply, record, .. } = outcome;
        let mut object = self.object(part);
        object["done"] = true.into();
        object["done_reason"] = if outcome.is_cut_off() { "length" } else { "stop" }.into();
        object["prompt_eval_count"] = reply.prompt.len().into();
        object["eval_count"] = reply.tokens.len().into();
        let names = ["total_duration", "load_duration", "prompt_eval_duration", "eval_duration"];
        // Clients divide by these.
        names
            .into_iter()
            .zip(record.durations())
            .for_each(|(name, time)| object[name] = (time.as_nanos() as u64).max(1).into());
        if self.gives_context {
            object["context"] = reply.prompt.iter().chain(&reply.tokens).copied().collect();
        }
        object
    }
}

impl<const IS_CHAT: bool> ProtocolWriter for Answer<IS_CHAT> {
    const NAMES: Names = NAMES[IS_CHAT as usize];
    const STREAMS_BY_DEFAULT: bool = true;

    fn read(mut body: Fields, api: &Api) -> Result<(Self, Request)> {
        let model = body.get("model", Field::string)?.unwrap_or_else(|| api.name.clone());
        // Tokens cannot carry an image to a later request.
        let gives_context = !IS_CHAT && *body.peek("raw") != true && body.peek("images").get(0).is_none();
        Ok((
            Self { model, gives_context },
            if IS_CHAT { request::chat(body, api) } else { request::generate(body, api) }?,
        ))
    }

    fn tell(&mut self, change: Change<'_>, outcome: &Outcome) -> Vec<Event> {
        let mut part = Part::default();
        match change {
            Change::Began | Change::Opened => {}
            Change::Grew(text) => part.add_text(&outcome.current().1.kind, text),
            Change::Closed => part.add_call(&outcome.blocks[..outcome.current().0], outcome.current().1),
            Change::Waited => return vec![self.object(part).into()],
            Change::Ended => return vec![self.last_object(part, outcome).into()],
            Change::Failed(error) => return vec![error.ollama_body().into()],
        }
        let is_empty = part.text.is_empty() && part.thinking.is_empty() && part.calls.is_empty();
        if is_empty { Vec::new() } else { vec![self.object(part).into()] }
    }

    fn whole(&self, outcome: &Outcome) -> String {
        let mut part = Part::default();
        for (index, block) in outcome.blocks.iter().enumerate() {
            part.add_text(&block.kind, &block.text);
            part.add_call(&outcome.blocks[..index], block);
        }
        json::to_string(&self.last_object(part, outcome))
    }
}
