//! Bounds the time of a compilation, and how many slow ones run at once.

use std::cell::Cell;
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::sandbox::{TIME, out_of_time};

/// Most schemas take a few milliseconds. One that takes longer than this needs a seat to go on.
const QUICK: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

static FREE_SEATS: LazyLock<Mutex<usize>> =
    LazyLock::new(|| Mutex::new(thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4))));
static SEAT_FREED: Condvar = Condvar::new();

pub type Outcome<T> = Result<T, Fault>;

/// Why something was not compiled.
#[derive(Clone, Debug)]
pub enum Fault {
    /// It has a meaning that cannot be enforced. A lenient schema goes on without it.
    Unenforceable(String),
    /// It is malformed.
    Invalid(String),
    /// The whole compilation has used up its time or its room.
    Exhausted(String),
}

impl Fault {
    pub fn into_reason(self) -> String {
        match self {
            Self::Unenforceable(reason) | Self::Invalid(reason) | Self::Exhausted(reason) => reason,
        }
    }
}

/// Sets apart what cannot be enforced, with the reason, from the faults that end a compilation.
pub fn attempt<T>(outcome: Outcome<T>) -> Outcome<Result<T, String>> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(Fault::Unenforceable(reason)) => Ok(Err(reason)),
        Err(fault @ (Fault::Invalid(_) | Fault::Exhausted(_))) => Err(fault),
    }
}

/// The clock of one compilation. Every loop whose length an input decides reads it.
pub struct Meter {
    /// Moved on by any wait for a seat.
    started: Cell<Instant>,
    has_seat: Cell<bool>,
}

impl Meter {
    pub fn start() -> Self {
        Self { started: Cell::new(Instant::now()), has_seat: Cell::new(false) }
    }

    /// How long work that cannot read the clock may run before it is interrupted for a check.
    pub fn time_to_next_check(&self) -> Duration {
        if self.has_seat.get() { TIME } else { QUICK }.saturating_sub(self.started.get().elapsed())
    }

    pub fn check(&self) -> Outcome<()> {
        let elapsed = self.started.get().elapsed();
        if elapsed > TIME {
            return Err(Fault::Exhausted(out_of_time()));
        }
        if elapsed > QUICK && !self.has_seat.get() {
            let arrived = Instant::now();
            let free = FREE_SEATS.lock().unwrap_or_else(PoisonError::into_inner);
            let waited = SEAT_FREED.wait_timeout_while(free, LONGEST_WAIT, |free| *free == 0);
            let (mut free, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let busy = || Fault::Exhausted("too many large grammars are being compiled; try again".into());
            *free = free.checked_sub(1).ok_or_else(busy)?;
            self.has_seat.set(true);
            self.started.set(self.started.get() + arrived.elapsed());
        }
        Ok(())
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.has_seat.get() {
            *FREE_SEATS.lock().unwrap_or_else(PoisonError::into_inner) += 1;
            SEAT_FREED.notify_one();
        }
    }
}
