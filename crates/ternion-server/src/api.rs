//! One model as clients see it, apart from any transport: JSON comes in, and JSON or a stream of it goes out.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::SystemTime;

use ternion_service::{Admitted, Reply, Request, Sampling, Service};

use crate::metrics::Latencies;
use crate::models::Lease;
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

/// One model that generates, as clients see it.
#[derive(Clone)]
pub struct Api {
    pub(crate) service: Service,
    pub(crate) latencies: Latencies,
    pub(crate) name: String,
    /// The adapter that its requests take.
    pub(crate) adapter: Option<Arc<str>>,
    pub(crate) defaults: Arc<Defaults>,
    pub(crate) spellings: Arc<Spellings>,
    pub(crate) store: Arc<Store>,
    /// Each request of a server has a clone with this, which keeps the model loaded until it is queued.
    pub(crate) lease: Arc<Mutex<Option<Lease>>>,
}

impl Api {
    /// Answers from `service` under `name`, whatever name a request gives.
    pub fn new(service: Service, name: String, defaults: Defaults) -> Self {
        Self {
            spellings: Arc::new((0..service.shape().vocabulary).map(|_| OnceLock::new()).collect()),
            service,
            latencies: Latencies::default(),
            name,
            adapter: None,
            defaults: defaults.into(),
            store: Arc::default(),
            lease: Arc::default(),
        }
    }

    /// What stands for the context where a prompt is only counted, so that any text which a request can hold is.
    pub(crate) fn counting_context(&self) -> usize {
        self.service.shape().context.max(1 << 19)
    }

    /// See [`Service::admit`].
    pub(crate) fn admit(&self, requests: &mut [Request], choices: usize) -> ternion_service::Result<Admitted<'_>> {
        requests.iter_mut().for_each(|request| request.adapter.clone_from(&self.adapter));
        self.service.admit(requests, choices)
    }

    /// The engine takes over the lease, so a client that reads slowly keeps no model loaded.
    pub(crate) fn queue(&self, admitted: Admitted<'_>) -> Vec<Reply> {
        admitted.queue_holding(Arc::new(self.lease.lock().unwrap_or_else(PoisonError::into_inner).take()))
    }
}

pub fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
