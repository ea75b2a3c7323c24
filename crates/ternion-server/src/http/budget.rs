//! A budget of bytes for the bodies on their way in or out. A client that stalls loses its share to one that does not.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

pub struct Budget(Mutex<Ledger>);

#[derive(Default)]
struct Ledger {
    limit: usize,
    total: usize,
    /// By an id that grows with time.
    shares: BTreeMap<u64, Entry>,
    last_id: u64,
}

struct Entry {
    bytes: usize,
    since: Instant,
    /// Set while the share is held on a client's account, and so can be taken away.
    on_eviction: Option<Arc<Notify>>,
}

/// A body's part of a budget, until it is dropped.
pub struct Share {
    budget: Arc<Budget>,
    id: u64,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Ledger { limit, ..Ledger::default() })))
    }

    /// An empty share. If it is taken away, `on_eviction` is notified, and its holder must free its bytes.
    pub fn share(self: &Arc<Self>, on_eviction: Arc<Notify>) -> Share {
        let mut ledger = self.ledger();
        ledger.last_id += 1;
        let id = ledger.last_id;
        ledger.shares.insert(id, Entry { bytes: 0, since: Instant::now(), on_eviction: Some(on_eviction) });
        Share { budget: self.clone(), id }
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    fn remove(&mut self, id: u64) -> Option<Entry> {
        let entry = self.shares.remove(&id)?;
        self.total -= entry.bytes;
        Some(entry)
    }
}

impl Share {
    /// Grows to `bytes`, and evicts earlier shares that are at least `min_age` old, oldest first, until the budget
    /// holds. False if it still does not, or if this share has been evicted.
    pub fn grow_to(&self, bytes: usize, min_age: Duration) -> bool {
        let mut ledger = self.budget.ledger();
        let Some(entry) = ledger.shares.get_mut(&self.id) else { return false };
        let before = std::mem::replace(&mut entry.bytes, bytes);
        ledger.total = ledger.total + bytes - before;
        while ledger.total > ledger.limit {
            let can_go = |entry: &Entry| entry.on_eviction.is_some() && entry.since.elapsed() >= min_age;
            let Some((&oldest, _)) = ledger.shares.range(..self.id).find(|(_, entry)| can_go(entry)) else {
                return false;
            };
            if let Some(holder) = ledger.remove(oldest).and_then(|entry| entry.on_eviction) {
                holder.notify_one();
            }
        }
        true
    }

    /// Keeps it from being evicted: its client has done its part.
    pub fn settle(&self) {
        if let Some(entry) = self.budget.ledger().shares.get_mut(&self.id) {
            entry.on_eviction = None;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.ledger().remove(self.id);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_the_oldest_unsettled_share_of_enough_age_is_evicted() {
        let budget = Budget::new(100);
        let holders: [Arc<Notify>; 4] = Default::default();
        let [settled, stalled, slow, newest] = holders.clone().map(|holder| budget.share(holder));
        let third = 33;
        assert!([&settled, &stalled, &slow].iter().all(|share| share.grow_to(third, Duration::ZERO)));
        settled.settle();

        assert!(!newest.grow_to(third, Duration::MAX));
        assert!(newest.grow_to(third, Duration::ZERO));
        assert_eq!(holders.map(|holder| holder.notified().now_or_never().is_some()), [false, true, false, false]);
        assert!(!stalled.grow_to(third, Duration::ZERO));
        // A share never takes from a later one.
        assert!(!slow.grow_to(2 * third, Duration::ZERO));

        drop((settled, stalled, slow, newest));
        assert_eq!(budget.ledger().total, 0);
    }
}
