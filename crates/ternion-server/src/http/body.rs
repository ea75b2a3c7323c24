//! Reading a request's body, within limits.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::{ApiError, Result};

/// The largest request. It has room for a million tokens.
pub const MAX_BODY_BYTES: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
/// Parsing and tokenizing a body larger than this takes long, and about a hundred times its size in memory.
const LARGE_BODY_BYTES: usize = 64 << 10;

/// So only this many are worked on at once, and smaller ones pass them. These limits are the whole process's.
static LARGE_BODIES: Semaphore = Semaphore::const_new(4);
/// The bytes of the bodies that are arriving, or waiting their turn.
static HELD_BYTES: Semaphore = Semaphore::const_new(32 * MAX_BODY_BYTES);

/// Reads JSON, and hands it to `work` on a thread that may block.
pub async fn with_json<T: Send + 'static>(
    body: Body,
    work: impl FnOnce(Value) -> Result<T> + Send + 'static,
) -> Result<T> {
    let late =
        |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", format!("the body took over {PATIENCE:?} to arrive"));
    let (bytes, mut held) = timeout(PATIENCE, read(body)).await.map_err(late)??;
    if bytes.len() > LARGE_BODY_BYTES {
        held.push(LARGE_BODIES.acquire().await.map_err(ApiError::bug)?);
    }
    let parse_and_work = move || {
        let _held = held;
        let json = serde_json::from_slice(without_mark(&bytes));
        work(json.map_err(|cause| ApiError::malformed(format!("the body is not valid JSON in UTF-8: {cause}")))?)
    };
    spawn_blocking(parse_and_work).await.map_err(ApiError::bug)?
}

/// A request without the byte-order mark that an editor saved, and that `curl -d @FILE` sends too.
pub fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

async fn read(body: Body) -> Result<(Vec<u8>, Vec<SemaphorePermit<'static>>)> {
    let (announced, mut chunks) = (body.size_hint().lower(), body.into_data_stream());
    let (mut bytes, mut held) = (Vec::new(), Vec::new());
    let refusal = loop {
        if announced.max(bytes.len() as u64) > MAX_BODY_BYTES as u64 {
            let message = format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
            break ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message);
        }
        // Room is taken a piece at a time, and a small body needs none.
        if bytes.len() > LARGE_BODY_BYTES * (held.len() + 1) {
            let message = "too many large requests are waiting; try again shortly";
            match HELD_BYTES.try_acquire_many(LARGE_BODY_BYTES as u32) {
                Ok(room) => held.push(room),
                Err(_) => break ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message),
            }
            continue;
        }
        match chunks.try_next().await.map_err(|cause| ApiError::malformed(format!("cannot read the body: {cause}")))? {
            Some(chunk) => bytes.extend_from_slice(&chunk),
            None => return Ok((bytes, held)),
        }
    };
    Err(refuse(Body::from_stream(chunks), refusal))
}

/// Throws the `unread` part of a body away meanwhile. Most clients send all of a request before they read, and would
/// otherwise see a broken connection in place of the refusal.
pub fn refuse(unread: Body, refusal: ApiError) -> ApiError {
    tokio::spawn(timeout(PATIENCE, unread.into_data_stream().all(|chunk| std::future::ready(chunk.is_ok()))));
    refusal
}
