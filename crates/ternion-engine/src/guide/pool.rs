//! The threads that make a service's masks.
//!
//! Guides that have proved slow have a lane of their own. So quick ones never queue behind them, and its threads can
//! have a low priority: a CPU back end's step waits for each of its threads, and stalls whenever one loses its core.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use ternion_plan::{Error, Result};

use super::{MaskJob, MaskMaker};
use crate::scheduler::GroupId;

pub struct MaskPool {
    quick: Threads,
    slow: Threads,
    finished: Receiver<Box<MaskJob>>,
}

impl MaskPool {
    pub fn start() -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let (sender, finished) = channel();
        let slow = Threads::start((cores / 4).clamp(2, 4), None, &sender)?;
        let quick = Threads::start((cores / 2).clamp(4, 8), Some(slow.0.clone()), &sender)?;
        Ok(Self { quick, slow, finished })
    }
}

impl MaskMaker for MaskPool {
    fn submit(&mut self, job: Box<MaskJob>) {
        let Threads(lane) = if job.is_slow() { &self.slow } else { &self.quick };
        lane.push(job);
    }

    fn receive(&mut self, timeout: Duration) -> Option<Box<MaskJob>> {
        if timeout.is_zero() { self.finished.try_recv().ok() } else { self.finished.recv_timeout(timeout).ok() }
    }
}

/// A lane's threads, which end after this is dropped. Nobody waits for them, since they hold only guides.
struct Threads(Arc<Lane>);

impl Threads {
    fn start(count: usize, slower: Option<Arc<Lane>>, finished: &Sender<Box<MaskJob>>) -> Result<Self> {
        let name = if slower.is_some() { "ternion-mask" } else { "ternion-slow" };
        let threads = Self(Arc::new(Lane { threads: count, slower, queue: Mutex::default(), changed: Condvar::new() }));
        for index in 0..count {
            let (lane, finished) = (threads.0.clone(), finished.clone());
            let spawned = thread::Builder::new().name(format!("{name}-{index}")).spawn(move || lane.serve(&finished));
            spawned.map_err(|cause| Error::OutOfMemory(format!("cannot start a thread for grammars: {cause}")))?;
        }
        Ok(threads)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.changed.notify_all();
    }
}

struct Lane {
    threads: usize,
    /// `None` for the slow lane itself.
    slower: Option<Arc<Lane>>,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// At most one for each sequence, the oldest first. They stay in their boxes as they travel.
    #[allow(clippy::vec_box)]
    jobs: Vec<Box<MaskJob>>,
    /// The group of each job that is running.
    running: Vec<GroupId>,
    is_closed: bool,
}

impl Lane {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, job: Box<MaskJob>) {
        self.lock().jobs.push(job);
        self.changed.notify_one();
    }

    fn serve(&self, finished: &Sender<Box<MaskJob>>) {
        if self.slower.is_none() {
            ternion_host::lower_priority();
        }
        let mut queue = self.lock();
        while !queue.is_closed {
            let Some(mut job) = queue.take_next(self.threads) else {
                queue = self.changed.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(queue);
            let group = job.group;
            job.run();
            let slower = self.slower.as_ref().filter(|_| job.is_slow());
            // An idle engine would leave the guide of a cancelled sequence in the channel.
            if job.is_wanted() {
                let _ = finished.send(job);
            } else {
                drop(job);
            }
            queue = self.lock();
            let index = queue.running.iter().position(|&it| it == group).expect("it was running");
            queue.running.swap_remove(index);
            // The other choices of its request have the same grammar, and need not each prove slow here.
            if let Some(slower) = slower {
                queue.jobs.extract_if(.., |job| job.group == group).for_each(|job| slower.push(job));
            }
        }
    }
}

impl Queue {
    /// The oldest job among the groups that have the fewest threads. The last free thread is kept for a group that has
    /// none, so the choices of one request cannot take them all.
    fn take_next(&mut self, threads: usize) -> Option<Box<MaskJob>> {
        let threads_of = |job: &MaskJob| self.running.iter().filter(|&&group| group == job.group).count();
        let (taken, index) = self.jobs.iter().map(|job| threads_of(job)).zip(0..).min()?;
        if taken > 0 && self.running.len() + 1 == threads {
            return None;
        }
        self.running.push(self.jobs[index].group);
        Some(self.jobs.remove(index))
    }
}
