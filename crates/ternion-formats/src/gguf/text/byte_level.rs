//! GPT-2's kind of tokenizer: text is split into words, and their bytes are merged in a listed order.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::description::{Stages, replace};
use super::pre_tokenizer::PreTokenizer;
use super::vocabulary::{Kind, Vocabulary};
use super::{PRE_TOKENIZER, PREPEND_SCHEME};
use crate::Result;
use crate::json::Object;

const MERGES: &str = "tokenizer.ggml.merges";

pub fn stages<'a>(metadata: &'a Object, vocabulary: &Vocabulary, pre_tokenizer: Option<&str>) -> Result<Stages<'a>> {
    let name = pre_tokenizer.unwrap_or_else(|| {
        tracing::warn!(
            "`{PRE_TOKENIZER}` is missing, so text may be split unlike in training; convert the model again"
        );
        "default"
    });
    let Some(PreTokenizer { patterns, prefers_whole_words, adds_bos }) = PreTokenizer::named(name) else {
        let problem = format_args!("is `{name:.100}`, which is not supported; use the model's safetensors instead");
        return Err(metadata.error(PRE_TOKENIZER, problem));
    };
    metadata.typed(PREPEND_SCHEME, "`never` in a byte-level tokenizer", |value| (value == "never").then_some(()))?;
    let split =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    Ok(Stages {
        normalizers: Vec::new(),
        pre_tokenizers: patterns.iter().map(split).chain([bytes.clone()]).collect(),
        model: json!({"ignore_merges": prefers_whole_words}),
        merges: merges(metadata, vocabulary)?,
        decoders: added_letters(vocabulary).chain([bytes]).collect(),
        adds_bos,
    })
}

/// A merge that is listed twice keeps its first rank.
pub fn merges<'a>(metadata: &'a Object, vocabulary: &Vocabulary) -> Result<Vec<(&'a str, &'a str)>> {
    let merges = metadata.strings(MERGES)?.ok_or_else(|| metadata.missing(MERGES))?;
    let mut seen = HashSet::with_capacity(merges.len());
    let pair = |merge: &'a str| {
        let refuse = |problem: &str| metadata.error(MERGES, format_args!("has `{merge:.100}`, {problem}"));
        // The first token may itself be a space.
        let (gap, _) = merge.match_indices(' ').find(|&(at, _)| at > 0).ok_or_else(|| refuse("which is not a pair"))?;
        let left = &merge[..gap];
        let right = &merge[gap + 1..];
        match [left, right, &[left, right].concat()].into_iter().find(|token| vocabulary.find(token).is_none()) {
            Some(absent) => Err(refuse(&format!("but `{absent:.100}` is not a token"))),
            None => Ok((left, right)),
        }
    };
    merges.into_iter().filter(|&merge| seen.insert(merge)).map(pair).collect()
}

/// DeepSeek adds letters such as `ü` as tokens. Those also spell bytes that UTF-8 never has, and would decode as such.
fn added_letters(vocabulary: &Vocabulary) -> impl Iterator<Item = Value> {
    // In UTF-8 each is the byte that `Ã` spells, and then this one.
    let letters = [('À', 'Ģ'), ('Á', 'ģ')].into_iter().chain(('õ'..='ÿ').zip('µ'..='¿'));
    let is_added = |letter: &char| vocabulary.find(&letter.to_string()).is_some_and(|it| it.kind == Kind::UserDefined);
    let added = letters.filter(move |(letter, _)| is_added(letter));
    added.map(|(letter, second)| replace(&format!(r"\A{letter}\z"), &format!("Ã{second}")))
}
