//! Names that are paths, which need no hub.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::gguf::{F32, file, file_with};
use super::{CHECKS, CONFIG, RUN, Recorder, WEIGHTS, refused};
use crate::Result;

fn locate(path: &Path) -> Result<PathBuf> {
    crate::locate(RUN, CHECKS, path.to_str().unwrap(), &mut Recorder::default())
}

#[test]
fn paths_are_located_without_the_hub() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let add = |names: &[&str]| names.iter().for_each(|name| fs::write(path(name), "x").unwrap());
    let remove = |name| fs::remove_file(path(name)).unwrap();
    add(&[CONFIG, WEIGHTS, "q4.gguf"]);
    assert_eq!(locate(folder.path()).unwrap(), folder.path());
    assert_eq!(locate(&path("q4.gguf")).unwrap(), path("q4.gguf"));
    refused(locate(&path("absent")), &["no file or folder", "`owner/name`"]);

    remove(WEIGHTS);
    add(&["mmproj-F16.gguf"]);
    assert_eq!(locate(folder.path()).unwrap(), path("q4.gguf"));
    remove(CONFIG);
    add(&["q8-00001-of-00002.gguf", "q8-00002-of-00002.gguf"]);
    refused(locate(folder.path()), &["several GGUF models", "q4.gguf", "q8-00001-of-00002.gguf"]);
    remove("q4.gguf");
    assert_eq!(locate(folder.path()).unwrap(), path("q8-00001-of-00002.gguf"));
}

#[test]
fn a_folder_stands_for_its_model_whatever_its_side_files_are_called() {
    let folder = tempfile::tempdir().unwrap();
    let add = |name: &str, contents: &[u8]| fs::write(folder.path().join(name), contents).unwrap();
    add("dspark-m-Q8_0.gguf", &file(""));
    add(CONFIG, b"{}");
    refused(locate(folder.path()), &["none of them is one"]);

    // Without its first layer, a file with these keys has only the layer that predicts a further token.
    let with_mtp = json!({"general.architecture": "llama", "llama.nextn_predict_layers": 1});
    let side_files = [
        json!({"general.architecture": "llama", "general.type": "adapter"}),
        json!({"general.architecture": "llama", "general.type": "imatrix"}),
        json!({"general.architecture": "clip"}),
        json!({"general.architecture": "eagle3"}),
        with_mtp.clone(),
    ];
    for (index, keys) in side_files.iter().enumerate() {
        add(&format!("{index}-Q8_0.gguf"), &file_with(keys, "blk.1.attn_norm.weight", F32));
    }
    add("m-MTP-Q8_0.gguf", &file_with(&with_mtp, "blk.0.attn_norm.weight", F32));
    assert_eq!(locate(folder.path()).unwrap(), folder.path().join("m-MTP-Q8_0.gguf"));
}
