//! The routes that generate, whole or as a stream of events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::post;
use axum::{Extension, Json, Router};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;

use super::lanes::with_json;
use crate::anthropic::{self, Messages};
use crate::blocks::{Blocks, Narrator};
use crate::responses::Responses;
use crate::{Api, Record, Result, Route};

/// A stream that has no token for this long gets a comment or a ping, so that nothing on the way gives up on it.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

type Model = State<Arc<Api>>;

/// Its paths leave out the `/v1`.
pub fn router() -> Router<Arc<Api>> {
    let ping = || KeepAlive::new().event(named(anthropic::ping()));
    Router::new()
        .route("/chat/completions", post(|api, record, body| generate(Route::Chat, api, record, body)))
        .route("/completions", post(|api, record, body| generate(Route::Completion, api, record, body)))
        .route("/responses", post(|api, record, body| narrate::<Responses>(api, record, body, KeepAlive::new())))
        .route(anthropic::PATH, post(move |api, record, body| narrate::<Messages>(api, record, body, ping())))
}

async fn generate(route: Route, api: Model, record: Extension<Record>, body: Body) -> Result<Response> {
    let answer = with_json(body, move |body| api.submit(route, body, &record)).await?;
    if !answer.stream {
        return Ok(([(header::CONTENT_TYPE, "application/json")], answer.whole().await?).into_response());
    }
    let data = answer.chunks().chain(stream::iter(["[DONE]".into()]));
    Ok(event_stream(data.map(|data| Event::default().data(data)), KeepAlive::new()))
}

async fn narrate<N: Narrator>(
    api: Model,
    record: Extension<Record>,
    body: Body,
    keep_alive: KeepAlive,
) -> Result<Response> {
    let blocks = with_json(body, move |body| Blocks::<N>::submit(&api, body, &record)).await?;
    if !blocks.is_streamed {
        return Ok(Json(blocks.whole().await?).into_response());
    }
    Ok(event_stream(blocks.events().map(named), keep_alive))
}

fn named(event: Value) -> Event {
    Event::default().event(event["type"].as_str().unwrap_or_default()).data(event.to_string())
}

fn event_stream(events: impl Stream<Item = Event> + Send + 'static, keep_alive: KeepAlive) -> Response {
    let events = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(keep_alive.interval(KEEP_ALIVE));
    // The header keeps nginx from buffering the stream.
    ([("x-accel-buffering", "no")], events).into_response()
}
