//! The thread that steps an engine. It never waits for a caller.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use futures_channel::mpsc::UnboundedSender;
use ternion_engine::{Activity, Engine, Event, SequenceId};
use ternion_text::Tokenizer;

use crate::reply::Update;
use crate::thread::fault_of;
use crate::{Error, Piece, Result, Transcript};

/// Each takes time in proportion to its prompt, which running sequences should not wait long for.
const ARRIVALS_PER_STEP: usize = 32;
/// More come in while their prompts have fewer tokens than this, so that a newcomer is not stuck behind many choices.
const ARRIVING_TOKENS: usize = 1 << 18;

/// What callers can see of the worker.
#[derive(Default)]
pub struct Status {
    pub seats_taken: AtomicUsize,
    /// The requests that have those.
    requests: AtomicUsize,
    pub activity: Mutex<Activity>,
    pub fault: OnceLock<String>,
}

impl Status {
    fn publish(&self, activity: Activity) {
        *self.activity.lock().unwrap_or_else(PoisonError::into_inner) = activity;
    }
}

/// A place in the batch or the queue, until it is dropped.
pub struct Seat(Arc<Party>);

/// Counts as a request until the last of its seats is dropped.
struct Party(Arc<Status>);

impl Seat {
    /// `count` of them for one request, if that leaves no more than `most` taken. A request within an equal share of
    /// those gets them anyway, so that a few with many choices cannot shut out all others. No more than
    /// twice `most` are ever taken.
    pub fn take(status: &Arc<Status>, count: usize, most: usize) -> Option<Vec<Self>> {
        let share = most / (status.requests.fetch_add(1, SeqCst) + 1);
        let party = Arc::new(Party(status.clone()));
        let add = |taken| Some(taken + count).filter(|&taken| taken <= most || count <= share && taken / 2 < most);
        status.seats_taken.fetch_update(SeqCst, SeqCst, add).ok()?;
        Some((0..count).map(|_| Self(party.clone())).collect())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let Party(status) = &*self.0;
        status.seats_taken.fetch_sub(1, SeqCst);
    }
}

impl Drop for Party {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, SeqCst);
    }
}

pub struct Job {
    pub work: ternion_engine::Request,
    pub client: Client,
}

pub struct Client {
    pub transcript: Transcript,
    pub updates: UnboundedSender<Update>,
    pub seat: Seat,
    pub held: Arc<dyn Send + Sync>,
}

impl Client {
    /// Gives up the seat first, so that the caller finds it free for its next request.
    fn end(self, last: Result<Piece>) {
        drop((self.seat, self.held));
        // The caller may have gone.
        let _ = self.updates.unbounded_send(Update::Piece(last));
    }
}

/// Serves `inbox` until it closes. After a fault, every request fails with its message.
pub fn run(engine: Engine, tokenizer: &Tokenizer, inbox: &Receiver<Job>, status: &Status) {
    let mut worker = Worker { engine, tokenizer, status, clients: HashMap::new(), events: Vec::new() };
    let Some(fault) = fault_of(|| worker.serve(inbox)) else { return };
    let error = Error::Stopped(status.fault.get_or_init(|| fault).clone());
    tracing::error!("{error}");
    status.publish(Activity { running: 0, cache_usage: 0.0, ..worker.engine.activity() });
    let later = inbox.iter().map(|job| job.client);
    worker.clients.into_values().chain(later).for_each(|client| client.end(Err(error.clone())));
}

struct Worker<'a> {
    engine: Engine,
    tokenizer: &'a Tokenizer,
    status: &'a Status,
    clients: HashMap<SequenceId, Client>,
    events: Vec<(SequenceId, Event)>,
}

impl Worker<'_> {
    fn serve(&mut self, inbox: &Receiver<Job>) -> Result<()> {
        loop {
            if self.engine.is_idle() {
                let Ok(job) = inbox.recv() else { return Ok(()) };
                self.accept(job);
            }
            self.accept_arrivals(inbox);
            for (id, _) in self.clients.extract_if(|_, client| client.updates.is_closed()) {
                self.engine.cancel(id);
            }
            self.status.publish(self.engine.activity());
            self.engine.step(&mut self.events)?;
            self.deliver();
        }
    }

    fn accept_arrivals(&mut self, inbox: &Receiver<Job>) {
        let mut tokens = 0;
        for (job, count) in inbox.try_iter().zip(1..) {
            tokens += job.work.prompt.len();
            self.accept(job);
            if count >= ARRIVALS_PER_STEP && tokens >= ARRIVING_TOKENS {
                break;
            }
        }
    }

    fn accept(&mut self, Job { work, client }: Job) {
        match self.engine.submit(work) {
            Ok(id) => drop(self.clients.insert(id, client)),
            Err(refusal) => client.end(Err(refusal.into())),
        }
    }

    fn deliver(&mut self) {
        let mut ended = Vec::new();
        for (id, event) in self.events.drain(..) {
            let Some(client) = self.clients.get_mut(&id) else { continue };
            let update = match event {
                Event::Started { cached } => Update::Started { cached },
                Event::Scored(logprobs) => Update::Scored(logprobs),
                Event::Token(token, logprobs) => Update::Piece(client.transcript.push(self.tokenizer, token, logprobs)),
                Event::Finished(finish) => Update::Piece(client.transcript.finish(self.tokenizer, finish)),
            };
            match update {
                Update::Piece(last @ (Err(_) | Ok(Piece { ending: Some(_), .. }))) => {
                    self.engine.cancel(id);
                    ended.extend(self.clients.remove(&id).map(|client| (client, last)));
                }
                // A caller that has gone is cancelled before the next step.
                Update::Piece(_) | Update::Started { .. } | Update::Scored(_) => {
                    drop(client.updates.unbounded_send(update))
                }
            }
        }
        // A caller that has its whole answer no longer finds itself counted.
        self.status.publish(self.engine.activity());
        ended.into_iter().for_each(|(client, last)| client.end(last));
    }
}
