//! An answer as a list of blocks that open, grow and close in turn. Anthropic's messages and OpenAI's responses are both
//! such lists, and each has a [`Narrator`] that tells it in its own events.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;
use ternion_service::{Ending, Piece, Reply, Request};
use ternion_text::Call;

use crate::error::Names;
use crate::metrics::Pace;
use crate::read::Fields;
use crate::{Api, ApiError, Record, Result};

pub enum Kind {
    Reasoning,
    Text,
    Call(Call),
}

pub struct Block {
    pub kind: Kind,
    /// For a call, its arguments.
    pub text: String,
}

/// The answer so far.
pub struct Outcome {
    pub api: Arc<Api>,
    pub blocks: Vec<Block>,
    /// It has the counts of tokens, and the ending.
    pub reply: Reply,
    pub stop: Option<String>,
}

impl Outcome {
    /// The last block, which events are about, and its index.
    pub fn current(&self) -> (usize, &Block) {
        (self.blocks.len() - 1, &self.blocks[self.blocks.len() - 1])
    }

    pub fn is_cut_off(&self) -> bool {
        self.reply.ending == Some(Ending::Length)
    }
}

/// What has just happened to an answer.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Began,
    /// The block is still empty.
    Opened,
    Grew(&'a str),
    Closed,
    Ended,
    Failed(&'a ApiError),
}

pub trait Narrator: Send + Sized + 'static {
    const NAMES: Names;

    /// Checks a request's body, and gives what it asks of the model.
    fn read(body: Fields) -> Result<(Self, Request)>;
    /// The events that tell of `change`. Each has a `type`.
    fn tell(&mut self, change: Change<'_>, outcome: &Outcome) -> Vec<Value>;
    /// The response, if it is not streamed.
    fn whole(&self, outcome: &Outcome) -> Value;
}

/// A request that is being worked on. Dropping it cancels the work.
pub struct Blocks<N> {
    pub is_streamed: bool,
    narrator: N,
    names: Names,
    outcome: Outcome,
    pace: Pace,
    /// Those that have not been sent.
    events: Vec<Value>,
}

impl<N: Narrator> Blocks<N> {
    /// Checks a request and queues it. Tokenizing takes time, so an async caller does this on a blocking thread.
    pub fn submit(api: &Arc<Api>, body: Value, record: &Record) -> Result<Self> {
        let mut body = Fields::of_body(body)?;
        let is_streamed = body.flag("stream")?;
        let (narrator, mut request) = N::read(body)?;
        request.max_tokens = request.max_tokens.or(api.defaults.max_tokens);
        request.sampling = request.sampling.or(&api.defaults.sampling);
        let names = N::NAMES.of(&request);
        let admitted = api.service.admit(&[request], 1).map_err(|error| ApiError::of_service(error, names))?;
        record.set_unenforced(admitted.unenforced());
        let mut replies = admitted.queue();
        record.queued(&replies, 1);
        let outcome = Outcome { api: api.clone(), blocks: Vec::new(), reply: replies.remove(0), stop: None };
        Ok(Self { is_streamed, narrator, names, outcome, pace: Pace::new(record), events: Vec::new() })
    }

    /// Waits for all of it.
    pub async fn whole(mut self) -> Result<Value> {
        while self.advance().await? {}
        Ok(self.narrator.whole(&self.outcome))
    }

    /// Its events, as they are made. An error is the last of them.
    pub fn events(mut self) -> impl Stream<Item = Value> + Send {
        self.tell(Change::Began);
        let opening = stream::iter(std::mem::take(&mut self.events));
        let next = async |blocks: Option<Box<Self>>| {
            let mut blocks = blocks?;
            let goes_on = blocks.advance().await.inspect_err(|error| blocks.tell(Change::Failed(error)));
            Some((stream::iter(std::mem::take(&mut blocks.events)), goes_on.unwrap_or(false).then_some(blocks)))
        };
        opening.chain(stream::unfold(Some(Box::new(self)), next).flatten())
    }

    /// Takes a piece, and says whether more are to come.
    async fn advance(&mut self) -> Result<bool> {
        let Some(piece) = self.outcome.reply.next().await else { return Ok(false) };
        let piece = piece.map_err(|error| ApiError::of_service(error, self.names));
        let piece = piece.inspect_err(|error| self.pace.record.failed(error))?;
        self.pace.note(&self.outcome.api.metrics, &piece);
        let Piece { reasoning, text, calls, ending, stop, .. } = piece;
        self.outcome.stop = stop;
        self.add(Kind::Reasoning, &reasoning);
        self.add(Kind::Text, &text);
        for call in calls {
            let arguments = call.arguments.to_string();
            self.add(Kind::Call(call), &arguments);
        }
        if ending.is_some() {
            self.pace.record.cached(self.outcome.reply.cached);
            // Clients look for the text in the last block, even if there is none.
            if self.outcome.blocks.iter().all(|block| matches!(block.kind, Kind::Reasoning)) {
                self.open(Kind::Text);
            }
            self.tell(Change::Closed);
            self.tell(Change::Ended);
        }
        Ok(ending.is_none())
    }

    fn add(&mut self, kind: Kind, text: &str) {
        if text.is_empty() {
            return;
        }
        let last = self.outcome.blocks.last().map(|block| &block.kind);
        if !matches!((last, &kind), (Some(Kind::Reasoning), Kind::Reasoning) | (Some(Kind::Text), Kind::Text)) {
            self.open(kind);
        }
        self.outcome.blocks.last_mut().expect("one is open").text += text;
        self.tell(Change::Grew(text));
    }

    fn open(&mut self, kind: Kind) {
        if !self.outcome.blocks.is_empty() {
            self.tell(Change::Closed);
        }
        self.outcome.blocks.push(Block { kind, text: String::new() });
        self.tell(Change::Opened);
    }

    fn tell(&mut self, change: Change<'_>) {
        if self.is_streamed {
            self.events.extend(self.narrator.tell(change, &self.outcome));
        }
    }
}
