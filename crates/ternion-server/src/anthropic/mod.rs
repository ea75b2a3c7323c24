//! Anthropic's messages.

mod request;

use serde_json::{Value, json};
use ternion_service::{Ending, Request, unique_id};

use crate::blocks::{Block, Change, Kind, Narrator, Outcome};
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
        let request = request::read(Fields::of_body(body)?)?;
        let tokens = request.check().and_then(|()| self.service.prompter().encode(&request.prompt, usize::MAX));
        Ok(json!({"input_tokens": tokens.map_err(|error| ApiError::of_service(error, Messages::NAMES))?.len()}))
    }
}

pub fn ping() -> Value {
    json!({"type": "ping"})
}

impl Narrator for Messages {
    const NAMES: Names = Names { prompt: "messages", schema: "output_config.format", stop: "stop_sequences" };

    fn read(body: Fields) -> Result<(Self, Request)> {
        Ok((Self { id: unique_id("msg_") }, request::read(body)?))
    }

    fn tell(&mut self, change: Change<'_>, outcome: &Outcome) -> Vec<Value> {
        let delta = |delta| json!({"type": "content_block_delta", "index": outcome.current().0, "delta": delta});
        match change {
            Change::Began => vec![json!({"type": "message_start", "message": self.whole(outcome)}), ping()],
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
            Change::Ended => {
                let delta = json!({"stop_reason": stop_reason(outcome), "stop_sequence": outcome.stop});
                let ending = json!({"type": "message_delta", "delta": delta, "usage": usage(outcome)});
                vec![ending, json!({"type": "message_stop"})]
            }
            Change::Failed(error) => vec![error.anthropic_body()],
        }
    }

    fn whole(&self, outcome: &Outcome) -> Value {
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
}

impl Messages {
    fn block(&self, Block { kind, text }: &Block) -> Value {
        let is_new = text.is_empty();
        match kind {
            // Clients drop thinking that has no signature. It is never checked.
            Kind::Reasoning => {
                json!({"type": "thinking", "thinking": text, "signature": if is_new { "" } else { &self.id }})
            }
            Kind::Text => json!({"type": "text", "text": text}),
            Kind::Call(call) => {
                let input = if is_new { &json!({}) } else { &call.arguments };
                json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input})
            }
        }
    }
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
