//! Decoding a token at a time.
//!
//! A token's text depends on its neighbours: a character may span several tokens, and the first token of a text loses
//! its leading space. So each token is decoded together with the few before it, and only what it adds is given out.

use std::mem;

use crate::spelling::fallback_byte;
use crate::{Result, Tokenizer};

/// An unfinished character has at most three bytes, so it starts within this many tokens, and not in the first.
const CONTEXT: usize = 4;

/// Turns generated tokens into text as they arrive.
#[derive(Clone, Debug)]
pub struct TextStream {
    /// Kept until the first token, which brings the tokenizer that can pick the context out of it.
    prompt: Vec<u32>,
    /// The latest tokens that have text.
    window: Vec<u32>,
    /// The start of the window's text, which has been given out or is the prompt's.
    shown: String,
    /// Special tokens that have text all the same.
    spelled: Vec<u32>,
}

impl TextStream {
    /// A stream that continues `prompt`, whose own text is never given out. With an empty prompt, the pieces add up to
    /// [`Tokenizer::decode`] of the tokens pushed.
    pub fn new(prompt: &[u32]) -> Self {
        Self { prompt: prompt.to_vec(), window: Vec::new(), shown: String::new(), spelled: Vec::new() }
    }

    /// Spells these special tokens out, where it would pass over them.
    #[must_use]
    pub fn spelling(self, spelled: Vec<u32>) -> Self {
        Self { spelled, ..self }
    }

    /// The text that `id` settles, which may be none.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<String> {
        let token = tokenizer.visible_token(id).or_else(|| self.spelled.contains(&id).then(String::new));
        let Some(token) = token else { return Ok(String::new()) };
        if !self.prompt.is_empty() {
            self.window = context(tokenizer, &mem::take(&mut self.prompt));
            self.shown = tokenizer.decode_with_special(&self.window)?;
        }
        self.window.push(id);
        // Byte fallback decodes a run of bytes as a whole: one bad byte turns the others into U+FFFD too.
        if fallback_byte(&token).is_some() {
            return Ok(String::new());
        }
        let piece = self.unshown(settled(&tokenizer.decode_with_special(&self.window)?));
        self.window.drain(..self.window.len().saturating_sub(CONTEXT));
        self.shown = settled(&tokenizer.decode_with_special(&self.window)?).to_owned();
        Ok(piece)
    }

    /// The text still held back. An unfinished character comes out as U+FFFD.
    pub fn finish(&mut self, tokenizer: &Tokenizer) -> Result<String> {
        let piece = self.unshown(&tokenizer.decode_with_special(&self.window)?);
        *self = Self::new(&[]);
        Ok(piece)
    }

    fn unshown(&self, text: &str) -> String {
        let common = text.chars().zip(self.shown.chars()).take_while(|(new, old)| new == old).count();
        text.chars().skip(common).collect()
    }
}

/// The end of a prompt, from far enough back not to start inside a run of fallback bytes.
fn context(tokenizer: &Tokenizer, prompt: &[u32]) -> Vec<u32> {
    let mut window = Vec::new();
    for (id, token) in prompt.iter().rev().filter_map(|&id| Some((id, tokenizer.visible_token(id)?))) {
        window.push(id);
        if window.len() >= CONTEXT && fallback_byte(&token).is_none() {
            break;
        }
    }
    window.reverse();
    window
}

/// A final U+FFFD may be a character whose remaining bytes are still to come.
fn settled(text: &str) -> &str {
    text.strip_suffix(char::REPLACEMENT_CHARACTER).unwrap_or(text)
}
