//! The tokenizers that only encoders have: BERT's WordPiece, and XLM-R's Unigram.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::description::{added_token, frame, post_processor};
use super::vocabulary::{Kind, Token, Vocabulary, per_token};
use crate::Result;
use crate::json::Object;

const SPACE: char = '▁';

/// The file marks the pieces that begin a word, where `tokenizer.json` marks the others.
pub fn word_piece(metadata: &Object) -> Result<String> {
    let vocabulary = Vocabulary::read(metadata, true)?;
    let with_role = |roles: &[&str], usual: &str| {
        let declared = roles.iter().find_map(|role| vocabulary.special(role).transpose()).transpose()?;
        declared
            .or(vocabulary.find(usual))
            .ok_or_else(|| metadata.missing(&format!("tokenizer.ggml.{}_token_id", roles[0])))
    };
    let [first, last] = [with_role(&["bos", "cls"], "[CLS]")?, with_role(&["seperator", "eos"], "[SEP]")?];
    let unknown = with_role(&["unknown"], "[UNK]")?;
    let is_added = |token: &Token| token.kind != Kind::Normal || [first.id, last.id, unknown.id].contains(&token.id);
    let spelling = |token: Token| match token.spelling.strip_prefix(SPACE) {
        Some(start) => start.to_owned(),
        None if is_added(&token) => token.spelling.into(),
        None => format!("##{}", token.spelling),
    };
    let ids = Map::from_iter(vocabulary.used().map(|token| (spelling(token), token.id.into())));
    let added =
        vocabulary.used().filter(is_added).map(|it| added_token(Token { spelling: &spelling(it), ..it }, false));

    // Older files do not say, but the vocabulary of an uncased model has no capitals.
    let is_cased = ids.contains_key("A");
    let lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(!is_cased);
    let strip_accents = metadata.flag("tokenizer.ggml.normalizer.strip_accents")?;
    let description = json!({
        "added_tokens": Vec::from_iter(added),
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "strip_accents": strip_accents, "lowercase": lowercase},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": post_processor([Some(first), Some(last)], 1),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {"type": "WordPiece", "unk_token": spelling(unknown), "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": ids},
    });
    Ok(description.to_string())
}

/// A text is cut into the pieces whose scores have the best sum.
pub fn unigram(metadata: &Object) -> Result<String> {
    const SCORES: &str = "tokenizer.ggml.scores";
    let vocabulary = Vocabulary::read(metadata, true)?;
    let scores = per_token(metadata, SCORES, vocabulary.tokens.len(), "a number", Value::as_f64)?;
    let pieces = vocabulary.tokens.iter().zip(scores.ok_or_else(|| metadata.missing(SCORES))?);
    let unknown = vocabulary.special("unknown")?.or(vocabulary.find("<unk>"));
    let unknown = unknown.ok_or_else(|| metadata.missing("tokenizer.ggml.unknown_token_id"))?;
    let added = vocabulary.used().filter(|token| matches!(token.kind, Kind::Control | Kind::UserDefined));

    let scheme = if metadata.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) { "always" } else { "never" };
    let spaces = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": true});
    // XLM-R joins runs of spaces. From `tokenizer.json` alone, the converter wrongly says that it does not.
    let splits = [json!({"type": "WhitespaceSplit"}), spaces.clone()];
    let description = json!({
        "added_tokens": Vec::from_iter(added.map(|token| added_token(token, false))),
        "normalizer": character_map(metadata)?.map(|map| json!({"type": "Precompiled", "precompiled_charsmap": map})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "post_processor": post_processor(frame(metadata, &vocabulary, [true, true])?, 0),
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": unknown.id, "byte_fallback": false,
            "vocab": Vec::from_iter(pieces.map(|(token, score)| (token.spelling, score)))},
    });
    Ok(description.to_string())
}

/// SentencePiece's normalization, in base 64. It is the length of a trie, the trie, and the texts that it leads to.
fn character_map(metadata: &Object) -> Result<Option<String>> {
    metadata.typed("tokenizer.ggml.precompiled_charsmap", "SentencePiece's map of characters", |list| {
        let bytes: Vec<u8> = list.as_array()?.iter().map(|byte| Some(byte.as_i64()? as u8)).collect::<Option<_>>()?;
        let (length, rest) = bytes.split_first_chunk()?;
        let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        (!trie.is_empty() && trie.len().is_multiple_of(1024) && str::from_utf8(texts).is_ok())
            .then(|| BASE64_STANDARD.encode(&bytes))
    })
}
