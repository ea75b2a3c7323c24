//! Log-probabilities, in the form of each route.

use serde_json::{Map, Value, json};
use ternion_engine::Logprobs;
use ternion_text::Tokenizer;

use super::Route;
use crate::Result;

/// Stands for a probability of zero, whose log JSON cannot hold.
const IMPOSSIBLE: f32 = -9999.0;

struct Candidate {
    bytes: Vec<u8>,
    logprob: f32,
}

impl Candidate {
    fn new(tokenizer: &Tokenizer, token: u32, logprob: f32) -> Result<Self> {
        Ok(Self { bytes: tokenizer.token_bytes(token)?, logprob: logprob.max(IMPOSSIBLE) })
    }

    fn spelling(&self) -> String {
        let escaped = |_| self.bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
        String::from_utf8(self.bytes.clone()).unwrap_or_else(escaped)
    }

    fn to_json(&self) -> Value {
        json!({"token": self.spelling(), "logprob": self.logprob, "bytes": self.bytes})
    }
}

/// One token of a choice.
pub struct Entry {
    token: Candidate,
    /// A prompt's first token has none, and no log-probability of its own.
    top: Option<Vec<Candidate>>,
    /// The characters of the choice's text before it.
    offset: usize,
}

impl Entry {
    pub fn new(tokenizer: &Tokenizer, token: u32, logprobs: Option<&Logprobs>, offset: usize) -> Result<Self> {
        let top =
            |it: &Logprobs| it.top.iter().map(|&(token, logprob)| Candidate::new(tokenizer, token, logprob)).collect();
        let token = Candidate::new(tokenizer, token, logprobs.map_or(0.0, |it| it.logprob))?;
        Ok(Self { token, top: logprobs.map(top).transpose()?, offset })
    }

    /// The tokens of a prompt, with their places in `text`. It may lack special tokens and the first one's space.
    pub fn of_prompt(tokenizer: &Tokenizer, text: &str, tokens: &[u32], logprobs: &[Logprobs]) -> Result<Vec<Self>> {
        let (mut rest, mut offset, mut entries) = (text.as_bytes(), 0, Vec::new());
        for (&token, logprobs) in tokens.iter().zip([None].into_iter().chain(logprobs.iter().map(Some))) {
            let entry = Self::new(tokenizer, token, logprobs, offset)?;
            let bytes = &entry.token.bytes[..];
            let width = match [bytes, bytes.trim_ascii_start()].into_iter().find(|bytes| rest.starts_with(bytes)) {
                Some(found) => found.len(),
                None => tokenizer.decode(&[token])?.len().min(rest.len()),
            };
            offset += characters(&rest[..width]);
            rest = &rest[width..];
            entries.push(entry);
        }
        Ok(entries)
    }

    pub fn characters(&self) -> usize {
        characters(&self.token.bytes)
    }

    fn in_chat(&self) -> Value {
        let mut entry = self.token.to_json();
        entry["top_logprobs"] = self.top.iter().flatten().map(Candidate::to_json).collect();
        entry
    }

    /// The most probable tokens, and this one if it is not among them.
    fn top_by_spelling(&self) -> Option<Map<String, Value>> {
        let mut map = Map::new();
        for candidate in self.top.as_ref()?.iter().chain([&self.token]) {
            map.entry(candidate.spelling()).or_insert(candidate.logprob.into());
        }
        Some(map)
    }
}

/// Those that start in these bytes of UTF-8.
fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

pub fn to_json(route: Route, entries: &[Entry]) -> Value {
    let each = |field: fn(&Entry) -> Value| entries.iter().map(field).collect::<Value>();
    match route {
        Route::Chat => json!({"content": each(Entry::in_chat), "refusal": null}),
        Route::Completion => json!({
            "tokens": each(|entry| entry.token.spelling().into()),
            "token_logprobs": each(|entry| entry.top.as_ref().map(|_| entry.token.logprob).into()),
            "top_logprobs": each(|entry| entry.top_by_spelling().into()),
            "text_offset": each(|entry| entry.offset.into()),
        }),
    }
}
