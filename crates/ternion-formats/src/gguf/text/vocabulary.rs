//! A file's tokens: their spellings, kinds and roles.

use std::collections::HashMap;

use serde_json::Value;

use crate::Result;
use crate::json::Object;

pub const TOKENS: &str = "tokenizer.ggml.tokens";

/// Files often declare only the end of a text, and not that of a turn, so that is known by its spelling.
const TURN_ENDS: [&str; 15] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
];
/// This one is also an HTML tag, and as such an ordinary token of Qwen's.
const SENTENCE_END: &str = "</s>";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// What merges make.
    Normal,
    /// Picked out of a text before it is split, and left out of decoded text.
    Control,
    /// Picked out likewise, but decoded.
    UserDefined,
    /// Padding, which no text gives and which gives no text.
    Unused,
    /// Spelled like `<0x0A>`.
    Byte,
}

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub id: u32,
    pub spelling: &'a str,
    pub kind: Kind,
}

pub struct Vocabulary<'a> {
    metadata: &'a Object,
    is_byte_level: bool,
    /// By id.
    pub tokens: Vec<Token<'a>>,
    /// Of tokens that are spelled alike, the last. Unused ones are left out.
    ids: HashMap<&'a str, u32>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(metadata: &'a Object, is_byte_level: bool) -> Result<Self> {
        let spellings = metadata.strings(TOKENS)?.ok_or_else(|| metadata.missing(TOKENS))?;
        let kinds = per_token(metadata, "tokenizer.ggml.token_type", spellings.len(), "a type from 0 to 6", kind)?;
        let kinds = kinds.unwrap_or_else(|| vec![Kind::Normal; spellings.len()]);
        let tokens = spellings.into_iter().zip(kinds).zip(0..).map(|((spelling, kind), id)| {
            let kind = match kind {
                _ if spelling.is_empty() => Kind::Unused,
                Kind::Normal | Kind::UserDefined if TURN_ENDS.contains(&spelling) => Kind::Control,
                Kind::UserDefined if spelling == SENTENCE_END => Kind::Control,
                Kind::Normal | Kind::Control | Kind::UserDefined | Kind::Unused | Kind::Byte => kind,
            };
            Token { id, spelling, kind }
        });
        let mut vocabulary = Self { metadata, is_byte_level, tokens: tokens.collect(), ids: HashMap::new() };
        // A template spells these, so they must be picked out of it even where a file gives no types.
        for role in ["bos", "eos", "eot", "eom"] {
            if let Some(Token { id, kind: Kind::Normal, .. }) = vocabulary.special(role)? {
                vocabulary.tokens[id as usize].kind = Kind::Control;
            }
        }
        vocabulary.ids = vocabulary.used().map(|token| (token.spelling, token.id)).collect();
        if vocabulary.ids.is_empty() {
            return Err(metadata.error(TOKENS, "has no token that can be used"));
        }
        Ok(vocabulary)
    }

    pub fn used(&self) -> impl Iterator<Item = Token<'a>> {
        self.tokens.iter().copied().filter(|token| token.kind != Kind::Unused)
    }

    /// The token that text spelled so becomes.
    pub fn find(&self, spelling: &str) -> Option<Token<'a>> {
        self.ids.get(spelling).map(|&id| self.tokens[id as usize])
    }

    /// Whether a later token has the same spelling.
    pub fn is_shadowed(&self, token: Token) -> bool {
        self.ids.get(token.spelling) != Some(&token.id)
    }

    /// The token with a role such as `bos`. SentencePiece's first three have theirs by default.
    pub fn special(&self, role: &str) -> Result<Option<Token<'a>>> {
        let declared = self.metadata.typed(
            &format!("tokenizer.ggml.{role}_token_id"),
            format_args!("the id of one of the {} tokens", self.tokens.len()),
            |value| match value.as_i64()? {
                // Converters have written "none" in both ways.
                -1 | 0xffff_ffff => Some(None),
                id => self.tokens.get(usize::try_from(id).ok()?).map(Some),
            },
        )?;
        let usual = ["unknown", "bos", "eos"].iter().zip(&self.tokens).find(|(name, _)| **name == role);
        Ok(declared.flatten().or(usual.filter(|_| !self.is_byte_level).map(|(_, token)| token)).copied())
    }

    /// Ollama lists the tokens that end a reply.
    pub fn listed_stops(&self) -> Result<impl Iterator<Item = u32>> {
        let id = |value: &Value| Some(self.tokens.get(usize::try_from(value.as_u64()?).ok()?)?.id);
        let ids = |list: &Value| list.as_array()?.iter().map(id).collect::<Option<Vec<_>>>();
        Ok(self.metadata.typed("tokenizer.ggml.eos_token_ids", "a list of token ids", ids)?.into_iter().flatten())
    }

    pub fn turn_ends(&self) -> impl Iterator<Item = Token<'a>> {
        let spelled = TURN_ENDS.into_iter().chain([SENTENCE_END]).filter_map(|spelling| self.find(spelling));
        spelled.filter(|token| token.kind == Kind::Control)
    }
}

/// A list that has an entry for each of `count` tokens.
pub fn per_token<T>(
    metadata: &Object,
    key: &str,
    count: usize,
    expected: &str,
    convert: impl Fn(&Value) -> Option<T>,
) -> Result<Option<Vec<T>>> {
    let Some(list) = metadata.typed(key, "a list", Value::as_array)? else { return Ok(None) };
    if list.len() != count {
        return Err(metadata.error(key, format_args!("has {} entries, but there are {count} tokens", list.len())));
    }
    let entry = |(id, value): (usize, &Value)| {
        let refuse = || format!("must be {expected} for each token, but is {:.60} for token {id}", value.to_string());
        convert(value).ok_or_else(|| metadata.error(key, refuse()))
    };
    list.iter().enumerate().map(entry).collect::<Result<_>>().map(Some)
}

fn kind(code: &Value) -> Option<Kind> {
    match code.as_u64()? {
        0 | 1 => Some(Kind::Normal),
        // The first is the unknown token's.
        2 | 3 => Some(Kind::Control),
        4 => Some(Kind::UserDefined),
        5 => Some(Kind::Unused),
        6 => Some(Kind::Byte),
        _ => None,
    }
}
