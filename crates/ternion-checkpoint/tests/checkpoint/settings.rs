//! Generation defaults, special tokens and chat templates.

use serde_json::json;
use ternion_checkpoint::GenerationDefaults;

use crate::fixture::{Folder, refused};

#[test]
fn stop_tokens_come_from_both_files() {
    let folder = Folder::new(json!({"eos_token_id": 7}), &[]);
    assert_eq!(folder.open().unwrap().generation.stop_tokens, [7]);
    folder.json("generation_config.json", json!({"eos_token_id": [9, 7, 3]}));
    assert_eq!(folder.open().unwrap().generation.stop_tokens, [3, 7, 9]);
    assert_eq!(Folder::empty().open().unwrap().generation.stop_tokens, [2]);
    assert!(Folder::new(json!({"eos_token_id": null}), &[]).open().unwrap().generation.stop_tokens.is_empty());
}

#[test]
fn sampling_is_greedy_unless_asked_for() {
    let read = |keys| Folder::empty().json("generation_config.json", keys).open().map(|opened| opened.generation);
    let expected = |temperature, top_k, top_p, min_p| GenerationDefaults {
        stop_tokens: vec![],
        temperature,
        top_k,
        top_p,
        min_p,
        repetition_penalty: 1.0,
    };
    assert_eq!(read(json!({"temperature": 0.6, "top_p": 0.9})).unwrap(), expected(0.0, 50, 0.9, 0.0));
    assert_eq!(read(json!({"do_sample": true})).unwrap(), expected(1.0, 50, 1.0, 0.0));
    let all = json!({"do_sample": true, "temperature": 0.6, "top_k": 0, "top_p": 0.9, "min_p": 0.05});
    assert_eq!(read(all).unwrap(), expected(0.6, 0, 0.9, 0.05));
    for (key, value) in [("temperature", json!(-1)), ("top_p", json!(2)), ("eos_token_id", json!([1, "2"]))] {
        refused(read(json!({"do_sample": true, key: value})), &["generation_config.json", key]);
    }
    assert_eq!(read(json!({"repetition_penalty": 1.1})).unwrap().repetition_penalty, 1.1);
    refused(read(json!({"repetition_penalty": 0})), &["generation_config.json", "repetition_penalty"]);
    let older = Folder::new(json!({"do_sample": true, "temperature": 0.5}), &[]);
    assert_eq!(older.open().unwrap().generation.temperature, 0.5);
}

#[test]
fn the_tokenizer_config_overrides_the_token_map() {
    let folder = Folder::empty();
    folder.json("special_tokens_map.json", json!({"bos_token": "old", "pad_token": {"content": "<pad>"}}));
    let config =
        json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "unk_token": null, "add_bos_token": true});
    let tokens = folder.json("tokenizer_config.json", config).open().unwrap().text.special_tokens;
    assert_eq!(json!(tokens), json!({"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}));
    refused(folder.json("tokenizer_config.json", json!({"eos_token": 2})).open(), &["`eos_token` must be"]);
}

#[test]
fn the_template_has_three_homes() {
    let folder = Folder::empty();
    let template = || folder.open().unwrap().text.chat_template;
    assert_eq!(template(), None);
    folder.json("tokenizer_config.json", json!({"chat_template": "plain"}));
    assert_eq!(template().unwrap(), "plain");
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]);
    folder.json("tokenizer_config.json", json!({"chat_template": named}));
    assert_eq!(template().unwrap(), "named");
    folder.write("chat_template.jinja", "\u{feff}file");
    assert_eq!(template().unwrap(), "file");
}
