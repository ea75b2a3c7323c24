//! Events, on which host threads sleep until the device changes a signal.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

/// The slots in the runtime's page of event mailboxes.
const SLOTS: u32 = 4096;

struct Event {
    is_set: bool,
    auto_reset: bool,
}

static EVENTS: Mutex<BTreeMap<u32, Event>> = Mutex::new(BTreeMap::new());
static CHANGED: Condvar = Condvar::new();

pub fn create(auto_reset: bool) -> Option<u32> {
    let mut events = EVENTS.lock().unwrap();
    let id = (1..SLOTS).find(|id| !events.contains_key(id))?;
    events.insert(id, Event { is_set: false, auto_reset });
    Some(id)
}

pub fn destroy(id: u32) {
    EVENTS.lock().unwrap().remove(&id);
    CHANGED.notify_all();
}

pub fn set(id: u32, is_set: bool) {
    if let Some(event) = EVENTS.lock().unwrap().get_mut(&id) {
        event.is_set = is_set;
    }
    CHANGED.notify_all();
}

/// Whether one of the events, or all, were set in time.
pub fn wait(ids: &[u32], for_all: bool, milliseconds: u32) -> bool {
    // One waiter can consume an event that another is waiting for. The runtime looks at its signals again after any
    // timeout, so an early one makes up for that.
    let timeout = Duration::from_millis(milliseconds.min(50).into());
    let pending = |events: &mut BTreeMap<u32, Event>| {
        let is_set = |id| events.get(id).is_none_or(|event| event.is_set);
        !if for_all { ids.iter().all(is_set) } else { ids.iter().any(is_set) }
    };
    let (mut events, result) = CHANGED.wait_timeout_while(EVENTS.lock().unwrap(), timeout, pending).unwrap();
    if result.timed_out() {
        return false;
    }
    for id in ids {
        events.entry(*id).and_modify(|event| event.is_set &= !event.auto_reset);
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_consumes_only_events_that_reset_themselves() {
        let (automatic, manual) = (create(true).unwrap(), create(false).unwrap());
        set(automatic, true);
        assert!(!wait(&[automatic, manual], true, 0));
        set(manual, true);
        assert!(wait(&[automatic, manual], true, 0));
        assert!(!wait(&[automatic], false, 0));
        assert!(wait(&[automatic, manual], false, 0));
    }
}
