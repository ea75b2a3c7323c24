//! The file of results. It only grows, a whole line at a time, so it is also the record of what has been done.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use same_file::Handle;
use serde_json::Value;
use ternion_server::ApiError;

use super::input::Line;
use super::results::Results;
use super::settings::Settings;
use crate::cli::{Failure, Outcome};

pub struct Output<'a> {
    path: &'a Path,
    file: File,
    /// What the file's length is, unless another program has written to it.
    length: u64,
    /// This run made it, and has neither added to it nor finished.
    is_debris: bool,
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        if self.is_debris && self.expect_untouched().is_ok() {
            let _ = fs::remove_file(self.path);
        }
    }
}

impl<'a> Output<'a> {
    /// Opens or creates it, and gives what it holds. A file with anything else is left as it is.
    pub fn open(path: &'a Path) -> Outcome<(Self, Results)> {
        let failure = |cause: io::Error| unwritable(path, cause);
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(unwritable(path, "it is not a plain file, which resuming needs"));
        }
        let is_new = path.symlink_metadata().is_err();
        // Windows cannot shorten a file that is open for appending.
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path).map_err(failure)?;
        // A file system that has no locks is no reason to stop.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(unwritable(path, "another batch is writing to it"));
        }
        let results = Results::read(&file).map_err(failure)?;
        let length = results.mend(&file).map_err(failure)?;
        Ok((Self { path, file, length, is_debris: is_new && length == 0 }, results))
    }

    /// Adds a line, with the fields of OpenAI's batch results. An answer is JSON already.
    pub fn add(&mut self, line: &Line, settings: &Settings, answer: Result<String, ApiError>) -> Outcome {
        let (response, error) = match answer {
            Ok(body) => (format!(r#"{{"status_code":200,"body":{body}}}"#), Value::Null),
            Err(error) => ("null".into(), error.body()["error"].take()),
        };
        let Line { id, number, digest, .. } = line;
        let id = ternion_text::json::to_string(id);
        let request = format!(r#""id":{id},"custom_id":{id},"line":{number},"digest":"{digest}""#);
        let settings = Value::Object(settings.0.clone());
        let result = format!(r#"{{{request},"response":{response},"error":{error},"settings":{settings}}}"#) + "\n";
        self.expect_untouched()?;
        self.is_debris = false;
        self.length += result.len() as u64;
        self.file.write_all(result.as_bytes()).map_err(|cause| unwritable(self.path, cause))
    }

    /// Waits until it is all on the disk, and reads back that each of `digests` has a result.
    pub fn close(mut self, digests: &[String]) -> Outcome {
        self.is_debris = false;
        self.file.sync_all().map_err(|cause| unwritable(self.path, cause))?;
        let results = Results::read(&self.file).map_err(|cause| unwritable(self.path, cause))?;
        self.expect_untouched()?;
        match digests.iter().all(|digest| results.by_digest.contains_key(digest)) {
            true => Ok(()),
            false => Err(self.disturbed("edited")),
        }
    }

    /// Editors and `sed -i` put a new file in its place, and what is written to the old one is then lost unnoticed.
    /// This also moves to the file's end.
    fn expect_untouched(&self) -> Outcome {
        let failure = |cause| unwritable(self.path, cause);
        let own = self.file.try_clone().and_then(Handle::from_file).map_err(failure)?;
        match Handle::from_path(self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(self.disturbed("removed or renamed")),
            Err(cause) => Err(failure(cause)),
            Ok(named) if named != own => Err(self.disturbed("replaced")),
            Ok(_) if (&self.file).seek(SeekFrom::End(0)).map_err(failure)? != self.length => {
                Err(self.disturbed("edited"))
            }
            Ok(_) => Ok(()),
        }
    }

    fn disturbed(&self, how: &str) -> Failure {
        let path = self.path.display();
        Failure::Failed(format!(
            "{path} was {how} during the run; the same command does the requests that it now lacks"
        ))
    }
}

fn unwritable(path: &Path, cause: impl Display) -> Failure {
    Failure::Failed(format!("cannot write to {}: {cause}", path.display()))
}
