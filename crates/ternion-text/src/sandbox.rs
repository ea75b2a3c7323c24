//! The thread that templates and schemas are worked on, so that the caller's stack does not matter and its wait has an end.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::{Error, Result};

pub const TIME: Duration = Duration::from_secs(5);
/// Enough for the deepest template or schema that is accepted, in a build without optimization.
const STACK_BYTES: usize = 64 << 20;

/// Work that takes too long is left behind, and ends when it next checks its own limits.
pub fn run<T: Send + 'static>(
    failure: fn(String) -> Error,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::Builder::new().name("ternion-text".into()).stack_size(STACK_BYTES);
    thread
        .spawn(move || drop(sender.send(work())))
        .map_err(|cause| failure(format!("its thread could not be started: {cause}")))?;
    receiver.recv_timeout(TIME).map_err(|cause| match cause {
        RecvTimeoutError::Timeout => failure(out_of_time()),
        RecvTimeoutError::Disconnected => failure("its engine could not run it".into()),
    })?
}

pub fn out_of_time() -> String {
    format!("it ran for more than {} seconds", TIME.as_secs())
}
