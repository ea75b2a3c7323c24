//! The async runtime of the commands that wait for several things at once.

use std::io;

use tokio::runtime::{Builder, Runtime};

use super::{Failure, Outcome};

/// It has few threads, which leaves the cores to the model.
pub fn start() -> Outcome<Runtime> {
    Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(ternion_server::BLOCKING_THREADS)
        .enable_all()
        .build()
        .map_err(failure)
}

pub fn failure(cause: io::Error) -> Failure {
    Failure::Failed(format!("cannot start waiting for events: {cause}"))
}
