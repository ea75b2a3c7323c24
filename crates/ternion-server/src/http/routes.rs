//! The routes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use super::access::{self, Access};
use super::body::{refuse, with_json};
use super::page;
use crate::anthropic::{self, Messages};
use crate::blocks::{Blocks, Narrator};
use crate::responses::Responses;
use crate::{Api, ApiError, Record, Result, Route, metrics};

/// A stream that has no token for this long gets a comment or a ping, so that nothing on the way gives up on it.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

const RESPONSES: &str = "/v1/responses";

type Model = State<Arc<Api>>;

pub fn router(api: Arc<Api>, access: Access) -> Router {
    let cross_origin = access.cross_origin();
    let mut router = Router::new()
        .route(Route::Chat.path(), post(|api, record, body| generate(Route::Chat, api, record, body)))
        .route(Route::Completion.path(), post(|api, record, body| generate(Route::Completion, api, record, body)))
        .route(RESPONSES, post(|api, record, body| narrate::<Responses>(api, record, body, KeepAlive::new())))
        .route(
            anthropic::PATH,
            post(|api, record, body| {
                narrate::<Messages>(api, record, body, KeepAlive::new().event(named(anthropic::ping())))
            }),
        )
        .route(
            "/v1/messages/count_tokens",
            post(async |api: Model, body| with_json(body, move |it| api.count_tokens(it).map(Json)).await),
        )
        .route(
            "/v1/models",
            get(async |api: Model| Json(json!({"object": "list", "data": [api.model()], "has_more": false}))),
        )
        .route("/v1/models/{*name}", get(async |api: Model| Json(api.model())))
        .route("/tokenize", post(async |api: Model, body| with_json(body, move |it| api.tokenize(it).map(Json)).await))
        .route(
            "/detokenize",
            post(async |api: Model, body| with_json(body, move |it| api.detokenize(it).map(Json)).await),
        )
        .route("/health", get(health))
        .route("/metrics", get(report))
        .merge(page::router())
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(Arc::new(access), access::guard))
        .layer(from_fn(reword_errors));
    // A browser's question comes without the key, so it is answered outside the guard.
    if let Some(layer) = cross_origin {
        router = router.layer(layer);
    }
    router.layer(from_fn_with_state(api.clone(), count)).with_state(api)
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

/// Gives the errors of Anthropic's routes its shape, wherever they arose.
async fn reword_errors(request: Request, next: Next) -> Response {
    let is_anthropic = request.uri().path().starts_with(anthropic::PATH);
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>().filter(|_| is_anthropic) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = error.anthropic_body().to_string().into();
    }
    response
}

async fn health(api: Model) -> Result<Json<Value>> {
    api.service.health()?;
    Ok(Json(json!({"status": "ok"})))
}

async fn report(api: Model) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], api.metrics.report(&api.service.activity()))
}

async fn unknown_route(request: Request) -> ApiError {
    let known = [Route::Chat.path(), Route::Completion.path(), RESPONSES, anthropic::PATH].join(" or ");
    let message = format!("there is no route {}; try {known}", request.uri().path());
    refuse(request.into_body(), ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message))
}

async fn wrong_method(request: Request) -> ApiError {
    let message = format!("{} does not take {}", request.uri().path(), request.method());
    refuse(request.into_body(), ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message))
}

/// The log has nothing of a request's body or query.
async fn count(api: Model, mut request: Request, next: Next) -> Response {
    let record = Record::of_request(request.method(), request.uri().path());
    request.extensions_mut().insert(record.clone());
    let mut response = next.run(request).await;
    record.responded(response.status());
    let unenforced = record.unenforced().join(", ");
    if let Some(value) = unenforced.parse().ok().filter(|_| !unenforced.is_empty()) {
        response.headers_mut().insert("x-ternion-unenforced", value);
    }
    api.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}
