//! Keeps responses in memory, for `previous_response_id` and `item_reference`.
//!
//! A turn points to the one before it and shares the items that it refers to, so a conversation is held once. Whatever
//! is shared counts against the limit until its last holder is dropped, and stays usable until then: a conversation that
//! goes on outlives its first responses.

use std::collections::{BTreeMap, HashMap};
use std::iter::successors;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

const MAX_BYTES: usize = 256 << 20;
/// What an item, a turn or a response takes besides its text: its allocations and its entries in the indexes.
const OVERHEAD_BYTES: usize = 256;

pub struct Store {
    max_bytes: usize,
    held_bytes: Arc<AtomicUsize>,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    responses: HashMap<String, Entry>,
    /// The ids of the responses, by the time of their last use.
    uses: BTreeMap<u64, String>,
    clock: u64,
    items: HashMap<String, Weak<Item>>,
    /// How many items were alive when the dead ones were last removed.
    swept_items: usize,
}

struct Entry {
    response: Arc<str>,
    turn: Arc<Turn>,
    last_use: u64,
    _charge: Charge,
}

/// A message, a call or the like.
pub struct Item {
    pub id: String,
    pub json: String,
    /// Only an id that the server chose can be referred to, so no client can put its item in the place of another's.
    has_own_id: bool,
    charge: Charge,
}

/// What one response adds to a conversation.
pub struct Turn {
    previous: Option<Arc<Turn>>,
    /// Its input, and then its output.
    items: Vec<Arc<Item>>,
    inputs: usize,
    /// Of the whole conversation up to its end.
    pub history_bytes: usize,
    _charge: Charge,
}

/// Bytes that count against the limit until this is dropped.
struct Charge {
    bytes: usize,
    held_bytes: Arc<AtomicUsize>,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.held_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Item {
    pub fn bytes(&self) -> usize {
        self.charge.bytes
    }
}

impl Turn {
    /// The conversation up to its end, oldest first.
    pub fn history(&self) -> Vec<&Arc<Item>> {
        let turns: Vec<_> = successors(Some(self), |turn| turn.previous.as_deref()).collect();
        turns.into_iter().rev().flat_map(|turn| &turn.items).collect()
    }

    /// Likewise, without its own output.
    pub fn input(&self) -> Vec<&Arc<Item>> {
        let mut items = self.history();
        items.truncate(items.len() - self.output().len());
        items
    }

    fn output(&self) -> &[Arc<Item>] {
        &self.items[self.inputs..]
    }
}

impl Drop for Turn {
    /// A long chain would overflow the stack if each turn dropped the one before it.
    fn drop(&mut self) {
        while let Some(mut previous) = self.previous.take().and_then(Arc::into_inner) {
            self.previous = previous.previous.take();
        }
    }
}

impl Default for Store {
    fn default() -> Self {
        Self { max_bytes: MAX_BYTES, held_bytes: Arc::default(), index: Mutex::default() }
    }
}

impl Store {
    /// An item that counts against the limit from now on.
    pub fn new_item(&self, id: String, has_own_id: bool, mut json: String) -> Arc<Item> {
        json.shrink_to_fit();
        let charge = self.charge(2 * id.len() + json.len());
        Arc::new(Item { id, json, has_own_id, charge })
    }

    /// Keeps `response`, which followed `previous` and `input` with `output`.
    pub fn keep(
        &self,
        id: &str,
        response: &str,
        previous: Option<Arc<Turn>>,
        input: Vec<Arc<Item>>,
        output: Vec<Arc<Item>>,
    ) {
        let inputs = input.len();
        let items = [input, output].concat();
        let own_bytes = items.iter().map(|item| item.bytes()).sum::<usize>() + OVERHEAD_BYTES;
        let history_bytes = previous.as_ref().map_or(0, |turn| turn.history_bytes) + own_bytes;
        let _charge = self.charge(size_of_val(&items[..]));
        let turn = Arc::new(Turn { previous, items, inputs, history_bytes, _charge });
        let entry = Entry { _charge: self.charge(response.len()), response: response.into(), turn, last_use: 0 };
        self.index().insert(id, entry);
        self.make_room();
    }

    /// Forgets the responses that were used longest ago, until the store is within its limit. It fails if requests
    /// that are being answered hold too much.
    pub fn make_room(&self) -> bool {
        let mut index = self.index();
        while self.held_bytes.load(Relaxed) > self.max_bytes {
            let Some((_, id)) = index.uses.pop_first() else { return false };
            index.responses.remove(&id);
        }
        true
    }

    /// A response's JSON, and its turn.
    pub fn response(&self, id: &str) -> Option<(Arc<str>, Arc<Turn>)> {
        let mut index = self.index();
        index.touch(id).map(|entry| (entry.response.clone(), entry.turn.clone()))
    }

    pub fn item(&self, id: &str) -> Option<Arc<Item>> {
        self.index().items.get(id)?.upgrade()
    }

    /// Says whether there was such a response. Those that went on from it keep their history.
    pub fn delete(&self, id: &str) -> bool {
        let mut index = self.index();
        let Some(entry) = index.responses.remove(id) else { return false };
        index.uses.remove(&entry.last_use);
        for item in entry.turn.output() {
            index.items.remove(&item.id);
        }
        true
    }

    fn charge(&self, bytes: usize) -> Charge {
        let bytes = bytes + OVERHEAD_BYTES;
        self.held_bytes.fetch_add(bytes, Relaxed);
        Charge { bytes, held_bytes: self.held_bytes.clone() }
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Index {
    fn insert(&mut self, id: &str, entry: Entry) {
        for item in entry.turn.items.iter().filter(|item| item.has_own_id) {
            self.items.insert(item.id.clone(), Arc::downgrade(item));
        }
        if self.items.len() > 2 * self.swept_items {
            self.items.retain(|_, item| item.strong_count() > 0);
            self.swept_items = self.items.len();
        }
        self.responses.insert(id.into(), entry);
        self.touch(id);
    }

    fn touch(&mut self, id: &str) -> Option<&Entry> {
        let entry = self.responses.get_mut(id)?;
        self.uses.remove(&entry.last_use);
        self.clock += 1;
        entry.last_use = self.clock;
        self.uses.insert(self.clock, id.into());
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(max_bytes: usize) -> Store {
        Store { max_bytes, ..Store::default() }
    }

    /// Keeps a response whose one item of output has its id and a thousand bytes.
    fn keep(store: &Store, id: usize, previous: Option<usize>, references: impl Iterator<Item = usize>) {
        let previous = previous.map(|id| store.response(&id.to_string()).unwrap().1);
        let input = references.map(|id| store.item(&id.to_string()).unwrap()).collect();
        let output = vec![store.new_item(id.to_string(), true, "x".repeat(1000))];
        store.keep(&id.to_string(), &"x".repeat(1000), previous, input, output);
        assert!(store.held_bytes.load(Relaxed) <= store.max_bytes);
    }

    #[test]
    fn what_was_used_longest_ago_is_forgotten() {
        let store = store(30_000);
        for id in 0..1000 {
            keep(&store, id, None, 0..0);
            assert!(store.response("0").is_some());
        }
        assert!(store.response("999").is_some() && store.item("999").is_some());
        assert!(store.response("900").is_none() && store.item("900").is_none());
        assert!(store.index().items.len() < 30);
    }

    #[test]
    fn a_chain_is_held_once_and_outlives_its_first_responses() {
        const TURNS: usize = 30_000;
        let store = store(TURNS * 2000);
        for id in 0..TURNS {
            keep(&store, id, id.checked_sub(1), 0..0);
        }
        assert!(store.response("0").is_none());
        let (_, last) = store.response(&(TURNS - 1).to_string()).unwrap();
        assert!(last.history().iter().map(|item| item.id.parse::<usize>().unwrap()).eq(0..TURNS));
        (0..TURNS).for_each(|id| _ = store.delete(&id.to_string()));
        drop(last);
        assert_eq!(store.held_bytes.load(Relaxed), 0);
    }

    #[test]
    fn an_item_lasts_while_a_later_response_refers_to_it() {
        let store = store(150_000);
        for id in 0..100 {
            keep(&store, id, None, 0..id);
        }
        assert!(store.response("0").is_none() && store.item("0").is_some());
    }

    #[test]
    fn the_input_of_unanswered_requests_counts() {
        let store = store(2000);
        let input = store.new_item("a".into(), true, "x".repeat(2000));
        assert!(!store.make_room());
        drop(input);
        assert!(store.make_room());
    }
}
