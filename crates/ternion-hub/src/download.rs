//! Moving one file from the hub to the disk, across broken connections and interrupted runs.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use ternion_formats::file;

use crate::checksum::Checksum;
use crate::client::{Client, RemoteFile};
use crate::{Error, Progress, Result, cache, integrity};

/// The pause after each attempt in a row that got no further. One more such attempt ends the download.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(900)];
const BUFFER_BYTES: usize = 1 << 17;

/// How much more of the disk `download` will take.
pub fn bytes_to_come(remote: &RemoteFile, blob: &Path) -> u64 {
    if file::len(blob) == remote.len { 0 } else { remote.len.saturating_sub(file::len(&unfinished(blob))) }
}

fn unfinished(blob: &Path) -> PathBuf {
    blob.with_added_extension(&cache::UNFINISHED[1..])
}

/// Whether `path` has the contents of `remote`. A large file is read through only if the check is `thorough`.
pub fn holds(path: &Path, remote: &RemoteFile, thorough: bool) -> bool {
    if !fs::metadata(path).is_ok_and(|file| file.len() == remote.len) {
        return false;
    }
    // A mirror's ETag that looks like a hash nearly always is one. If it is not, this costs a download and no more.
    let checksum = match thorough {
        true => Checksum::like(&remote.etag, remote.len),
        false => remote.checksum.as_deref().filter(|_| remote.len <= integrity::MAX_HASHED_BYTES).cloned(),
    };
    match checksum {
        Some(checksum) => checksum.matches_file(path, &remote.etag),
        None => !integrity::is_malformed(path, Path::new(&remote.name)),
    }
}

/// Makes `blob` hold all of `remote`, or else leaves what arrived beside it. The caller holds the blob's lock.
pub fn download(client: &Client, remote: &RemoteFile, blob: &Path, progress: &mut dyn Progress) -> Result<()> {
    let path = unfinished(blob);
    let mut partial = cache::create(&path, |_| Partial::open(&path, remote))?;
    if partial.len > remote.len {
        partial.clear()?;
    }

    progress.start(&remote.name, remote.len, partial.len);
    let result = partial.complete(client, progress);
    progress.finish();
    result?;
    if let Some(checksum) = partial.checksum.take().filter(|checksum| !checksum.clone().matches(&remote.etag)) {
        partial.clear()?;
        let reason = format!("what arrived has the wrong {}, and was dropped; run again", checksum.name());
        return Err(client.error(&remote.name, reason));
    }
    // Otherwise a power cut could leave a blob with the final name and only part of the contents.
    partial.file.sync_all().map_err(Error::in_cache(&path))?;
    drop(partial);
    fs::rename(&path, blob).map_err(Error::in_cache(blob))
}

/// The first `len` bytes of a file.
struct Partial<'a> {
    file: File,
    path: &'a Path,
    len: u64,
    remote: &'a RemoteFile,
    checksum: Option<Checksum>,
}

impl<'a> Partial<'a> {
    /// What an earlier run left is hashed too, since a power cut or a parallel downloader leaves holes.
    fn open(path: &'a Path, remote: &'a RemoteFile) -> io::Result<Self> {
        let mut file = File::options().create(true).truncate(false).read(true).write(true).open(path)?;
        let mut checksum = remote.checksum.as_deref().cloned();
        checksum.iter_mut().try_for_each(|checksum| checksum.read(&file))?;
        let len = file.seek(SeekFrom::End(0))?;
        Ok(Self { file, path, len, remote, checksum })
    }

    fn complete(&mut self, client: &Client, progress: &mut dyn Progress) -> Result<()> {
        let mut furthest = self.len;
        let mut pauses = RETRY_PAUSES.iter();
        while self.len < self.remote.len {
            match self.extend(client, progress) {
                Err(Error::Download { .. }) if self.len > furthest => {
                    furthest = self.len;
                    pauses = RETRY_PAUSES.iter();
                }
                Err(error @ Error::Download { .. }) => thread::sleep(*pauses.next().ok_or(error)?),
                other => other?,
            }
        }
        Ok(())
    }

    /// One request for the rest.
    fn extend(&mut self, client: &Client, progress: &mut dyn Progress) -> Result<()> {
        let remote = self.remote;
        let (start, mut body) = client.read(remote, self.len)?;
        if start == 0 {
            self.clear()?;
        }
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let read = match body.read(&mut buffer) {
                Ok(0) if self.len == remote.len => return Ok(()),
                Ok(0) => Err("the connection closed".to_owned()),
                other => other.map_err(|error| error.to_string()),
            };
            let read = read.map_err(|cause| {
                let reason = format!("{cause} after {} of {} bytes; run again to resume", self.len, remote.len);
                client.error(&remote.name, reason)
            })?;
            if self.len + read as u64 > remote.len {
                self.clear()?;
                return Err(client.error(&remote.name, format!("more than the stated {} bytes arrived", remote.len)));
            }
            self.file.write_all(&buffer[..read]).map_err(Error::in_cache(self.path))?;
            self.checksum.iter_mut().for_each(|checksum| checksum.update(&buffer[..read]));
            self.len += read as u64;
            progress.advance(self.len);
        }
    }

    fn clear(&mut self) -> Result<()> {
        self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(Error::in_cache(self.path))?;
        self.len = 0;
        self.checksum = self.remote.checksum.as_deref().cloned();
        Ok(())
    }
}
