//! HTTP as the hub needs it: a token that stays with its host, redirects that carry answers, and patience.

use std::thread;
use std::time::Duration;

use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use crate::settings::Connection;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;
/// The seconds before each further try of a busy hub that names none.
const BUSY_PAUSES: [u64; 5] = [1, 2, 4, 8, 8];
/// The hub counts requests over five minutes.
const MAX_PAUSE_SECONDS: u64 = 301;

pub type Response = ureq::http::Response<ureq::Body>;

pub struct Transport {
    agent: ureq::Agent,
    token: Option<String>,
    waits_if_busy: bool,
}

/// What a request needs beyond its address.
#[derive(Default)]
pub struct Options {
    pub method: Method,
    pub range: Option<String>,
    pub deadline: Option<Duration>,
    /// A redirect that carries this header has the answer already, and is not followed.
    pub answered_by: Option<&'static str>,
}

impl Transport {
    pub fn new(connection: &Connection, waits_if_busy: bool) -> Self {
        let config = ureq::Agent::config_builder()
            .tls_config(tls_config())
            .proxy(connection.proxy.clone())
            .user_agent(concat!("ternion/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(connection.timeout))
            .timeout_per_write(Some(connection.timeout));
        Self { agent: config.build().new_agent(), token: connection.token.clone(), waits_if_busy }
    }

    pub fn send(&self, url: &str, options: &Options) -> Result<Response, ureq::Error> {
        let mut pauses = BUSY_PAUSES.into_iter().filter(|_| self.waits_if_busy);
        loop {
            let response = self.follow(url, options)?;
            let is_busy = matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504);
            let pause = pauses.next().filter(|_| is_busy).map(|usual| asked_pause(&response).unwrap_or(usual));
            let Some(seconds) = pause.filter(|&seconds| seconds <= MAX_PAUSE_SECONDS) else { return Ok(response) };
            tracing::warn!("the hub answered {}; trying again in {seconds} s", response.status());
            thread::sleep(Duration::from_secs(seconds));
        }
    }

    /// Redirects are followed here because the hub puts its answers in their headers.
    fn follow(&self, url: &str, options: &Options) -> Result<Response, ureq::Error> {
        let parse = |url: &str| url.parse::<Uri>().map_err(|error| ureq::Error::BadUri(error.to_string()));
        let mut uri = parse(url)?;
        let mut token = self.token.as_ref();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::builder().method(&options.method).uri(&uri);
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = &options.range {
                request = request.header("range", range);
            }
            let request = self.agent.configure_request(request.body(())?).timeout_global(options.deadline).build();
            let response = self.agent.run(request)?;

            let answered = options.answered_by.is_some_and(|name| header(&response, name).is_some());
            if answered || !response.status().is_redirection() {
                return Ok(response);
            }
            let next = parse(&resolve(&uri, header(&response, "location").ok_or(ureq::Error::RedirectFailed)?))?;
            if (next.scheme(), next.authority()) != (uri.scheme(), uri.authority()) {
                token = None;
            }
            uri = next;
        }
        Err(ureq::Error::TooManyRedirects)
    }
}

pub fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// In seconds. The hub's own form is `ratelimit: "api";r=0;t=55`: no requests remain for 55 s, rounded down.
fn asked_pause(response: &Response) -> Option<u64> {
    let parts = || header(response, "ratelimit").unwrap_or_default().split(';').map(str::trim);
    let reset = parts().find_map(|part| part.strip_prefix("t=")?.parse::<u32>().ok());
    let reset = reset.filter(|_| parts().any(|part| part == "r=0")).map(|seconds| u64::from(seconds) + 1);
    reset.or_else(|| header(response, "retry-after")?.trim().parse().ok())
}

/// The absolute form of a redirect's `location`.
fn resolve(from: &Uri, location: &str) -> String {
    let scheme = from.scheme_str().unwrap_or_default();
    let authority = from.authority().map_or("", |authority| authority.as_str());
    if location.starts_with("https://") || location.starts_with("http://") {
        location.into()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        format!("{scheme}://{authority}{}/{location}", from.path().rsplit_once('/').unwrap_or_default().0)
    }
}

/// Certificates come from the operating system, so that a company's own authority is trusted too.
fn tls_config() -> TlsConfig {
    let builder = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    #[cfg(target_os = "linux")]
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the alternative is a large C build")]
    let builder = builder.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    #[cfg(not(target_os = "linux"))]
    let builder = builder.provider(ureq::tls::TlsProvider::NativeTls);
    builder.build()
}
