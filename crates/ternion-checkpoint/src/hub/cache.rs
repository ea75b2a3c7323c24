//! One model's part of the cache that Python's `huggingface_hub` also reads and writes.
//!
//! ```text
//! .locks/models--owner--name/ETAG.lock
//! models--owner--name/blobs/ETAG              contents, shared between revisions
//!                     refs/main               the commit in use
//!                     snapshots/COMMIT/FILE   a link to a blob
//!                     .no_exist/COMMIT/FILE   the hub has said that there is no such file
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

pub struct Cache {
    model: PathBuf,
    locks: PathBuf,
}

/// Whether `text` is a commit hash, and so safe as a folder's name.
pub fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Cache {
    pub fn new(root: &Path, model: &str) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self { model: root.join(&name), locks: root.join(".locks").join(&name) }
    }

    pub fn main_commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.model.join("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// Writes nothing if nothing changed, so that a read-only cache works.
    pub fn set_main_commit(&self, commit: &str) -> Result<()> {
        if self.main_commit().as_deref() == Some(commit) {
            return Ok(());
        }
        let _lock = self.lock("main")?;
        let draft = self.locks.join("main.incomplete");
        create(&self.model.join("refs/main"), |path| fs::write(&draft, commit).and_then(|()| fs::rename(&draft, path)))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.model.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.model.join("blobs").join(etag)
    }

    pub fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        self.absence_marker(commit, name).exists()
    }

    pub fn record_absent(&self, commit: &str, name: &str) -> Result<()> {
        create(&self.absence_marker(commit, name), |path| fs::write(path, ""))
    }

    fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.model.join(".no_exist").join(commit).join(name)
    }

    /// Waits for other processes, then keeps them out until the file is dropped or this process ends.
    pub fn lock(&self, name: &str) -> Result<File> {
        create(&self.locks.join(format!("{name}.lock")), |path| {
            let file = File::options().create(true).truncate(false).write(true).open(path)?;
            if file.try_lock().is_err() {
                tracing::warn!("waiting for another download of this model, which holds {}", path.display());
                file.lock()?;
            }
            Ok(file)
        })
    }

    /// Makes a blob appear in a snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<()> {
        create(&self.snapshot(commit).join(name), |link| {
            if link.is_symlink() {
                fs::remove_file(link)?;
            }
            // A relative link lets the cache be moved. Without links, the snapshot holds the file itself.
            let target = format!("{}blobs/{etag}", "../".repeat(2 + name.matches('/').count()));
            symlink(&target, link).or_else(|_| fs::rename(self.blob(etag), link))
        })
    }
}

/// Calls `make` with `path` once its folder exists.
pub fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)).map_err(Error::io(path))
}

#[cfg(unix)]
fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(windows)]
fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::windows::fs::symlink_file(target.replace('/', "\\"), link)
}
