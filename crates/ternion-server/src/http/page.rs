//! The chat page, whose files are built in.

use axum::Router;
use axum::http::{HeaderName, header};
use axum::routing::get;

macro_rules! script {
    ($name:literal) => {
        (concat!("/page/", $name), "text/javascript; charset=utf-8", include_str!(concat!("../../page/", $name)))
    };
}

/// Each file's path, type and text.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("../../page/icon.svg")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("../../page/style.css")),
    script!("api.js"),
    script!("archive.js"),
    script!("blocks.js"),
    script!("chat.js"),
    script!("composer.js"),
    script!("conversation.js"),
    script!("conversations.js"),
    script!("dom.js"),
    script!("inline.js"),
    script!("markdown.js"),
    script!("models.js"),
    script!("panels.js"),
    script!("patch.js"),
    script!("scroll.js"),
    script!("settings.js"),
    script!("sidebar.js"),
    script!("silence.js"),
    script!("storage.js"),
    script!("transcript.js"),
];

/// The page may reach only its own origin. With no Trusted Types policy, the browser refuses to parse a string as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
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
    FILES.iter().fold(Router::new(), |router, &(path, kind, text)| {
        router.route(path, get(async move || (HEADERS, [(header::CONTENT_TYPE, kind)], text)))
    })
}

pub fn has_file(path: &str) -> bool {
    FILES.iter().any(|(known, ..)| *known == path)
}
