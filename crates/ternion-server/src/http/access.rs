//! Who may call: the API key, the names that the server goes by, and the pages that browsers let through.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::{body, page, routes};
use crate::{ApiError, Result};

/// By default anyone who can reach the socket may call, but no page of another origin.
#[derive(Clone, Default)]
pub struct Access {
    /// The key that every route needs, but for `/health` and the chat page's files.
    pub api_key: Option<String>,
    /// Such as `https://example.org`, or `*` for all.
    pub origins: Vec<String>,
    /// The names by which it may be called.
    pub hosts: Hosts,
}

/// What a request's `Host` may be. A web page can have its own name resolve to the loopback address, and its browser
/// then takes the server for the page's own origin. Only the name gives that away.
#[derive(Clone, Default)]
pub enum Hosts {
    /// Any name.
    #[default]
    Any,
    /// An address, a name that no page on the web can have, or one of these, in lower case.
    LocalAnd(Vec<String>),
}

impl Hosts {
    /// `host` may have a port.
    fn allow(&self, host: &[u8]) -> bool {
        // Containers reach their machine under the last two.
        const LOCAL: [&str; 3] = ["localhost", "host.docker.internal", "host.containers.internal"];
        let Self::LocalAnd(named) = self else { return true };
        let Ok(authority) = Authority::try_from(host) else { return false };
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        is_address || LOCAL.contains(&&*name) || name.ends_with(".localhost") || named.contains(&name)
    }
}

impl Access {
    pub(super) fn cross_origin(&self) -> Option<CorsLayer> {
        let origins = self.origins.clone();
        let allowed = move |origin: &HeaderValue, _: &_| origins.iter().any(|it| it == "*" || it == origin);
        let layer = CorsLayer::new().allow_origin(AllowOrigin::predicate(allowed));
        let layer = layer
            .allow_methods([Method::GET, Method::POST, Method::DELETE])
            .allow_headers(AllowHeaders::mirror_request());
        (!self.origins.is_empty()).then(|| layer.expose_headers([header::RETRY_AFTER, routes::UNENFORCED]))
    }

    fn check(&self, request: &Request) -> Result<()> {
        let (headers, path) = (request.headers(), request.uri().path());
        if !headers.get_all(header::HOST).iter().all(|host| self.hosts.allow(host.as_bytes())) {
            let message = "the request's `Host` is not a name of this server; if it is a proxy's, start the server \
                           with `--allow-host NAME`";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "foreign_host", message));
        }
        // The chat page has to load before it can ask for the key.
        let is_open = matches!(path, "/health" | "/v1/health") || page::has_file(path);
        if let Some(key) = self.api_key.as_ref().filter(|_| !is_open)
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
