//! Reading a request's body, within limits.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::Value;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::{ApiError, Result};

/// The largest request. It has room for a million tokens.
pub const MAX_BODY_BYTES: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// Reads JSON, and hands it to `work` on a thread that may block.
pub async fn with_json<T: Send + 'static>(
    body: Body,
    work: impl FnOnce(Value) -> Result<T> + Send + 'static,
) -> Result<T> {
    let late =
        |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", format!("the body took over {PATIENCE:?} to arrive"));
    let bytes = timeout(PATIENCE, read(body)).await.map_err(late)??;
    let parse_and_work = move || {
        // `curl -d @FILE` sends the byte-order mark that an editor saved.
        let json = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
        work(json.map_err(|cause| ApiError::malformed(format!("the body is not valid JSON in UTF-8: {cause}")))?)
    };
    let bug = |cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause);
    spawn_blocking(parse_and_work).await.map_err(bug)?
}

async fn read(body: Body) -> Result<Vec<u8>> {
    let (announced, mut chunks, mut bytes) = (body.size_hint().lower(), body.into_data_stream(), Vec::new());
    while announced.max(bytes.len() as u64) <= MAX_BODY_BYTES as u64 {
        match chunks.try_next().await.map_err(|cause| ApiError::malformed(format!("cannot read the body: {cause}")))? {
            Some(chunk) => bytes.extend_from_slice(&chunk),
            None => return Ok(bytes),
        }
    }
    let message = format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
    Err(refuse(Body::from_stream(chunks), ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)))
}

/// Throws the `unread` part of a body away meanwhile. Most clients send all of a request before they read, and would
/// otherwise see a broken connection in place of the refusal.
pub fn refuse(unread: Body, refusal: ApiError) -> ApiError {
    tokio::spawn(timeout(PATIENCE, unread.into_data_stream().all(|chunk| std::future::ready(chunk.is_ok()))));
    refusal
}
