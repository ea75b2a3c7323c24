//! The hub's HTTP protocol, for one model.

use std::io::Read;
use std::time::Duration;

use ureq::http::{Method, Request, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::{Settings, cache, is_unreserved};
use crate::{Error, Result, file};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a start may be held up by the search for a newer revision of a cached model.
const HURRIED_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REDIRECTS: usize = 10;

type Response = ureq::http::Response<ureq::Body>;

pub struct Client<'a> {
    agent: ureq::Agent,
    settings: &'a Settings,
    model: &'a str,
}

/// A file of one revision, as the hub describes it.
pub struct RemoteFile {
    pub name: String,
    /// Names the contents, and is safe as a file's name.
    pub etag: String,
    pub len: u64,
    url: String,
}

/// What a request needs beyond its address.
#[derive(Default)]
struct Options {
    method: Method,
    first_byte: u64,
    deadline: Option<Duration>,
    /// A redirect that carries this header has the answer already, and is not followed.
    answered_by: Option<&'static str>,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, model: &'a str) -> Self {
        let config = ureq::Agent::config_builder()
            .tls_config(tls_config())
            .proxy(settings.proxy.clone())
            .user_agent(concat!("ternion/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.timeout))
            .timeout_per_write(Some(settings.timeout));
        Self { agent: config.build().new_agent(), settings, model }
    }

    /// The commit at the head of the main branch.
    pub fn main_commit(&self, hurry: bool) -> Result<String> {
        let endpoint = &self.settings.endpoint;
        let not_found = |reason| Error::NotFound { model: self.model.into(), reason };
        let deadline = hurry.then_some(HURRIED_TIMEOUT);
        let options = Options { method: Method::HEAD, deadline, answered_by: Some("x-repo-commit"), first_byte: 0 };
        let response = self
            .send(&self.url("main", file::CONFIG), &options)
            .map_err(|error| not_found(format!("the hub at {endpoint} cannot be reached: {error}")))?;

        let status = response.status();
        if header(&response, "x-error-code") == Some("GatedRepo") {
            let reason = format!("the model is gated; request access at {endpoint}/{} and set HF_TOKEN", self.model);
            return Err(self.error(file::CONFIG, reason));
        }
        match (header(&response, "x-repo-commit").filter(|commit| cache::is_commit(commit)), status.as_u16()) {
            (Some(commit), 200..=399 | 404) => Ok(commit.into()),
            // The hub answers alike for models that are private and those that do not exist.
            (_, 401 | 403 | 404) => Err(not_found(format!(
                "the hub at {endpoint} has no such model (if it is private, set HF_TOKEN to a token that can read it)"
            ))),
            _ => Err(not_found(format!("the hub at {endpoint} answered {status}, without naming a revision"))),
        }
    }

    /// `None` if the revision has no such file.
    pub fn describe(&self, commit: &str, name: &str) -> Result<Option<RemoteFile>> {
        let url = self.url(commit, name);
        let options = Options { method: Method::HEAD, answered_by: Some("x-linked-size"), ..Options::default() };
        let response = self.send(&url, &options).map_err(|error| self.error(name, error))?;
        match response.status().as_u16() {
            404 => return Ok(None),
            200..=399 => {}
            _ => return Err(self.error(name, format!("the hub answered {}", response.status()))),
        }
        // A large file is stored elsewhere. The `linked` headers describe it, and the plain ones only the redirect.
        let either = |linked, plain| header(&response, linked).or_else(|| header(&response, plain));
        let etag = either("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| !etag.is_empty() && !etag.starts_with('.') && etag.bytes().all(is_unreserved));
        let len = either("x-linked-size", "content-length").and_then(|len| len.parse().ok());
        let (etag, len) = etag.zip(len).ok_or_else(|| self.error(name, "the hub gave no usable ETag and length"))?;
        Ok(Some(RemoteFile { name: name.into(), etag: etag.into(), len, url }))
    }

    /// The file from `first_byte`, or from 0 if the server cannot resume. Also says which.
    pub fn read(&self, file: &RemoteFile, first_byte: u64) -> Result<(u64, impl Read + use<>)> {
        let options = Options { first_byte, ..Options::default() };
        let response = self.send(&file.url, &options).map_err(|error| self.error(&file.name, error))?;
        let range = header(&response, "content-range").unwrap_or_default();
        let start = match response.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {first_byte}-")) => first_byte,
            StatusCode::PARTIAL_CONTENT => return Err(self.error(&file.name, "the server sent the wrong range")),
            status => return Err(self.error(&file.name, format!("the hub answered {status}"))),
        };
        Ok((start, response.into_body().into_reader()))
    }

    pub fn error(&self, file: &str, reason: impl ToString) -> Error {
        Error::Download { model: self.model.into(), file: file.into(), reason: reason.to_string() }
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let escape = |byte| match byte {
            _ if is_unreserved(byte) || byte == b'/' => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let name: String = name.bytes().map(escape).collect();
        format!("{}/{}/resolve/{revision}/{name}", self.settings.endpoint, self.model)
    }

    /// Redirects are followed here because the hub puts its answers in their headers.
    fn send(&self, url: &str, options: &Options) -> Result<Response, ureq::Error> {
        let parse = |url: &str| url.parse::<Uri>().map_err(|error| ureq::Error::BadUri(error.to_string()));
        let mut uri = parse(url)?;
        let mut token = self.settings.token.as_ref();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::builder().method(&options.method).uri(&uri);
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if options.first_byte > 0 {
                request = request.header("range", format!("bytes={}-", options.first_byte));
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

fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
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
