//! SentencePiece's kind of tokenizer: the neighbours that make the best-scoring token merge first, and a character
//! with no token is spelled in bytes.

use serde_json::{Value, json};

use super::PREPEND_SCHEME;
use super::description::{Stages, replace};
use super::vocabulary::{Kind, TOKENS, Token, Vocabulary, per_token};
use crate::Result;
use crate::json::Object;

const SPACE: &str = "▁";
/// A token of n bytes has up to n merges of n bytes each. Real vocabularies stay under a fifth of this.
const MAX_MERGE_BYTES: u64 = 1 << 28;

pub fn stages<'a>(metadata: &Object, vocabulary: &Vocabulary<'a>) -> Result<Stages<'a>> {
    let Stages { mut normalizers, mut pre_tokenizers, model, mut decoders, adds_bos, .. } = without_merges(vocabulary)?;
    let scheme = metadata.typed(PREPEND_SCHEME, "`always`, `first` or `never`", |value| {
        value.as_str().filter(|scheme| matches!(*scheme, "always" | "first" | "never"))
    })?;
    if metadata.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) && scheme != Some("never") {
        match scheme {
            // It comes before each stretch of text between added tokens.
            None => normalizers.push(json!({"type": "Prepend", "prepend": SPACE})),
            // It comes before each stretch, or only the first, unless that starts with a space already.
            Some(scheme) => pre_tokenizers
                .push(json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false})),
        }
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    Ok(Stages { normalizers, pre_tokenizers, model, merges: merges(metadata, vocabulary)?, decoders, adds_bos })
}

/// Gemma 4's: the same characters and bytes, merged in a listed order, and with no space put before a text.
pub fn with_listed_merges<'a>(metadata: &'a Object, vocabulary: &Vocabulary<'a>) -> Result<Stages<'a>> {
    Ok(Stages { merges: super::byte_level::merges(metadata, vocabulary)?, ..without_merges(vocabulary)? })
}

fn without_merges<'a>(vocabulary: &Vocabulary) -> Result<Stages<'a>> {
    let unknown = vocabulary.special("unknown")?.and_then(|token| vocabulary.find(token.spelling));
    Ok(Stages {
        normalizers: vec![replace(" ", SPACE)],
        pre_tokenizers: Vec::new(),
        model: json!({"byte_fallback": true, "unk_token": unknown.map(|token| token.spelling), "fuse_unk": true}),
        merges: Vec::new(),
        decoders: vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})],
        adds_bos: true,
    })
}

/// Every way to make a token of two others, from the best score to the worst.
fn merges<'a>(metadata: &Object, vocabulary: &Vocabulary<'a>) -> Result<Vec<(&'a str, &'a str)>> {
    let scores = per_token(metadata, "tokenizer.ggml.scores", vocabulary.tokens.len(), "a number", Value::as_f64)?;
    // Adding zero makes the two zeros one.
    let score = |token: Token| scores.as_ref().map_or(0.0, |scores| scores[token.id as usize] + 0.0);
    let products = || vocabulary.used().filter(|&token| token.kind == Kind::Normal && !vocabulary.is_shadowed(token));
    if products().map(|token| (token.spelling.len() as u64).pow(2)).sum::<u64>() > MAX_MERGE_BYTES {
        return Err(metadata.error(TOKENS, "has tokens that are far too long for SentencePiece"));
    }
    let mut merges = Vec::new();
    for token in products() {
        let pairs = token.spelling.char_indices().skip(1).map(|(at, _)| token.spelling.split_at(at));
        let pairs = pairs.filter(|(left, right)| vocabulary.find(left).and(vocabulary.find(right)).is_some());
        merges.extend(pairs.map(|pair| (score(token), pair)));
    }
    // Of equal scores, as runs of spaces have, the leftmost merges first, so a token keeps growing before another starts.
    merges.sort_by(|(score, (left, _)), (other, (other_left, _))| {
        other.total_cmp(score).then(other_left.len().cmp(&left.len()))
    });
    Ok(merges.into_iter().map(|(_, pair)| pair).collect())
}
