//! The routes that generate, whole or as a stream of events, and those of stored responses.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{Path, RawQuery, State};
use axum::http::header;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::choosing::Call;
use super::lanes::{with_expanding_json, with_json};
use crate::anthropic::{self, Messages};
use crate::blocks::{Blocks, KEEP_ALIVE, ProtocolWriter};
use crate::responses::{Responses, Store};
use crate::{Models, Result, Route};

/// Keeps nginx from buffering a stream.
pub const UNBUFFERED: [(&str, &str); 1] = [("x-accel-buffering", "no")];

type Shared = State<Arc<Models>>;

/// Its paths leave out the `/v1`.
pub fn router() -> Router<Arc<Models>> {
    let stored = get(async |models: Shared, Path(id): Path<String>| models.store.stored_response(&id).map(json))
        .delete(async |models: Shared, Path(id): Path<String>| models.store.delete_response(&id).map(Json));
    let input_items = async |models: Shared, Path(id): Path<String>, RawQuery(query): RawQuery| {
        models.store.input_items(&id, &query.unwrap_or_default()).map(json)
    };
    Router::new()
        .route("/chat/completions", post(|call| generate(Route::Chat, call)))
        .route("/completions", post(|call| generate(Route::Completion, call)))
        .route("/responses", post(|call| narrate::<Responses>(call, Store::stored_bytes)))
        .route("/responses/{id}", stored)
        .route("/responses/{id}/input_items", get(input_items))
        .route(anthropic::PATH, post(|call| narrate::<Messages>(call, |_, _| 0)))
}

async fn generate(route: Route, call: Call) -> Result<Response> {
    let (api, record) = (call.generator().await?, call.record.clone());
    let answer = with_json(call.into_body(), move |body| api.submit(route, body, &record)).await?;
    if !answer.stream {
        return Ok(json(answer.whole().await?));
    }
    let data = answer.chunks().chain(stream::iter(["[DONE]".into()]));
    let events = Sse::new(data.map(|data| Ok::<_, Infallible>(Event::default().data(data))));
    Ok((UNBUFFERED, events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE))).into_response())
}

/// `stored_bytes` gives how much a body brings in from the store.
async fn narrate<N: ProtocolWriter>(call: Call, stored_bytes: fn(&Store, &Value) -> usize) -> Result<Response> {
    let (api, record) = (call.generator().await?, call.record.clone());
    let store = api.store.clone();
    let stored_bytes = move |body: &Value| stored_bytes(&store, body);
    let submit = move |body| Blocks::<N>::submit(&api, body, &record);
    let blocks = with_expanding_json(call.into_body(), stored_bytes, submit).await?;
    if !blocks.is_streamed {
        return Ok(json(blocks.whole().await?));
    }
    let events = blocks.events().map(|event| Ok::<_, Infallible>(Event::default().event(event.name).data(event.json)));
    Ok((UNBUFFERED, Sse::new(events)).into_response())
}

pub fn json(text: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}
