//! From a sequence's tokens to its text.

use std::time::Instant;

use ternion_engine::{Finish, Logprobs};
use ternion_text::{StopStrings, TextStream, Tokenizer};

use crate::Result;

/// Why a text ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// At a stop token or a stop string.
    Stop,
    /// At the token limit, or the end of the context.
    Length,
}

/// What a token adds to the text, or what was still held back when the sequence finished.
#[derive(Clone, Debug)]
pub struct Piece {
    /// It never splits a character, so it may be empty.
    pub text: String,
    /// The token.
    pub token: Option<u32>,
    /// Its log-probabilities, if they were asked for.
    pub logprobs: Option<Logprobs>,
    /// Set in the last piece.
    pub ending: Option<Ending>,
    /// When it was made.
    pub time: Instant,
}

/// One sequence's text so far.
#[derive(Clone, Debug)]
pub struct Transcript {
    stream: TextStream,
    stops: StopStrings,
}

impl Transcript {
    pub(crate) fn new(stream: TextStream, stops: StopStrings) -> Self {
        Self { stream, stops }
    }

    /// The piece for one more token. If it has an ending, the sequence must be cancelled.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, logprobs: Option<Logprobs>) -> Result<Piece> {
        let (text, stopped) = self.stops.push(&self.stream.push(tokenizer, token)?);
        Ok(Piece { text, token: Some(token), logprobs, ending: stopped.then_some(Ending::Stop), time: Instant::now() })
    }

    /// The last piece.
    pub fn finish(&mut self, tokenizer: &Tokenizer, finish: Finish) -> Result<Piece> {
        let (text, stopped) = self.stops.push(&self.stream.finish(tokenizer)?);
        let ending = match finish {
            Finish::Fault => return Err(ternion_engine::Error::NotFinite.into()),
            Finish::Length if !stopped => Ending::Length,
            Finish::Length | Finish::Stop => Ending::Stop,
        };
        let text = text + &self.stops.finish();
        Ok(Piece { text, token: None, logprobs: None, ending: Some(ending), time: Instant::now() })
    }
}
