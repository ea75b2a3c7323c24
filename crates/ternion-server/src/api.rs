//! One model as clients see it, apart from any transport: JSON comes in, and JSON or a stream of it goes out.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use serde_json::{Value, json};
use ternion_service::{Request, Sampling, Service};

use crate::metrics::Metrics;
use crate::openai::Spellings;
use crate::responses::Store;

/// The settings for requests that give none, ahead of the checkpoint's.
#[derive(Clone, Debug, Default)]
pub struct Defaults {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The most tokens in an answer.
    pub max_tokens: Option<usize>,
}

impl Defaults {
    /// The limit of `request`. One that it did not set itself gives way to its `min_tokens`.
    pub(crate) fn max_tokens(&self, request: &Request) -> Option<usize> {
        request.max_tokens.or(self.max_tokens.map(|most| most.max(request.min_tokens)))
    }
}

/// One model, as clients see it.
pub struct Api {
    pub(crate) service: Service,
    pub(crate) metrics: Metrics,
    pub(crate) name: String,
    pub(crate) defaults: Defaults,
    pub(crate) spellings: Spellings,
    pub(crate) store: Store,
    created: u64,
}

impl Api {
    /// Serves a model under `name`. Requests may give any other.
    pub fn new(service: Service, name: String, defaults: Defaults) -> Arc<Self> {
        let spellings = (0..service.shape().vocabulary).map(|_| OnceLock::new()).collect();
        Arc::new(Self {
            service,
            metrics: Metrics::new(&name),
            name,
            defaults,
            created: unix_seconds(),
            spellings,
            store: Store::default(),
        })
    }

    /// An entry of `/v1/models`, for both protocols. Anthropic's takes the epoch for an unknown date.
    pub(crate) fn model(&self) -> Value {
        let context = self.service.shape().context;
        json!({
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "ternion",
            "max_model_len": context,
            "context_length": context,
            "type": "model",
            "display_name": self.name,
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
            "max_input_tokens": context,
        })
    }
}

pub fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
