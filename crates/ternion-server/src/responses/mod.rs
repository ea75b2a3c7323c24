//! OpenAI's responses.

mod frame;
mod namespaces;
mod request;
mod store;
mod stored;

use serde_json::{Value, json};
use ternion_service::{Request, unique_id};
use ternion_text::json;
use tokio::sync::SemaphorePermit;

use self::namespaces::Namespaces;
pub use self::store::Store;
use self::stored::Input;
use crate::api::unix_seconds;
use crate::blocks::{Change, ContentBlock, Event, Kind, Outcome, ProtocolWriter};
use crate::error::Names;
use crate::read::Fields;
use crate::{Api, ApiError, Result};

pub struct Responses {
    id: String,
    /// The fields that do not change, as JSON. Parsed, tools can take many times the memory.
    frame: String,
    _room: SemaphorePermit<'static>,
    input: Input,
    namespaces: Namespaces,
    events: usize,
    /// The JSON of the whole response, once the answer is over.
    conclusion: Option<String>,
}

impl ProtocolWriter for Responses {
    const NAMES: Names = Names { prompt: "input", schema: "text.format", stop: "stop" };

    fn read(body: Fields, api: &Api) -> Result<(Self, Request)> {
        let mut frame = frame::of_body(&body)?;
        let (request, input, namespaces) = request::read(body, api)?;
        let id = unique_id("");
        frame["id"] = format!("resp_{id}").into();
        frame["store"] = input.is_stored().into();
        frame::add_settings(&mut frame, &request, api);
        let frame = json::to_string(&frame);
        let _room = frame::reserve(&frame)?;
        Ok((Self { id, frame, _room, input, namespaces, events: 0, conclusion: None }, request))
    }

    /// Only a request that will be answered may push other responses out of the store.
    fn admit(&self, api: &Api) -> Result<()> {
        self.input.reserve(&api.store)
    }

    fn tell(&mut self, change: Change<'_>, outcome: &Outcome) -> Vec<Event> {
        let stages: &[&str] = match change {
            Change::Opened | Change::Grew(_) | Change::Closed => {
                return self.tell_of_block(change, outcome).into_iter().map(|event| self.numbered(event)).collect();
            }
            Change::Began => &["created", "in_progress"],
            // Codex's idle timer ignores comments, and clients with closed lists of events refuse new kinds.
            Change::Waited => &["in_progress"],
            Change::Ended if outcome.is_cut_off() => &["incomplete"],
            Change::Ended => &["completed"],
            Change::Failed(_) => &["failed"],
        };
        let response = format!(r#"{{"response":{}}}"#, self.whole(outcome));
        let events = stages.iter().map(|stage| self.numbered(json!({"type": format!("response.{stage}")})));
        events.map(|event| Event { json: merged(&event.json, &response), ..event }).collect()
    }

    fn whole(&self, outcome: &Outcome) -> String {
        self.conclusion.clone().unwrap_or_else(|| merged(&self.frame, &self.state(outcome, "in_progress").to_string()))
    }

    /// A client that left may still refer to the items that it saw, so those are stored too.
    fn conclude(&mut self, outcome: &Outcome, error: Option<&ApiError>) {
        if self.conclusion.is_some() {
            return;
        }
        let status = match outcome.reply.ending {
            _ if error.is_some() => "failed",
            None => "cancelled",
            Some(_) if outcome.is_cut_off() => "incomplete",
            Some(_) => "completed",
        };
        let mut state = self.state(outcome, status);
        state["error"] = error.map(|error| json!({"code": "server_error", "message": error.message()})).into();
        let response = merged(&self.frame, &state.to_string());
        self.input.keep(&outcome.api.store, &format!("resp_{}", self.id), &response, &state["output"]);
        self.conclusion = Some(response);
    }
}

impl Responses {
    /// The fields of the response that change.
    fn state(&self, outcome: &Outcome, status: &str) -> Value {
        let reply = &outcome.reply;
        let item = |index| self.item(outcome, index, status != "in_progress" || index + 1 < outcome.blocks.len());
        let usage = json!({
            "input_tokens": reply.prompt.len(),
            "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": 0},
            "output_tokens": reply.tokens.len(),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt.len() + reply.tokens.len(),
        });
        json!({
            "status": status,
            "completed_at": (status == "completed").then(unix_seconds),
            "incomplete_details": outcome.is_cut_off().then(|| json!({"reason": "max_output_tokens"})),
            "error": null,
            "output": (0..outcome.blocks.len()).map(item).collect::<Value>(),
            "usage": reply.ending.map(|_| usage),
        })
    }

    fn numbered(&mut self, mut event: Value) -> Event {
        event["sequence_number"] = self.events.into();
        self.events += 1;
        event.into()
    }

    fn tell_of_block(&self, change: Change<'_>, outcome: &Outcome) -> Vec<Value> {
        let (index, block) = outcome.current();
        let Words { topic, field, .. } = Words::of(&block.kind);
        let of_item = |stage: &str, is_done| {
            let item = self.item(outcome, index, is_done);
            json!({"type": format!("response.output_item.{stage}"), "output_index": index, "item": item})
        };
        let within = |topic: &str, stage: &str, field: &str, value: Value| {
            let kind = format!("response.{topic}.{stage}");
            let mut event =
                json!({"type": kind, "item_id": self.item_id(index, block), "output_index": index, field: value});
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
            Change::Closed => {
                [Some(within(topic, "done", field, json!(block.text))), of_part("done"), Some(of_item("done", true))]
            }
            Change::Began | Change::Waited | Change::Ended | Change::Failed(_) => [None, None, None],
        };
        events.into_iter().flatten().collect()
    }

    fn item(&self, outcome: &Outcome, index: usize, is_done: bool) -> Value {
        let block = &outcome.blocks[index];
        let words = Words::of(&block.kind);
        let content: Value = part(block).filter(|_| is_done).into_iter().collect();
        let mut item = match &block.kind {
            Kind::Reasoning => json!({"type": words.item, "summary": [], "content": content}),
            Kind::Text => json!({"type": words.item, "role": "assistant", "content": content}),
            Kind::Call(call) => {
                let mut item = json!({"type": words.item, "call_id": call.id, words.field: block.text});
                self.namespaces.name(&call.name, &mut item);
                item
            }
        };
        item["id"] = self.item_id(index, block).into();
        item["status"] = match (is_done, block.is_whole) {
            (false, _) => "in_progress".into(),
            (true, false) => "incomplete".into(),
            (true, true) => "completed".into(),
        };
        item
    }

    fn item_id(&self, index: usize, block: &ContentBlock) -> String {
        format!("{}_{}{index}", Words::of(&block.kind).id_prefix, self.id)
    }
}

/// What the protocol calls a kind of block.
struct Words {
    /// The type of its item.
    item: &'static str,
    id_prefix: &'static str,
    /// The middle of its events' types.
    topic: &'static str,
    /// The field that has all of its text.
    field: &'static str,
}

impl Words {
    fn of(kind: &Kind) -> Self {
        match kind {
            Kind::Reasoning => Self { item: "reasoning", id_prefix: "rs", topic: "reasoning_text", field: "text" },
            Kind::Text => Self { item: "message", id_prefix: "msg", topic: "output_text", field: "text" },
            Kind::Call(call) if call.is_custom => {
                Self { item: "custom_tool_call", id_prefix: "ctc", topic: "custom_tool_call_input", field: "input" }
            }
            Kind::Call(_) => {
                Self { item: "function_call", id_prefix: "fc", topic: "function_call_arguments", field: "arguments" }
            }
        }
    }
}

/// One object with the fields of two, neither of which is empty.
fn merged(first: &str, second: &str) -> String {
    format!("{},{}", &first[..first.len() - 1], &second[1..])
}

/// The one part that a block of text or reasoning has.
fn part(ContentBlock { kind, text, .. }: &ContentBlock) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        Kind::Call(_) => None,
    }
}
