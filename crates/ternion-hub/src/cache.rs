//! One model's part of the cache that Python's `huggingface_hub` also reads and writes.
//!
//! ```text
//! .locks/models--owner--name/ETAG.lock
//! models--owner--name/blobs/ETAG              contents, shared between revisions
//!                     refs/REVISION           the commit of a branch or a tag
//!                     snapshots/COMMIT/FILE   a link to a blob
//!                     .no_exist/COMMIT/FILE   the hub has said that there is no such file
//! ```

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use ternion_formats::file;
use walkdir::WalkDir;

use crate::name::{Name, is_commit};
use crate::{Error, Result};

/// Ends the name of a blob that is still being downloaded.
pub const UNFINISHED: &str = ".incomplete";
const PREFIX: &str = "models--";

pub struct Cache {
    pub model: String,
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, model: &str) -> Self {
        let name = format!("{PREFIX}{}", model.replace('/', "--"));
        Self { model: model.into(), folder: root.join(&name), locks: root.join(".locks").join(&name) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The cached commit that `revision` names or is.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.reference(revision)).map(|commit| commit.trim().to_owned());
        Some(named.unwrap_or(revision.into())).filter(|commit| is_commit(commit) && self.snapshot(commit).is_dir())
    }

    /// Writes nothing if nothing changed, so that a read-only cache works.
    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let _lock = self.lock("refs")?;
        let draft = self.locks.join("refs.incomplete");
        create(&self.reference(revision), |path| fs::write(&draft, commit).and_then(|()| fs::rename(&draft, path)))
    }

    pub fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    /// Each branch or tag, and its commit.
    pub fn refs(&self) -> Vec<(String, String)> {
        let names = sizes(&self.folder.join("refs"), usize::MAX).into_iter();
        names.filter_map(|(name, _)| self.commit(&name).map(|commit| (name, commit))).collect()
    }

    /// Those that have a snapshot, from the one that last got a file.
    pub fn commits(&self) -> Vec<String> {
        let entries = fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten();
        let mut commits: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        commits.retain(|commit| is_commit(commit));
        commits
            .sort_by_cached_key(|commit| Reverse(self.snapshot(commit).metadata().and_then(|it| it.modified()).ok()));
        commits
    }

    /// Everything that is kept about a commit. Python takes a ref without its snapshot for damage, so refs come first.
    pub fn traces(&self, commit: &str) -> Vec<PathBuf> {
        let refs = self.refs().into_iter().filter(|(_, named)| named == commit).map(|(name, _)| self.reference(&name));
        let listing = self.folder.join("trees").join(format!("{commit}.json"));
        refs.chain([listing, self.absences(commit), self.snapshot(commit)]).collect()
    }

    /// Their names and sizes, finished or not.
    pub fn blobs(&self) -> Vec<(String, u64)> {
        sizes(&self.folder.join("blobs"), 1)
    }

    pub fn has_unfinished(&self) -> bool {
        self.blobs().iter().any(|(name, _)| name.ends_with(UNFINISHED))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        self.absences(commit).join(name).exists()
    }

    pub fn record_absent(&self, commit: &str, name: &str) -> Result<()> {
        create(&self.absences(commit).join(name), |path| fs::write(path, ""))
    }

    fn absences(&self, commit: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit)
    }

    /// Waits for other processes, then keeps them out until the file is dropped or this process ends.
    pub fn lock(&self, name: &str) -> Result<File> {
        create(&self.locks.join(format!("{name}.lock")), |path| {
            let file = File::options().create(true).truncate(false).write(true).open(path)?;
            // Some file systems have no locks, and that is no reason to refuse.
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                tracing::warn!("waiting for another download of this model, which holds {}", path.display());
                file.lock()?;
            }
            Ok(file)
        })
    }

    /// Makes a blob appear in a snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<()> {
        create(&self.snapshot(commit).join(name), |link| {
            if file::is_listed(link) {
                fs::remove_file(link)?;
            }
            // A relative link lets the cache be moved. Without links, the snapshot holds the file itself.
            let target = format!("{}blobs/{etag}", "../".repeat(2 + name.matches('/').count()));
            symlink(&target, link).or_else(|_| fs::rename(self.blob(etag), link))
        })
    }
}

/// The model whose part of the cache has this name.
pub fn model_of(folder: &str) -> Option<String> {
    Some(folder.strip_prefix(PREFIX)?.replace("--", "/")).filter(|model| Name::parse(model).is_some())
}

/// The name of the blob that a snapshot's file links to.
pub fn etag_of(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_str()?.into())
}

/// The files of `folder` down to `depth`, in order, as paths that the hub would give, with their sizes.
pub fn sizes(folder: &Path, depth: usize) -> Vec<(String, u64)> {
    let entries = WalkDir::new(folder).min_depth(1).max_depth(depth).sort_by_file_name().into_iter().flatten();
    let describe = |path: &Path| {
        let parts: Option<Vec<_>> = path.strip_prefix(folder).ok()?.iter().map(|part| part.to_str()).collect();
        Some((parts?.join("/"), file::len(path)))
    };
    entries.filter(|entry| entry.path().is_file()).filter_map(|entry| describe(entry.path())).collect()
}

/// Calls `make` with `path` once its folder exists.
pub fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)).map_err(Error::in_cache(path))
}

#[cfg(unix)]
fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(windows)]
fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::windows::fs::symlink_file(target.replace('/', "\\"), link)
}
