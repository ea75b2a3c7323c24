//! The threads that make a service's masks.
//!
//! Guides that have proved slow have lanes of their own. So quicker ones never queue behind them, and their threads can
//! have a low priority: a CPU back end's step waits for each of its threads, and stalls whenever one loses its core.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use ternion_plan::{Error, Result};

use super::job::Pace;
use super::{MaskJob, MaskMaker};
use crate::scheduler::GroupId;

/// Its threads end after it is dropped. Nobody waits for them, since they hold only guides.
pub struct MaskPool {
    lanes: Arc<Lanes>,
    finished: Receiver<Box<MaskJob>>,
}

/// One for each [`Pace`].
type Lanes = [Lane; 3];

impl MaskPool {
    pub fn start() -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let quick_threads = (cores / 2).clamp(4, 8);
        let slow_threads = (cores / 4).clamp(2, 4);
        let lanes = [(Pace::Quick, quick_threads), (Pace::Slow, slow_threads), (Pace::Costly, 2)];
        let lanes =
            lanes.map(|(pace, threads)| Lane { pace, threads, queue: Mutex::default(), changed: Condvar::new() });
        let (sender, finished) = channel();
        let pool = Self { lanes: Arc::new(lanes), finished };
        for &Lane { pace, threads, .. } in &*pool.lanes {
            let name = if pace == Pace::Quick { "ternion-mask" } else { "ternion-slow" };
            for _ in 0..threads {
                let lanes = pool.lanes.clone();
                let sender = sender.clone();
                let serve = move || lanes[pace as usize].serve(&lanes, &sender);
                let spawned = thread::Builder::new().name(name.into()).spawn(serve);
                spawned.map_err(|cause| Error::OutOfMemory(format!("cannot start a thread for grammars: {cause}")))?;
            }
        }
        Ok(pool)
    }
}

impl MaskMaker for MaskPool {
    fn submit(&mut self, job: Box<MaskJob>) {
        self.lanes[job.pace() as usize].push(job);
    }

    fn receive(&mut self, timeout: Duration) -> Option<Box<MaskJob>> {
        if timeout.is_zero() { self.finished.try_recv().ok() } else { self.finished.recv_timeout(timeout).ok() }
    }
}

impl Drop for MaskPool {
    fn drop(&mut self) {
        for lane in &*self.lanes {
            lane.lock().is_closed = true;
            lane.changed.notify_all();
        }
    }
}

struct Lane {
    pace: Pace,
    threads: usize,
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

    fn serve(&self, lanes: &Lanes, finished: &Sender<Box<MaskJob>>) {
        if self.pace != Pace::Quick {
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
            let slower = (job.pace() > self.pace).then_some(&lanes[job.pace() as usize]);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guide::{Guidance, MaskRules};
    use crate::{Guide, Request, SequenceId};

    /// Makes a mask once it has its lock.
    #[derive(Debug)]
    struct Locked(Arc<Mutex<()>>);

    impl Guide for Locked {
        fn allow(&mut self, _: &mut [u32]) -> Result<bool, String> {
            drop(self.0.lock());
            Ok(false)
        }

        fn advance(&mut self, _: u32) -> Result<(), String> {
            Ok(())
        }

        fn fork(&self) -> Box<dyn Guide> {
            Box::new(Self(self.0.clone()))
        }
    }

    #[test]
    fn a_slow_guide_passes_more_costly_ones_than_there_are_threads() {
        let mut pool = MaskPool::start().unwrap();
        let mut submit = |id, lock, milliseconds| {
            let rules = MaskRules::new(&Request::default(), 32);
            let mut guidance = Guidance::new(SequenceId(id), GroupId::Shared(id), Box::new(Locked(lock)), rules, 0);
            let mut job = guidance.ask(&[]).unwrap();
            job.cost = Duration::from_millis(milliseconds);
            pool.submit(job);
            guidance
        };
        let lock = Arc::<Mutex<()>>::default();
        let _held = lock.lock().unwrap();
        let _costly = Vec::from_iter((1..=20).map(|id| submit(id, lock.clone(), 500)));
        let _slow = submit(0, Arc::default(), 1);
        assert_eq!(pool.receive(Duration::from_secs(60)).map(|job| job.id), Some(SequenceId(0)));
    }
}
