//! The routes, and what every request passes on its way to them.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::{Value, json};
use ternion_formats::pipeline::Task;
use tokio::sync::SetOnce;

use super::access::{self, Access};
use super::body::{self, Buffers};
use super::choosing::Call;
use super::lanes::with_json;
use super::{generation, page};
use crate::models::{Encoder, Wish};
use crate::{Api, ApiError, Entry, Models, Record, Result, anthropic, metrics, ollama};

/// Names the keywords of a lenient schema that the answer is not held to.
pub const UNENFORCED: header::HeaderName = header::HeaderName::from_static("x-ternion-unenforced");

/// The models and their routes, once the server is ready.
pub struct Loaded {
    pub models: Arc<Models>,
    routes: TowerToHyperService<Router>,
}

pub type Model = Arc<SetOnce<Loaded>>;
type Shared = State<Arc<Models>>;

impl Loaded {
    pub fn new(models: Arc<Models>) -> Self {
        let rerank = || post(|call: Call| call.encode(Task::Rerank, Encoder::rerank));
        let routes = generation::router()
            .route("/embeddings", post(|call: Call| call.encode(Task::Embed, Encoder::embeddings)))
            .route("/rerank", rerank())
            .route("/reranking", rerank())
            .route("/messages/count_tokens", json_route(Api::count_tokens))
            .route("/models", get(list_models))
            .route("/models/{*name}", get(describe_model))
            .route("/tokenize", json_route(Api::tokenize))
            .route("/detokenize", json_route(Api::detokenize))
            .route("/tokenizer_info", get(tokenizer_info))
            .route(
                "/metrics",
                get(async |models: Shared| ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], models.report())),
            )
            .method_not_allowed_fallback(wrong_method);
        let elsewhere = super::ollama::router().route("/v2/rerank", rerank()).method_not_allowed_fallback(wrong_method);
        // Clients differ on whether the base URL has the `/v1`, so a wrong one leaves it out or repeats it.
        let routes = routes.clone().nest("/v1", routes.clone()).nest("/v1/v1", routes).merge(elsewhere);
        Self { routes: TowerToHyperService::new(routes.fallback(unknown_route).with_state(models.clone())), models }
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
fn json_route<T: Serialize + 'static>(answer: fn(&Api, Value) -> Result<T>) -> MethodRouter<Arc<Models>> {
    post(async move |call: Call| {
        let api = call.generator().await?;
        with_json(call.into_body(), move |json| Ok(Json(answer(&api, json)?).into_response())).await
    })
}

/// Gives the errors of Anthropic's and Ollama's routes their shapes, wherever they arose.
async fn reword_errors(request: Request, next: Next) -> Response {
    let reword: Option<fn(&ApiError) -> Value> = match request.uri().path() {
        path if path.starts_with(ollama::PATH) => Some(ApiError::ollama_body),
        path if path.trim_start_matches("/v1").starts_with(anthropic::PATH) => Some(ApiError::anthropic_body),
        _ => None,
    };
    let mut response = next.run(request).await;
    if let Some((error, reword)) = response.extensions().get::<ApiError>().zip(reword) {
        *response.body_mut() = reword(error).to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

async fn health(model: State<Model>) -> Result<Json<Value>> {
    let loading = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "loading", "the model is still loading");
    model.get().ok_or_else(loading)?.models.health()?;
    Ok(Json(json!({"status": "ok"})))
}

async fn list_models(models: Shared) -> Json<Value> {
    let data = Value::from_iter(models.entries().await.iter().map(|entry| model_object(&models, entry)));
    Json(json!({"object": "list", "data": data, "has_more": false}))
}

async fn describe_model(models: Shared, name: Result<Path<String>, PathRejection>) -> Result<Json<Value>> {
    let name = name.map(|Path(name)| name).ok();
    Ok(Json(model_object(&models, &models.entry(name.as_deref(), |_| false).await?)))
}

/// For OpenAI's protocol and Anthropic's. Anthropic's takes the epoch for an unknown date.
fn model_object(models: &Models, entry: &Entry) -> Value {
    let context = models.context(entry);
    let task = entry.summary.as_ref().map(|summary| match summary.task {
        None => "generate",
        Some(Task::Embed) => "embed",
        Some(Task::Rerank) => "rerank",
    });
    json!({
        "id": entry.name,
        "object": "model",
        "created": entry.modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "owned_by": "ternion",
        "task": task,
        "max_model_len": context,
        "context_length": context,
        "type": "model",
        "display_name": entry.name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
    })
}

/// With several models that generate, `?model=NAME` says whose.
async fn tokenizer_info(models: Shared, record: Extension<Record>, RawQuery(query): RawQuery) -> Result<Json<Value>> {
    let query = query.unwrap_or_default();
    let name = query.split('&').find_map(|pair| pair.strip_prefix("model="));
    let wish = Wish { name: name.map(|name| percent_decode_str(name).decode_utf8_lossy().into()), keep_alive: None };
    Ok(Json(models.generator(&wish, &record).await?.tokenizer_info()))
}

async fn unknown_route() -> ApiError {
    let message = "there is no such route; try /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, \
                   /v1/embeddings, /v1/rerank or /api/chat";
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(request: Request) -> ApiError {
    let message = format!("this route does not take {:.16}", request.method().as_str());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message)
}

/// Counts and logs a request. The log has nothing of its body or its query.
async fn record(model: State<Model>, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_routine = matches!(path.trim_start_matches("/v1"), "/health" | "/metrics" | "/api/ps" | "/api/version")
        || page::has_file(path);
    let record = Record::of_request(request.method(), path, is_routine);
    request.extensions_mut().insert(record.clone());
    let mut response = next.run(request).await;

    record.responded(response.status());
    if let Some(error) = response.extensions().get::<ApiError>() {
        record.failed(error);
    }
    if let Some(Loaded { models, .. }) = model.get() {
        models.metrics.responded(models.only_name().as_deref(), response.status().as_u16());
    }
    let unenforced = record.unenforced().join(", ");
    if let Some(value) = unenforced.parse().ok().filter(|_| !unenforced.is_empty()) {
        response.headers_mut().insert(UNENFORCED, value);
    }
    response
}
