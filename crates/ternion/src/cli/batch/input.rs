//! The file of requests. A line is either a request's body, or OpenAI's batch envelope around one.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde_json::Value;
use sha2::{Digest, Sha256};
use ternion_server::{ApiError, MAX_BODY_BYTES, Route, parse_json, without_mark};

use crate::cli::{Failure, Outcome};

/// A line that is not blank.
pub struct Line {
    /// From one.
    pub number: usize,
    /// Its `custom_id` or `id`, or else its number as in `line-7`.
    pub id: Value,
    /// Tells it from every other line, and stays the same if the file is only saved otherwise.
    pub digest: String,
    /// Its length, if it is within the limit.
    pub bytes: usize,
    pub request: Result<(Route, Value), ApiError>,
}

pub(super) struct Input<'a> {
    path: &'a Path,
    reader: BufReader<File>,
    number: usize,
    /// The line that first had each id.
    ids: HashMap<String, usize>,
    digests: HashSet<String>,
}

impl<'a> Input<'a> {
    pub fn open(path: &'a Path) -> Outcome<Self> {
        let failure = |cause| unreadable(path, cause);
        if !path.metadata().map_err(failure)?.is_file() {
            return Err(failure(io::Error::other("it is not a plain file, which resuming needs")));
        }
        let mut reader = BufReader::new(File::open(path).map_err(failure)?);
        let start = reader.fill_buf().map_err(failure)?;
        // UTF-16 is full of NULs, with or without its mark.
        if start.iter().take(4).any(|&byte| byte == 0) {
            return Err(failure(io::Error::other("it is not UTF-8 text; save it as UTF-8")));
        }
        let first_line = without_mark(start).trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
        if matches!(first_line.trim_ascii(), [b'[', ..] | b"{") {
            return Err(failure(io::Error::other(
                "it is not JSON Lines; put each request on one line, with no list around",
            )));
        }
        Ok(Self { path, reader, number: 0, ids: HashMap::new(), digests: HashSet::new() })
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        loop {
            let mut bytes = Vec::new();
            if self.reader.by_ref().take(MAX_BODY_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? == 0 {
                return Ok(None);
            }
            self.number += 1;
            if bytes.len() > MAX_BODY_BYTES && !bytes.ends_with(b"\n") {
                self.reader.skip_until(b'\n')?;
                let refusal =
                    ApiError::malformed(format!("the line is over the limit of {} MiB", MAX_BODY_BYTES >> 20));
                return Ok(Some(self.line(Err(refusal), None)));
            }
            // Files that were joined may have a byte-order mark on any line.
            let bytes = without_mark(&bytes).trim_ascii();
            if !bytes.is_empty() {
                let rounded = serde_json::from_slice::<Value>(bytes);
                // The parser's own message would call every line the first.
                let json = parse_json(bytes).map_err(|refusal| match &rounded {
                    Ok(_) => refusal,
                    Err(cause) => {
                        ApiError::malformed(format!("the line is not valid JSON in UTF-8, at byte {}", cause.column()))
                    }
                });
                return Ok(Some(Line { bytes: bytes.len(), ..self.line(json, rounded.ok()) }));
            }
        }
    }

    /// `rounded` is the line with its numbers in 64 bits, which is what the digests in stored results are of.
    fn line(&mut self, mut json: Result<Value, ApiError>, rounded: Option<Value>) -> Line {
        let number = self.number;
        let (key, id) = id_of(json.as_ref().ok().or(rounded.as_ref()), number);
        let first = *self.ids.entry(id.to_string()).or_insert(number);
        let digest = if first == number {
            let digest = digest_of(rounded.or_else(|| json.clone().ok()), number);
            // Two long ids may round alike.
            if self.digests.insert(digest.clone()) { digest } else { digest_of(json.clone().ok(), number) }
        } else {
            json = Err(ApiError::field(key, format!("line {number} has the same one as line {first}")));
            short_hex(&Sha256::digest(format!("{id}\n{number}")))
        };
        Line { number, id, digest, bytes: 0, request: json.and_then(request) }
    }
}

/// The id of a line, and the field that it is in.
fn id_of(json: Option<&Value>, number: usize) -> (&'static str, Value) {
    let field = |key| Some((key, json?.get(key).filter(|id| !id.is_null())?.clone()));
    field("custom_id").or_else(|| field("id")).unwrap_or_else(|| ("id", format!("line-{number}").into()))
}

/// A line that is no JSON is known by its number.
fn digest_of(json: Option<Value>, number: usize) -> String {
    let (_, id) = id_of(json.as_ref(), number);
    let sorted = |mut json: Value| {
        json.sort_all_objects();
        json.to_string()
    };
    short_hex(&Sha256::digest(format!("{id}\n{}", json.map_or(number.to_string(), sorted))))
}

impl Iterator for Input<'_> {
    type Item = Outcome<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().map_err(|cause| unreadable(self.path, cause)).transpose()
    }
}

/// The first 96 bits of a hash.
pub fn short_hex(hash: &[u8]) -> String {
    hash[..12].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn request(mut json: Value) -> Result<(Route, Value), ApiError> {
    let url = json.get("url").filter(|_| json.get("body").is_some()).cloned();
    let body = json.get_mut("body").filter(|body| body.is_object()).map(Value::take).unwrap_or(json);
    let route = match url {
        None if !body["messages"].is_null() => Route::Chat,
        None if !body["prompt"].is_null() => Route::Completion,
        None => return Err(ApiError::field("messages", "a request is an object with this or `prompt`")),
        Some(url) => Route::ALL
            .into_iter()
            .find(|route| url == route.path())
            .ok_or_else(|| ApiError::field("url", format!("expected {}", Route::ALL.map(Route::path).join(" or "))))?,
    };
    Ok((route, body))
}

fn unreadable(path: &Path, cause: io::Error) -> Failure {
    Failure::Failed(format!("cannot read {}: {cause}", path.display()))
}
