//! The thread that templates and grammars are worked on, so that the caller's stack does not matter.

use std::thread;
use std::time::Duration;

use crate::{Error, Result};

/// What one template or one grammar may take. The work reads the clock itself.
pub const TIME: Duration = Duration::from_secs(5);
/// Enough for the deepest template or schema that is accepted, in a build without optimization.
const STACK_BYTES: usize = 64 << 20;

/// Nothing of `work` is left running when this returns.
pub fn run<T: Send>(failure: fn(String) -> Error, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("ternion-text".into()).stack_size(STACK_BYTES);
        let thread = thread
            .spawn_scoped(scope, work)
            .map_err(|cause| failure(format!("its thread could not be started: {cause}")))?;
        thread.join().map_err(|_| failure("its engine could not run it".into()))?
    })
}

pub fn out_of_time() -> String {
    format!("it ran for more than {} seconds", TIME.as_secs())
}
