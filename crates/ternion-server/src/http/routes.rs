//! The routes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::access::{self, Access};
use super::body::{refuse, with_json};
use super::page;
use crate::{Api, ApiError, Result, Route, metrics};

/// A stream that has no token for this long gets a comment, so that nothing on the way gives up on it.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

type Model = State<Arc<Api>>;

pub fn router(api: Arc<Api>, access: Access) -> Router {
    let cross_origin = access.cross_origin();
    let mut router = Router::new()
        .route(Route::Chat.path(), post(|api, body| generate(Route::Chat, api, body)))
        .route(Route::Completion.path(), post(|api, body| generate(Route::Completion, api, body)))
        .route("/v1/models", get(async |api: Model| Json(json!({"object": "list", "data": [api.model()]}))))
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
        .layer(from_fn_with_state(Arc::new(access), access::guard));
    // A browser's question comes without the key, so it is answered outside the guard.
    if let Some(layer) = cross_origin {
        router = router.layer(layer);
    }
    router.layer(from_fn_with_state(api.clone(), count)).with_state(api)
}

async fn generate(route: Route, api: Model, body: Body) -> Result<Response> {
    let arrived = Instant::now();
    let answer = with_json(body, move |body| api.submit(route, body, arrived)).await?;
    if !answer.stream {
        return Ok(([(header::CONTENT_TYPE, "application/json")], answer.whole().await?).into_response());
    }
    let data = answer.chunks().chain(stream::iter(["[DONE]".into()]));
    let events = Sse::new(data.map(|data| Ok::<_, Infallible>(Event::default().data(data))));
    // The header keeps nginx from buffering the stream.
    Ok(([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE))).into_response())
}

async fn health(api: Model) -> Result<Json<Value>> {
    api.service.health()?;
    Ok(Json(json!({"status": "ok"})))
}

async fn report(api: Model) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], api.metrics.report(&api.service.activity()))
}

async fn unknown_route(request: Request) -> ApiError {
    let known = Route::ALL.map(Route::path).join(" or ");
    let message = format!("there is no route {}; try {known}", request.uri().path());
    refuse(request.into_body(), ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message))
}

async fn wrong_method(request: Request) -> ApiError {
    let message = format!("{} does not take {}", request.uri().path(), request.method());
    refuse(request.into_body(), ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message))
}

/// The log has nothing of a request's body or query.
async fn count(api: Model, request: Request, next: Next) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let response = next.run(request).await;
    api.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    tracing::info!("{method} {} {}", uri.path(), response.status().as_u16());
    response
}
