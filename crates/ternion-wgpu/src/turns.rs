//! Keeps threads from opening and closing devices at once, which Vulkan allows, but which some drivers do not survive.

use std::ops::Deref;
use std::sync::{Mutex, PoisonError};

static TURN: Mutex<()> = Mutex::new(());

/// Runs `work` while no other thread opens or closes anything.
pub fn in_turn<T>(work: impl FnOnce() -> T) -> T {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    work()
}

/// A handle that is dropped [`in_turn`].
pub struct ClosedInTurn<T>(Option<T>);

impl<T> From<T> for ClosedInTurn<T> {
    fn from(handle: T) -> Self {
        Self(Some(handle))
    }
}

impl<T> Deref for ClosedInTurn<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only dropping takes the handle")
    }
}

impl<T> Drop for ClosedInTurn<T> {
    fn drop(&mut self) {
        in_turn(|| self.0 = None);
    }
}
