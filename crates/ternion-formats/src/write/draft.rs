//! A folder that appears whole or not at all. It is built beside its place, and then renamed.
//!
//! An empty folder that exists may be a mount point or a shell's working folder, and so cannot be replaced. The files
//! are built inside it, and moved up with `config.json` last, without which they are no model.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::{Error, Result, file};

const UNFINISHED: &str = ".incomplete";

/// A folder that is being written. Dropping it removes what has not been published.
pub struct Draft {
    target: PathBuf,
    /// Holds the lock and the files. Its name is fixed, so that the next run clears what a killed one left.
    workplace: PathBuf,
    files: PathBuf,
    /// The folders that were made to hold it, from the innermost.
    new_parents: Vec<PathBuf>,
    _lock: File,
}

/// An empty folder holds nothing to lose.
pub fn expect_vacant(target: &Path) -> Result<()> {
    let is_empty = |mut entries: fs::ReadDir| entries.all(|entry| entry.is_ok_and(|it| it.file_name() == UNFINISHED));
    if file::is_listed(target) && !fs::read_dir(target).is_ok_and(is_empty) {
        return Err(Error::file(target, "this exists already; remove it, or name a new or empty folder"));
    }
    Ok(())
}

impl Draft {
    /// Claims `target`, which must be new or empty.
    pub fn start(target: &Path) -> Result<Self> {
        expect_vacant(target)?;
        let workplace = match target.file_name() {
            _ if target.is_dir() => target.join(UNFINISHED),
            Some(name) => target.with_file_name(format!(".{}{UNFINISHED}", name.display())),
            None => return Err(Error::file(target, "this cannot be the name of a new folder")),
        };
        let new_parents =
            target.ancestors().skip(1).take_while(|it| !file::is_listed(it)).map(Path::to_owned).collect();
        let lock = fs::create_dir_all(&workplace).and_then(|()| File::create(workplace.join("lock")));
        let lock = lock.map_err(Error::io(target))?;
        // Some file systems have no locks, and that is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::file(target, "another conversion is writing this folder"));
        }
        let draft = Self { files: workplace.join("files"), target: target.into(), workplace, new_parents, _lock: lock };
        match fs::remove_dir_all(&draft.files) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            Ok(()) | Err(_) => fs::create_dir(&draft.files),
        }
        .map_err(Error::io(&draft.files))?;
        Ok(draft)
    }

    /// Makes a file, and has `fill` write it. `fill` is also given the path to blame.
    pub fn create(&self, name: &str, fill: impl FnOnce(&mut File, &Path) -> Result<()>) -> Result<()> {
        let path = &self.target.join(name);
        let mut file = File::create(self.files.join(name)).map_err(Error::io(path))?;
        fill(&mut file, path)?;
        // Otherwise a power cut could leave the final name on part of the contents.
        file.sync_all().map_err(Error::io(path))
    }

    /// Makes a file with these contents.
    pub fn add(&self, name: &str, mut contents: impl Read) -> Result<()> {
        self.create(name, |file, path| io::copy(&mut contents, file).map(drop).map_err(Error::io(path)))
    }

    /// Puts the files in their place.
    pub fn publish(self) -> Result<()> {
        expect_vacant(&self.target)?;
        if self.target.is_dir() { self.move_files() } else { fs::rename(&self.files, &self.target) }
            .map_err(Error::io(&self.target))
    }

    fn move_files(&self) -> io::Result<()> {
        let mut names =
            fs::read_dir(&self.files)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        names.sort_by_key(|name| name == file::CONFIG);
        names.iter().try_for_each(|name| fs::rename(self.files.join(name), self.target.join(name)))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.workplace) {
            tracing::warn!("cannot remove {}: {error}", self.workplace.display());
        }
        // This stops at the first that is not empty, which is at once if the folder was published.
        let _ = self.new_parents.iter().try_for_each(fs::remove_dir);
    }
}
