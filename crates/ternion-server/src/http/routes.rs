//! The routes, and what every request passes on its way to them.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::SetOnce;

use super::access::{self, Access};
use super::body::{self, Buffers};
use super::lanes::with_json;
use super::{generation, page};
use crate::{Api, ApiError, Record, Result, anthropic, metrics};

/// Names the keywords of a lenient schema that the answer is not held to.
pub const UNENFORCED: header::HeaderName = header::HeaderName::from_static("x-ternion-unenforced");

/// The model and its routes, once it has been loaded.
pub struct Loaded {
    pub api: Arc<Api>,
    routes: TowerToHyperService<Router>,
}

pub type Model = Arc<SetOnce<Loaded>>;

impl Loaded {
    pub fn new(api: Arc<Api>) -> Self {
        let list =
            async |api: State<Arc<Api>>| Json(json!({"object": "list", "data": [api.model()], "has_more": false}));
        let routes = generation::router()
            .route("/messages/count_tokens", json_route(Api::count_tokens))
            .route("/models", get(list))
            .route("/models/{*name}", get(async |api: State<Arc<Api>>| Json(api.model())))
            .route("/tokenize", json_route(Api::tokenize))
            .route("/detokenize", json_route(Api::detokenize))
            .route("/tokenizer_info", get(async |api: State<Arc<Api>>| Json(api.tokenizer_info())))
            .route("/metrics", get(report))
            .method_not_allowed_fallback(wrong_method);
        // Clients differ on whether the base URL has the `/v1`, so a wrong one leaves it out or repeats it.
        let routes = routes.clone().nest("/v1", routes.clone()).nest("/v1/v1", routes).fallback(unknown_route);
        Self { routes: TowerToHyperService::new(routes.with_state(api.clone())), api }
    }
}

pub fn router(model: Model, access: Access) -> Router {
    let cross_origin = access.cross_origin();
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/v1/health", get(health))
        .merge(page::router())
        .method_not_allowed_fallback(wrong_method)
        .fallback(once_loaded)
        .layer(from_fn_with_state(Arc::<Buffers>::default(), body::buffer))
        .layer(from_fn_with_state(Arc::new(access), access::guard))
        .layer(from_fn(reword_errors));
    // A browser's question comes without the key, so it is answered outside the guard.
    if let Some(layer) = cross_origin {
        router = router.layer(layer);
    }
    router.layer(from_fn_with_state(model.clone(), record)).with_state(model)
}

/// A request that comes while the model loads waits for it.
async fn once_loaded(model: State<Model>, request: Request) -> Response {
    let Ok(response) = model.wait().await.routes.call(request).await;
    response
}

/// The response is written on the blocking thread too, since it can have millions of tokens.
fn json_route<T: Serialize + 'static>(answer: fn(&Api, Value) -> Result<T>) -> MethodRouter<Arc<Api>> {
    post(async move |api: State<Arc<Api>>, body| {
        with_json(body, move |json| Ok(Json(answer(&api, json)?).into_response())).await
    })
}

/// Gives the errors of Anthropic's routes its shape, wherever they arose.
async fn reword_errors(request: Request, next: Next) -> Response {
    let is_anthropic = request.uri().path().trim_start_matches("/v1").starts_with(anthropic::PATH);
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions().get::<ApiError>().filter(|_| is_anthropic) {
        *response.body_mut() = error.anthropic_body().to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

async fn health(model: State<Model>) -> Result<Json<Value>> {
    let loading = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "loading", "the model is still loading");
    model.get().ok_or_else(loading)?.api.service.health()?;
    Ok(Json(json!({"status": "ok"})))
}

async fn report(api: State<Arc<Api>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], api.metrics.report(&api.service.activity()))
}

async fn unknown_route() -> ApiError {
    let message = "there is no such route; try /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages";
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(request: Request) -> ApiError {
    let message = format!("this route does not take {:.16}", request.method().as_str());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message)
}

/// Counts and logs a request. The log has nothing of its body or its query.
async fn record(model: State<Model>, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_routine = matches!(path.trim_start_matches("/v1"), "/health" | "/metrics") || page::has_file(path);
    let record = Record::of_request(request.method(), path, is_routine);
    request.extensions_mut().insert(record.clone());
    let mut response = next.run(request).await;

    record.responded(response.status());
    if let Some(error) = response.extensions().get::<ApiError>() {
        record.failed(error);
    }
    if let Some(loaded) = model.get() {
        loaded.api.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    }
    let unenforced = record.unenforced().join(", ");
    if let Some(value) = unenforced.parse().ok().filter(|_| !unenforced.is_empty()) {
        response.headers_mut().insert(UNENFORCED, value);
    }
    response
}
