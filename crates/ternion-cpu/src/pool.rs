//! Persistent threads that share out numbered tasks.
//!
//! Each thread starts on its own contiguous share of a job's tasks, so that it reads memory in sequence, and then
//! helps with the others'. The caller takes part, and waits only for the workers that joined the job: one that the
//! system has not scheduled holds up nobody.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut, Range};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ternion_plan::{BackendKind, Error, Result};

use crate::Threads;
use crate::disjoint::Disjoint;
use crate::workspace::{Workspace, carve, room_for};

/// How long a waiting thread keeps its core: longer than the gap between two ops.
const SPIN: Duration = Duration::from_micros(50);
/// How long it then offers the core to others before it sleeps: longer than the gap between two steps.
const PATIENCE: Duration = Duration::from_millis(1);
/// How long a pool keeps the threads while another waits: long enough to fill the caches, and less than a reader notices.
const TURN: Duration = Duration::from_millis(10);
/// The elements that make a task worth handing to another thread.
const GRAIN: usize = 16_384;
/// The scratch that each thread starts with, which is enough to decode.
const SCRATCH_BYTES: usize = 2 << 20;

// The fields of `Shared::gate`, from the lowest.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = OPEN << 1;

/// Takes a task and the index of the thread that runs it.
type Job<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// One thread's tasks, apart from the cache lines of the others and the neighbours that are fetched with them.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: AtomicUsize,
}

struct Shared {
    /// How many workers are inside, whether they may work, and the number of the job.
    gate: AtomicU64,
    job: UnsafeCell<&'static Job<'static>>,
    shares: Box<[Share]>,
    sleepers: AtomicUsize,
    stopping: AtomicBool,
    /// Set once another pool is to have the threads, so that no more of the job's tasks are started.
    pausing: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `job` is written only while the gate is shut, after every worker that found it open has left.
unsafe impl Sync for Shared {}

pub struct Crew {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

/// The threads, the caller among them, and their scratch memory.
pub struct Pool {
    threads: Threads,
    count: usize,
    /// While it is this pool's turn, and since when.
    crew: Option<(Crew, Instant)>,
    scratch: Workspace,
}

/// Ends a pool's turn with the threads when it is dropped.
pub struct Turn<'a>(&'a mut Pool);

impl Deref for Turn<'_> {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        self.0
    }
}

impl DerefMut for Turn<'_> {
    fn deref_mut(&mut self) -> &mut Pool {
        self.0
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.end_turn();
    }
}

impl Pool {
    /// More than any machine has cores for.
    pub const MAX_THREADS: usize = 1024;

    #[cfg(test)]
    pub fn new(threads: usize) -> Result<Self> {
        Self::on(&Threads::new(Some(threads)))
    }

    pub fn on(threads: &Threads) -> Result<Self> {
        let count = threads.start()?;
        Ok(Self {
            threads: threads.clone(),
            count,
            crew: None,
            scratch: Workspace::with_capacity(count * SCRATCH_BYTES)?,
        })
    }

    pub fn threads(&self) -> usize {
        self.count
    }

    /// For a stretch of work, after which others may have the threads at once.
    pub fn turn(&mut self) -> Turn<'_> {
        Turn(self)
    }

    fn end_turn(&mut self) {
        if let Some((crew, _)) = self.crew.take() {
            self.threads.give_back(crew);
        }
    }

    /// Calls `work` once for each of `0..tasks`. A panic reaches the caller once every thread has stopped.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize) + Sync) {
        take_turns(&self.threads, &mut self.crew, tasks, &|task, _| work(task));
    }

    /// Like [`Self::run`], lending each task slices of these lengths, as [`Workspace::slices`] does.
    pub fn run_with_scratch<const N: usize>(
        &mut self,
        tasks: usize,
        lens: [usize; N],
        work: impl Fn(usize, [&mut [f32]; N]) + Sync,
    ) -> Result<()> {
        let each = room_for(lens);
        let scratch = Disjoint::new(self.scratch.words(each * self.count)?);
        take_turns(&self.threads, &mut self.crew, tasks, &|task, thread| {
            // SAFETY: each thread has its own part, and runs one task at a time.
            work(task, carve(unsafe { scratch.part(thread * each, each) }, lens));
        });
        Ok(())
    }

    /// Calls `work` with the index and the elements of each row of `out`. A row takes about `cost` elements of work.
    pub fn for_rows<T: Send>(
        &mut self,
        out: &mut [T],
        width: usize,
        cost: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let rows = out.len().checked_div(width).unwrap_or(0);
        let (out, (tasks, rows_of)) = (Disjoint::new(out), row_tasks(rows, cost));
        self.run(tasks, |task| {
            for row in rows_of(task) {
                // SAFETY: each row belongs to one task.
                work(row, unsafe { out.part(row * width, width) });
            }
        });
    }
}

/// Runs a job with the crew that is `held`, or that comes next. Another pool gets its turn even within a job, since one op of a
/// vision tower may take as long as a thousand steps of decode.
fn take_turns(threads: &Threads, held: &mut Option<(Crew, Instant)>, tasks: usize, job: &Job<'_>) {
    let is_over = |since: Instant| threads.are_wanted() && since.elapsed() >= TURN;
    let mut left = Vec::new();
    loop {
        if let Some((crew, _)) = held.take_if(|(_, since)| !left.is_empty() || is_over(*since)) {
            threads.give_back(crew);
        }
        let (crew, since) = held.get_or_insert_with(|| (threads.take(), Instant::now()));
        crew.run(tasks, &mut left, job, || is_over(*since));
        if left.is_empty() {
            return;
        }
    }
}

/// How many rows, of `cost` elements each, to put in one task.
pub fn rows_per_task(cost: usize) -> usize {
    GRAIN.div_ceil(cost.max(1))
}

/// Shares out `rows` rows of `cost` elements each: how many tasks, and the rows of each.
pub fn row_tasks(rows: usize, cost: usize) -> (usize, impl Fn(usize) -> Range<usize> + Copy) {
    let batch = rows_per_task(cost);
    (rows.div_ceil(batch), move |task| task * batch..rows.min((task + 1) * batch))
}

impl Crew {
    pub fn new(threads: usize) -> Result<Self> {
        if !(1..=Pool::MAX_THREADS).contains(&threads) {
            let most = Pool::MAX_THREADS;
            return Err(Error::Invalid(format!("the thread count must be from 1 to {most}, not {threads}")));
        }
        let shared = Arc::new(Shared {
            gate: AtomicU64::new(0),
            job: UnsafeCell::new(&|_, _| {}),
            shares: (0..threads).map(|_| Share::default()).collect(),
            sleepers: AtomicUsize::new(0),
            stopping: AtomicBool::new(false),
            pausing: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let mut crew = Self { shared, workers: Vec::new() };
        for index in 1..threads {
            let shared = Arc::clone(&crew.shared);
            let worker = thread::Builder::new().name(format!("ternion-cpu-{index}")).spawn(move || shared.serve(index));
            crew.workers.push(worker.map_err(|cause| Error::Unavailable {
                backend: BackendKind::Cpu,
                reason: format!("cannot start thread {} of {threads}: {cause}; ask for fewer threads", index + 1),
            })?);
        }
        Ok(crew)
    }

    /// Stops early if it `must_pause`. Then `left` has what remains of each thread's share, from which a later call goes on.
    fn run(&mut self, tasks: usize, left: &mut Vec<Range<usize>>, job: &Job<'_>, must_pause: impl Fn() -> bool) {
        if tasks <= 1 {
            return (0..tasks).for_each(|task| job(task, 0));
        }
        let shared = &*self.shared;
        let threads = self.shared.shares.len();
        for (thread, share) in shared.shares.iter().enumerate() {
            let whole = (tasks * thread).div_ceil(threads)..(tasks * (thread + 1)).div_ceil(threads);
            let own = left.get(thread).unwrap_or(&whole);
            share.next.store(own.start, Relaxed);
            share.end.store(own.end, Relaxed);
        }
        left.clear();
        // SAFETY: the gate is shut, so no worker reads the cell. The job outlives its use, because nothing below
        // returns or unwinds until the gate is shut again and the workers have left.
        unsafe { *shared.job.get() = std::mem::transmute::<&Job<'_>, &'static Job<'static>>(job) };
        // Sequential consistency pairs with `Shared::sleep`: either a worker sees this job, or this sees it asleep.
        shared.gate.fetch_add(NEXT_JOB + OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        shared.work(job, 0, || {
            if must_pause() {
                shared.pausing.store(true, Relaxed);
            }
        });
        shared.gate.fetch_and(!OPEN, AcqRel);
        wait(|| shared.gate.load(Acquire) & INSIDE == 0, || thread::sleep(SPIN));
        if shared.pausing.load(Relaxed) {
            shared.pausing.store(false, Relaxed);
            left.extend(shared.shares.iter().map(|share| share.next.load(Relaxed)..share.end.load(Relaxed)));
        }
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    fn wake(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.shared.gate.fetch_add(NEXT_JOB, SeqCst);
        self.wake();
        for worker in self.workers.drain(..) {
            // A task's panic has already reached the caller.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let mut served = 0;
        while !self.stopping.load(SeqCst) {
            let posted = || self.gate.load(SeqCst) / NEXT_JOB != served;
            wait(posted, || self.sleep(posted));
            let gate = self.gate.fetch_add(1, AcqRel);
            if gate & OPEN != 0 {
                // SAFETY: the gate was open, so the caller keeps the job in place and alive until this worker leaves.
                self.work(unsafe { *self.job.get() }, thread, || ());
            }
            self.gate.fetch_sub(1, Release);
            served = gate / NEXT_JOB;
        }
    }

    fn sleep(&self, posted: impl Fn() -> bool) {
        self.sleepers.fetch_add(1, SeqCst);
        if !posted() {
            thread::park();
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Runs tasks until none is left to start, or the job is paused.
    fn work(&self, job: &Job<'_>, thread: usize, after_each: impl Fn()) {
        let (before, from_own) = self.shares.split_at(thread);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for share in from_own.iter().chain(before) {
                let end = share.end.load(Relaxed);
                // Reading first keeps a finished share's cache line from bouncing between the threads that pass by.
                while share.next.load(Relaxed) < end && !self.pausing.load(Relaxed) {
                    let task = share.next.fetch_add(1, Relaxed);
                    if task < end {
                        job(task, thread);
                        after_each();
                    }
                }
            }
        }));
        if let Err(panic) = outcome {
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
        }
    }
}

/// Spins, then yields, then calls `sleep`, until `done`.
fn wait(done: impl Fn() -> bool, sleep: impl Fn()) {
    const SPINS_PER_CLOCK_READ: usize = 32;
    let mut since = None;
    loop {
        for _ in 0..SPINS_PER_CLOCK_READ {
            if done() {
                return;
            }
            std::hint::spin_loop();
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if waited > PATIENCE {
            sleep();
        } else if waited > SPIN {
            thread::yield_now();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        for threads in [1, 2, 3, 16] {
            let mut pool = Pool::new(threads).unwrap();
            for tasks in (0..300).map(|round| round * 7 % 101) {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "{tasks} tasks on {threads} threads");
            }
        }
    }

    #[test]
    fn another_pool_has_its_turns_within_a_job_whose_tasks_all_still_run_once() {
        for count in [1, 3] {
            let threads = Threads::new(Some(count));
            let [mut long, mut short] = [(); 2].map(|()| Pool::on(&threads).unwrap());
            let runs = Vec::from_iter((0..5000).map(|_| AtomicUsize::new(0)));
            let turns = AtomicUsize::new(0);
            let slow_until_others_are_done = |task: usize| {
                runs[task].fetch_add(1, Relaxed);
                thread::sleep(if turns.load(Relaxed) < 3 { TURN } else { Duration::ZERO });
            };
            thread::scope(|scope| {
                scope.spawn(|| long.turn().run(runs.len(), slow_until_others_are_done));
                wait(|| runs[0].load(Relaxed) > 0, thread::yield_now);
                for _ in 0..3 {
                    short.turn().run(2, |_| assert!(runs.iter().any(|runs| runs.load(Relaxed) == 0)));
                    turns.fetch_add(1, Relaxed);
                }
            });
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn idle_workers_sleep_and_wake_with_scratch_of_their_own() {
        let mut pool = Pool::new(4).unwrap();
        let all_inside = Barrier::new(4);
        pool.run(0, |_| ());
        while pool.crew.as_ref().unwrap().0.shared.sleepers.load(SeqCst) < 3 {
            thread::yield_now();
        }
        let work = |task: usize, [scratch]: [&mut [f32]; 1]| {
            scratch.fill(task as f32);
            all_inside.wait();
            assert!(scratch.iter().all(|&word| word == task as f32));
        };
        pool.run_with_scratch(4, [SCRATCH_BYTES], work).unwrap();
    }

    #[test]
    fn a_panic_on_either_side_reaches_the_caller_and_spares_the_pool() {
        let mut pool = Pool::new(2).unwrap();
        let both_inside = Barrier::new(2);
        let caller = thread::current().id();
        for on_caller in [false, true] {
            let work = |_| {
                both_inside.wait();
                assert!((thread::current().id() == caller) != on_caller, "planned");
            };
            let panic = catch_unwind(AssertUnwindSafe(|| pool.run(2, work))).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&"planned"));
        }
        pool.run(2, |_| _ = both_inside.wait());
    }
}
