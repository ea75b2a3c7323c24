//! What `/metrics` reports. The names are vLLM's, since routers and dashboards know them.

use std::borrow::Cow;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use ternion_engine::Activity;
use ternion_service::Piece;

use crate::Record;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A name, its help text, and where its value is.
type Reading<T> = (&'static str, &'static str, fn(&Activity) -> T);

const GAUGES: [Reading<f64>; 3] = [
    ("vllm:num_requests_running", "Sequences in the batch", |it| it.running as f64),
    ("vllm:num_requests_waiting", "Sequences in the queue", |it| it.waiting as f64),
    ("vllm:kv_cache_usage_perc", "The part of the cache that running sequences hold, from 0 to 1", |it| it.cache_usage),
];

const COUNTERS: [Reading<u64>; 6] = [
    ("vllm:prompt_tokens", "Prompt tokens", |it| it.prompt_tokens),
    ("vllm:prefix_cache_hits", "Prompt tokens that the prefix cache had", |it| it.cached_tokens),
    ("vllm:generation_tokens", "Generated tokens", |it| it.generated_tokens),
    ("vllm:num_preemptions", "Times that a sequence gave up its cache blocks", |it| it.preemptions),
    ("vllm:spec_decode_num_draft_tokens", "Tokens that were drafted", |it| it.drafted_tokens),
    ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were accepted", |it| it.accepted_tokens),
];

pub struct Metrics {
    registry: Registry,
    gauges: [Gauge<f64, AtomicU64>; GAUGES.len()],
    counters: [Counter; COUNTERS.len()],
    first_token: Histogram,
    next_token: Histogram,
    pub responses: Family<[(&'static str, u16); 1], Counter>,
}

impl Metrics {
    pub fn new(model: &str) -> Self {
        let mut registry = Registry::with_labels([(Cow::from("model_name"), Cow::from(model.to_owned()))].into_iter());
        let gauges = GAUGES.map(|(name, help, _)| registered(&mut registry, name, help, Gauge::default()));
        let counters = COUNTERS.map(|(name, help, _)| registered(&mut registry, name, help, Counter::default()));
        let [first_token, next_token] = [
            ("vllm:time_to_first_token_seconds", "From a request's arrival to its first token"),
            ("vllm:inter_token_latency_seconds", "From each token to the next"),
        ]
        .map(|(name, help)| registered(&mut registry, name, help, Histogram::new(exponential_buckets(5e-4, 2.0, 20))));
        let responses = registered(&mut registry, "ternion:http_responses", "Responses by status", Family::default());
        Self { registry, gauges, counters, first_token, next_token, responses }
    }

    pub fn report(&self, activity: &Activity) -> String {
        for (gauge, (_, _, read)) in self.gauges.iter().zip(GAUGES) {
            gauge.set(read(activity));
        }
        for (counter, (_, _, read)) in self.counters.iter().zip(COUNTERS) {
            counter.inner().fetch_max(read(activity), Relaxed);
        }
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}

/// Times and counts one answer's tokens, for the metrics and the log.
pub struct Pace {
    pub record: Record,
    /// When the last token came, or the request.
    last: Instant,
    has_begun: bool,
}

impl Pace {
    pub fn new(record: &Record) -> Self {
        Self { record: record.clone(), last: record.arrived(), has_begun: false }
    }

    pub fn note(&mut self, metrics: &Metrics, piece: &Piece) {
        self.record.piece(piece);
        if !self.has_begun || piece.token.is_some() {
            let latency = if self.has_begun { &metrics.next_token } else { &metrics.first_token };
            latency.observe((piece.time - self.last).as_secs_f64());
            self.last = piece.time;
            self.has_begun = true;
        }
    }
}

fn registered<M: prometheus_client::registry::Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}
