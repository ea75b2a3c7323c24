//! The keys of Ternary Bonsai 2. A rotation that is not understood would give fluent nonsense, so it is refused.

use serde_json::json;
use ternion_plan::Basis;

use super::file::{F32, Gguf};
use crate::fixture::refused;

fn rotated() -> Gguf {
    let keys = json!({"version": 1, "block_size": 4, "sign_mode": "explicit", "weight_names": ["blk.0.ffn_up.weight"],
        "sign_widths": [4, 8], "sign_values": [1.0, 1.0, 1.0, 1.0, 1.0, -1.0, 1.0, 1.0, 1.0, 1.0, -1.0, -1.0]});
    let file = Gguf::new("llama").tensor("blk.0.ffn_up.weight", F32, &[2, 8], &[0; 64]);
    keys.as_object()
        .unwrap()
        .iter()
        .fold(file, |file, (key, it)| file.key(&format!("prism.hadamard.{key}"), it.clone()))
}

fn basis(file: Gguf) -> Result<Option<Basis>, Box<dyn std::error::Error>> {
    Ok(file.open()?.weights.projection("blk.0.ffn_up", 2, 8, false)?.basis)
}

#[test]
fn a_listed_matrix_takes_the_signs_of_its_width() {
    let signs = Some(vec![1.0, -1.0, 1.0, 1.0, 1.0, 1.0, -1.0, -1.0]);
    assert_eq!(basis(rotated()).unwrap(), Some(Basis { order: None, signs, block: 4 }));
    assert_eq!(basis(rotated().key("prism.hadamard.sign_mode", json!("identity"))).unwrap().unwrap().signs, None);
    assert_eq!(basis(rotated().key("prism.hadamard.weight_names", json!(["other"]))).unwrap(), None);
    refused(rotated().open().unwrap().weights.router("blk.0.ffn_up", 2, 8), &["is rotated"]);
}

#[test]
fn other_rotations_are_refused() {
    for (key, value, cause) in [
        ("version", json!(3), "version"),
        ("transform", json!("paley"), "is `paley`"),
        ("rescale", json!(2), "`prism.hadamard.rescale` changes"),
        ("block_size", json!(3), "blocks of 3"),
        ("sign_widths", json!([12]), "lacks that width"),
        ("sign_widths", json!([8]), "must be 8 signs"),
        ("inverse_weight_names", json!(["output.weight"]), "nothing else"),
    ] {
        refused(basis(rotated().key(&format!("prism.hadamard.{key}"), value)), &[cause]);
    }
}
