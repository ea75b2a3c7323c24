//! Events, on which host threads sleep until the device changes a signal.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

/// The slots in the runtime's page of event mailboxes.
const SLOTS: u32 = 4096;

struct Event {
    is_set: bool,
    auto_reset: bool,
    /// So that every thread that was waiting wakes, also after the first of them has reset the event.
    times_set: u64,
}

static EVENTS: Mutex<BTreeMap<u32, Event>> = Mutex::new(BTreeMap::new());
static CHANGED: Condvar = Condvar::new();

pub fn create(auto_reset: bool) -> Option<u32> {
    let mut events = EVENTS.lock().unwrap();
    let id = (1..SLOTS).find(|id| !events.contains_key(id))?;
    events.insert(id, Event { is_set: false, auto_reset, times_set: 0 });
    Some(id)
}

pub fn destroy(id: u32) {
    EVENTS.lock().unwrap().remove(&id);
    CHANGED.notify_all();
}

pub fn set(id: u32, is_set: bool) {
    if let Some(event) = EVENTS.lock().unwrap().get_mut(&id) {
        event.is_set = is_set;
        event.times_set += u64::from(is_set);
    }
    CHANGED.notify_all();
}

/// Whether one of the events, or all, were set in time.
pub fn wait(ids: &[u32], for_all: bool, milliseconds: u32) -> bool {
    // A thread can miss an event that another consumed just before it came. The runtime looks at its signals again
    // after any timeout, so an early one makes up for that.
    let timeout = Duration::from_millis(milliseconds.min(10).into());
    let events = EVENTS.lock().unwrap();
    let awaited: Vec<_> = ids.iter().map(|id| (id, events.get(id).map(|event| event.times_set))).collect();
    let pending = |events: &mut BTreeMap<u32, Event>| {
        let has_come =
            |&(id, before)| events.get(id).is_none_or(|event| event.is_set || Some(event.times_set) != before);
        !if for_all { awaited.iter().all(has_come) } else { awaited.iter().any(has_come) }
    };
    let (mut events, result) = CHANGED.wait_timeout_while(events, timeout, pending).unwrap();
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
        let automatic = create(true).unwrap();
        let manual = create(false).unwrap();
        set(automatic, true);
        assert!(!wait(&[automatic, manual], true, 0));
        set(manual, true);
        assert!(wait(&[automatic, manual], true, 0));
        assert!(!wait(&[automatic], false, 0));
        assert!(wait(&[automatic, manual], false, 0));
    }
}
