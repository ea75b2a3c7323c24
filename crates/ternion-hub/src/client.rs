//! The hub's HTTP protocol, for one model.

use std::fmt::Display;
use std::io::Read;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ternion_formats::file;
use ureq::http::{Method, StatusCode};

use crate::checksum::Checksum;
use crate::name::{Name, is_commit, is_unreserved};
use crate::settings::Connection;
use crate::transport::{Options, Response, Transport, header};
use crate::{Error, Result};

/// How long a start may be held up by the search for a newer revision of a cached model.
const HURRIED_TIMEOUT: Duration = Duration::from_secs(3);
/// The hub's storage may refuse to send more at once.
const MAX_ANSWER_BYTES: u64 = 50_000_000_000;
const MAX_LISTING_BYTES: u64 = 32 << 20;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Client<'a> {
    pub name: Name<'a>,
    transport: Transport,
    connection: &'a Connection,
    /// The limit on asking what the revision is now.
    deadline: Option<Duration>,
}

/// The files of a revision.
pub struct Listing {
    pub commit: String,
    /// Their paths, which may be anything, and their sizes, which are 0 if the hub gives none.
    pub files: Vec<(String, u64)>,
}

pub enum Description {
    Present(RemoteFile),
    /// A bare 404 is not certain: it may be a proxy's, or a mirror's that lacks the file.
    Absent {
        is_certain: bool,
    },
}

/// A file of one revision, as the hub describes it.
pub struct RemoteFile {
    pub name: String,
    /// Names the contents, and is safe as a file's name.
    pub etag: String,
    /// How the ETag comes from the contents, if that is known.
    pub checksum: Option<Box<Checksum>>,
    pub len: u64,
    url: String,
}

impl<'a> Client<'a> {
    /// `hurry` says that there is a cached copy to make do with.
    pub fn new(connection: &'a Connection, name: Name<'a>, hurry: bool) -> Self {
        Self {
            name,
            transport: Transport::new(connection, !hurry),
            connection,
            deadline: hurry.then_some(HURRIED_TIMEOUT),
        }
    }

    /// The commit that the revision is at.
    pub fn commit(&self) -> Result<String> {
        let answered_by = Some("x-repo-commit");
        let options = Options { method: Method::HEAD, deadline: self.deadline, answered_by, range: None };
        let response = self.ask(&self.url(self.name.revision_or_main(), file::CONFIG), &options)?;
        match (header(&response, "x-repo-commit").filter(|commit| is_commit(commit)), response.status().as_u16()) {
            (Some(commit), 200..=399 | 404) => self.expect_asked_for(commit),
            _ => Err(self.refusal(&response)),
        }
    }

    pub fn list(&self) -> Result<Listing> {
        let endpoint = &self.connection.endpoint;
        let model = self.name.model;
        let revision = self.name.revision_or_main();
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
        self.transport.send(url, options).map_err(|error| self.not_found(format!("cannot be reached: {error}")))
    }

    /// Explains an answer that is not about any one file.
    fn refusal(&self, response: &Response) -> Error {
        let (Name { model, .. }, status) = (self.name, response.status());
        let said = header(response, "x-error-message").unwrap_or_default();
        match (header(response, "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => {
                let page = format!("{}/{model}", self.connection.endpoint);
                let access = "request access at";
                Error::Gated(match self.connection.token {
                    Some(_) => format!("{model} is gated, and your token cannot read it; {access} {page}"),
                    None => format!("{model} is gated; {access} {page} and set HF_TOKEN"),
                })
            }
            (Some("RevisionNotFound"), _) => {
                self.not_found(format!("has no revision `{}` of it", self.name.revision_or_main()))
            }
            (_, 401) if said.starts_with("Invalid credentials") => self.not_found(
                "refused your token, which may have expired; run `hf auth login`, or change HF_TOKEN".into(),
            ),
            (Some("EgressLimitReached"), _) | (None, 403) if !said.is_empty() => {
                self.not_found(format!("answered {status}: {said:.200}"))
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
        let reason = format!("the hub at {} {problem}", self.connection.endpoint);
        Error::NotFound { model: self.name.to_string(), reason }
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Description> {
        let url = self.url(commit, name);
        let options = Options { method: Method::HEAD, answered_by: Some("x-linked-size"), ..Options::default() };
        let response = self.transport.send(&url, &options).map_err(|error| self.error(name, error))?;
        match response.status().as_u16() {
            404 => {
                let is_certain = header(&response, "x-repo-commit").is_some()
                    || header(&response, "x-error-code") == Some("EntryNotFound");
                return Ok(Description::Absent { is_certain });
            }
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
        // Git has only a pointer to a large file, so its SHA-1 says nothing of that.
        let checksum = Checksum::like(etag, len).filter(|checksum| match checksum {
            Checksum::Sha256(_) => header(&response, "x-linked-etag").is_some(),
            Checksum::Sha1 { .. } => {
                header(&response, "x-linked-etag").is_some() || header(&response, "x-linked-size").is_none()
            }
        });
        let checksum = checksum.map(Box::new);
        Ok(Description::Present(RemoteFile { name: name.into(), etag: etag.into(), checksum, len, url }))
    }

    /// The file from `first_byte`, or from 0 if the server cannot resume. Also says which.
    pub fn read(&self, file: &RemoteFile, first_byte: u64) -> Result<(u64, impl Read + use<>)> {
        let options = Options { range: range(first_byte, file.len), ..Options::default() };
        let response = self.transport.send(&file.url, &options).map_err(|error| self.error(&file.name, error))?;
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
        format!("{}/{}/resolve/{}/{path}", self.connection.endpoint, self.name.model, escape(revision))
    }
}

/// `text` as one segment of a URL's path.
fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// The `Range` to ask for, if any, of a file of `len` bytes.
fn range(first_byte: u64, len: u64) -> Option<String> {
    match len - first_byte > MAX_ANSWER_BYTES {
        true => Some(format!("bytes={first_byte}-{}", first_byte + MAX_ANSWER_BYTES - 1)),
        false => (first_byte > 0).then(|| format!("bytes={first_byte}-")),
    }
}

#[test]
fn a_very_large_file_is_asked_for_in_parts() {
    let ranges =
        [(0, 9), (4, 9), (0, 60_000_000_000), (50_000_000_000, 60_000_000_000)].map(|(at, len)| range(at, len));
    let expected = [None, Some("bytes=4-"), Some("bytes=0-49999999999"), Some("bytes=50000000000-")];
    assert_eq!(ranges.each_ref().map(Option::as_deref), expected);
}
