//! The chat page, whose files are built in.

use axum::Router;
use axum::http::{HeaderName, header};
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, type and text.
const FILES: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("../../page/icon.svg")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("../../page/style.css")),
    ("/page/api.js", SCRIPT, include_str!("../../page/api.js")),
    ("/page/chat.js", SCRIPT, include_str!("../../page/chat.js")),
    ("/page/dom.js", SCRIPT, include_str!("../../page/dom.js")),
    ("/page/markdown.js", SCRIPT, include_str!("../../page/markdown.js")),
    ("/page/models.js", SCRIPT, include_str!("../../page/models.js")),
    ("/page/settings.js", SCRIPT, include_str!("../../page/settings.js")),
    ("/page/storage.js", SCRIPT, include_str!("../../page/storage.js")),
    ("/page/transcript.js", SCRIPT, include_str!("../../page/transcript.js")),
];

/// The page may reach only its own origin. With no Trusted Types policy, the browser refuses to parse a string as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 5] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    // A browser would otherwise look up the host of each link that a model writes.
    (header::X_DNS_PREFETCH_CONTROL, "off"),
    // The files of two versions must not mix.
    (header::CACHE_CONTROL, "no-cache"),
];

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(async move || (HEADERS, [(header::CONTENT_TYPE, kind)], text)))
    })
}

pub fn has_file(path: &str) -> bool {
    FILES.iter().any(|(known, ..)| *known == path)
}
