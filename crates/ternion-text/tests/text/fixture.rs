//! Tokenizers small enough to reason about. In each, ids 0 to 255 are bytes and the special tokens follow.

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use ternion_text::{Result, Tokenizer};

pub const BOS: u32 = 256;
pub const EOT: u32 = 257;

pub fn open(contents: impl AsRef<[u8]>) -> Result<Tokenizer> {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    Tokenizer::open(file.path())
}

pub fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn description(byte_tokens: impl Iterator<Item = String>, merges: &[[&str; 2]], extra: &[&str]) -> Value {
    let added = ["<s>", "<|eot|>", "<think>"];
    let others = added.iter().chain(extra).map(|token| token.to_string());
    let tokens = byte_tokens.chain(others).chain(merges.iter().map(|pair| pair.concat()));
    let vocab: serde_json::Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let added = added.map(|token| {
        json!({"id": vocab[token], "content": token, "special": token != "<think>",
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let (bos, text) =
        (json!({"SpecialToken": {"id": "<s>", "type_id": 0}}), json!({"Sequence": {"id": "A", "type_id": 0}}));
    json!({
        "version": "1.0",
        "added_tokens": added,
        "post_processor": {"type": "TemplateProcessing", "single": [bos, text], "pair": [text],
                           "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    })
}

/// As in Llama 3. One merge holds the end of one euro sign and the start of the next.
pub fn byte_level_description() -> Value {
    let mut unprintable = (0x100..).filter_map(char::from_u32);
    let alphabet = (0..=255).map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
        _ => unprintable.next().unwrap().to_string(),
    });
    let mut json = description(alphabet, &[["h", "i"], ["Ġ", "hi"], ["¬", "â"]], &[]);
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json["pre_tokenizer"] = byte_level.clone();
    json["decoder"] = byte_level;
    json
}

pub fn byte_level() -> Tokenizer {
    open(byte_level_description().to_string()).unwrap()
}

/// As in Llama 2, with merges that can spell a special token.
pub fn sentencepiece() -> Tokenizer {
    open(sentencepiece_description().to_string()).unwrap()
}

pub fn sentencepiece_description() -> Value {
    let merges = [["h", "i"], ["▁", "hi"], ["<", "s"]];
    let mut json =
        description((0..=255).map(|byte| format!("<0x{byte:02X}>")), &merges, &["▁", "h", "i", "<", "s", ">"]);
    json["model"]["merges"].as_array_mut().unwrap().push(json!(["<s", ">"]));
    json["model"]["byte_fallback"] = true.into();
    json["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    json["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    json
}
