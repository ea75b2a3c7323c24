//! From a sequence's tokens to its thinking, its text and its calls.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use ternion_engine::{Finish, Logprobs};
use ternion_text::{Call, CallReader, StopStrings, TextStream, ThinkingReader, Tokenizer};

use crate::{Error, Result};

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// At a stop token or a stop string.
    Stop,
    /// At the token limit, or the end of the context.
    Length,
    /// Like `Stop`, with calls that wait for their results.
    Calls,
}

/// What a token adds to the answer, or what was still held back when the sequence finished.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Thinking, if that is kept apart.
    pub reasoning: String,
    /// It never splits a character, so it may be empty.
    pub text: String,
    /// Those that it completes.
    pub calls: Vec<Call>,
    /// The token.
    pub token: Option<u32>,
    /// Whether it is part of the thinking or its tags. Then so are all the tokens before it.
    pub(crate) is_thought: bool,
    /// Its log-probabilities, if they were asked for.
    pub logprobs: Option<Logprobs>,
    /// Set in the last piece.
    pub ending: Option<Ending>,
    /// The stop string that ended the text, if one did.
    pub stop: Option<String>,
    /// When it was made.
    pub time: Instant,
}

/// One sequence's answer so far. Its text goes through the stages in their order, so a stop string ends no thinking
/// and no call.
#[derive(Clone, Debug)]
pub struct Transcript {
    pub(crate) stream: TextStream,
    pub(crate) thinking: Option<ThinkingReader>,
    pub(crate) calls: Option<CallReader>,
    pub(crate) stops: StopStrings,
    pub(crate) parallel_calls: bool,
    pub(crate) has_called: bool,
    /// The keywords of lenient schemas that the answer is not held to.
    pub(crate) unenforced: Arc<[String]>,
}

impl Transcript {
    /// The piece for one more token. If it has an ending, the sequence must be cancelled.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, logprobs: Option<Logprobs>) -> Result<Piece> {
        let text = self.stream.push(tokenizer, token)?;
        Ok(Piece { token: Some(token), logprobs, ..self.read(text, None) })
    }

    /// The last piece.
    pub fn finish(&mut self, tokenizer: &Tokenizer, finish: Finish) -> Result<Piece> {
        let ending = match finish {
            Finish::Fault => return Err(ternion_engine::Error::NotFinite.into()),
            Finish::Misguided(problem) => {
                return Err(Error::request("schema", format!("the answer could not go on in its schema: {problem}")));
            }
            Finish::Length => Ending::Length,
            Finish::Stop => Ending::Stop,
        };
        let text = self.stream.finish(tokenizer)?;
        Ok(self.read(text, Some(ending)))
    }

    fn read(&mut self, mut text: String, ending: Option<Ending>) -> Piece {
        let (mut reasoning, mut is_thought, mut calls) = Default::default();
        if let Some(reader) = &mut self.thinking {
            is_thought = reader.is_thinking();
            (reasoning, text) = reader.push(&text, ending.is_some());
            is_thought |= reader.is_thinking();
        }
        if let Some(reader) = &mut self.calls {
            (text, calls) = reader.push(&text, ending.is_some());
        }
        let (mut text, stop) = self.stops.push(&text);
        let is_last_call = !self.parallel_calls && !calls.is_empty();
        let ending = if stop.is_some() || is_last_call { Some(Ending::Stop) } else { ending };
        if ending.is_some() || !calls.is_empty() {
            text += &self.stops.finish();
        }
        if is_last_call {
            calls.truncate(1);
        }
        calls.iter_mut().for_each(|call: &mut Call| call.id = unique_id("call_"));
        self.has_called |= !calls.is_empty();
        let ending =
            ending.map(|ending| if ending == Ending::Stop && self.has_called { Ending::Calls } else { ending });
        Piece { reasoning, text, calls, token: None, is_thought, logprobs: None, ending, stop, time: Instant::now() }
    }
}

/// `prefix` and 32 random hexadecimal digits.
pub fn unique_id(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}
