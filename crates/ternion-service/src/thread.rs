//! The thread that owns a loaded model.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{Error, Result};

/// It is joined when this is dropped, so the device's memory is free, and the device quiet, by then.
pub struct ModelThread(Option<JoinHandle<()>>);

impl ModelThread {
    pub fn start(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Self> {
        let thread = thread::Builder::new().name(name.into()).spawn(work);
        thread
            .map(|thread| Self(Some(thread)))
            .map_err(|cause| Error::Stopped(format!("cannot start its thread: {cause}")))
    }
}

impl Drop for ModelThread {
    fn drop(&mut self) {
        // Waking a reader can drop its task, and so the last handle, on that very thread.
        if let Some(worker) = self.0.take().filter(|worker| worker.thread().id() != thread::current().id()) {
            // A panic has already failed its requests.
            let _ = worker.join();
        }
    }
}

/// What stopped `serve`, unless it ran to its end.
pub fn fault_of(serve: impl FnOnce() -> Result<()>) -> Option<String> {
    match catch_unwind(AssertUnwindSafe(serve)) {
        Ok(served) => served.err().map(|error| error.to_string()),
        Err(_) => Some("Ternion met a bug of its own, which standard error describes".into()),
    }
}

/// Waits until all other handles have gone, so that what they share is dropped here.
pub fn drop_last<T>(mut shared: Arc<T>) {
    while let Err(still_shared) = Arc::try_unwrap(shared) {
        shared = still_shared;
        thread::sleep(Duration::from_millis(1));
    }
}
