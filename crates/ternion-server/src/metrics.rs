//! What `/metrics` reports. The names are vLLM's, since routers and dashboards know them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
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

type ByModel<M> = Family<[(&'static str, String); 1], M>;

fn label(model: &str) -> [(&'static str, String); 1] {
    [("model_name", model.into())]
}

/// One model's, in seconds.
#[derive(Clone)]
pub struct Latencies {
    first_token: Histogram,
    next_token: Histogram,
}

fn latencies() -> Histogram {
    Histogram::new(exponential_buckets(5e-4, 2.0, 20))
}

impl Default for Latencies {
    fn default() -> Self {
        Self { first_token: latencies(), next_token: latencies() }
    }
}

pub struct Metrics {
    registry: Registry,
    gauges: [ByModel<Gauge<f64, AtomicU64>>; GAUGES.len()],
    counters: [ByModel<Counter>; COUNTERS.len()],
    /// What each model had counted when it was last unloaded.
    earlier_counts: Mutex<BTreeMap<String, [u64; COUNTERS.len()]>>,
    latencies: [ByModel<Histogram>; 2],
    memory: ByModel<Gauge<u64, AtomicU64>>,
    loads: ByModel<Counter>,
    responses: Family<Vec<(&'static str, String)>, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::default();
        let gauges = GAUGES.map(|(name, help, _)| registered(&mut registry, name, help, Family::default()));
        let counters = COUNTERS.map(|(name, help, _)| registered(&mut registry, name, help, Family::default()));
        let latencies = [
            ("vllm:time_to_first_token_seconds", "From a request's arrival to its first token"),
            ("vllm:inter_token_latency_seconds", "From each token to the next"),
        ]
        .map(|(name, help)| registered(&mut registry, name, help, ByModel::new_with_constructor(latencies)));
        let memory = registered(
            &mut registry,
            "ternion:model_memory_bytes",
            "What a model holds, or zero if it is not loaded",
            Family::default(),
        );
        let loads =
            registered(&mut registry, "ternion:model_loads", "Times that a model was loaded", Family::default());
        let responses = registered(&mut registry, "ternion:http_responses", "Responses by status", Family::default());
        Self { registry, gauges, counters, earlier_counts: Mutex::default(), latencies, memory, loads, responses }
    }
}

impl Metrics {
    /// Counts that a model has been loaded, and gives what its answers are timed in.
    pub fn loaded(&self, model: &str) -> Latencies {
        self.loads.get_or_create(&label(model)).inc();
        let [first_token, next_token] = self.latencies.each_ref().map(|it| it.get_or_create(&label(model)).clone());
        Latencies { first_token, next_token }
    }

    /// `activity` is its last.
    pub fn unloaded(&self, model: &str, activity: &Activity) {
        let mut earlier = self.earlier_counts.lock().unwrap_or_else(PoisonError::into_inner);
        let counts = earlier.entry(model.into()).or_default();
        counts.iter_mut().zip(COUNTERS).for_each(|(count, (_, _, read))| *count += read(activity));
    }

    /// `model` is given if the server has no other.
    pub fn responded(&self, model: Option<&str>, status: u16) {
        let labels = model.into_iter().flat_map(label).chain([("status", status.to_string())]);
        self.responses.get_or_create(&labels.collect()).inc();
    }

    /// `loaded` gives the name, the activity and the bytes of each model that is loaded.
    pub fn report(&self, loaded: impl FnOnce() -> Vec<(String, Activity, u64)>) -> String {
        // While this is held, no model's counts can move from its activity to the earlier ones.
        let earlier = self.earlier_counts.lock().unwrap_or_else(PoisonError::into_inner);
        let mut models = BTreeMap::from_iter(earlier.keys().map(|name| (name.clone(), Default::default())));
        models.extend(loaded().into_iter().map(|(name, activity, bytes)| (name, (activity, bytes))));
        self.memory.clear();
        for (name, (activity, bytes)) in models {
            let label = label(&name);
            self.memory.get_or_create(&label).set(bytes);
            for (gauges, (_, _, read)) in self.gauges.iter().zip(GAUGES) {
                gauges.get_or_create(&label).set(read(&activity));
            }
            let counts = earlier.get(&name).copied().unwrap_or_default();
            for ((counters, (_, _, read)), count) in self.counters.iter().zip(COUNTERS).zip(counts) {
                counters.get_or_create(&label).inner().fetch_max(count + read(&activity), Relaxed);
            }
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

    pub fn note(&mut self, latencies: &Latencies, piece: &Piece) {
        self.record.piece(piece);
        if !self.has_begun || piece.token.is_some() {
            let latency = if self.has_begun { &latencies.next_token } else { &latencies.first_token };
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
