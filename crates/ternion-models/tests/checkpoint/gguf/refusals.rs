use serde_json::json;
use ternion_models::Checkpoint;
use ternion_plan::Activation;

use super::file::{F32, Gguf, I2_S, Q2_0, Q4_0, open};
use crate::fixture::refused;
use crate::recorded::Recorded;

#[test]
fn a_type_that_cannot_run_is_refused_by_name() {
    for (architecture, kind, message) in [
        ("llama", 15, "is Q8_K"),
        ("llama", 43, "is F8_E4M3"),
        ("llama", 200, "unknown type, number 200"),
        ("bitnet-b1.58", 39, "is TL2"),
    ] {
        refused(Gguf::new(architecture).tensor("odd", kind, &[256], &[0; 512]).open(), &["tensor `odd`", message]);
    }
}

#[test]
fn metadata_that_would_change_the_arithmetic_is_refused_by_name() {
    for (key, value) in [
        ("prism.hadamard.block_size", json!(128)),
        ("llama.attn_logit_softcapping", json!(50.0)),
        ("llama.attention.causal", json!(false)),
        ("llama.rope.scaling.attn_factor", json!(1.2)),
        ("llama.rope.scaling.type", json!("longrope")),
        ("llama.attention.value_length", json!(6)),
        ("llama.attention.head_count", json!([2, 4])),
        ("llama.hidden_activation", json!("mish")),
        ("llama.block_count", json!(4_000_000_000u32)),
        ("general.architecture", json!("bloom")),
        ("general.type", json!("adapter")),
        ("general.alignment", json!(24)),
    ] {
        refused(Gguf::new("llama").key(key, value).open(), &[&format!("`{key}`")]);
    }
}

#[test]
fn metadata_that_changes_nothing_is_let_through() {
    for (key, value) in [
        ("quantize.imatrix.file", json!("imatrix.dat")),
        ("prism.hadamard.enabled", json!(false)),
        ("llama.attn_logit_softcapping", json!(0.0)),
        ("llama.attention.causal", json!(true)),
        ("llama.attention.head_count", json!([2, 2])),
    ] {
        Gguf::new("llama").key(key, value).open().unwrap();
    }
}

#[test]
fn only_the_later_bitnet_files_mean_squared_relu() {
    for (architecture, activation) in
        [("bitnet", Activation::Silu), ("bitnet-25", Activation::Relu2), ("bitnet-b1.58", Activation::Relu2)]
    {
        assert_eq!(Recorded::of(&Gguf::new(architecture).open().unwrap().config).activation, Some(activation));
    }
}

#[test]
fn a_tensor_must_fit_its_type_its_room_and_the_model() {
    let with = |kind, shape: &[u64], len| Gguf::new("llama").tensor("odd.weight", kind, shape, &vec![0; len]);
    refused(with(Q4_0, &[2, 48], 54).open(), &["`odd.weight` cannot be Q4_0 with the shape [2, 48]"]);
    refused(with(F32, &[1 << 40, 1 << 40], 4).open(), &["cannot be F32"]);
    refused(with(F32, &[1; 5], 4).open(), &["has 5 axes"]);
    refused(with(F32, &[16], 32).tensor("next", F32, &[8], &[0; 32]).open(), &["`odd.weight` overlaps"]);
    refused(with(F32, &[8], 32).tensor("odd.weight", F32, &[8], &[0; 32]).open(), &["`odd.weight` is there twice"]);
    refused(with(Q2_0, &[8, 256], 1024).open(), &["neither 64- nor 128-weight blocks"]);

    let weights = with(F32, &[2, 4], 32).open().unwrap().weights;
    refused(weights.embedding("odd", 4, 2), &["`odd.weight`", "[2, 4]", "[4, 2]"]);
    refused(weights.vector("model.norm.weight", 8), &["`output_norm.weight` is missing"]);
    let not_a_scale = [&[0; 32][..], &f32::NAN.to_le_bytes(), &[0; 28]].concat();
    let weights = Gguf::new("bitnet").tensor("odd.weight", I2_S, &[4, 32], &not_a_scale).open().unwrap().weights;
    refused(weights.projection("odd", 4, 32, false), &["`odd.weight`", "must be finite"]);
}

#[test]
fn a_tensor_that_the_model_has_no_place_for_is_refused() {
    for (name, is_harmless) in [("blk.0.attn_sinks.weight", false), ("v.patch_embd.weight", true)] {
        let weights = Gguf::new("llama").tensor(name, F32, &[1], &[0; 4]).open().unwrap().weights;
        weights.embedding("model.embed_tokens", 3, 8).unwrap();
        if is_harmless { weights.check_unused().unwrap() } else { refused(weights.check_unused(), &[name]) }
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_called_truncated() {
    let bytes = Gguf::new("llama").bytes();
    open(&bytes).unwrap();
    (4..bytes.len()).for_each(|len| refused(open(&bytes[..len]), &["truncated"]));
}

#[test]
fn a_header_is_not_taken_at_its_word() {
    let bytes = Gguf::new("llama").bytes();
    let tokens = bytes.windows(6).position(|window| window == b"tokens").unwrap() + 6;
    for (at, patch, message) in [
        (0, &b"GGML"[..], "not a GGUF file"),
        (4, &[1], "version 1"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (8, &[255; 8], "tensors, and the limit is"),
        (16, &[255; 8], "keys, and the limit is"),
        (16, &[255, 255], "truncated or damaged"),
        (24, &[255; 8], "bytes in a string, and the limit is"),
        (tokens, &[13], "unknown type 13"),
        (tokens + 8, &[255; 8], "elements in an array, and the limit is"),
    ] {
        let mut bytes = bytes.clone();
        bytes[at..][..patch.len()].copy_from_slice(patch);
        refused(open(&bytes), &[message]);
    }
    refused(Gguf::new("llama").key("deep", json!([[[[[1]]]]])).open(), &["nested more than 4 deep"]);
}

#[test]
fn the_parts_of_a_split_must_all_be_there_and_belong_together() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [1, 2].map(|number| folder.path().join(format!("m-0000{number}-of-00002.gguf")));
    let part = |index: u32| Gguf::new("llama").key("split.no", json!(index)).key("split.count", json!(2));
    part(0).save(&first);
    refused(Checkpoint::open(&first), &["m-00002-of-00002.gguf"]);
    part(1).save(&second);
    refused(Checkpoint::open(&first), &["`token_embd.weight`", "also in another part"]);
    refused(part(0).open(), &["one of 2 parts", "`-00001-of-00002` in its name"]);
}
