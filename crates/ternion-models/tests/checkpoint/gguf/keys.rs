//! The keys that llama.cpp's converter writes, held against the `config.json` that it writes them from.

use serde_json::{Value, json};

use super::file::{F32, Gguf};
use crate::fixture::{Folder, refused};
use crate::recorded::{Recorded, plain_rope};

fn converted(architecture: &str, keys: &[(&str, Value)]) -> Gguf {
    let add = |file: Gguf, (key, value): &(&str, Value)| file.key(&format!("{architecture}.{key}"), value.clone());
    keys.iter().fold(Gguf::new(architecture), add)
}

fn yarn() -> Vec<(&'static str, Value)> {
    vec![
        ("rope.scaling.type", json!("yarn")),
        ("rope.scaling.factor", json!(4.0)),
        ("rope.scaling.original_context_length", json!(4)),
    ]
}

#[test]
fn yarn_is_what_it_was_before_the_conversion() {
    let converted = |architecture: &str| {
        // Heads this wide and a context this long show every setting in the frequencies.
        let sizes = [("attention.key_length", json!(128)), ("rope.scaling.original_context_length", json!(4096))];
        converted(architecture, &[&yarn()[..], &sizes].concat())
    };
    let usual = Recorded::of(&converted("llama").open().unwrap().config).rope;
    for (source, key, value, matters) in [
        ("attn_factor", "yarn_attn_factor", json!(0.878), false),
        ("extrapolation_factor", "yarn_ext_factor", json!(0.5), false),
        ("truncate", "yarn_truncate", json!(true), false),
        ("truncate", "yarn_truncate", json!(false), true),
        ("beta_fast", "yarn_beta_fast", json!(16.0), true),
        ("beta_slow", "yarn_beta_slow", json!(2.0), true),
    ] {
        let block =
            json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096, source: value});
        let before = Recorded::of(&Folder::new(json!({"rope_scaling": block}), &[]).open().unwrap().config).rope;
        assert_eq!(before != usual, matters, "{key}");
        for architecture in ["llama", "qwen2", "qwen3"] {
            let file = converted(architecture).key(&format!("{architecture}.rope.scaling.{key}"), value.clone());
            let after = Recorded::of(&file.open().unwrap().config).rope;
            assert_eq!(after, before, "{key}");
            assert_eq!(after.unwrap().1, 1.138_629_436_f64 as f32, "{key}");
        }
    }
}

#[test]
fn yarn_with_no_factor_stretches_nothing() {
    let keys = [("rope.scaling.type", json!("yarn")), ("rope.scaling.original_context_length", json!(4))];
    assert_eq!(Recorded::of(&converted("qwen3", &keys).open().unwrap().config).rope, plain_rope(1e4, 4));
}

#[test]
fn keys_for_images_and_embeddings_and_neutral_lists_change_nothing() {
    for (architecture, key, value) in [
        ("qwen3", "pooling_type", json!(3)),
        ("granite", "deepstack_mapping", json!([1])),
        ("llama", "attention.rope_pattern", json!([true])),
    ] {
        let [with, without] = [&[(key, value)][..], &[]].map(|keys| {
            let file = converted(architecture, keys).tensor("blk.0.ffn_down.weight", F32, &[8, 8], &[0; 256]);
            format!("{:?}", file.open().unwrap().config)
        });
        assert_eq!(with, without, "{key}");
    }
    refused(converted("llama", &[("attention.rope_pattern", json!([true, false]))]).open(), &["rope_pattern"]);
}

#[test]
fn keys_in_ollamas_spelling_mean_what_they_do_in_llama_cpps() {
    let config = |keys: &[(&str, Value)]| {
        let sizes = [("attention.head_dim", json!(128)), ("rope.scaling.original_context_length", json!(4096))];
        let file = converted("mistral3", &[&yarn()[..], &sizes, keys].concat());
        format!("{:?}", file.open().unwrap().config)
    };
    for (usual, ollamas, value) in [
        ("attention.key_length", "attention.head_dim", json!(64)),
        ("attention.temperature_scale", "rope.scaling_beta", json!(0.1)),
        ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", json!(16.0)),
        ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", json!(2.0)),
    ] {
        let expected = config(&[(usual, value.clone())]);
        assert_ne!(expected, config(&[]), "{usual}");
        assert_eq!(config(&[(ollamas, value)]), expected, "{ollamas}");
    }
    assert_eq!(config(&[("vision.block_count", json!(24)), ("spatial_merge_size", json!(2))]), config(&[]));
}

#[test]
fn a_name_that_families_share_goes_to_the_one_whose_keys_the_file_has() {
    let window = ("attention.sliding_window", json!(4));
    let experts = [("expert_count", json!(4)), ("expert_used_count", json!(2))];
    for architecture in ["llama", "mistral3"] {
        let layers = |keys: &[_]| Recorded::of(&converted(architecture, keys).open().unwrap().config).layers;
        let all = [&experts[..], std::slice::from_ref(&window)].concat();
        assert_eq!([&[], &all[2..], &all[..2], &all[..]].map(layers), ["a", "w", "A", "W"]);
    }
    refused(converted("qwen3", &[window]).open(), &["`qwen3.attention.sliding_window` changes"]);
}

#[test]
fn sizes_that_do_not_fit_together_are_refused_by_their_own_keys() {
    for (key, value, message) in [
        (
            "attention.head_count_kv",
            3,
            "`llama.attention.head_count` is 2, which is not a multiple of `llama.attention",
        ),
        ("embedding_length", 7, "`llama.embedding_length` is 7"),
        ("attention.key_length", 3, "`llama.attention.key_length` must be even"),
        ("rope.dimension_count", 2, "`llama.rope.dimension_count` must be that of a head (4)"),
        ("context_length", 0, "`llama.context_length` is missing"),
        ("expert_count", 4, "`llama.expert_used_count` is missing"),
        ("block_count", 1025, "`llama.block_count` must be at most 1024"),
    ] {
        refused(converted("llama", &[(key, json!(value))]).open(), &[message]);
    }
}
