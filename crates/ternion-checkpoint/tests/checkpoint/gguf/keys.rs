//! The keys that llama.cpp's converter writes, held against the `config.json` that it writes them from.

use serde_json::{Value, json};
use ternion_checkpoint::{ModelConfig, RopeScaling};

use super::file::{F32, Gguf};
use crate::fixture::{Folder, refused};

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

fn scaling(config: &ModelConfig) -> RopeScaling {
    config.attention.rope.unwrap().scaling
}

#[test]
fn yarn_is_what_it_was_before_the_conversion() {
    for (source, key, value) in [
        ("attn_factor", "yarn_attn_factor", json!(0.878)),
        ("extrapolation_factor", "yarn_ext_factor", json!(0.5)),
        ("truncate", "yarn_truncate", json!(true)),
        ("truncate", "yarn_truncate", json!(false)),
        ("beta_fast", "yarn_beta_fast", json!(16.0)),
        ("beta_slow", "yarn_beta_slow", json!(2.0)),
    ] {
        let block = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4, source: value});
        let before = Folder::new(json!({"rope_scaling": block}), &[]).open().unwrap().config;
        for architecture in ["llama", "qwen2", "qwen3"] {
            let file =
                converted(architecture, &yarn()).key(&format!("{architecture}.rope.scaling.{key}"), value.clone());
            let after = file.open().unwrap().config;
            assert_eq!(scaling(&after), scaling(&before), "{key}");
            let RopeScaling::Yarn(yarn) = scaling(&after) else { panic!("{key} lost YaRN") };
            assert!((yarn.attention_factor - 1.138_629_436).abs() < 1e-9, "{key}");
            assert_eq!(yarn.truncate, value != false, "{key}");
        }
    }
}

#[test]
fn yarn_with_no_factor_stretches_nothing() {
    let keys = [("rope.scaling.type", json!("yarn")), ("rope.scaling.original_context_length", json!(4))];
    assert_eq!(scaling(&converted("qwen3", &keys).open().unwrap().config), RopeScaling::None);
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
            file.open().unwrap().config
        });
        assert_eq!(with, without, "{key}");
    }
    refused(converted("llama", &[("attention.rope_pattern", json!([true, false]))]).open(), &["rope_pattern"]);
}

#[test]
fn a_model_that_scales_late_queries_runs_as_far_as_it_scales_none() {
    let context = |scale: f64| {
        let file = converted("mistral3", &yarn()).key("mistral3.attention.temperature_scale", json!(scale));
        file.open().unwrap().config.context
    };
    assert_eq!([0.0, 0.1].map(context), [16, 4]);
}
