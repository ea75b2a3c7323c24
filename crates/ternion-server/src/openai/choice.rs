//! One choice of a response, as a stream of what is added to it. Streamed and whole responses are both made of these.

use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::{Stream, StreamExt};
use ternion_service::{Ending, Piece, Prompt, Reply};
use ternion_text::{CallHead, Part};

use super::logprobs::Entry;
use super::request::CompletionRequest;
use super::response::Usage;
use crate::error::Names;
use crate::metrics::Pace;
use crate::{Api, ApiError, Record, Result};

/// An addition to a choice.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallDelta>,
    pub logprobs: Vec<Entry>,
    pub ending: Option<Ending>,
    /// Zero until the end.
    pub usage: Usage,
}

/// An addition to a call.
pub struct CallDelta {
    /// Its place among the choice's calls.
    pub index: usize,
    pub head: CallHead,
    pub is_first: bool,
    /// For a custom tool, its input.
    pub arguments: String,
}

impl Delta {
    pub fn has_news(&self) -> bool {
        let is_silent = self.text.is_empty() && self.reasoning.is_empty() && self.calls.is_empty();
        !is_silent || !self.logprobs.is_empty() || self.ending.is_some()
    }

    pub fn append(&mut self, next: Self) {
        self.reasoning += &next.reasoning;
        self.text += &next.text;
        next.calls.into_iter().for_each(|call| self.add_call(call));
        self.logprobs.extend(next.logprobs);
        self.ending = next.ending;
    }

    fn add_call(&mut self, call: CallDelta) {
        match self.calls.last_mut().filter(|last| last.index == call.index) {
            Some(last) => last.arguments += &call.arguments,
            None => self.calls.push(call),
        }
    }
}

pub struct Choice {
    api: Arc<Api>,
    reply: Reply,
    index: usize,
    /// A prompt is counted once, however many choices it has.
    counts_prompt: bool,
    /// The prompt, until it has been echoed.
    echo: Option<Prompt>,
    echo_only: bool,
    scores_prompt: bool,
    hides_reasoning: bool,
    /// Characters so far.
    offset: usize,
    /// The latest call, and its place.
    call: Option<(usize, CallHead)>,
    names: Names,
    pace: Pace,
}

impl Choice {
    pub fn new(api: &Arc<Api>, order: &CompletionRequest, index: usize, reply: Reply, record: &Record) -> Self {
        let request = &order.requests[index / order.choices];
        Self {
            api: api.clone(),
            reply,
            index,
            counts_prompt: index.is_multiple_of(order.choices),
            echo: order.echo.then(|| request.prompt.clone()),
            echo_only: order.echo_only,
            scores_prompt: request.score_prompt,
            hides_reasoning: order.hides_reasoning,
            offset: 0,
            call: None,
            names: order.names,
            pace: Pace::new(record),
        }
    }

    fn delta(&mut self, piece: Piece) -> Result<Delta> {
        let mut delta = Delta { index: self.index, ..self.echo()? };
        self.pace.note(&self.api.latencies, &piece);
        if self.echo_only {
            delta.ending = piece.ending.and(Some(Ending::Length));
        } else {
            delta.text += &piece.text;
            delta.reasoning = if self.hides_reasoning { String::new() } else { piece.reasoning };
            delta.ending = piece.ending;
            piece.parts.into_iter().filter_map(|part| self.call_delta(part)).for_each(|call| delta.add_call(call));
            if let (Some(token), logprobs @ Some(_)) = (piece.token, piece.logprobs) {
                let entry = Entry { token, logprobs, offset: self.offset };
                self.offset += entry.characters(&self.api);
                delta.logprobs.push(entry);
            }
        }
        if delta.ending.is_some() {
            let (prompt, cached) =
                if self.counts_prompt { (self.reply.prompt.len(), self.reply.cached) } else { (0, 0) };
            self.pace.record.cached(cached);
            let completion = if self.echo_only { 0 } else { self.reply.tokens.len() };
            delta.usage = Usage { prompt, cached, completion, reasoning: self.reply.reasoning_tokens };
        }
        Ok(delta)
    }

    fn call_delta(&mut self, part: Part) -> Option<CallDelta> {
        let (is_first, arguments) = match part {
            Part::Call(head) => {
                self.call = Some((self.call.as_ref().map_or(0, |(index, _)| index + 1), head));
                (true, String::new())
            }
            Part::Arguments(text) => (false, text),
            Part::Text(_) | Part::CallEnd => return None,
        };
        let (index, head) = self.call.clone()?;
        Some(CallDelta { index, head, is_first, arguments })
    }

    fn echo(&mut self) -> Result<Delta> {
        let Reply { prompt, prompt_logprobs, .. } = &mut self.reply;
        let text = match self.echo.take() {
            None => return Ok(Delta::default()),
            Some(Prompt::Text(text)) => text,
            Some(Prompt::Tokens(_) | Prompt::Chat(_)) => self.api.service.prompter().tokenizer().decode(prompt)?,
        };
        self.offset = text.chars().count();
        let logprobs = self.scores_prompt.then(|| Entry::of_prompt(&self.api, &text, prompt, take(prompt_logprobs)));
        Ok(Delta { logprobs: logprobs.transpose()?.unwrap_or_default(), text, ..Delta::default() })
    }
}

impl Stream for Choice {
    type Item = Result<Delta>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let (names, piece) = (self.names, self.reply.poll_next_unpin(context));
        let piece = piece.map_err(|error| ApiError::of_service(error, names));
        piece
            .map(|piece| Some(piece?.and_then(|it| self.delta(it)).inspect_err(|error| self.pace.record.failed(error))))
    }
}
