//! Generation defaults, special tokens and chat templates.

use serde_json::json;
use ternion_formats::GenerationDefaults;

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
        suppress_tokens: vec![],
        system: None,
        stops: vec![],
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
fn suppressed_tokens_are_those_of_the_list_that_the_model_has() {
    let folder = Folder::new(json!({"vocab_size": 10}), &[]);
    let read = |list| folder.json("generation_config.json", json!({"suppress_tokens": list})).open();
    assert_eq!(read(json!([9, -1, 3, 10, 3, 1u64 << 32])).unwrap().generation.suppress_tokens, [3, 9]);
    refused(read(json!(["3"])), &["generation_config.json", "`suppress_tokens` must be a list of token ids"]);
}

#[test]
fn special_tokens_are_strings_or_objects_and_the_token_map_counts_beside_an_old_config() {
    let folder = Folder::empty();
    let tokens = |config| json!(folder.json("tokenizer_config.json", config).open().unwrap().text.special_tokens);
    folder.json("special_tokens_map.json", json!({"bos_token": "<b>", "pad_token": {"content": "<pad>"}}));
    let mut config =
        json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "unk_token": null, "add_bos_token": true});
    assert_eq!(tokens(config.clone()), json!({"bos_token": "<b>", "eos_token": "</s>", "pad_token": "<pad>"}));
    config["added_tokens_decoder"] = json!({});
    config["extra_special_tokens"] = json!({"eot_token": "<eot>"});
    assert_eq!(tokens(config), json!({"bos_token": "<s>", "eos_token": "</s>", "eot_token": "<eot>"}));
    refused(folder.json("tokenizer_config.json", json!({"eos_token": 2})).open(), &["`eos_token` must be"]);
}

#[test]
fn each_home_of_the_template_comes_before_the_last() {
    let folder = Folder::empty();
    let template = || folder.open().unwrap().text.chat_template.map(Result::unwrap);
    assert_eq!(template(), None);
    folder.json("tokenizer_config.json", json!({"chat_template": null}));
    folder.write("chat_template.json", "\u{feff}{\r\n\"chat_template\": \"json\"\r\n}\r\n");
    assert_eq!(template().unwrap(), "json");
    let list = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "list"}]);
    let object = json!({"tool_use": "tools", "default": "object"});
    for (value, expected) in [(json!("plain"), "plain"), (list, "list"), (object, "object")] {
        folder.json("tokenizer_config.json", json!({"chat_template": value}));
        assert_eq!(template().unwrap(), expected);
        assert_eq!(folder.open().unwrap().text.tool_template.as_deref(), (expected != "plain").then_some("tools"));
    }
    folder.write("chat_template.jinja", "\u{feff}file");
    assert_eq!(template().unwrap(), "file");
    assert_eq!(folder.open().unwrap().text.tool_template, None);
    folder.write("chat_template.jinja", "\r\n");
    assert_eq!(template(), None);
}

#[test]
fn a_template_that_cannot_be_read_lets_the_model_open_and_says_why() {
    for (name, contents, cause) in [
        ("chat_template.jinja", &b"version https://git-lfs.github.com/spec/v1\n"[..], "git lfs pull"),
        ("chat_template.jinja", b"\xff\xfeh\0", "save it as UTF-8"),
        ("chat_template.json", b"{", "not valid"),
        ("chat_template.json", b"{}", "`chat_template` is missing"),
        ("tokenizer_config.json", br#"{"chat_template": [{"name": "rag", "template": "a"}]}"#, "`default`"),
    ] {
        refused(Folder::empty().write(name, contents).open().unwrap().text.chat_template.unwrap(), &[name, cause]);
    }
}
