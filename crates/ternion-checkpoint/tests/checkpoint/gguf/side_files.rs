//! GGUF files that are no models, alone and in a model's folder.

use serde_json::json;
use ternion_checkpoint::{Progress, Purpose, locate};

use super::file::{F32, Gguf};
use crate::fixture::refused;

struct Unwatched;

impl Progress for Unwatched {
    fn start(&mut self, _: &str, _: u64, _: u64) {}
    fn advance(&mut self, _: u64) {}
    fn finish(&mut self) {}
}

/// The second of its two layers predicts a further token.
fn with_mtp(layers: &[usize]) -> Gguf {
    let file = Gguf::new("llama").key("llama.block_count", json!(2)).key("llama.nextn_predict_layers", json!(1));
    layers.iter().fold(file, |file, layer| file.tensor(&format!("blk.{layer}.attn_norm.weight"), F32, &[8], &[0; 32]))
}

fn side_files() -> [(Gguf, &'static str); 5] {
    [
        (Gguf::new("llama").key("general.type", json!("adapter")), "llama-export-lora"),
        (Gguf::new("llama").key("general.type", json!("imatrix")), "importance matrix"),
        (Gguf::new("clip"), "projector"),
        (Gguf::new("eagle3"), "drafts tokens"),
        (with_mtp(&[1]), "drafts tokens"),
    ]
}

#[test]
fn each_is_refused_as_what_it_is() {
    side_files().into_iter().for_each(|(file, what)| refused(file.open(), &[what]));
    with_mtp(&[0, 1]).open().unwrap();
}

#[test]
fn a_folder_stands_for_its_model_whatever_they_are_called() {
    let folder = tempfile::tempdir().unwrap();
    let purpose = Purpose::Run { memory: u64::MAX, quantize: None };
    let find = || locate(purpose, folder.path().to_str().unwrap(), &mut Unwatched);
    Gguf::new("llama").save(&folder.path().join("dspark-m-Q8_0.gguf"));
    std::fs::write(folder.path().join("config.json"), "{}").unwrap();
    refused(find(), &["none of them is one"]);
    for (index, (file, _)) in side_files().iter().enumerate() {
        file.save(&folder.path().join(format!("{index}-Q8_0.gguf")));
    }
    let model = folder.path().join("m-MTP-Q8_0.gguf");
    with_mtp(&[0, 1]).save(&model);
    assert_eq!(find().unwrap(), model);
}
