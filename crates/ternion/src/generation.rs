//! A generation in progress.

use std::collections::VecDeque;
use std::fmt;

use ternion_engine::{Engine, Event, Finish};
use ternion_text::{TextStream, Tokenizer};

use crate::{Error, Result};

/// Why a generation ended. It displays as `stop` or `length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model produced a stop token.
    Stop,
    /// It reached the token limit, or the end of the context.
    Length,
}

impl fmt::Display for FinishReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stop => "stop",
            Self::Length => "length",
        })
    }
}

/// Yields the text as it is generated, a piece for each token and a last one at the end. A piece never splits a
/// character, so it may be empty.
pub struct Generation<'a> {
    engine: &'a mut Engine,
    tokenizer: &'a Tokenizer,
    events: VecDeque<Event>,
    stream: TextStream,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    finish_reason: Option<FinishReason>,
    failed: bool,
}

impl<'a> Generation<'a> {
    pub(crate) fn start(
        engine: &'a mut Engine,
        tokenizer: &'a Tokenizer,
        request: ternion_engine::Request,
        continues_prompt: bool,
    ) -> Result<Self> {
        let prompt = request.prompt.clone();
        let stream = TextStream::new(if continues_prompt { &prompt } else { &[] });
        engine.submit(request).map_err(Error::engine)?;
        let (events, tokens) = (VecDeque::new(), Vec::new());
        Ok(Self { engine, tokenizer, events, stream, prompt, tokens, finish_reason: None, failed: false })
    }

    /// The prompt's token ids.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.prompt
    }

    /// The ids generated so far, without the stop token.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Why it ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish_reason
    }

    fn advance(&mut self) -> Result<String> {
        let finish = loop {
            match self.events.pop_front() {
                None => self.engine.step(&mut self.events).map_err(Error::engine)?,
                Some(Event::Token(_, token)) => {
                    self.tokens.push(token);
                    return self.stream.push(self.tokenizer, token).map_err(Error::model);
                }
                Some(Event::Finished(_, finish)) => break finish,
            }
        };
        self.finish_reason = Some(match finish {
            Finish::Stop => FinishReason::Stop,
            Finish::Length => FinishReason::Length,
            Finish::Fault => return Err(Error::engine(ternion_engine::Error::NotFinite)),
        });
        self.stream.finish(self.tokenizer).map_err(Error::model)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.failed || self.finish_reason.is_some() {
            return None;
        }
        Some(self.advance().inspect_err(|_| self.failed = true))
    }
}
