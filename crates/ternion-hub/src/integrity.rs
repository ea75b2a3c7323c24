//! Whether a file in the cache is still what was downloaded, as far as shows quickly and without the hub.

use std::path::Path;

use serde::de::IgnoredAny;
use ternion_formats::gguf::Header;
use ternion_formats::{Error, file, folder};

use crate::cache;
use crate::checksum::Checksum;

/// Larger files take too long to hash at every start, so only `pull` does that.
pub const MAX_HASHED_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Intact,
    /// It differs from the hub's, but may have been edited on purpose, as `config.json` is to switch YaRN on.
    Changed,
    /// It is cut short, zeroed or gone, which nobody means.
    Broken,
}

/// The state of a file in a snapshot. The name of the blob that it links to is its hash.
pub fn inspect(path: &Path) -> State {
    let len = file::len(path);
    let etag = cache::etag_of(path).filter(|_| len <= MAX_HASHED_BYTES);
    let matches = etag.and_then(|etag| Some(Checksum::like(&etag, len)?.matches_file(path, &etag)));
    match matches {
        Some(true) => State::Intact,
        Some(false) if len == 0 => State::Broken,
        _ if is_malformed(path, path) => State::Broken,
        Some(false) => State::Changed,
        None => State::Intact,
    }
}

/// Whether the contents of `path` cannot be all of a file with the extension of `name`.
pub fn is_malformed(path: &Path, name: &Path) -> bool {
    let is_damage = |error| matches!(error, Error::Damaged { .. });
    match name.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
        _ if !path.is_file() => true,
        "safetensors" => folder::read_header(path).is_err_and(is_damage),
        "gguf" => file::open(path).and_then(|(file, len)| Header::read(path, file, len)).is_err_and(is_damage),
        // A cut within a character leaves text that is not UTF-8, so this reads bytes.
        extension @ ("json" | "jinja") => std::fs::read(path).is_ok_and(|bytes| {
            let is_cut = || serde_json::from_slice::<IgnoredAny>(&bytes).is_err_and(|error| error.is_eof());
            bytes.contains(&0) || extension == "json" && is_cut()
        }),
        _ => false,
    }
}
