//! Persistent threads that share out numbered tasks.
//!
//! Each thread starts on its own contiguous share of a job's tasks, so that it reads memory in sequence, and then
//! helps with the others', first on its own node. So a slow core only does fewer tasks. The caller takes part, and waits only for the workers that joined the job: one that the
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

use ternion_host::Node;
use ternion_plan::{BackendKind, Error, Result};

use crate::Threads;
use crate::disjoint::Disjoint;
use crate::lead::Lead;
use crate::placement::{MAX_NODES, Placement};
use crate::share::Share;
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

/// One for each thread.
pub type Leads = Arc<[Lead]>;

#[derive(Clone, Copy)]
struct Job<'a> {
    /// Takes some tasks of one node, and the index of the thread that runs them.
    work: &'a (dyn Fn(Range<usize>, usize) + Sync),
    /// The most tasks at once.
    batch: usize,
    /// Where each node's tasks start, and then the end.
    starts: &'a [usize],
    /// Of the product that comes next, if they are known.
    leads: &'a [Lead],
}

struct Shared {
    /// How many workers are inside, whether they may work, and the number of the job.
    gate: AtomicU64,
    job: UnsafeCell<Job<'static>>,
    placement: Arc<Placement>,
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
    placement: Arc<Placement>,
    leads: Option<Leads>,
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
        Self::among(threads, &ternion_host::nodes())
    }

    fn among(threads: &Threads, nodes: &[Node]) -> Result<Self> {
        let placement = threads.start(nodes)?;
        let scratch = Workspace::with_capacity(placement.threads() * SCRATCH_BYTES)?;
        Ok(Self { threads: threads.clone(), placement, leads: None, crew: None, scratch })
    }

    pub fn threads(&self) -> usize {
        self.placement.threads()
    }

    pub fn placement(&self) -> Arc<Placement> {
        self.placement.clone()
    }

    /// Says what the threads should fetch while they wait, after each job from now on. Returns what was said before.
    pub fn lead_to(&mut self, leads: Option<Leads>) -> Option<Leads> {
        std::mem::replace(&mut self.leads, leads)
    }

    /// For a stretch of work, after which others may have the threads at once.
    pub fn turn(&mut self) -> Turn<'_> {
        Turn(self)
    }

    fn end_turn(&mut self) {
        self.leads = None;
        if let Some((crew, _)) = self.crew.take() {
            self.threads.give_back(crew);
        }
    }

    /// Calls `work` once for each of `0..tasks`. A panic reaches the caller once every thread has stopped.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize) + Sync) {
        let starts = &even_starts(&self.placement, tasks)[..=self.placement.nodes()];
        let leads = self.leads.as_deref().unwrap_or_default();
        take_turns(&self.threads, &mut self.crew, Job { work: &|tasks, _| work(tasks.start), batch: 1, starts, leads });
    }

    /// Likewise for so many `tasks` of each node, which its own threads begin with. `work` takes the node and up to `batch` of them.
    pub fn run_on_nodes(
        &mut self,
        tasks: impl Fn(usize) -> usize,
        batch: usize,
        work: impl Fn(usize, Range<usize>) + Sync,
    ) {
        let starts = &starts(&self.placement, tasks)[..=self.placement.nodes()];
        let work = &|tasks: Range<usize>, _| {
            let node = starts.partition_point(|&start| start <= tasks.start) - 1;
            work(node, tasks.start - starts[node]..tasks.end - starts[node]);
        };
        take_turns(
            &self.threads,
            &mut self.crew,
            Job { work, batch, starts, leads: self.leads.as_deref().unwrap_or_default() },
        );
    }

    /// Like [`Self::run`], lending each task slices of these lengths, as [`Workspace::slices`] does.
    pub fn run_with_scratch<const N: usize>(
        &mut self,
        tasks: usize,
        lens: [usize; N],
        work: impl Fn(usize, [&mut [f32]; N]) + Sync,
    ) -> Result<()> {
        let each = room_for(lens);
        let scratch = Disjoint::new(self.scratch.words(each * self.placement.threads())?);
        let work = &|tasks: Range<usize>, thread: usize| {
            // SAFETY: each thread has its own part, and runs one task at a time.
            work(tasks.start, carve(unsafe { scratch.part(thread * each, each) }, lens));
        };
        let starts = &even_starts(&self.placement, tasks)[..=self.placement.nodes()];
        take_turns(
            &self.threads,
            &mut self.crew,
            Job { work, batch: 1, starts, leads: self.leads.as_deref().unwrap_or_default() },
        );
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

/// [`Job::starts`], and zeros after them.
fn starts(placement: &Placement, tasks_of: impl Fn(usize) -> usize) -> [usize; MAX_NODES + 1] {
    let mut starts = [0; MAX_NODES + 1];
    (0..placement.nodes()).for_each(|node| starts[node + 1] = starts[node] + tasks_of(node));
    starts
}

fn even_starts(placement: &Placement, tasks: usize) -> [usize; MAX_NODES + 1] {
    starts(placement, |node| placement.part(node, tasks).len())
}

/// Runs a job with the crew that is `held`, or that comes next. Another pool gets its turn even within a job, since one op of a
/// vision tower may take as long as a thousand steps of decode.
fn take_turns(threads: &Threads, held: &mut Option<(Crew, Instant)>, job: Job<'_>) {
    let is_over = |since: Instant| threads.are_wanted() && since.elapsed() >= TURN;
    let mut left = Vec::new();
    loop {
        if let Some((crew, _)) = held.take_if(|(_, since)| !left.is_empty() || is_over(*since)) {
            threads.give_back(crew);
        }
        let (crew, since) = held.get_or_insert_with(|| (threads.take(), Instant::now()));
        crew.run(job, &mut left, || is_over(*since));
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
    pub fn new(nodes: &[Node], threads: usize) -> Result<Self> {
        if !(1..=Pool::MAX_THREADS).contains(&threads) {
            let most = Pool::MAX_THREADS;
            return Err(Error::Invalid(format!("the thread count must be from 1 to {most}, not {threads}")));
        }
        let shared = Arc::new(Shared {
            gate: AtomicU64::new(0),
            job: UnsafeCell::new(Job { work: &|_, _| {}, batch: 1, starts: &[], leads: &[] }),
            placement: Placement::new(nodes, threads).into(),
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

    pub fn placement(&self) -> Arc<Placement> {
        self.shared.placement.clone()
    }

    /// Stops early if it `must_pause`. Then `left` has what remains of each thread's share, from which a later call goes on.
    fn run(&mut self, job: Job<'_>, left: &mut Vec<Range<usize>>, must_pause: impl Fn() -> bool) {
        let shared = &*self.shared;
        let tasks = job.starts[shared.placement.nodes()];
        if tasks <= 1 {
            return (0..tasks).for_each(|task| (job.work)(task..task + 1, 0));
        }
        for (thread, share) in shared.shares.iter().enumerate() {
            let node = shared.placement.node_of(thread);
            let whole = || shared.placement.share(thread, job.starts[node]..job.starts[node + 1]);
            share.set(left.get(thread).cloned().unwrap_or_else(whole));
        }
        left.clear();
        // SAFETY: the gate is shut, so no worker reads the cell. The job outlives its use, because nothing below
        // returns or unwinds until the gate is shut again and the workers have left.
        unsafe { *shared.job.get() = std::mem::transmute::<Job<'_>, Job<'static>>(job) };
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
        let lead = job.leads.first().copied().unwrap_or_default();
        wait(|| shared.gate.load(Acquire) & INSIDE == 0, &mut { lead }, || thread::sleep(SPIN));
        if shared.pausing.load(Relaxed) {
            shared.pausing.store(false, Relaxed);
            left.extend(shared.shares.iter().map(Share::left));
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
        self.placement.settle(thread);
        let (mut served, mut lead) = (0, Lead::default());
        while !self.stopping.load(SeqCst) {
            let posted = || self.gate.load(SeqCst) / NEXT_JOB != served;
            wait(posted, &mut lead, || self.sleep(posted));
            let gate = self.gate.fetch_add(1, AcqRel);
            if gate & OPEN != 0 {
                // SAFETY: the gate was open, so the caller keeps the job in place and alive until this worker leaves.
                let job = unsafe { *self.job.get() };
                self.work(job, thread, || ());
                lead.follow(job.leads.get(thread).unwrap_or(&Lead::default()));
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
    fn work(&self, job: Job<'_>, thread: usize, after_each: impl Fn()) {
        let own = &self.shares[thread];
        let steal = || {
            let stolen = self.placement.neighbours(thread).find_map(|other| self.shares[other].steal())?;
            own.set(stolen.start + 1..stolen.end);
            Some(stolen.start..stolen.start + 1)
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            while !self.pausing.load(Relaxed)
                && let Some(tasks) = own.take_first(job.batch).or_else(steal)
            {
                (job.work)(tasks, thread);
                after_each();
            }
        }));
        if let Err(panic) = outcome {
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
        }
    }
}

/// Fetches its `lead`, spins, then yields, then calls `sleep`, until `done`.
fn wait(done: impl Fn() -> bool, lead: &mut Lead, sleep: impl Fn()) {
    const SPINS_PER_CLOCK_READ: usize = 32;
    while !done() && lead.advance() {}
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
    fn threads_begin_with_their_own_nodes_tasks_and_a_stalled_one_keeps_only_the_task_in_its_hands() {
        let nodes = crate::placement::pretend_nodes(&[2, 2]);
        let mut pool = Pool::among(&Threads::new(Some(4)), &nodes).unwrap();
        let (all_inside, firsts, done) = (Barrier::new(4), Mutex::new([None; 4]), AtomicUsize::new(0));
        let work = |node: usize, Range { start: task, .. }: Range<usize>| {
            let name = thread::current().name().unwrap_or_default().to_owned();
            let thread: usize = name.strip_prefix("ternion-cpu-").map_or(0, |index| index.parse().unwrap());
            let first = *firsts.lock().unwrap()[thread].get_or_insert((node, task));
            if first == (node, task) {
                all_inside.wait();
            }
            if thread == 3 {
                wait(|| done.load(SeqCst) == 49, &mut Lead::default(), thread::yield_now);
            }
            done.fetch_add(1, SeqCst);
        };
        pool.run_on_nodes(|node| [10, 40][node], 1, work);
        assert_eq!(firsts.into_inner().unwrap().map(Option::unwrap), [(0, 0), (0, 5), (1, 0), (1, 20)]);
        assert_eq!(done.into_inner(), 50);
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
                wait(|| runs[0].load(Relaxed) > 0, &mut Lead::default(), thread::yield_now);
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
