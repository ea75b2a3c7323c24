use std::path::{Path, PathBuf};

use serde_json::Value;
use ternion::{DeviceChoice, Model, ModelBuilder};

pub const STORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../models/story-bitnet");
pub const FOX: &str = "Tell me a story about a brave fox.";

pub fn device() -> String {
    std::env::var("TERNION_TEST_DEVICE").unwrap_or("cpu".into())
}

pub fn builder(folder: impl AsRef<Path>) -> ModelBuilder {
    Model::builder(folder.as_ref().to_str().unwrap()).device(device().parse::<DeviceChoice>().unwrap()).threads(2)
}

pub fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

pub fn json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

pub fn ids(list: &Value) -> Vec<u32> {
    numbers(list).into_iter().map(|id| id as u32).collect()
}

pub fn mean_error(got: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    got.iter().zip(expected).map(|(&got, expected)| (f64::from(got) - expected).abs()).sum::<f64>() / got.len() as f64
}

/// A copy of a model that a test may damage.
pub fn copy_of(folder: impl AsRef<Path>) -> tempfile::TempDir {
    let copy = tempfile::Builder::new().prefix("modèle copié ").tempdir().unwrap();
    for entry in folder.as_ref().read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

pub fn set_key(path: PathBuf, key: &str, value: Value) {
    let mut object = json(&path);
    object[key] = value;
    std::fs::write(path, object.to_string()).unwrap();
}
