//! A generation in progress.

use std::collections::VecDeque;
use std::fmt;

use ternion_engine::{Engine, Event, SequenceId};
use ternion_service::{Ending, Transcript};
use ternion_text::Tokenizer;

use crate::tool::ReasoningAndCalls;
use crate::{Error, Result, ToolCall};

/// Why a generation ended. It displays as `stop`, `length` or `tool_calls`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model produced a stop token, or a stop string.
    Stop,
    /// It reached the token limit, or the end of the context.
    Length,
    /// The model called tools, and waits for their results.
    ToolCalls,
}

impl FinishReason {
    pub(crate) fn of(ending: Ending) -> Self {
        match ending {
            Ending::Stop => Self::Stop,
            Ending::Length => Self::Length,
            Ending::Calls => Self::ToolCalls,
        }
    }
}

impl fmt::Display for FinishReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        })
    }
}

/// Yields the text as it is generated, a piece for each token and then one for anything held back. A piece never splits
/// a character or begins a stop string, so it may be empty.
///
/// ```
/// use ternion::{FinishReason, Model, Request};
///
/// # std::env::set_current_dir("../..")?;
/// let mut model = Model::load("models/story-bitnet")?;
/// let mut generation = model.generate(&Request::chat("Tell me a story about a brave fox.").max_tokens(4))?;
/// for piece in &mut generation {
///     print!("{}", piece?);
/// }
/// assert_eq!(generation.tokens().len(), 4);
/// assert_eq!(generation.finish_reason(), Some(FinishReason::Length));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Generation<'a> {
    engine: &'a mut Engine,
    tokenizer: &'a Tokenizer,
    events: VecDeque<(SequenceId, Event)>,
    transcript: Transcript,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    asides: ReasoningAndCalls,
    finish_reason: Option<FinishReason>,
    failed: bool,
}

impl<'a> Generation<'a> {
    pub(crate) fn start(
        engine: &'a mut Engine,
        tokenizer: &'a Tokenizer,
        request: ternion_engine::Request,
        transcript: Transcript,
    ) -> Result<Self> {
        let prompt = request.prompt.clone();
        engine.submit(request).map_err(Error::engine)?;
        let (events, tokens, asides) = Default::default();
        Ok(Self { engine, tokenizer, events, transcript, prompt, tokens, asides, finish_reason: None, failed: false })
    }

    /// The prompt's token ids.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.prompt
    }

    /// The ids generated so far, without the stop token.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The thinking so far, if it is [kept out of the text](crate::Request::separate_reasoning).
    pub fn reasoning(&self) -> &str {
        &self.asides.reasoning
    }

    /// The calls so far. Each is there once it is whole.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.asides.calls
    }

    /// Why it ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish_reason
    }

    fn advance(&mut self) -> Result<String> {
        let piece = loop {
            match self.events.pop_front().map(|(_, event)| event) {
                None => self.engine.step(&mut self.events).map_err(Error::engine)?,
                Some(Event::Started { .. } | Event::Scored(_)) => {}
                Some(Event::Token(token, logprobs)) => break self.transcript.push(self.tokenizer, token, logprobs),
                Some(Event::Finished(finish)) => break self.transcript.finish(self.tokenizer, finish),
            }
        };
        let piece = piece.map_err(Error::service)?;
        self.tokens.extend(piece.token);
        self.finish_reason = piece.ending.map(FinishReason::of);
        Ok(self.asides.take_from(piece))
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
