//! The caller's end of a request that a service is working on.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::{Stream, StreamExt};
use ternion_engine::Logprobs;

use crate::{Ending, Error, Piece, Result, Service};

/// What the worker tells a caller.
pub enum Update {
    Started { cached: usize },
    Scored(Logprobs),
    Piece(Result<Piece>),
}

/// A stream of pieces, which ends after an error or a piece with an ending. Dropping it cancels the request.
///
/// Pieces that are not read wait here, so a slow reader holds up nobody.
pub struct Reply {
    /// The prompt.
    pub prompt: Vec<u32>,
    /// How many of its tokens the prefix cache had. It is known from the first piece on.
    pub cached: usize,
    /// Likewise, if it was asked for: an entry for each token of the prompt after the first.
    pub prompt_logprobs: Vec<Logprobs>,
    /// The tokens of the pieces that have been read.
    pub tokens: Vec<u32>,
    /// How many of those were thinking.
    pub reasoning_tokens: usize,
    /// Why it ended, once it has.
    pub ending: Option<Ending>,
    /// Dropped before the service, whose last handle waits for the worker to run out of requests.
    updates: Option<UnboundedReceiver<Update>>,
    _service: Service,
}

impl Reply {
    pub(crate) fn new(prompt: Vec<u32>, updates: UnboundedReceiver<Update>, service: Service) -> Self {
        let (prompt_logprobs, tokens, updates) = (Vec::new(), Vec::new(), Some(updates));
        Self {
            prompt,
            cached: 0,
            prompt_logprobs,
            tokens,
            reasoning_tokens: 0,
            ending: None,
            updates,
            _service: service,
        }
    }
}

impl Stream for Reply {
    type Item = Result<Piece>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let piece = loop {
            let Some(updates) = &mut self.updates else { return Poll::Ready(None) };
            match ready!(updates.poll_next_unpin(context)) {
                Some(Update::Started { cached }) => self.cached = cached,
                Some(Update::Scored(logprobs)) => self.prompt_logprobs.push(logprobs),
                Some(Update::Piece(piece)) => break piece,
                None => break Err(Error::Stopped("its thread ended".into())),
            }
        };
        if let Ok(piece) = &piece {
            self.tokens.extend(piece.token);
            if piece.is_thought {
                self.reasoning_tokens = self.tokens.len();
            }
            self.ending = piece.ending;
        }
        if piece.is_err() || self.ending.is_some() {
            self.updates = None;
        }
        Poll::Ready(Some(piece))
    }
}
