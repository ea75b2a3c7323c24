//! Spreads the work of loading over the cores.

use std::sync::Mutex;
use std::thread;

use ternion_plan::{Error, Result};

/// Does `jobs` on all cores, and passes the results to `take` on this thread. The first error ends it.
pub fn in_parallel<J: Send, R: Send>(
    jobs: Vec<J>,
    work: impl Fn(J) -> Result<R> + Sync,
    mut take: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    const MOST_THREADS: usize = 16;
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS).min(jobs.len());
    let jobs = Mutex::new(jobs.into_iter());
    let next = || jobs.lock().ok()?.next();
    thread::scope(|scope| {
        let (sender, results) = std::sync::mpsc::sync_channel(threads);
        for _ in 0..threads {
            let sender = sender.clone();
            let work = &work;
            // The compiler recurses deeply.
            let worker = thread::Builder::new().stack_size(16 << 20);
            let spawned =
                worker.spawn_scoped(scope, move || std::iter::from_fn(next).all(|job| sender.send(work(job)).is_ok()));
            spawned.map_err(|why| Error::Device(format!("cannot start a thread: {why}")))?;
        }
        drop(sender);
        results.into_iter().try_for_each(|result| take(result?))
    })
}
