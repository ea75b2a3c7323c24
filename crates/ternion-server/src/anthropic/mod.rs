//! Anthropic's messages.

mod request;

use serde_json::{Value, json};
use ternion_service::{Ending, Request, unique_id};
use ternion_text::json;

use crate::blocks::{Change, ContentBlock, Event, Kind, Outcome, ProtocolWriter};
use crate::error::Names;
use crate::read::Fields;
use crate::{Api, ApiError, Result};

/// Errors under this path have Anthropic's shape.
pub const PATH: &str = "/messages";

pub struct Messages {
    id: String,
}

impl Api {
    /// A conversation that is too long for the context is counted all the same.
    pub(crate) fn count_tokens(&self, body: Value) -> Result<Value> {
        let request = request::read(Fields::of_body(body)?, self)?;
        let tokens =
            request.check().and_then(|()| self.service.prompter().encode(&request.prompt, self.counting_context()));
        Ok(json!({"input_tokens": tokens.map_err(|error| ApiError::of_service(error, Messages::NAMES))?.len()}))
    }
}

fn ping() -> Value {
    json!({"type": "ping"})
}

impl ProtocolWriter for Messages {
    const NAMES: Names = Names { prompt: "messages", schema: "output_config.format", stop: "stop_sequences" };

    fn read(body: Fields, api: &Api) -> Result<(Self, Request)> {
        Ok((Self { id: unique_id("msg_") }, request::read(body, api)?))
    }

    fn tell(&mut self, change: Change<'_>, outcome: &Outcome) -> Vec<Event> {
        let delta = |delta| json!({"type": "content_block_delta", "index": outcome.current().0, "delta": delta});
        let events = match change {
            Change::Began => vec![json!({"type": "message_start", "message": self.message(outcome)}), ping()],
            Change::Opened => {
                let (index, block) = outcome.current();
                vec![json!({"type": "content_block_start", "index": index, "content_block": self.block(block)})]
            }
            Change::Grew(text) => vec![delta(match outcome.current().1.kind {
                Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                Kind::Text => json!({"type": "text_delta", "text": text}),
                Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
            })],
            Change::Closed => {
                let (index, block) = outcome.current();
                let signature = || delta(json!({"type": "signature_delta", "signature": self.id}));
                let signature = matches!(block.kind, Kind::Reasoning).then(signature);
                signature.into_iter().chain([json!({"type": "content_block_stop", "index": index})]).collect()
            }
            Change::Waited => vec![ping()],
            Change::Ended => {
                let delta = json!({"stop_reason": stop_reason(outcome), "stop_sequence": outcome.stop});
                let ending = json!({"type": "message_delta", "delta": delta, "usage": usage(outcome)});
                vec![ending, json!({"type": "message_stop"})]
            }
            Change::Failed(error) => vec![error.anthropic_body()],
        };
        events.into_iter().map(Event::from).collect()
    }

    fn whole(&self, outcome: &Outcome) -> String {
        json::to_string(&self.message(outcome))
    }
}

impl Messages {
    fn message(&self, outcome: &Outcome) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": outcome.api.name,
            "content": outcome.blocks.iter().map(|block| self.block(block)).collect::<Value>(),
            "stop_reason": stop_reason(outcome),
            "stop_sequence": outcome.stop,
            "usage": usage(outcome),
        })
    }

    fn block(&self, ContentBlock { kind, text, .. }: &ContentBlock) -> Value {
        let is_new = text.is_empty();
        match kind {
            // Clients drop thinking that has no signature. It is never checked.
            Kind::Reasoning => {
                json!({"type": "thinking", "thinking": text, "signature": if is_new { "" } else { &self.id }})
            }
            Kind::Text => json!({"type": "text", "text": text}),
            Kind::Call(call) => json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input(text)}),
        }
    }
}

/// A call's input is an object, so of unfinished `arguments` it has those that are whole.
fn input(arguments: &str) -> Value {
    let parsed = json::parse(arguments).or_else(|_| json::parse(&format!("{arguments}}}")));
    let up_to_comma = || json::parse(&format!("{}}}", &arguments[..last_comma(arguments)?])).ok();
    parsed.ok().or_else(up_to_comma).unwrap_or_else(|| json!({}))
}

/// The last that parts two members of the outermost object.
fn last_comma(json: &str) -> Option<usize> {
    let mut found = None;
    let mut depth = 0;
    let mut in_string = false;
    let mut bytes = json.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            _ if in_string => {}
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            b',' if depth == 1 => found = Some(at),
            _ => {}
        }
    }
    found
}

fn stop_reason(outcome: &Outcome) -> Option<&'static str> {
    let (reply, context) = (&outcome.reply, outcome.api.service.shape().context);
    Some(match reply.ending? {
        Ending::Stop if outcome.stop.is_some() => "stop_sequence",
        Ending::Stop => "end_turn",
        Ending::Length if reply.prompt.len() + reply.tokens.len() == context => "model_context_window_exceeded",
        Ending::Length => "max_tokens",
        Ending::Calls => "tool_use",
    })
}

/// Here the cached tokens are not among the input's.
fn usage(Outcome { reply, .. }: &Outcome) -> Value {
    json!({
        "input_tokens": reply.prompt.len() - reply.cached,
        "cache_read_input_tokens": reply.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.tokens.len(),
    })
}
