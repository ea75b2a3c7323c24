//! GGUF files that are no models.

use serde_json::json;

use super::file::{F32, Gguf};
use crate::fixture::refused;

/// The second of its two layers predicts a further token.
fn with_mtp(layers: &[usize]) -> Gguf {
    let file = Gguf::new("llama").key("llama.block_count", json!(2)).key("llama.nextn_predict_layers", json!(1));
    layers.iter().fold(file, |file, layer| file.tensor(&format!("blk.{layer}.attn_norm.weight"), F32, &[8], &[0; 32]))
}

fn side_files() -> [(Gguf, &'static str); 5] {
    [
        (Gguf::new("llama").key("general.type", json!("adapter")), "--adapter"),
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
