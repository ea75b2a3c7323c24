//! Limits on a sequence's tokens, such as a grammar's.

mod job;
mod pool;
mod rules;

use std::collections::VecDeque;
use std::fmt::Debug;
use std::time::Duration;

pub use self::job::{Guidance, MaskJob};
pub use self::pool::MaskPool;
pub use self::rules::MaskRules;

/// Limits the tokens that may come next in a sequence. A service calls it on other threads than the engine's, so it may
/// be slow.
pub trait Guide: Send + Sync + Debug {
    /// Sets bit `t % 32` of word `t / 32` for each token that may come next, and clears the others; `mask` has
    /// `vocabulary.div_ceil(32)` words. `Ok(false)` means that any token may come, and `mask` is then unspecified.
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String>;
    /// Takes a token that came, before the next mask is asked for, and so never a sequence's last. It may have been a
    /// fork that allowed the token.
    fn advance(&mut self, token: u32) -> Result<(), String>;
    /// A copy in the same state.
    fn fork(&self) -> Box<dyn Guide>;
}

impl Clone for Box<dyn Guide> {
    fn clone(&self) -> Self {
        self.fork()
    }
}

/// What runs guides for the step loop.
pub trait MaskMaker: Send {
    /// Has `job` run.
    fn submit(&mut self, job: Box<MaskJob>);

    /// A finished job, unless there is none within `timeout`.
    fn receive(&mut self, timeout: Duration) -> Option<Box<MaskJob>>;
}

/// Runs each job at once on the caller's thread, for an engine that has nobody else to serve.
#[derive(Default)]
pub struct Inline(VecDeque<Box<MaskJob>>);

impl MaskMaker for Inline {
    fn submit(&mut self, mut job: Box<MaskJob>) {
        job.run();
        self.0.push_back(job);
    }

    fn receive(&mut self, _: Duration) -> Option<Box<MaskJob>> {
        self.0.pop_front()
    }
}
