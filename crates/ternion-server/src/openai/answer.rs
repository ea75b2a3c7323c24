//! The response to a request for text: whole, or in chunks.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, SelectAll};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde_json::{Value, json};
use ternion_service::{Ending, Reply};

use super::choice::{Choice, Delta, Usage};
use super::request::Order;
use super::{Api, Route, logprobs, unix_seconds};
use crate::Result;

/// A request that is being worked on. Dropping it cancels the work.
pub struct Answer {
    choices: SelectAll<Choice>,
    route: Route,
    id: String,
    created: u64,
    model: String,
    pub(crate) stream: bool,
    include_usage: bool,
    has_logprobs: bool,
    usage: Usage,
}

impl Answer {
    pub(super) fn new(api: &Arc<Api>, route: Route, order: Order, replies: Vec<Reply>, arrived: Instant) -> Self {
        let choice = |(index, reply)| Choice::new(api, &order, index, reply, arrived);
        let (prefix, random) = (if route == Route::Chat { "chatcmpl" } else { "cmpl" }, RandomState::new());
        Self {
            choices: replies.into_iter().enumerate().map(choice).collect(),
            route,
            id: format!("{prefix}-{:016x}{:016x}", random.hash_one(0), random.hash_one(1)),
            created: unix_seconds(),
            model: api.name.clone(),
            stream: order.stream,
            include_usage: order.include_usage,
            has_logprobs: order.requests.iter().any(|request| request.logprobs.is_some()),
            usage: Usage::default(),
        }
    }

    /// Waits for all of it, even if a stream was asked for.
    pub async fn whole(mut self) -> Result<Value> {
        let mut choices: Vec<_> = (0..self.choices.len()).map(|index| Delta { index, ..Delta::default() }).collect();
        while let Some(delta) = self.choices.try_next().await? {
            self.usage += delta.usage;
            choices[delta.index].append(delta);
        }
        let choice = |choice: &Delta| match self.route {
            Route::Chat => self.choice(choice, "message", json!({"role": "assistant", "content": choice.text})),
            Route::Completion => self.choice(choice, "text", choice.text.as_str().into()),
        };
        Ok(self.envelope("chat.completion", choices.iter().map(choice).collect(), Some(self.usage_json())))
    }

    /// Its chunks as they are made. An error is the last of them.
    pub(crate) fn chunks(self) -> impl Stream<Item = Value> + Send {
        let next = async |answer: Option<Self>| {
            let mut answer = answer?;
            Some(match answer.choices.next().await {
                Some(Ok(delta)) => (answer.chunks_of(&delta), Some(answer)),
                Some(Err(error)) => (vec![error.body()], None),
                None if answer.include_usage => (vec![answer.chunk(Vec::new(), answer.usage_json())], None),
                None => return None,
            })
        };
        stream::unfold(Some(self), next).flat_map(stream::iter)
    }

    fn chunks_of(&mut self, delta: &Delta) -> Vec<Value> {
        self.usage += delta.usage;
        let mut choices = Vec::new();
        if delta.is_first && self.route == Route::Chat {
            let opening = Delta { index: delta.index, ..Delta::default() };
            choices.push(self.choice(&opening, "delta", json!({"role": "assistant", "content": ""})));
        }
        if !delta.text.is_empty() || !delta.logprobs.is_empty() || delta.ending.is_some() {
            choices.push(match self.route {
                Route::Chat if delta.text.is_empty() => self.choice(delta, "delta", json!({})),
                Route::Chat => self.choice(delta, "delta", json!({"content": delta.text})),
                Route::Completion => self.choice(delta, "text", delta.text.as_str().into()),
            });
        }
        choices.into_iter().map(|choice| self.chunk(vec![choice], Value::Null)).collect()
    }

    fn chunk(&self, choices: Vec<Value>, usage: Value) -> Value {
        self.envelope("chat.completion.chunk", choices, self.include_usage.then_some(usage))
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let object = if self.route == Route::Chat { chat_object } else { "text_completion" };
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        envelope["choices"] = choices.into();
        if let Some(usage) = usage {
            envelope["usage"] = usage;
        }
        envelope
    }

    fn choice(&self, delta: &Delta, key: &str, content: Value) -> Value {
        let reason = delta.ending.map(|ending| if ending == Ending::Stop { "stop" } else { "length" });
        let mut choice = json!({"index": delta.index, key: content, "finish_reason": reason});
        choice["logprobs"] = self.has_logprobs.then(|| logprobs::to_json(self.route, &delta.logprobs)).into();
        choice
    }

    fn usage_json(&self) -> Value {
        let Usage { prompt, cached, completion } = self.usage;
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        })
    }
}
