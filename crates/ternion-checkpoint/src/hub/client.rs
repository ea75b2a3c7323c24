//! The hub's HTTP protocol, for one model.

use std::fmt::Display;
use std::io::Read;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::{Method, Request, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::Settings;
use super::name::{Name, is_commit, is_unreserved};
use crate::{Error, Result, file};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a start may be held up by the search for a newer revision of a cached model.
const HURRIED_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 32 << 20;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

type Response = ureq::http::Response<ureq::Body>;

pub struct Client<'a> {
    pub name: Name<'a>,
    agent: ureq::Agent,
    settings: &'a Settings,
    /// The limit on asking what the revision is now.
    deadline: Option<Duration>,
}

/// The files of a revision.
pub struct Listing {
    pub commit: String,
    /// Their paths, which may be anything, and their sizes, which are 0 if the hub gives none.
    pub files: Vec<(String, u64)>,
}

/// A file of one revision, as the hub describes it.
pub struct RemoteFile {
    pub name: String,
    /// Names the contents, and is safe as a file's name.
    pub etag: String,
    /// Whether the ETag is the SHA-256 of the contents, as it is for large files.
    pub is_hashed: bool,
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
    /// `hurry` says that there is a cached copy to make do with.
    pub fn new(settings: &'a Settings, name: Name<'a>, hurry: bool) -> Self {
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
        Self { name, agent: config.build().new_agent(), settings, deadline: hurry.then_some(HURRIED_TIMEOUT) }
    }

    /// The commit that the revision is at.
    pub fn commit(&self) -> Result<String> {
        let answered_by = Some("x-repo-commit");
        let options = Options { method: Method::HEAD, deadline: self.deadline, answered_by, first_byte: 0 };
        let response = self.ask(&self.url(self.name.revision_or_main(), file::CONFIG), &options)?;
        match (header(&response, "x-repo-commit").filter(|commit| is_commit(commit)), response.status().as_u16()) {
            (Some(commit), 200..=399 | 404) => self.expect_asked_for(commit),
            _ => Err(self.refusal(&response)),
        }
    }

    pub fn list(&self) -> Result<Listing> {
        let (endpoint, model, revision) = (&self.settings.endpoint, self.name.model, self.name.revision_or_main());
        let url = format!("{endpoint}/api/models/{model}/revision/{}?blobs=true", escape(revision));
        let response = self.ask(&url, &Options { deadline: self.deadline, ..Options::default() })?;
        if !response.status().is_success() {
            return Err(self.refusal(&response));
        }
        let unusable = |why: &dyn Display| self.not_found(format!("gave no usable list of its files: {why}"));
        let body = response.into_body().into_with_config().limit(MAX_LISTING_BYTES).read_to_vec();
        let info: Value = serde_json::from_slice(&body.map_err(|why| unusable(&why))?).map_err(|why| unusable(&why))?;
        let commit = info["sha"].as_str().filter(|commit| is_commit(commit));
        let (commit, siblings) =
            commit.zip(info["siblings"].as_array()).ok_or_else(|| unusable(&"it is incomplete"))?;
        let file = |file: &Value| Some((file["rfilename"].as_str()?.into(), file["size"].as_u64().unwrap_or(0)));
        Ok(Listing { commit: self.expect_asked_for(commit)?, files: siblings.iter().filter_map(file).collect() })
    }

    /// A mirror may keep one revision, and give it for all.
    fn expect_asked_for(&self, commit: &str) -> Result<String> {
        match self.name.pinned().is_none_or(|pinned| pinned == commit) {
            true => Ok(commit.into()),
            false => Err(self.not_found(format!("answered with another commit, {commit}"))),
        }
    }

    fn ask(&self, url: &str, options: &Options) -> Result<Response> {
        self.send(url, options).map_err(|error| self.not_found(format!("cannot be reached: {error}")))
    }

    /// Explains an answer that is not about any one file.
    fn refusal(&self, response: &Response) -> Error {
        let (Name { model, .. }, status) = (self.name, response.status());
        match (header(response, "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => {
                let (page, access) = (format!("{}/{model}", self.settings.endpoint), "request access at");
                Error::Gated(match self.settings.token {
                    Some(_) => format!("{model} is gated, and your token cannot read it; {access} {page}"),
                    None => format!("{model} is gated; {access} {page} and set HF_TOKEN"),
                })
            }
            (Some("RevisionNotFound"), _) => {
                self.not_found(format!("has no revision `{}` of it", self.name.revision_or_main()))
            }
            // The hub answers alike for models that are private and those that do not exist.
            (_, 401 | 403 | 404) => {
                self.not_found("has no such model (if it is private, set HF_TOKEN to a token that can read it)".into())
            }
            (_, 429 | 500..) => self.not_found(format!("answered {status}; try again later")),
            _ => self.not_found(format!("answered {status}, without naming a revision")),
        }
    }

    /// `problem` continues a sentence that starts with the hub.
    fn not_found(&self, problem: String) -> Error {
        let reason = format!("the hub at {} {problem}", self.settings.endpoint);
        Error::NotFound { model: self.name.to_string(), reason }
    }

    /// `None` if the revision has no such file.
    pub fn describe(&self, commit: &str, name: &str) -> Result<Option<RemoteFile>> {
        let url = self.url(commit, name);
        let options = Options { method: Method::HEAD, answered_by: Some("x-linked-size"), ..Options::default() };
        let response = self.send(&url, &options).map_err(|error| self.error(name, error))?;
        match response.status().as_u16() {
            404 => return Ok(None),
            200..=399 => {}
            401 | 403 if header(&response, "x-error-code") == Some("GatedRepo") => return Err(self.refusal(&response)),
            _ => return Err(self.error(name, format!("the hub answered {}", response.status()))),
        }
        // A large file is stored elsewhere. The `linked` headers describe it, and the plain ones only the redirect.
        let either = |linked, plain| header(&response, linked).or_else(|| header(&response, plain));
        let etag = either("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| !etag.is_empty() && !etag.starts_with('.') && etag.bytes().all(is_unreserved));
        let len = either("x-linked-size", "content-length").and_then(|len| len.parse().ok());
        let (etag, len) = etag.zip(len).ok_or_else(|| self.error(name, "the hub gave no usable ETag and length"))?;
        // A store's own ETag may look the same, and be another hash.
        let is_hashed = etag.len() == 64 && header(&response, "x-linked-etag").is_some();
        Ok(Some(RemoteFile { name: name.into(), etag: etag.into(), is_hashed, len, url }))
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
        Error::Download { model: self.name.model.into(), file: file.into(), reason: reason.to_string() }
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let path = name.split('/').map(escape).collect::<Vec<_>>().join("/");
        format!("{}/{}/resolve/{}/{path}", self.settings.endpoint, self.name.model, escape(revision))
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

/// `text` as one segment of a URL's path.
fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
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
