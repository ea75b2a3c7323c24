//! Folders with a small `tiktoken.model`, through the tokenizer that they describe.

use std::fs;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use ternion_text::Tokenizer;

use crate::{Result, TextFiles, TokenizerSource, file};

/// Every byte, and then `tokens`.
fn model(tokens: &[&[u8]]) -> String {
    let bytes = Vec::from_iter(0..=u8::MAX);
    let all = bytes.chunks(1).chain(tokens.iter().copied()).enumerate();
    all.map(|(rank, token)| format!("{} {rank}\n", BASE64_STANDARD.encode(token))).collect()
}

fn config(first: usize) -> Value {
    json!({"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "added_tokens_decoder": {
        first.to_string(): {"content": "[BOS]", "special": true},
        (first + 2).to_string(): {"content": "<think>", "special": false},
    }})
}

fn read(files: &[(&str, &str)]) -> Result<TextFiles> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    TextFiles::read(folder.path())
}

fn tokenizer(tokens: &[&[u8]]) -> Tokenizer {
    let config = config(256 + tokens.len()).to_string();
    let text = read(&[(file::TIKTOKEN, &model(tokens)), (file::TOKENIZER_CONFIG, &config)]).unwrap();
    let TokenizerSource::Json(json) = text.tokenizer else { panic!("there is no such file") };
    Tokenizer::from_json(&json).unwrap()
}

/// The tokens of `text`, with `|` between.
fn split(tokenizer: &Tokenizer, text: &str) -> String {
    let spell = |id| tokenizer.decode_with_special(&[id]).unwrap();
    Vec::from_iter(tokenizer.encode(text).unwrap().into_iter().map(spell)).join("|")
}

#[test]
fn neighbours_join_by_rank_and_a_word_that_is_a_token_stays_whole() {
    // `abcd` outranks the `bcd` that it is made from, and no merge makes `xyz`.
    let tokenizer = tokenizer(&[b"bc", b"ab", b"abcd", b"bcd", b"xyz", b"aa", b"aaa"]);
    for (text, expected) in
        [("abc", "a|bc"), ("abcde", "abcd|e"), ("xyz", "xyz"), ("xyzx", "x|y|z|x"), ("aaaaa", "aa|aaa")]
    {
        assert_eq!(split(&tokenizer, text), expected);
    }
}

#[test]
fn han_is_a_word_of_its_own() {
    let [han, spaced, joined] = ["中", " 中", "中a"].map(str::as_bytes);
    let tokenizer = tokenizer(&[&han[..2], han, spaced, joined, b" a"]);
    assert_eq!(split(&tokenizer, "中a 中 a"), "中|a| |中| a");
    let every_width = "\0\u{7f} é\u{ad}中🦊\r\n";
    assert_eq!(tokenizer.decode(&tokenizer.encode(every_width).unwrap()).unwrap(), every_width);
}

#[test]
fn special_tokens_follow_the_ranks_and_none_is_added() {
    let tokenizer = tokenizer(&[]);
    let ids = tokenizer.encode("a[BOS]<|reserved_token_257|><think><|reserved_token_511|>").unwrap();
    assert_eq!(ids, [97, 256, 257, 258, 511]);
    assert_eq!(tokenizer.decode(&ids).unwrap(), "a<think>");
    assert_eq!(tokenizer.token_id("<|reserved_token_512|>"), None);
}

#[test]
fn a_tokenizer_json_comes_first() {
    let text = read(&[(file::TIKTOKEN, "damaged"), (file::TOKENIZER, "{}")]).unwrap();
    assert!(matches!(text.tokenizer, TokenizerSource::File(_)));
}

#[test]
fn a_fault_is_named() {
    let refused = |model: &str, config: &Value, expected: &str| {
        let error = read(&[(file::TIKTOKEN, model), (file::TOKENIZER_CONFIG, &config.to_string())]).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    };
    let whole = model(&[b"ab"]);
    for (model, expected) in [
        (whole.replace("YWI= 256\n", "YW"), "tiktoken.model: line 257 is not a token in Base64"),
        (whole.replace("YWI=", "Y*I="), "line 257 is not a token in Base64"),
        (whole.replace(" 256", " 25"), "line 257 repeats the rank 25"),
        (whole.replace(" 256", " 300"), "has the rank 300, but there are 257 tokens"),
        (whole.replace("YWI=", "YQ=="), "the ranks 97 and 256 have the same token"),
        (whole.replace("YQ==", "YWE="), "no token is the byte 0x61"),
        (String::new(), "no token is the byte 0x00"),
        (model(&[&[0; 5000]]), "has over 4096 bytes"),
        (model(&[]), "has the ids 257 to 259, which do not follow the 256 tokens"),
        ("version https://git-lfs.github.com/spec/v1".into(), "Git LFS pointer"),
    ] {
        refused(&model, &config(257), expected);
    }
    let token = json!({"content": "a"});
    for (config, expected) in [
        (json!({"tokenizer_class": "QWenTokenizer"}), "`tokenizer_class` must be `TikTokenTokenizer`"),
        (json!({}), "`added_tokens_decoder` is missing"),
        (json!({"added_tokens_decoder": {}}), "`added_tokens_decoder` is empty"),
        (json!({"added_tokens_decoder": {"x": token}}), "`added_tokens_decoder.x` is not a token's id"),
        (json!({"added_tokens_decoder": {"257": {}}}), "`added_tokens_decoder.257.content` is missing"),
        (json!({"added_tokens_decoder": {"257": token, "515": token}}), "has the ids 257 to 515"),
    ] {
        refused(&whole, &config, expected);
    }
    let alone = read(&[(file::TIKTOKEN, &whole)]).unwrap_err().to_string();
    assert!(alone.ends_with("tokenizer_config.json: the file is missing"), "{alone}");
}
