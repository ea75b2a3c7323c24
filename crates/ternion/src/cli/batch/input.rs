//! The file of requests. A line is either a request's body, or OpenAI's batch envelope around one.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde_json::Value;
use sha2::{Digest, Sha256};
use ternion_server::{ApiError, MAX_BODY_BYTES, Route, without_mark};

use crate::cli::{Failure, Outcome};

/// A line that is not blank.
pub struct Line {
    /// From one.
    pub number: usize,
    /// Its `custom_id` or `id`, or else its number as in `line-7`.
    pub id: Value,
    /// Tells it from every other line, and stays the same if the file is only saved otherwise.
    pub digest: String,
    pub request: Result<(Route, Value), ApiError>,
}

pub(super) struct Input<'a> {
    path: &'a Path,
    reader: BufReader<File>,
    number: usize,
    /// The line that first had each id.
    ids: HashMap<String, usize>,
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
        Ok(Self { path, reader, number: 0, ids: HashMap::new() })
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
                return Ok(Some(self.line(Err(format!("the line is over the limit of {} MiB", MAX_BODY_BYTES >> 20)))));
            }
            // Files that were joined may have a byte-order mark on any line.
            let bytes = without_mark(&bytes).trim_ascii();
            if !bytes.is_empty() {
                let json = serde_json::from_slice(bytes);
                return Ok(Some(self.line(
                    json.map_err(|cause| format!("the line is not valid JSON in UTF-8, at byte {}", cause.column())),
                )));
            }
        }
    }

    fn line(&mut self, json: Result<Value, String>) -> Line {
        let (number, mut json) = (self.number, json.map_err(ApiError::malformed));
        let named = |json: &Value| {
            ["custom_id", "id"].into_iter().find(|&key| !json[key].is_null()).map(|key| (key, json[key].clone()))
        };
        let (key, id) = json.as_ref().ok().and_then(named).unwrap_or_else(|| ("id", format!("line-{number}").into()));
        let first = *self.ids.entry(id.to_string()).or_insert(number);
        if first != number {
            json = Err(ApiError::field(key, format!("line {number} has the same one as line {first}")));
        }
        let contents = match &json {
            Ok(json) => {
                let mut sorted = json.clone();
                sorted.sort_all_objects();
                sorted.to_string()
            }
            Err(_) => number.to_string(),
        };
        let digest = short_hex(&Sha256::digest(format!("{id}\n{contents}")));
        Line { number, id, digest, request: json.and_then(request) }
    }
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
