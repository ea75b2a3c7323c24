//! An answer as a list of blocks that open, grow and close in turn. Anthropic's messages, OpenAI's responses and
//! Ollama's answers are such lists, and each has a [`ProtocolWriter`] that tells it in its own events.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;
use ternion_service::{Ending, Piece, Reply, Request};
use ternion_text::{CallHead, Part, json};
use tokio::time::{Instant, timeout_at};

use crate::error::Names;
use crate::metrics::Pace;
use crate::read::{Field, Fields};
use crate::{Api, ApiError, Record, Result};

/// A stream that has been silent for this long says something, so that nothing on the way gives up on it.
pub const KEEP_ALIVE: Duration = Duration::from_secs(2);

pub enum Kind {
    Reasoning,
    Text,
    Call(CallHead),
}

pub struct ContentBlock {
    pub kind: Kind,
    /// For a call, its arguments, or a custom tool's input.
    pub text: String,
    /// False while it is open, and for good if it was cut off or is a malformed call.
    pub is_whole: bool,
}

/// The answer so far.
pub struct Outcome {
    pub api: Arc<Api>,
    pub blocks: Vec<ContentBlock>,
    /// It has the counts of tokens, and the ending.
    pub reply: Reply,
    pub stop: Option<String>,
    pub record: Record,
}

impl Outcome {
    /// The last block, which events are about, and its index.
    pub fn current(&self) -> (usize, &ContentBlock) {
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
    /// Nothing has been told for a while.
    Waited,
    Ended,
    Failed(&'a ApiError),
}

/// One event of a stream.
pub struct Event {
    pub name: String,
    pub json: String,
}

impl From<Value> for Event {
    /// It is named by its `type`.
    fn from(event: Value) -> Self {
        Self { name: event["type"].as_str().unwrap_or_default().into(), json: json::to_string(&event) }
    }
}

pub trait ProtocolWriter: Send + Sized + 'static {
    const NAMES: Names;
    const STREAMS_BY_DEFAULT: bool = false;

    /// Checks a request's body, and gives what it asks of the model.
    fn read(body: Fields, api: &Api) -> Result<(Self, Request)>;
    /// The last check, of a request that the service has taken.
    fn admit(&self, _api: &Api) -> Result<()> {
        Ok(())
    }
    /// The events that tell of `change`.
    fn tell(&mut self, change: Change<'_>, outcome: &Outcome) -> Vec<Event>;
    /// The JSON of the response, if it is not streamed.
    fn whole(&self, outcome: &Outcome) -> String;
    /// Called when the answer has ended or failed, before its client hears of that, and again when it is dropped.
    fn conclude(&mut self, _outcome: &Outcome, _error: Option<&ApiError>) {}
}

/// A request that is being worked on. Dropping it cancels the work.
pub struct Blocks<N: ProtocolWriter> {
    pub is_streamed: bool,
    writer: N,
    names: Names,
    outcome: Outcome,
    pace: Pace,
    /// Those that have not been sent.
    events: Vec<Event>,
}

impl<N: ProtocolWriter> Blocks<N> {
    /// Checks a request and queues it. Tokenizing takes time, so an async caller does this on a blocking thread.
    pub fn submit(api: &Arc<Api>, body: Value, record: &Record) -> Result<Self> {
        let mut body = Fields::of_body(body)?;
        let is_streamed = body.get("stream", Field::boolean)?.unwrap_or(N::STREAMS_BY_DEFAULT);
        let (writer, mut request) = N::read(body, api)?;
        request.max_tokens = api.defaults.max_tokens(&request);
        request.sampling = request.sampling.or(&api.defaults.sampling);
        let names = N::NAMES.of(&request);
        let admitted = api.admit(&mut [request], 1).map_err(|error| ApiError::of_service(error, names))?;
        writer.admit(api)?;
        record.set_unenforced(admitted.unenforced());
        let mut replies = api.queue(admitted);
        record.queued(&replies, 1);
        let outcome = Outcome {
            api: api.clone(),
            blocks: Vec::new(),
            reply: replies.remove(0),
            stop: None,
            record: record.clone(),
        };
        Ok(Self { is_streamed, writer, names, outcome, pace: Pace::new(record), events: Vec::new() })
    }

    /// Waits for all of it.
    pub async fn whole(mut self) -> Result<String> {
        while self.advance().await? {}
        Ok(self.writer.whole(&self.outcome))
    }

    /// Its events, as they are made. An error is the last of them.
    pub fn events(mut self) -> impl Stream<Item = Event> + Send {
        self.tell(Change::Began);
        let opening = stream::iter(std::mem::take(&mut self.events));
        let next = async |blocks: Option<Box<Self>>| {
            let mut blocks = blocks?;
            let goes_on = blocks.await_events().await.inspect_err(|error| blocks.tell(Change::Failed(error)));
            Some((stream::iter(std::mem::take(&mut blocks.events)), goes_on.unwrap_or(false).then_some(blocks)))
        };
        opening.chain(stream::unfold(Some(Box::new(self)), next).flatten())
    }

    /// Goes on until there is something to send, and says whether more is to come. Tokens that are held back, as part
    /// of a call may be, keep a stream no more alive than a long prefill does.
    async fn await_events(&mut self) -> Result<bool> {
        let deadline = Instant::now() + KEEP_ALIVE;
        while self.events.is_empty() {
            match timeout_at(deadline, self.advance()).await {
                Ok(Ok(true)) => {}
                Ok(last) => return last,
                Err(_) => self.tell(Change::Waited),
            }
        }
        Ok(true)
    }

    /// Takes a piece, and says whether more are to come. It loses nothing if it is cancelled while it waits.
    async fn advance(&mut self) -> Result<bool> {
        let Some(piece) = self.outcome.reply.next().await else { return Ok(false) };
        let piece = piece.map_err(|error| ApiError::of_service(error, self.names)).inspect_err(|error| {
            self.pace.record.failed(error);
            self.writer.conclude(&self.outcome, Some(error));
        })?;
        self.pace.note(&self.outcome.api.latencies, &piece);
        let Piece { reasoning, parts, ending, stop, .. } = piece;
        self.outcome.stop = stop;
        self.add(Kind::Reasoning, &reasoning);
        for part in parts {
            match part {
                Part::Text(text) => self.add(Kind::Text, &text),
                Part::Call(head) => self.open(Kind::Call(head)),
                Part::Arguments(text) => self.grow(&text),
                Part::CallEnd => self.last().is_whole = true,
            }
        }
        if ending.is_some() {
            self.end();
        }
        Ok(ending.is_none())
    }

    fn end(&mut self) {
        self.pace.record.cached(self.outcome.reply.cached);
        // Clients look for the text in the last block, even if there is none.
        if self.outcome.blocks.iter().all(|block| matches!(block.kind, Kind::Reasoning)) {
            self.open(Kind::Text);
        }
        self.close(!self.outcome.is_cut_off());
        self.writer.conclude(&self.outcome, None);
        self.tell(Change::Ended);
    }

    fn add(&mut self, kind: Kind, text: &str) {
        if text.is_empty() {
            return;
        }
        let last = self.outcome.blocks.last().map(|block| &block.kind);
        if !matches!((last, &kind), (Some(Kind::Reasoning), Kind::Reasoning) | (Some(Kind::Text), Kind::Text)) {
            self.open(kind);
        }
        self.grow(text);
    }

    fn open(&mut self, kind: Kind) {
        if !self.outcome.blocks.is_empty() {
            self.close(true);
        }
        self.outcome.blocks.push(ContentBlock { kind, text: String::new(), is_whole: false });
        self.tell(Change::Opened);
    }

    fn grow(&mut self, text: &str) {
        self.last().text += text;
        self.tell(Change::Grew(text));
    }

    /// A call is whole only by its own end.
    fn close(&mut self, is_whole: bool) {
        let block = self.last();
        block.is_whole |= is_whole && !matches!(block.kind, Kind::Call(_));
        self.tell(Change::Closed);
    }

    fn last(&mut self) -> &mut ContentBlock {
        self.outcome.blocks.last_mut().expect("one is open")
    }

    fn tell(&mut self, change: Change<'_>) {
        if self.is_streamed {
            self.events.extend(self.writer.tell(change, &self.outcome));
        }
    }
}

impl<N: ProtocolWriter> Drop for Blocks<N> {
    fn drop(&mut self) {
        self.writer.conclude(&self.outcome, None);
    }
}
