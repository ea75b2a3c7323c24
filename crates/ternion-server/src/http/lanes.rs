//! Parses and tokenizes requests on blocking threads, a few of each kind at a time.
//!
//! A large body takes seconds and hundreds of megabytes, and a grammar can take seconds to compile. Each kind has a lane
//! of its own, so those bound one another's memory, and never hold up a small and plain request.

use std::ops::ControlFlow::{Break, Continue};

use axum::body::{Body, Bytes, to_bytes};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::body::Size;
use crate::read::{formats, parse_json};
use crate::{ApiError, Result};

/// The requests that are worked on at once in a lane, for each [`Size`]. These limits are the whole process's.
const WIDTHS: [usize; 3] = [4, 2, 1];
/// The blocking threads that fill every lane, with two more that write responses, and one that looks for models.
pub const BLOCKING_THREADS: usize = 2 * (WIDTHS[0] + WIDTHS[1] + WIDTHS[2]) + 3;

static PLAIN: [Semaphore; 3] = lanes();
static WITH_GRAMMAR: [Semaphore; 3] = lanes();

const fn lanes() -> [Semaphore; 3] {
    [Semaphore::const_new(WIDTHS[0]), Semaphore::const_new(WIDTHS[1]), Semaphore::const_new(WIDTHS[2])]
}

/// Parses a body that has arrived, and hands it to `work` on a thread that may block.
pub async fn with_json<T: Send + 'static>(
    body: Body,
    work: impl FnOnce(Value) -> Result<T> + Send + 'static,
) -> Result<T> {
    with_expanding_json(body, |_| 0, work).await
}

/// For a quick look at a body that is read in full later.
pub async fn glance<T: Send + 'static>(
    bytes: Bytes,
    look: impl FnOnce(Value) -> Result<T> + Send + 'static,
) -> Result<T> {
    Lane { size: Size::of(bytes.len()), has_grammar: false }.run(bytes, look).await
}

/// Like [`with_json`], for a body that may refer to stored items. `stored_bytes` gives their size.
pub async fn with_expanding_json<T: Send + 'static>(
    body: Body,
    stored_bytes: impl FnOnce(&Value) -> usize + Send + 'static,
    work: impl FnOnce(Value) -> Result<T> + Send + 'static,
) -> Result<T> {
    let bytes = to_bytes(body, usize::MAX).await.map_err(ApiError::bug)?;
    let length = bytes.len();
    let first = Lane { size: Size::of(length), has_grammar: false };
    let unless_misplaced = move |json| {
        let lane = Lane { size: Size::of(length + stored_bytes(&json)), has_grammar: formats::may_compile(&json) };
        if lane == first { work(json).map(Break) } else { Ok(Continue((lane, work))) }
    };
    match first.run(bytes.clone(), unless_misplaced).await? {
        Break(done) => Ok(done),
        // It is parsed again there, since its values would take far more memory than its bytes while it waits.
        Continue((lane, work)) => lane.run(bytes, work).await,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Lane {
    size: Size,
    has_grammar: bool,
}

impl Lane {
    async fn run<T: Send + 'static>(
        self,
        bytes: Bytes,
        work: impl FnOnce(Value) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lanes = if self.has_grammar { &WITH_GRAMMAR } else { &PLAIN };
        let place = lanes[self.size as usize].acquire().await.map_err(ApiError::bug)?;
        let parse_and_work = move || {
            // The work goes on if its client leaves, and keeps its place until it ends.
            let _place = place;
            work(parse_json(&bytes)?)
        };
        spawn_blocking(parse_and_work).await.map_err(ApiError::bug)?
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::FutureExt;
    use serde_json::json;
    use tokio::runtime::Builder;

    use super::*;

    #[test]
    fn a_plain_request_passes_any_number_of_large_ones_and_of_grammars() {
        let runtime =
            Builder::new_current_thread().max_blocking_threads(BLOCKING_THREADS).enable_time().build().unwrap();
        let gate = Arc::new(std::sync::RwLock::new(()));
        let closed = gate.write().unwrap();
        let heavy = [
            json!({"response_format": {"type": "json_object"}}),
            json!({"tools": [{"function": {"strict": true}}]}),
            json!({"tool_choice": "required", "prompt": "a".repeat(100_000)}),
            json!({"prompt": "a".repeat(1_100_000)}),
        ];
        let held = heavy.iter().cycle().take(80).map(|body| {
            let gate = gate.clone();
            runtime.spawn(with_json(body.to_string().into(), move |_| Ok(gate.read().is_ok())))
        });
        let mut held: Vec<_> = held.collect();
        runtime.block_on(async {
            while [&WITH_GRAMMAR[0], &WITH_GRAMMAR[1], &PLAIN[2]].iter().any(|lane| lane.available_permits() > 0) {
                tokio::task::yield_now().await;
            }
            for prompt in [10, 100_000] {
                let plain = json!({"tools": [{}], "tool_choice": {"type": "auto"}, "prompt": "a".repeat(prompt)});
                let answered = with_json(plain.to_string().into(), Ok);
                tokio::time::timeout(std::time::Duration::from_secs(60), answered).await.unwrap().unwrap();
            }
        });
        assert!(held.iter_mut().all(|task| task.now_or_never().is_none()));
        drop(closed);
        assert!(held.into_iter().all(|task| runtime.block_on(task).unwrap().unwrap()));
    }
}
