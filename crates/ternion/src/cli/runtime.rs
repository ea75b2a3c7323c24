//! The async runtime of the commands that wait for several things at once, and the signals that they wait for.

use std::io;

use tokio::runtime::{Builder, Runtime};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Failure, Outcome};

/// It has few threads, which leaves the cores to the model.
pub fn start() -> Outcome<Runtime> {
    Builder::new_multi_thread().worker_threads(2).max_blocking_threads(8).enable_all().build().map_err(failure)
}

fn failure(cause: io::Error) -> Failure {
    Failure::Failed(format!("cannot start waiting for events: {cause}"))
}

/// Ctrl-C and SIGTERM, which from now on no longer end the process.
pub struct StopSignals {
    #[cfg(unix)]
    signals: [Signal; 2],
    #[cfg(windows)]
    ctrl_c: tokio::signal::windows::CtrlC,
}

#[cfg(unix)]
impl StopSignals {
    pub fn catch() -> Outcome<Self> {
        let [interrupt, terminate] = [SignalKind::interrupt(), SignalKind::terminate()].map(signal);
        Ok(Self { signals: [interrupt.map_err(failure)?, terminate.map_err(failure)?] })
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.signals;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

#[cfg(windows)]
impl StopSignals {
    pub fn catch() -> Outcome<Self> {
        Ok(Self { ctrl_c: tokio::signal::windows::ctrl_c().map_err(failure)? })
    }

    pub async fn next(&mut self) {
        self.ctrl_c.recv().await;
    }
}
