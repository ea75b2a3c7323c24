//! The thread that a template runs on, so that the caller's stack does not matter and its wait has an end.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use super::budget::{TIME, out_of_time};
use crate::{Error, Result};

/// Enough for the deepest template that `source` and MiniJinja accept, in a build without optimization.
const STACK_BYTES: usize = 64 << 20;

/// Work that takes too long is left behind, and ends when it next checks its budget.
pub fn run<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::Builder::new().name("chat template".into()).stack_size(STACK_BYTES);
    thread
        .spawn(move || drop(sender.send(work())))
        .map_err(|cause| Error::Template(format!("its thread could not be started: {cause}")))?;
    receiver.recv_timeout(TIME).map_err(|cause| match cause {
        RecvTimeoutError::Timeout => Error::Template(out_of_time()),
        RecvTimeoutError::Disconnected => Error::Template("the template engine could not run it".into()),
    })?
}
