//! The file of results. It only grows, a whole line at a time, so it is also the record of what has been done.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::Path;

use serde_json::Value;
use ternion_server::{ApiError, without_mark};

use super::input::Line;
use crate::cli::{Failure, Outcome};

/// How every result begins.
const START: &[u8] = br#"{"id":"#;

/// A result that the file had when it was opened.
pub struct Earlier {
    pub id: Value,
    /// The one that answered. An error has none.
    pub model: Option<String>,
}

pub struct Output<'a> {
    path: &'a Path,
    file: File,
    /// This run made it, and has neither added to it nor finished.
    is_debris: bool,
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        if self.is_debris {
            let _ = fs::remove_file(self.path);
        }
    }
}

impl<'a> Output<'a> {
    /// Opens or creates it, and gives the last result for each digest. A file with anything else is left as it is.
    pub fn open(path: &'a Path) -> Outcome<(Self, HashMap<String, Earlier>)> {
        let failure = |cause: io::Error| unwritable(path, cause);
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(unwritable(path, "it is not a plain file, which resuming needs"));
        }
        let is_debris = path.symlink_metadata().is_err();
        // Windows cannot shorten a file that is open for appending. Reading it all also ends at its end.
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path).map_err(failure)?;
        // A file system that has no locks is no reason to stop.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(unwritable(path, "another batch is writing to it"));
        }
        let (mut reader, mut results, mut bytes, mut length) = (BufReader::new(&file), HashMap::new(), Vec::new(), 0);
        for number in 1.. {
            bytes.clear();
            if reader.read_until(b'\n', &mut bytes).map_err(failure)? == 0 {
                break;
            }
            let (is_whole, text) = (bytes.ends_with(b"\n"), without_mark(&bytes));
            let result = serde_json::from_slice::<Value>(text);
            let was_cut = result.as_ref().is_err_and(serde_json::Error::is_eof) && !is_whole;
            match result.ok().as_ref().and_then(earlier) {
                Some((digest, result)) => drop(results.insert(digest, result)),
                None if text.trim_ascii().is_empty() => {}
                None if was_cut && text.iter().zip(START).all(|(a, b)| a == b) => {
                    file.set_len(length).and_then(|()| (&file).seek(SeekFrom::End(0))).map_err(failure)?;
                    break;
                }
                None => {
                    return Err(unwritable(path, format!("its line {number} is not a result; choose another file")));
                }
            }
            length += bytes.len() as u64;
            if !is_whole {
                (&file).write_all(b"\n").map_err(failure)?;
                break;
            }
        }
        Ok((Self { path, file, is_debris: is_debris && length == 0 }, results))
    }

    /// Adds a line, with the fields of OpenAI's batch results. An answer is JSON already.
    pub fn add(&mut self, line: &Line, answer: Result<String, ApiError>) -> Outcome {
        let (response, error) = match answer {
            Ok(body) => (format!(r#"{{"status_code":200,"body":{body}}}"#), Value::Null),
            Err(error) => ("null".into(), error.body()["error"].take()),
        };
        let Line { id, number, digest, .. } = line;
        let request = format!(r#""id":{id},"custom_id":{id},"line":{number},"digest":"{digest}""#);
        let result = format!(r#"{{{request},"response":{response},"error":{error}}}"#);
        self.is_debris = false;
        self.file.write_all((result + "\n").as_bytes()).map_err(|cause| unwritable(self.path, cause))
    }

    /// Waits until it is all on the disk.
    pub fn close(mut self) -> Outcome {
        self.is_debris = false;
        self.file.sync_all().map_err(|cause| unwritable(self.path, cause))
    }
}

fn earlier(result: &Value) -> Option<(String, Earlier)> {
    let model = result.get("response")?["body"]["model"].as_str().map(str::to_owned);
    let earlier = Earlier { id: result.get("id")?.clone(), model };
    Some((result["digest"].as_str()?.into(), earlier))
}

fn unwritable(path: &Path, cause: impl Display) -> Failure {
    Failure::Failed(format!("cannot write to {}: {cause}", path.display()))
}
