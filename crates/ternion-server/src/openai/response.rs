//! The JSON of a response, or of a chunk of one. It is written for every token, so no tree of values is built.

use std::ops::AddAssign;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::choice::{CallDelta, Delta};
use super::logprobs::Table;

#[derive(Serialize)]
pub struct Response<'a> {
    pub id: &'a str,
    pub object: &'static str,
    pub created: u64,
    pub model: &'a str,
    pub choices: &'a [Choice<'a>],
    /// A stream that ends with the usage has a null in each chunk before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Option<Usage>>,
}

#[derive(Serialize)]
pub struct Choice<'a> {
    pub index: usize,
    #[serde(flatten)]
    pub content: Content<'a>,
    pub finish_reason: Option<&'static str>,
    pub logprobs: Option<Table<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Content<'a> {
    Text(&'a str),
    Message(AssistantMessage<'a>),
    Delta(AssistantMessage<'a>),
}

/// A chat's message, or what a chunk adds to it.
#[derive(Default, Serialize)]
pub struct AssistantMessage<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    /// A message that is only calls has a null.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Value>,
}

impl<'a> AssistantMessage<'a> {
    const ROLE: Option<&'static str> = Some("assistant");

    pub fn opening() -> Self {
        Self { role: Self::ROLE, content: Some(Some("")), ..Self::default() }
    }

    pub fn whole(all: &'a Delta) -> Self {
        let content = Some((!all.text.is_empty() || all.calls.is_empty()).then_some(&*all.text));
        let tool_calls = all.calls.iter().map(call).collect();
        Self { role: Self::ROLE, content, reasoning_content: &all.reasoning, tool_calls }
    }

    pub fn news(delta: &'a Delta) -> Self {
        let indexed = |it: &CallDelta| {
            let mut json = call(it);
            json["index"] = json!(it.index);
            json
        };
        let content = (!delta.text.is_empty()).then_some(Some(&*delta.text));
        let tool_calls = delta.calls.iter().map(indexed).collect();
        Self { role: None, content, reasoning_content: &delta.reasoning, tool_calls }
    }
}

/// Clients join the strings of a call's chunks, so only the first has its id and its name.
fn call(CallDelta { head, is_first, arguments, .. }: &CallDelta) -> Value {
    let (kind, field) = if head.is_custom { ("custom", "input") } else { ("function", "arguments") };
    match is_first {
        true => json!({"id": head.id, "type": kind, kind: {"name": head.name, field: arguments}}),
        false => json!({kind: {field: arguments}}),
    }
}

/// Counts of tokens.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    pub reasoning: usize,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.completion += other.completion;
        self.reasoning += other.reasoning;
    }
}

impl Serialize for Usage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let usage = json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        });
        usage.serialize(serializer)
    }
}
