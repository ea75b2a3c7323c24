//! From a sequence's tokens to its thinking, its text and its calls.

use std::sync::Arc;
use std::time::Instant;

use ternion_engine::{FinishReason, ImageFailure, Logprobs};
use ternion_text::{AnswerReader, CallHead, Part, Sequel, StopStrings, TextStream, Tokenizer};

use crate::{Error, Result};

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// At a stop token or a stop string.
    Stop,
    /// At the token limit, or the end of the context.
    Length,
    /// Like `Stop`, with whole calls that wait for their results.
    Calls,
}

/// What a token adds to the answer, or what was still held back when the sequence finished.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Thinking, if that is kept apart.
    pub reasoning: String,
    /// It never splits a character, so it may be empty.
    pub text: String,
    /// That text and what it adds to calls, in their order.
    pub parts: Vec<Part>,
    /// The token.
    pub token: Option<u32>,
    /// Whether it is part of the answer's opening thinking, or its tags. Then so are all the tokens before it.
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
    pub(crate) reader: AnswerReader,
    pub(crate) stops: StopStrings,
    /// How many more tokens must come before a stop string can end the text.
    pub(crate) tokens_owed: usize,
    pub(crate) parallel_calls: bool,
    pub(crate) has_called: bool,
    /// Whether there has been anything but thinking.
    pub(crate) has_answered: bool,
    /// The keywords of lenient schemas that the answer is not held to.
    pub(crate) unenforced: Arc<[String]>,
}

impl Transcript {
    /// The piece for one more token. If it has an ending, the sequence must be cancelled.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, logprobs: Option<Logprobs>) -> Result<Piece> {
        let text = self.stream.push(tokenizer, token)?;
        let piece = Piece { token: Some(token), logprobs, ..self.read(text, None) };
        self.tokens_owed = self.tokens_owed.saturating_sub(1);
        Ok(piece)
    }

    /// The last piece.
    pub fn finish(&mut self, tokenizer: &Tokenizer, finish: FinishReason) -> Result<Piece> {
        let ending = match finish {
            FinishReason::Fault => return Err(ternion_engine::Error::NotFinite.into()),
            FinishReason::GuideFailed(problem) => {
                return Err(Error::request("schema", format!("the answer could not go on in its schema: {problem}")));
            }
            FinishReason::ImageFailed(ImageFailure::File(problem)) => return Err(Error::request("messages", problem)),
            FinishReason::ImageFailed(ImageFailure::Tower(problem)) => {
                let fault = ternion_plan::Error::Device(format!("the vision tower failed: {problem}"));
                return Err(ternion_engine::Error::Plan(fault).into());
            }
            FinishReason::Length => Ending::Length,
            FinishReason::Stop => Ending::Stop,
        };
        let text = self.stream.finish(tokenizer)?;
        Ok(self.read(text, Some(ending)))
    }

    fn read(&mut self, text: String, mut ending: Option<Ending>) -> Piece {
        let sequel = match ending {
            None => Sequel::More,
            Some(Ending::Stop | Ending::Calls) => Sequel::End,
            Some(Ending::Length) => Sequel::Cut,
        };
        let was_thinking = self.reader.is_thinking();
        let (reasoning, found) = self.reader.push(&text, sequel);
        let is_thought = !self.has_answered && (was_thinking || self.reader.is_thinking());
        self.has_answered |= !found.is_empty();
        let (mut parts, stop) = self.up_to_stop(found);
        if stop.is_some() || self.has_called && !self.parallel_calls {
            ending = Some(Ending::Stop);
        }
        if ending.is_some() {
            parts.push(Part::Text(self.stops.finish()));
        }
        if ending == Some(Ending::Stop) && self.has_called {
            ending = Some(Ending::Calls);
        }
        parts.retain(|part| part.text() != Some(""));
        let text = parts.iter().filter_map(Part::text).collect();
        Piece { reasoning, text, parts, token: None, is_thought, logprobs: None, ending, stop, time: Instant::now() }
    }

    /// The parts before a stop string, or before a second call where one is allowed, and that stop string.
    fn up_to_stop(&mut self, found: Vec<Part>) -> (Vec<Part>, Option<String>) {
        let mut parts = Vec::new();
        for part in found {
            match part {
                _ if self.has_called && !self.parallel_calls => break,
                Part::Text(text) if self.tokens_owed > 0 => parts.push(Part::Text(self.stops.pass(&text))),
                Part::Text(text) => {
                    let (text, stop) = self.stops.push(&text);
                    parts.push(Part::Text(text));
                    if stop.is_some() {
                        return (parts, stop);
                    }
                }
                Part::Call(head) => {
                    parts.push(Part::Text(self.stops.finish()));
                    parts.push(Part::Call(CallHead { id: unique_id("call_"), ..head }));
                }
                Part::Arguments(_) => parts.push(part),
                Part::CallEnd => {
                    self.has_called = true;
                    parts.push(part);
                }
            }
        }
        (parts, None)
    }
}

/// `prefix` and 32 hexadecimal digits that nobody can guess, since an id is all that it takes to read a stored response.
pub fn unique_id(prefix: &str) -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random numbers, or no hash map could have been made");
    format!("{prefix}{:032x}", u128::from_le_bytes(bytes))
}
