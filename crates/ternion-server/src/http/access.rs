//! Who may call: the API key, and the pages that browsers let through.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::{body, page};
use crate::{ApiError, Result};

/// By default anyone who can reach the socket may call, but no page of another origin.
#[derive(Clone, Default)]
pub struct Access {
    /// The key that every route needs, but for `/health` and the chat page's files.
    pub api_key: Option<String>,
    /// Such as `https://example.org`, or `*` for all.
    pub origins: Vec<String>,
}

impl Access {
    pub(super) fn cross_origin(&self) -> Option<CorsLayer> {
        let origins = self.origins.clone();
        let allowed = move |origin: &HeaderValue, _: &_| origins.iter().any(|it| it == "*" || it == origin);
        let layer = CorsLayer::new().allow_origin(AllowOrigin::predicate(allowed));
        let layer = layer.allow_methods([Method::GET, Method::POST]).allow_headers(AllowHeaders::mirror_request());
        (!self.origins.is_empty()).then(|| layer.expose_headers([header::RETRY_AFTER]))
    }

    fn check(&self, request: &Request) -> Result<()> {
        let (headers, path) = (request.headers(), request.uri().path());
        // The chat page has to load before it can ask for the key.
        if let Some(key) = self.api_key.as_ref().filter(|_| path != "/health" && !page::has_file(path))
            && !keys(headers).into_iter().any(|given| given.as_bytes().ct_eq(key.as_bytes()).into())
        {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
        }
        // Any page can post a form or plain text anywhere. Only for JSON does its browser ask first.
        let is_json = text(headers, header::CONTENT_TYPE).to_ascii_lowercase().starts_with("application/json");
        if request.method() == Method::POST && headers.contains_key(header::ORIGIN) && !is_json {
            let message = "a request from a web page must have `Content-Type: application/json`";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_content_type", message));
        }
        Ok(())
    }
}

pub async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    match access.check(&request) {
        Ok(()) => next.run(request).await,
        Err(refusal) => body::refuse(request.into_body(), refusal).into_response(),
    }
}

fn text(headers: &HeaderMap, name: header::HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// As OpenAI's clients send one, and as Anthropic's do.
fn keys(headers: &HeaderMap) -> [&str; 2] {
    let parts = text(headers, header::AUTHORIZATION).split_once(' ');
    let bearer = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token);
    [bearer.trim(), text(headers, header::HeaderName::from_static("x-api-key"))]
}
