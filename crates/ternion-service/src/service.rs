//! A handle through which any number of threads share one engine.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, PoisonError, RwLock, mpsc};

use futures_channel::mpsc::unbounded;
use ternion_engine::{Activity, Engine};

use crate::thread::ModelThread;
use crate::worker::{self, Client, Job, Seat, Status};
use crate::{EngineLimits, Error, Prompter, Reply, Request, Result, Transcript};

/// Batches its callers' requests. The engine is dropped with the last clone and the last [`Reply`].
#[derive(Clone)]
pub struct Service(Arc<Shared>);

struct Shared {
    prompter: Arc<Prompter>,
    shape: EngineLimits,
    max_batch: usize,
    seats: usize,
    status: Arc<Status>,
    /// Numbers the groups.
    queued: AtomicU64,
    /// Until it is shut down. The sender is dropped first, which ends the thread.
    worker: RwLock<Option<(mpsc::Sender<Job>, ModelThread)>>,
}

impl Service {
    /// The requests that may wait beside a full batch, unless the user says otherwise.
    pub const DEFAULT_QUEUE: usize = 1024;

    /// Moves `engine` to a thread of its own. It takes `max_queue` requests more than its batch.
    pub fn start(engine: Engine, prompter: Prompter, max_queue: usize) -> Result<Self> {
        let (shape, max_batch) = (EngineLimits::of(&engine), engine.max_batch());
        let (prompter, status, (jobs, inbox)) = (Arc::new(prompter), Arc::<Status>::default(), mpsc::channel());
        let (its_prompter, its_status) = (prompter.clone(), status.clone());
        let work = move || worker::run(engine, its_prompter.tokenizer(), &inbox, &its_status);
        let (seats, thread) = (max_batch.saturating_add(max_queue), ModelThread::start("ternion-engine", work)?);
        Ok(Self(Arc::new(Shared {
            prompter,
            shape,
            max_batch,
            seats,
            status,
            queued: AtomicU64::new(0),
            worker: RwLock::new(Some((jobs, thread))),
        })))
    }

    /// Finds room for `choices` answers to each of `requests`, or for none at all. It tokenizes on the caller's thread.
    pub fn admit(&self, requests: &[Request], choices: usize) -> Result<Admitted<'_>> {
        let Shared { prompter, shape, seats, status, .. } = &*self.0;
        self.health()?;
        let count = requests.len() * choices;
        if count > *seats {
            let message = format!("{count} choices were asked for, and only {seats} can be running or waiting at once");
            return Err(Error::request("n", message));
        }
        let taken = Seat::take(status, count, *seats).ok_or(Error::Busy(*seats))?;
        let prepared = requests.iter().map(|request| prompter.prepare(request, choices, *shape));
        let prepared = prepared.collect::<Result<Vec<_>>>()?.into_iter().flatten();
        Ok(Admitted { service: self, answers: prepared.zip(taken).collect() })
    }

    /// Waits until the queued requests are done and the device's memory is free. Their replies can still be read.
    pub fn shut_down(self) {
        let worker = self.0.worker.write().unwrap_or_else(PoisonError::into_inner).take();
        drop(worker);
        self.0.prompter.vision().iter().for_each(|vision| vision.shut_down());
    }

    /// The fault that stopped it, if one has.
    pub fn health(&self) -> Result<()> {
        self.0.status.fault.get().map_or(Ok(()), |fault| Err(Error::Stopped(fault.clone())))
    }

    /// As of the last step. Requests that have not reached the engine yet count as waiting.
    pub fn activity(&self) -> Activity {
        let activity = *self.0.status.activity.lock().unwrap_or_else(PoisonError::into_inner);
        Activity { waiting: self.0.status.seats_taken.load(SeqCst).saturating_sub(activity.running), ..activity }
    }

    /// Its tokenizer and template.
    pub fn prompter(&self) -> &Prompter {
        &self.0.prompter
    }

    /// Its context and vocabulary.
    pub fn shape(&self) -> EngineLimits {
        self.0.shape
    }

    /// The most sequences that run together.
    pub fn max_batch(&self) -> usize {
        self.0.max_batch
    }
}

/// Answers that have their places, but that the engine has not heard of. Dropping them frees the places at once.
pub struct Admitted<'a> {
    service: &'a Service,
    answers: Vec<((ternion_engine::Request, Transcript), Seat)>,
}

impl Admitted<'_> {
    /// The length of each answer's prompt.
    pub fn prompt_tokens(&self) -> impl Iterator<Item = usize> {
        self.answers.iter().map(|((work, _), _)| work.prompt.len())
    }

    /// The keywords of lenient schemas that the answers are not held to.
    pub fn unenforced(&self) -> &[String] {
        self.answers.first().map_or(&[], |((_, transcript), _)| &transcript.unenforced)
    }

    /// Hands them to the engine, where they get one request's share between them.
    pub fn queue(self) -> Vec<Reply> {
        self.queue_holding(Arc::new(()))
    }

    /// Likewise. `held` is dropped once the engine is done with them all, whether or not they have been read.
    pub fn queue_holding(self, held: Arc<dyn Send + Sync>) -> Vec<Reply> {
        let worker = self.service.0.worker.read().unwrap_or_else(PoisonError::into_inner);
        let group = Some(self.service.0.queued.fetch_add(1, SeqCst));
        let queue = |((mut work, transcript), seat): ((ternion_engine::Request, _), _)| {
            work.group = group;
            let (updates, receiver) = unbounded();
            let reply = Reply::new(work.prompt.clone(), receiver, self.service.clone());
            // If the thread is gone, the reply says so.
            if let Some((jobs, _)) = &*worker {
                let _ = jobs.send(Job { work, client: Client { transcript, updates, seat, held: held.clone() } });
            }
            reply
        };
        self.answers.into_iter().map(queue).collect()
    }
}
