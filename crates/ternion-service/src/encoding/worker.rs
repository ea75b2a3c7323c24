//! The thread that runs an encoder. Each step takes a sequence from every request in turn, until it is full.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, OnceLock};

use futures_channel::oneshot::Sender;
use ternion_engine::{Encoder, EncoderInput};

use super::framer::Sequence;
use crate::thread::fault_of;
use crate::{Error, Result};

/// What callers can see of the worker.
#[derive(Default)]
pub struct Status {
    /// Those that are running or waiting.
    pub requests: AtomicUsize,
    /// Of their tokens and their results.
    pub bytes: AtomicUsize,
    pub encoded_tokens: AtomicU64,
    pub fault: OnceLock<String>,
}

/// A request's part of the queue, until it is dropped.
pub struct Place {
    status: Arc<Status>,
    bytes: usize,
}

impl Place {
    /// With it, the requests and the bytes that were there before.
    pub fn take(status: &Arc<Status>, bytes: usize) -> (Self, [usize; 2]) {
        let before = [status.requests.fetch_add(1, SeqCst), status.bytes.fetch_add(bytes, SeqCst)];
        (Self { status: status.clone(), bytes }, before)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.status.requests.fetch_sub(1, SeqCst);
        self.status.bytes.fetch_sub(self.bytes, SeqCst);
    }
}

pub struct Job {
    /// At least one.
    pub sequences: Vec<Sequence>,
    /// Those of its first sequences.
    pub results: Vec<Vec<f32>>,
    pub reply: Sender<Result<Vec<Vec<f32>>>>,
    pub place: Place,
}

impl Job {
    /// Gives up its place first, so that the caller finds that free for its next request.
    fn end(self, outcome: Result<()>) {
        drop(self.place);
        // The caller may have gone.
        let _ = self.reply.send(outcome.map(|()| self.results));
    }
}

/// Serves `inbox` until it closes. After a fault, every request fails with its message.
pub fn run(mut encoder: Encoder, inbox: &Receiver<Job>, status: &Status) {
    let mut jobs = VecDeque::new();
    let serve = || loop {
        if jobs.is_empty() {
            let Ok(job) = inbox.recv() else { return Ok(()) };
            jobs.push_back(job);
        }
        jobs.extend(inbox.try_iter());
        jobs.retain(|job| !job.reply.is_canceled());
        step(&mut encoder, &mut jobs, status)?;
    };
    let Some(fault) = fault_of(serve) else { return };
    let error = Error::Stopped(status.fault.get_or_init(|| fault).clone());
    tracing::error!("{error}");
    jobs.into_iter().chain(inbox).for_each(|job| job.end(Err(error.clone())));
}

fn step(encoder: &mut Encoder, jobs: &mut VecDeque<Job>, status: &Status) -> Result<()> {
    let left = Vec::from_iter(jobs.iter().map(|job| &job.sequences[job.results.len()..]));
    let chosen = choose(&left, |sequences, tokens| encoder.takes_together(sequences, tokens));
    let inputs = Vec::from_iter(chosen.iter().map(|&(_, sequence)| {
        let Sequence { tokens, types, unpooled, .. } = sequence;
        EncoderInput { tokens, types, unpooled: *unpooled, ..EncoderInput::default() }
    }));
    let results = encoder.encode(&inputs)?;
    status.encoded_tokens.fetch_add(inputs.iter().map(|input| input.tokens.len() as u64).sum(), SeqCst);

    let owners = Vec::from_iter(chosen.into_iter().map(|(owner, _)| owner));
    let mut is_served = vec![false; jobs.len()];
    for (owner, result) in owners.into_iter().zip(results) {
        jobs[owner].results.push(result);
        is_served[owner] = true;
    }
    // Those that had no turn come first in the next step.
    let (served, passed_over): (Vec<_>, Vec<_>) = jobs.drain(..).zip(is_served).partition(|&(_, is_served)| is_served);
    for (job, _) in passed_over.into_iter().chain(served) {
        if job.results.len() < job.sequences.len() {
            jobs.push_back(job);
        } else if job.results.iter().flatten().all(|number| number.is_finite()) {
            job.end(Ok(()));
        } else {
            job.end(Err(ternion_engine::Error::NotFinite.into()));
        }
    }
    Ok(())
}

/// The sequences of a step, each with the index of its request. `fits` is given their count and their tokens.
fn choose<'a>(requests: &[&'a [Sequence]], fits: impl Fn(usize, usize) -> bool) -> Vec<(usize, &'a Sequence)> {
    let mut turns = VecDeque::from_iter(requests.iter().copied().enumerate());
    let mut chosen = Vec::new();
    let mut tokens = 0;
    while let Some((owner, left)) = turns.pop_front() {
        if let [next, rest @ ..] = left
            && fits(chosen.len() + 1, tokens + next.tokens.len())
        {
            tokens += next.tokens.len();
            chosen.push((owner, next));
            turns.push_back((owner, rest));
        }
    }
    chosen
}

#[test]
fn requests_take_turns_in_a_step_and_a_long_text_has_one_alone() {
    let request = |lengths: &[usize]| {
        Vec::from_iter(lengths.iter().map(|&it| Sequence { tokens: vec![0; it], ..Sequence::default() }))
    };
    let [many, long, short] = [&[10; 50][..], &[300], &[5, 95]].map(request);
    let owners = |requests: &[&[Sequence]]| {
        Vec::from_iter(choose(requests, |count, tokens| count == 1 || tokens <= 50).into_iter().map(|(owner, _)| owner))
    };
    assert_eq!(owners(&[&many, &long, &short]), [0, 2, 0, 0, 0]);
    assert_eq!(owners(&[&long, &many, &short]), [0]);
}
