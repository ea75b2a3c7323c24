//! OpenAI's protocol, apart from any transport: JSON comes in, and JSON or a stream of it goes out.

mod answer;
mod choice;
mod logprobs;
mod prompts;
mod request;
mod response;
mod tokens;
mod unsupported;

use std::sync::{Arc, OnceLock};
use std::time::{Instant, SystemTime};

use serde_json::{Value, json};
use ternion_service::{Sampling, Service};

pub use self::answer::Answer;
use self::request::Order;
use crate::fields::Fields;
use crate::metrics::Metrics;
use crate::{ApiError, Result};

/// The routes that generate text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Answers messages.
    Chat,
    /// Continues prompts.
    Completion,
}

impl Route {
    /// Both.
    pub const ALL: [Self; 2] = [Self::Chat, Self::Completion];

    /// Its URL's path.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completion => "/v1/completions",
        }
    }

    fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Completion => "prompt",
        }
    }
}

/// The settings for requests that give none, ahead of the checkpoint's.
#[derive(Clone, Debug, Default)]
pub struct Defaults {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The most tokens in an answer.
    pub max_tokens: Option<usize>,
}

/// One model, as clients see it.
pub struct Api {
    pub(crate) service: Service,
    pub(crate) metrics: Metrics,
    name: String,
    defaults: Defaults,
    created: u64,
    spellings: logprobs::Spellings,
}

impl Api {
    /// Serves a model under `name`. Requests may give any other.
    pub fn new(service: Service, name: String, defaults: Defaults) -> Arc<Self> {
        let spellings = (0..service.shape().vocabulary).map(|_| OnceLock::new()).collect();
        Arc::new(Self { service, metrics: Metrics::new(&name), name, defaults, created: unix_seconds(), spellings })
    }

    /// Checks a request and queues it. Tokenizing takes time, so an async caller does this on a blocking thread.
    pub fn submit(self: &Arc<Self>, route: Route, body: Value, arrived: Instant) -> Result<Answer> {
        let order = Order::read(route, Fields::of_body(body)?, &self.defaults, self.service.shape().vocabulary)?;
        let admitted = self.service.admit(&order.requests, order.choices);
        let admitted = admitted.map_err(|error| ApiError::of_service(error, route.prompt_field()))?;
        order.check_size(admitted.prompt_tokens(), self.service.shape().context)?;
        Ok(Answer::new(self, route, order, admitted.queue(), arrived))
    }

    /// An entry of `/v1/models`. Clients know the context length under one name or the other.
    pub(crate) fn model(&self) -> Value {
        let context = self.service.shape().context;
        json!({
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "ternion",
            "max_model_len": context,
            "context_length": context,
        })
    }
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
