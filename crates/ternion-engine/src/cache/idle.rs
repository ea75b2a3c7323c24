//! The order in which things that nobody uses give way.

use std::collections::{BTreeMap, HashMap};

/// A set of blocks, by how long each has been in it.
#[derive(Default)]
pub struct Idle {
    by_time: BTreeMap<u64, u32>,
    times: HashMap<u32, u64>,
    clock: u64,
}

impl Idle {
    pub fn len(&self) -> usize {
        self.times.len()
    }

    /// Makes `block` the newest.
    pub fn insert(&mut self, block: u32) {
        self.remove(block);
        self.clock += 1;
        self.times.insert(block, self.clock);
        self.by_time.insert(self.clock, block);
    }

    pub fn remove(&mut self, block: u32) {
        if let Some(time) = self.times.remove(&block) {
            self.by_time.remove(&time);
        }
    }

    pub fn pop_oldest(&mut self) -> Option<u32> {
        let (_, block) = self.by_time.pop_first()?;
        self.times.remove(&block);
        Some(block)
    }
}
