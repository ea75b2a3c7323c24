//! Compiled kernels and self-check results on disk. It is disposable: whatever is wrong with an entry, it is made again.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Once;

use sha2::{Digest, Sha256};
use ternion_plan::Result;

use crate::setting;

/// Overrides the platform's cache folder.
const FOLDER_VARIABLE: &str = "TERNION_CACHE_DIR";

/// A hash of all that goes into a compilation, so that no type or shape can be left out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Key {
    /// `options` include the target.
    pub fn new(text: &str, options: &[String], compiler_version: &str) -> Self {
        let mut hash = Sha256::new();
        for part in [text, compiler_version].into_iter().chain(options.iter().map(String::as_str)) {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Self(hash.finalize().into())
    }

    fn file_name(&self) -> String {
        self.0.map(|byte| format!("{byte:02x}")).concat()
    }

    /// Starts an entry. It covers the key, so an entry under another's name is damaged too.
    fn checksum(&self, binary: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.0).chain_update(binary).finalize().into()
    }
}

/// A folder of entries, each under its [`Key`].
pub struct DiskCache {
    folder: Option<PathBuf>,
    warning: Once,
}

impl DiskCache {
    /// With no folder, it keeps nothing.
    pub fn in_folder(folder: Option<PathBuf>) -> Self {
        Self { folder, warning: Once::new() }
    }

    /// In the user's cache folder.
    pub fn standard() -> Self {
        let chosen = setting(FOLDER_VARIABLE).map(PathBuf::from);
        Self::in_folder(
            chosen.or_else(|| Some(dirs::cache_dir()?.join("ternion"))).map(|folder| folder.join("kernels")),
        )
    }

    /// The bytes stored under `key`, or else what `make` gives, which is then stored.
    pub fn get_or_make(&self, key: Key, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        self.get(key).map_or_else(|| make().inspect(|bytes| self.put(key, bytes)), Ok)
    }

    pub(crate) fn get(&self, key: Key) -> Option<Vec<u8>> {
        let entry = std::fs::read(self.folder.as_ref()?.join(key.file_name())).ok()?;
        let (checksum, bytes) = entry.split_first_chunk()?;
        (*checksum == key.checksum(bytes)).then(|| bytes.to_vec())
    }

    pub(crate) fn put(&self, key: Key, bytes: &[u8]) {
        let Some(folder) = &self.folder else { return };
        let store = || -> io::Result<()> {
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&[&key.checksum(bytes)[..], bytes].concat())?;
            Ok(file.persist(folder.join(key.file_name())).map(drop)?)
        };
        if let Err(why) = store() {
            self.warning.call_once(|| {
                tracing::warn!(
                    "cannot keep compiled kernels in {}: {why}; {FOLDER_VARIABLE} picks another folder",
                    folder.display()
                );
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn key(text: &str) -> Key {
        Key::new(text, &["-arch=sm_90".into()], "13.0")
    }

    #[test]
    fn the_source_the_target_and_the_compiler_each_change_the_key() {
        assert_eq!(key("a"), key("a"));
        assert_ne!(key("a"), key("b"));
        assert_ne!(key("a"), Key::new("a", &["-arch=sm_80".into()], "13.0"));
        assert_ne!(key("a"), Key::new("a", &["-arch=sm_90".into()], "13.1"));
        assert_ne!(key("a"), Key::new("a1", &["-arch=sm_90".into()], "3.0"));
    }

    #[test]
    fn a_damaged_or_half_written_entry_is_compiled_again_and_repaired() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::in_folder(Some(folder.path().into()));
        let compilations = Cell::new(0);
        let fetch = || {
            let compile = || Ok(b"machine code".to_vec()).inspect(|_| compilations.update(|count| count + 1));
            assert_eq!(cache.get_or_make(key("a"), compile).unwrap(), b"machine code");
            compilations.take()
        };
        assert_eq!([fetch(), fetch()], [1, 0]);

        let path = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
        let entry = std::fs::read(&path).unwrap();
        let cut = (0..entry.len()).map(|length| entry[..length].to_vec());
        let flipped = (0..entry.len()).map(|at| [&entry[..at], &[entry[at] ^ 1], &entry[at + 1..]].concat());
        let another_kernel = [&key("b").checksum(b"other")[..], b"other"].concat();
        for damaged in cut.chain(flipped).chain([another_kernel]) {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!([fetch(), fetch()], [1, 0]);
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_costs_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = DiskCache::in_folder(Some(file.path().join("kernels")));
        assert_eq!(cache.get_or_make(key("a"), || Ok(vec![7])).unwrap(), [7]);
    }
}
