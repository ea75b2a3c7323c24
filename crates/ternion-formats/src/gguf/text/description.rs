//! The `tokenizer.json` of a vocabulary.

use serde_json::{Map, Value, json};

use super::vocabulary::{Kind, Token, Vocabulary};
use crate::Result;
use crate::json::Object;

/// `tokenizer.json` has one id for a spelling. So a shadowed token's ends in this and its id, which decoding removes.
const SHADOWED: char = '\u{10ffff}';

/// What differs between the kinds of tokenizer.
pub struct Stages<'a> {
    pub normalizers: Vec<Value>,
    pub pre_tokenizers: Vec<Value>,
    /// The model's settings.
    pub model: Value,
    /// The first to be made comes first.
    pub merges: Vec<(&'a str, &'a str)>,
    pub decoders: Vec<Value>,
    /// Where the file does not say.
    pub adds_bos: bool,
}

pub fn write(metadata: &Object, vocabulary: &Vocabulary, stages: Stages, strips_after_markers: bool) -> Result<String> {
    let Stages { normalizers, pre_tokenizers, mut model, merges, mut decoders, adds_bos } = stages;
    let mut ids = Map::with_capacity(vocabulary.tokens.len());
    let mut added = Vec::new();
    for token @ Token { id, spelling, kind } in vocabulary.used() {
        if !vocabulary.is_shadowed(token) {
            ids.insert(spelling.into(), id.into());
            added.extend(
                matches!(kind, Kind::Control | Kind::UserDefined).then(|| added_token(token, strips_after_markers)),
            );
        } else if kind != Kind::Control {
            ids.insert(format!("{spelling}{SHADOWED}{id}"), id.into());
        }
    }
    if vocabulary.used().any(|token| vocabulary.is_shadowed(token)) {
        decoders.insert(0, replace(&format!(r"{SHADOWED}[0-9]+\z"), ""));
    }
    model["type"] = "BPE".into();
    model["vocab"] = ids.into();
    model["merges"] = json!(merges);

    let mut description = json!({
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": ([unicode_normalizers(metadata)?, normalizers].concat())},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "post_processor": post_processor(frame(metadata, vocabulary, [adds_bos, false])?, 0),
        "decoder": {"type": "Sequence", "decoders": decoders},
    });
    // `json!` would copy it.
    description["model"] = model;
    Ok(description.to_string())
}

/// Those that the converter found in the model's own `tokenizer.json`.
fn unicode_normalizers(metadata: &Object) -> Result<Vec<Value>> {
    // An accent can be stripped only once it is apart from its letter.
    let flags = [("nfc", &["NFC"][..]), ("strip_accents", &["NFD", "StripAccents"]), ("lowercase", &["Lowercase"])];
    let mut normalizers = Vec::new();
    for (flag, kinds) in flags {
        if metadata.is_set(&format!("tokenizer.ggml.normalizer.{flag}"))? {
            normalizers.extend(kinds.iter().map(|kind| json!({"type": kind})));
        }
    }
    Ok(normalizers)
}

/// A normalizer or a decoder.
pub fn replace(pattern: &str, with: &str) -> Value {
    json!({"type": "Replace", "pattern": {"Regex": pattern}, "content": with})
}

pub fn added_token(Token { id, spelling, kind }: Token, strips_after_markers: bool) -> Value {
    let rstrip = strips_after_markers && !["<unk>", "<s>", "<|endoftext|>"].contains(&spelling);
    json!({
        "id": id, "content": spelling, "special": kind == Kind::Control,
        "normalized": false, "single_word": false, "lstrip": false, "rstrip": rstrip,
    })
}

/// BOS and EOS, if the file asks for them around a text, or says nothing and they come `by_default`.
pub fn frame<'a>(
    metadata: &Object,
    vocabulary: &Vocabulary<'a>,
    by_default: [bool; 2],
) -> Result<[Option<Token<'a>>; 2]> {
    let side = |role: &str, by_default: bool| {
        let key = format!("tokenizer.ggml.add_{role}_token");
        match (metadata.flag(&key)?, vocabulary.special(role)?) {
            (Some(true), None) => Err(metadata.error(&key, format_args!("is true, but no token is the {role} token"))),
            (asked, token) => Ok(token.filter(|_| asked.unwrap_or(by_default))),
        }
    };
    Ok([side("bos", by_default[0])?, side("eos", by_default[1])?])
}

/// Puts `first` before a text or a pair, and `last` after each text. A pair's second has tokens of `second_type`.
pub fn post_processor([first, last]: [Option<Token>; 2], second_type: u32) -> Value {
    let mut tokens = Map::new();
    let mut mark = |role: &str, token: Option<Token>, type_id: u32| {
        let Token { id, spelling, .. } = token?;
        tokens.insert(role.into(), json!({"id": role, "ids": [id], "tokens": [spelling]}));
        Some(json!({"SpecialToken": {"id": role, "type_id": type_id}}))
    };
    let text = |id: &str, type_id: u32| Some(json!({"Sequence": {"id": id, "type_id": type_id}}));
    let single = [mark("bos", first, 0), text("A", 0), mark("eos", last, 0)];
    // RoBERTa and its heirs have theirs twice between the texts, which no key records.
    let again = mark("eos", last.filter(|token| token.spelling == "</s>"), 0);
    let second = [again, text("B", second_type), mark("eos", last, second_type)];
    let pair = Vec::from_iter(single.iter().chain(&second).flatten());
    let single = Vec::from_iter(single.iter().flatten());
    json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens})
}
