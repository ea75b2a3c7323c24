//! The hashes that the hub's ETags are.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::name::is_commit;

const BUFFER_BYTES: usize = 1 << 17;

/// Hashes a file, to hold it against an ETag.
#[derive(Clone)]
pub enum Checksum {
    /// That of a file in the hub's large-file storage.
    Sha256(Sha256),
    /// That of a file in git, which hashes a header first. Some mirrors give the SHA-1 of the contents alone.
    Sha1 { blob: Sha1, bare: Sha1 },
}

impl Checksum {
    /// The kind that `etag` looks like, before any of a file of `len` bytes.
    pub fn like(etag: &str, len: u64) -> Option<Self> {
        match etag.len() {
            _ if !is_commit(etag) => None,
            64 => Some(Self::Sha256(Sha256::new())),
            40 => Some(Self::Sha1 { blob: Sha1::new_with_prefix(format!("blob {len}\0")), bare: Sha1::new() }),
            _ => None,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Sha256(_) => "SHA-256",
            Self::Sha1 { .. } => "SHA-1",
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(bytes),
            Self::Sha1 { blob, bare } => [blob, bare].into_iter().for_each(|hasher| hasher.update(bytes)),
        }
    }

    /// Takes in the rest of `file`.
    pub fn read(&mut self, file: &File) -> io::Result<()> {
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
        while let bytes @ [_, ..] = reader.fill_buf()? {
            self.update(bytes);
            let count = bytes.len();
            reader.consume(count);
        }
        Ok(())
    }

    pub fn matches(self, etag: &str) -> bool {
        match self {
            Self::Sha256(hasher) => hex(&hasher.finalize()) == etag,
            Self::Sha1 { blob, bare } => [blob, bare].into_iter().any(|hasher| hex(&hasher.finalize()) == etag),
        }
    }

    /// A file that cannot be read does not match.
    pub fn matches_file(mut self, path: &Path, etag: &str) -> bool {
        File::open(path).and_then(|file| self.read(&file)).is_ok() && self.matches(etag)
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
