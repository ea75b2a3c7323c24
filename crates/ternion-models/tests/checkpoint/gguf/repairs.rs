//! The corrections to what some files say of their text.

use serde_json::json;
use ternion_formats::{TextFiles, TokenizerSource};
use ternion_text::{ChatTemplate, Message, Tokenizer};

use super::file::Gguf;

/// Printable ASCII, a space and one merge, between three control tokens.
fn tokens() -> Vec<String> {
    let characters = ('!'..='~').chain(['Ġ']).map(String::from);
    let [first, last] = [["<s>", "<|end_of_text|>"], ["(a", "<|eot_id|>"]].map(|tokens| tokens.map(String::from));
    first.into_iter().chain(characters).chain(last).collect()
}

fn published(architecture: &str) -> Gguf {
    let kinds = Vec::from_iter(tokens().iter().map(|token| if token.len() > 2 { 3 } else { 1 }));
    let keys = json!({"model": "gpt2", "tokens": tokens(), "token_type": kinds, "merges": ["( a"], "bos_token_id": 0,
        "eos_token_id": 1});
    let file = Gguf::new(architecture).key("tokenizer.chat_template", json!("BITNETAssistant:"));
    let keys = keys.as_object().unwrap().iter();
    keys.fold(file, |file, (key, value)| file.key(&format!("tokenizer.ggml.{key}"), value.clone()))
}

fn tokenizer(text: &TextFiles) -> Tokenizer {
    let TokenizerSource::Json(json) = &text.tokenizer else { panic!("GGUF has no such file") };
    Tokenizer::from_json(json).unwrap()
}

/// The tokens of `(a`, with `|` between.
fn split(text: &TextFiles) -> String {
    Vec::from_iter(tokenizer(text).encode("(a").unwrap().into_iter().map(|id| tokens().remove(id as usize))).join("|")
}

#[test]
fn the_published_file_is_corrected_and_a_repaired_one_is_left_alone() {
    for architecture in ["bitnet-b1.58", "bitnet-25"] {
        let checkpoint = published(architecture).open().unwrap();
        let text = checkpoint.text;
        assert_eq!(split(&text), "<s>|(a");
        assert_eq!(checkpoint.generation.stop_tokens, [1, tokens().len() as u32 - 1]);

        let tokenizer = tokenizer(&text);
        let template = ChatTemplate::new(&text.chat_template.unwrap().unwrap(), &text.special_tokens).unwrap();
        let messages = ["system", "user"].map(|role| Message::new(role, " Hi ")).to_vec();
        let prompt = tokenizer.decode_with_special(&template.encode(&tokenizer, &messages.into()).unwrap().0).unwrap();
        assert_eq!(prompt, "<s>System: Hi<|eot_id|>User: Hi<|eot_id|>Assistant: ");

        let repaired = published(architecture).key("tokenizer.ggml.pre", json!("gpt-2"));
        let text = repaired.key("tokenizer.chat_template", json!("mine")).open().unwrap().text;
        assert_eq!((split(&text), text.chat_template), ("(|a".into(), Some(Ok("mine".into()))));
    }
}

#[test]
fn a_marker_shows_how_to_split_where_ollama_named_no_pattern() {
    let with_last = |marker: &str| {
        let mut tokens = tokens();
        *tokens.last_mut().unwrap() = marker.into();
        published("llama").key("tokenizer.ggml.tokens", json!(tokens)).key("tokenizer.ggml.pre", json!("default"))
    };
    let splits = ["<|start_header_id|>", "<|other|>"].map(|marker| split(&with_last(marker).open().unwrap().text));
    assert_eq!(splits, ["<s>|(a", "(|a"]);
}

#[test]
fn phi3s_markers_take_the_white_space_after_them() {
    let ids = |architecture| {
        let file = Gguf::new(architecture)
            .key("tokenizer.ggml.tokens", json!(["<unk>", "<s>", "</s>", "<|user|>", "\n", "a"]));
        let keys = [
            ("token_type", json!([3, 3, 3, 3, 1, 1])),
            ("add_bos_token", json!(false)),
            ("add_space_prefix", json!(false)),
        ];
        let file = keys.into_iter().fold(file, |file, (key, value)| file.key(&format!("tokenizer.ggml.{key}"), value));
        tokenizer(&file.open().unwrap().text).encode("<|user|>\na").unwrap()
    };
    assert_eq!(["phi3", "llama"].map(ids), [&[3, 5][..], &[3, 4, 5]]);
}
