//! The routes that generate, whole or as a stream of events, and those of stored responses.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, RawQuery, State};
use axum::http::header;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::lanes::{with_expanding_json, with_json};
use crate::anthropic::{self, Messages};
use crate::blocks::{Blocks, KEEP_ALIVE, ProtocolWriter};
use crate::responses::Responses;
use crate::{Api, Record, Result, Route};

/// Keeps nginx from buffering a stream.
const UNBUFFERED: [(&str, &str); 1] = [("x-accel-buffering", "no")];

type Model = State<Arc<Api>>;

/// Its paths leave out the `/v1`.
pub fn router() -> Router<Arc<Api>> {
    let stored = get(async |api: Model, Path(id): Path<String>| api.stored_response(&id).map(json))
        .delete(async |api: Model, Path(id): Path<String>| api.delete_response(&id).map(Json));
    let input_items = async |api: Model, Path(id): Path<String>, RawQuery(query): RawQuery| {
        api.input_items(&id, &query.unwrap_or_default()).map(json)
    };
    Router::new()
        .route("/chat/completions", post(|api, record, body| generate(Route::Chat, api, record, body)))
        .route("/completions", post(|api, record, body| generate(Route::Completion, api, record, body)))
        .route("/responses", post(|api, record, body| narrate::<Responses>(api, record, body, Api::stored_bytes)))
        .route("/responses/{id}", stored)
        .route("/responses/{id}/input_items", get(input_items))
        .route(anthropic::PATH, post(|api, record, body| narrate::<Messages>(api, record, body, |_, _| 0)))
}

async fn generate(route: Route, api: Model, record: Extension<Record>, body: Body) -> Result<Response> {
    let answer = with_json(body, move |body| api.submit(route, body, &record)).await?;
    if !answer.stream {
        return Ok(json(answer.whole().await?));
    }
    let data = answer.chunks().chain(stream::iter(["[DONE]".into()]));
    let events = Sse::new(data.map(|data| Ok::<_, Infallible>(Event::default().data(data))));
    Ok((UNBUFFERED, events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE))).into_response())
}

/// `stored_bytes` gives how much a body brings in from the store.
async fn narrate<N: ProtocolWriter>(
    State(api): Model,
    record: Extension<Record>,
    body: Body,
    stored_bytes: fn(&Api, &Value) -> usize,
) -> Result<Response> {
    let shared = api.clone();
    let stored_bytes = move |body: &Value| stored_bytes(&shared, body);
    let blocks = with_expanding_json(body, stored_bytes, move |body| Blocks::<N>::submit(&api, body, &record)).await?;
    if !blocks.is_streamed {
        return Ok(json(blocks.whole().await?));
    }
    let events = blocks.events().map(|event| Ok::<_, Infallible>(Event::default().event(event.name).data(event.json)));
    Ok((UNBUFFERED, Sse::new(events)).into_response())
}

fn json(text: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}
