//! The routes of Ollama's API.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use serde_json::Value;
use ternion_formats::pipeline::Task;

use super::choosing::Call;
use super::generation::{UNBUFFERED, json};
use super::lanes::with_json;
use crate::blocks::Blocks;
use crate::ollama::{Answer, embed, listing};
use crate::{ApiError, KeepAlive, Models, Result};

/// Those that would change what is on the disk.
const REFUSED: [&str; 6] = ["pull", "push", "create", "copy", "delete", "blobs/{digest}"];

pub fn router() -> Router<Arc<Models>> {
    let router = Router::new()
        .route("/api/chat", post(answer::<true>))
        .route("/api/generate", post(answer::<false>))
        .route("/api/embed", post(|call: Call| call.encode(Task::Embed, embed::embed)))
        .route("/api/embeddings", post(|call: Call| call.encode(Task::Embed, embed::embed_one)))
        .route("/api/tags", get(async |models: State<Arc<Models>>| Json(listing::tags(&models).await)))
        .route("/api/ps", get(async |models: State<Arc<Models>>| Json(listing::running(&models))))
        .route("/api/show", post(show))
        .route("/api/version", get(async || Json(listing::version())));
    REFUSED.into_iter().fold(router, |router, path| router.route(&format!("/api/{path}"), any(refuse)))
}

async fn answer<const IS_CHAT: bool>(call: Call) -> Result<Response> {
    let (wish, asks_nothing) = call.wish_and(Answer::<IS_CHAT>::asks_nothing).await?;
    if asks_nothing {
        let name = call.models.load_or_unload(&wish, &call.record).await?;
        let reason = if wish.keep_alive == Some(KeepAlive::NOT_AT_ALL) { "unload" } else { "load" };
        return Ok(json(format!("{}\n", Answer::<IS_CHAT>::empty(wish.name.unwrap_or(name), reason))));
    }
    let (api, record) = (call.models.generator(&wish, &call.record).await?, call.record.clone());
    let blocks =
        with_json(call.into_body(), move |body| Blocks::<Answer<IS_CHAT>>::submit(&api, body, &record)).await?;
    if !blocks.is_streamed {
        return Ok(json(blocks.whole().await?));
    }
    let lines = blocks.events().map(|event| Ok::<_, Infallible>(event.json + "\n"));
    Ok((UNBUFFERED, [(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

async fn show(call: Call) -> Result<Json<Value>> {
    let entry = call.models.entry(call.wish().await?.name.as_deref(), |_| true).await?;
    Ok(Json(listing::show(&call.models, &entry)))
}

async fn refuse() -> ApiError {
    let message = "a request cannot download, create, copy or delete a model; use `ternion pull` and `ternion rm` on the server's machine";
    ApiError::new(StatusCode::FORBIDDEN, "read_only", message)
}
