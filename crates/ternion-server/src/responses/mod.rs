//! OpenAI's responses.

mod namespaces;
mod request;

use serde_json::{Value, json};
use ternion_service::{Request, unique_id};

use self::namespaces::Namespaces;
use crate::Result;
use crate::api::unix_seconds;
use crate::blocks::{Block, Change, Kind, Narrator, Outcome};
use crate::error::Names;
use crate::read::Fields;

pub struct Responses {
    id: String,
    /// The fields that do not change, with the settings that a response repeats.
    frame: Value,
    namespaces: Namespaces,
    events: usize,
}

impl Narrator for Responses {
    const NAMES: Names = Names { prompt: "input", schema: "text.format", stop: "stop" };

    fn read(mut body: Fields) -> Result<(Self, Request)> {
        let id = unique_id("");
        let mut frame = json!({
            "id": format!("resp_{id}"),
            "object": "response",
            "created_at": unix_seconds(),
            "store": false,
            "previous_response_id": null,
            "error": null,
        });
        let repeated = [
            ("tools", json!([])),
            ("tool_choice", json!("auto")),
            ("parallel_tool_calls", json!(true)),
            ("text", json!({"format": {"type": "text"}})),
            ("metadata", json!({})),
        ];
        let optional = ["instructions", "max_output_tokens", "reasoning", "temperature", "top_p"];
        for (name, default) in repeated.into_iter().chain(optional.map(|name| (name, Value::Null))) {
            frame[name] = Some(body.peek(name)).filter(|given| !given.is_null()).cloned().unwrap_or(default);
        }
        let namespaces = body.rewrite(["tools", "input"], Namespaces::flatten);
        Ok((Self { id, frame, namespaces, events: 0 }, request::read(body)?))
    }

    fn tell(&mut self, change: Change<'_>, outcome: &Outcome) -> Vec<Value> {
        let event = |kind: &str, response: &Value| json!({"type": format!("response.{kind}"), "response": response});
        let mut events = match change {
            Change::Began => ["created", "in_progress"].map(|kind| event(kind, &self.whole(outcome))).into(),
            Change::Opened | Change::Grew(_) | Change::Closed => self.tell_of_block(change, outcome),
            Change::Ended => vec![event(status(outcome), &self.whole(outcome))],
            Change::Failed(error) => {
                let mut response = self.whole(outcome);
                response["status"] = "failed".into();
                response["error"] = json!({"code": "server_error", "message": error.message()});
                vec![event("failed", &response)]
            }
        };
        for event in &mut events {
            event["sequence_number"] = self.events.into();
            self.events += 1;
        }
        events
    }

    fn whole(&self, outcome: &Outcome) -> Value {
        let (mut response, reply) = (self.frame.clone(), &outcome.reply);
        response["model"] = json!(outcome.api.name);
        response["status"] = status(outcome).into();
        response["incomplete_details"] = outcome.is_cut_off().then(|| json!({"reason": "max_output_tokens"})).into();
        response["output"] = (0..outcome.blocks.len()).map(|index| self.item(outcome, index, true)).collect();
        let usage = json!({
            "input_tokens": reply.prompt.len(),
            "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": 0},
            "output_tokens": reply.tokens.len(),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt.len() + reply.tokens.len(),
        });
        response["usage"] = reply.ending.map(|_| usage).into();
        response
    }
}

impl Responses {
    fn tell_of_block(&self, change: Change<'_>, outcome: &Outcome) -> Vec<Value> {
        let (index, block) = outcome.current();
        let (topic, whole_field) = match block.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call(_) => ("function_call_arguments", "arguments"),
        };
        let of_item = |stage: &str, is_done| {
            let item = self.item(outcome, index, is_done);
            json!({"type": format!("response.output_item.{stage}"), "output_index": index, "item": item})
        };
        let within = |topic: &str, stage: &str, field: &str, value: Value| {
            let (kind, id) = (format!("response.{topic}.{stage}"), self.item_id(index, block));
            let mut event = json!({"type": kind, "item_id": id, "output_index": index, field: value});
            match &block.kind {
                Kind::Call(call) => self.namespaces.name(&call.name, &mut event),
                Kind::Reasoning | Kind::Text => (event["content_index"], event["logprobs"]) = (0.into(), json!([])),
            }
            event
        };
        let of_part = |stage| part(block).map(|part| within("content_part", stage, "part", part));
        let events = match change {
            Change::Opened => [Some(of_item("added", false)), of_part("added"), None],
            Change::Grew(text) => [Some(within(topic, "delta", "delta", text.into())), None, None],
            Change::Closed => [
                Some(within(topic, "done", whole_field, json!(block.text))),
                of_part("done"),
                Some(of_item("done", true)),
            ],
            Change::Began | Change::Ended | Change::Failed(_) => [None, None, None],
        };
        events.into_iter().flatten().collect()
    }

    fn item(&self, outcome: &Outcome, index: usize, is_done: bool) -> Value {
        let block = &outcome.blocks[index];
        let content: Value = part(block).filter(|_| is_done).into_iter().collect();
        let mut item = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call(call) => {
                let mut item = json!({"type": "function_call", "call_id": call.id, "arguments": block.text});
                self.namespaces.name(&call.name, &mut item);
                item
            }
        };
        let is_cut_off = outcome.is_cut_off() && index + 1 == outcome.blocks.len() && matches!(block.kind, Kind::Text);
        item["id"] = self.item_id(index, block).into();
        item["status"] = match (is_done, is_cut_off) {
            (false, _) => "in_progress".into(),
            (true, true) => "incomplete".into(),
            (true, false) => "completed".into(),
        };
        item
    }

    fn item_id(&self, index: usize, block: &Block) -> String {
        let prefix = match block.kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call(_) => "fc",
        };
        format!("{prefix}_{}{index}", self.id)
    }
}

/// The one part that a block of text or reasoning has.
fn part(Block { kind, text }: &Block) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        Kind::Call(_) => None,
    }
}

fn status(outcome: &Outcome) -> &'static str {
    match outcome.reply.ending {
        None => "in_progress",
        Some(_) if outcome.is_cut_off() => "incomplete",
        Some(_) => "completed",
    }
}
