//! Ctrl-C and SIGTERM.

#[cfg(unix)]
pub use unix::{StopSignals, fail_on_interrupt};
#[cfg(windows)]
pub use windows::{StopSignals, fail_on_interrupt};

use super::Outcome;
use super::runtime::failure;

/// The next Ctrl-C, which from now on no longer ends the process.
pub async fn interrupt() -> std::io::Result<()> {
    #[cfg(unix)]
    unix::take_over();
    tokio::signal::ctrl_c().await
}

#[cfg(unix)]
mod unix {
    use std::sync::atomic::{AtomicBool, Ordering};

    use tokio::signal::unix::{Signal, SignalKind, signal};

    use super::{Outcome, failure};

    /// The runtime's handler calls the one that it replaces, which must then do nothing.
    static IS_TAKEN_OVER: AtomicBool = AtomicBool::new(false);

    pub fn take_over() {
        IS_TAKEN_OVER.store(true, Ordering::SeqCst);
    }

    /// Makes Ctrl-C a failure like any other, with status 1, until a command waits for it.
    pub fn fail_on_interrupt() {
        extern "C" fn fail(_: libc::c_int) {
            const MESSAGE: &str = "\nerror: interrupted\n";
            if !IS_TAKEN_OVER.load(Ordering::SeqCst) {
                // SAFETY: both may be called in a signal handler, and the message is static.
                unsafe {
                    libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
                    libc::_exit(1);
                }
            }
        }
        // SAFETY: the handler has the signature that `signal` wants, and does only what a handler may.
        unsafe {
            // A shell has a job in the background ignore it.
            if libc::signal(libc::SIGINT, fail as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(libc::SIGINT, libc::SIG_IGN);
            }
        }
    }

    /// Ctrl-C and SIGTERM, which from now on no longer end the process.
    pub struct StopSignals([Signal; 2]);

    impl StopSignals {
        pub fn catch() -> Outcome<Self> {
            let [interrupt, terminate] = [SignalKind::interrupt(), SignalKind::terminate()].map(signal);
            take_over();
            Ok(Self([interrupt.map_err(failure)?, terminate.map_err(failure)?]))
        }

        pub async fn next(&mut self) {
            let [interrupt, terminate] = &mut self.0;
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        }
    }
}

#[cfg(windows)]
mod windows {
    use tokio::signal::windows::{CtrlC, ctrl_c};

    use super::{Outcome, failure};

    /// Windows ends the process itself, with a status of its own.
    pub fn fail_on_interrupt() {}

    /// Ctrl-C, which from now on no longer ends the process.
    pub struct StopSignals(CtrlC);

    impl StopSignals {
        pub fn catch() -> Outcome<Self> {
            ctrl_c().map(Self).map_err(failure)
        }

        pub async fn next(&mut self) {
            self.0.recv().await;
        }
    }
}
