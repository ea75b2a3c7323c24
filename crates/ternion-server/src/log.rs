//! The log, which has one line for each request and never any of its text.

use std::fmt::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::{Method, StatusCode};
use jiff::Timestamp;
use ternion_service::{Piece, Reply};

use crate::ApiError;

/// What became of one request. Its line is written when the last clone is dropped, which for a stream is at its end.
#[derive(Clone, Default)]
pub struct Record(Arc<Mutex<Entry>>);

struct Entry {
    /// The method and the route. With none, there is no line.
    request: Option<String>,
    /// True for what monitors and browsers ask for all the time, which only a verbose log has.
    is_routine: bool,
    arrived: Instant,
    /// With none, the client left before the response began.
    status: Option<StatusCode>,
    error: Option<String>,
    unenforced: Vec<String>,
    /// Given if the server has several.
    model: Option<String>,
    /// When its model was at hand.
    model_ready: Option<Instant>,
    truncated_inputs: usize,
    /// The answers that have been queued, and have not ended.
    unfinished: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    output_tokens: usize,
    /// When the first token was made, and the last.
    output_times: Option<(Instant, Instant)>,
}

impl Default for Entry {
    fn default() -> Self {
        Self {
            request: None,
            is_routine: false,
            arrived: Instant::now(),
            status: None,
            error: None,
            unenforced: Vec::new(),
            model: None,
            model_ready: None,
            truncated_inputs: 0,
            unfinished: 0,
            prompt_tokens: 0,
            cached_tokens: 0,
            output_tokens: 0,
            output_times: None,
        }
    }
}

impl Record {
    /// One that is logged. The default one is not.
    pub(crate) fn of_request(method: &Method, path: &str, is_routine: bool) -> Self {
        // Whoever has a response's id can read its conversation.
        let path: Vec<_> = path.split('/').map(|part| if part.starts_with("resp_") { "{id}" } else { part }).collect();
        let path = path.join("/");
        let record = Self::default();
        record.entry().is_routine = is_routine;
        record.entry().request = Some(format!("{:.16} {:.200}", method.as_str(), path.escape_debug().to_string()));
        record
    }

    pub(crate) fn arrived(&self) -> Instant {
        self.entry().arrived
    }

    /// Notes that its model is at hand, and which that is if the server has several.
    pub(crate) fn found_model(&self, name: Option<&str>) {
        let mut entry = self.entry();
        entry.model = name.map(|name| name.escape_debug().to_string());
        entry.model_ready = Some(Instant::now());
    }

    /// The time so far: in all, until its model was at hand, from then to the first token, and from then to the last.
    pub(crate) fn durations(&self) -> [Duration; 4] {
        let entry = self.entry();
        let now = Instant::now();
        let ready = entry.model_ready.unwrap_or(entry.arrived);
        let (first, last) = entry.output_times.unwrap_or((now, now));
        [now - entry.arrived, ready - entry.arrived, first - ready, last - first]
    }

    /// Notes the tokens that an encoder read, and how many of the inputs it cut.
    pub(crate) fn encoded(&self, tokens: usize, truncated: usize) {
        let mut entry = self.entry();
        (entry.prompt_tokens, entry.truncated_inputs) = (tokens, truncated);
    }

    /// Notes the answers that were queued, `choices` for each prompt.
    pub(crate) fn queued(&self, replies: &[Reply], choices: usize) {
        let mut entry = self.entry();
        entry.unfinished = replies.len();
        entry.prompt_tokens = replies.iter().step_by(choices).map(|reply| reply.prompt.len()).sum();
    }

    /// Notes the cached tokens of one prompt.
    pub(crate) fn cached(&self, tokens: usize) {
        self.entry().cached_tokens += tokens;
    }

    pub(crate) fn piece(&self, piece: &Piece) {
        let mut entry = self.entry();
        entry.unfinished -= usize::from(piece.ending.is_some());
        if piece.token.is_some() {
            let (first, last) = entry.output_times.unwrap_or((piece.time, piece.time));
            entry.output_times = Some((first.min(piece.time), last.max(piece.time)));
            entry.output_tokens += 1;
        }
    }

    pub(crate) fn responded(&self, status: StatusCode) {
        self.entry().status = Some(status);
    }

    pub(crate) fn failed(&self, error: &ApiError) {
        self.entry().error = Some(error.cause());
    }

    pub(crate) fn set_unenforced(&self, keywords: &[String]) {
        self.entry().unenforced = keywords.into();
    }

    /// The keywords of lenient schemas that the answer is not held to.
    pub(crate) fn unenforced(&self) -> Vec<String> {
        self.entry().unenforced.clone()
    }

    fn entry(&self) -> MutexGuard<'_, Entry> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entry {
    fn outcome(&self) -> Result<String, fmt::Error> {
        // nginx logs this status for a client that left.
        let status = self.status.map_or(499, |status| status.as_u16());
        let mut line = format!("{status} in {:.3} s", self.arrived.elapsed().as_secs_f64());
        if let Some(model) = &self.model {
            write!(line, ", by {model}")?;
        }
        if self.prompt_tokens > 0 {
            let Self { prompt_tokens, cached_tokens, output_tokens, .. } = self;
            write!(line, ", {prompt_tokens} prompt tokens ({cached_tokens} cached), {output_tokens} output tokens")?;
        }
        if self.truncated_inputs > 0 {
            write!(line, ", {} inputs truncated", self.truncated_inputs)?;
        }
        if let Some((first, last)) = self.output_times {
            write!(line, ", the first after {:.3} s", (first - self.arrived).as_secs_f64())?;
            if last > first {
                write!(line, ", {:.1} tokens/s", (self.output_tokens - 1) as f64 / (last - first).as_secs_f64())?;
            }
        }
        match &self.error {
            Some(cause) => write!(line, ": {cause}")?,
            None if self.unfinished > 0 || self.status.is_none() => line += ": the client left",
            None => {}
        }
        Ok(line)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Some(request) = &self.request else { return };
        let line = format!("{:.3} {request} {}", Timestamp::now(), self.outcome().unwrap_or_default());
        if self.is_routine {
            tracing::debug!(target: "ternion::requests", "{line}");
        } else {
            tracing::info!(target: "ternion::requests", "{line}");
        }
    }
}
