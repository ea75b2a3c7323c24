//! The checkpoints in safetensors that are mutated.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

/// The tiny checkpoints, which cover every architecture and format, with their configs.
pub fn fixtures() -> Vec<(PathBuf, Value)> {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../ternion/tests/data");
    let mut folders: Vec<_> = data.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    let config = |folder: &Path| serde_json::from_slice(&fs::read(folder.join("config.json")).ok()?).ok();
    folders.into_iter().filter_map(|folder| config(&folder).map(|config| (folder, config))).collect()
}

pub fn copy_of(folder: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}
