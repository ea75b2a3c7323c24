//! The slots for recurrent states. A saved state is the one after the last token of a block in the tree.

use std::collections::HashMap;

use super::idle::Idle;

struct Saved {
    slot: u32,
    readers: usize,
    /// Otherwise it only marks one sequence's progress, and goes when that sequence saves a later one.
    lasting: bool,
}

pub struct States {
    free: Vec<u32>,
    /// Kept for the states after guesses, so that a guess never evicts a saved state.
    spare: Vec<u32>,
    /// By block.
    saved: HashMap<u32, Saved>,
    /// The blocks whose states nobody is about to read.
    idle: Idle,
}

impl States {
    /// Of the `slots`, so many are `spare`.
    pub fn new(slots: usize, spare: usize) -> Self {
        let [spare, free] = [0..spare as u32, spare as u32..slots as u32].map(|range| range.rev().collect());
        Self { free, spare, saved: HashMap::new(), idle: Idle::default() }
    }

    pub fn take_spare(&mut self) -> u32 {
        self.spare.pop().expect("a step has no more guesses than there are spare slots")
    }

    /// Takes back a spare slot, or any other in its place.
    pub fn return_spare(&mut self, slot: u32) {
        self.spare.push(slot);
    }

    pub fn slot_after(&self, block: u32) -> Option<u32> {
        self.saved.get(&block).map(|saved| saved.slot)
    }

    /// A slot to write to. There are two for each sequence, so one is always free or idle. Beyond `most_idle`
    /// saved states, the oldest gives way sooner than another slot is touched.
    pub fn take(&mut self, most_idle: usize) -> u32 {
        if self.free.is_empty() || self.idle.len() > most_idle {
            let block = self.idle.pop_oldest().expect("there are slots for every running sequence");
            self.forget(block);
        }
        self.free.pop().expect("an evicted state leaves its slot")
    }

    pub fn release(&mut self, slot: u32) {
        self.free.push(slot);
    }

    /// Keeps `slot` as the state after `block`, which has none. Its sequence becomes a reader.
    pub fn save(&mut self, block: u32, slot: u32, lasting: bool) {
        self.saved.insert(block, Saved { slot, readers: 1, lasting });
    }

    /// Counts as a use of the state after `block`, and keeps it until [`Self::stop_reading`].
    pub fn start_reading(&mut self, block: u32) {
        let saved = self.saved.get_mut(&block).expect("the state was found");
        (saved.readers, saved.lasting) = (saved.readers + 1, true);
        self.idle.remove(block);
    }

    pub fn stop_reading(&mut self, block: u32) {
        let saved = self.saved.get_mut(&block).expect("a state that is read stays");
        saved.readers -= 1;
        if saved.readers == 0 {
            self.idle.insert(block);
        }
    }

    /// Forgets the state after `block` if it only marked a sequence's progress.
    pub fn supersede(&mut self, block: u32) {
        if self.saved.get(&block).is_some_and(|saved| !saved.lasting && saved.readers == 0) {
            self.forget(block);
        }
    }

    pub fn forget(&mut self, block: u32) {
        self.idle.remove(block);
        self.free.extend(self.saved.remove(&block).map(|saved| saved.slot));
    }

    /// Every slot that no sequence writes to, and how many readers they have.
    #[cfg(test)]
    pub fn census(&self) -> (Vec<u32>, usize) {
        let slots = self.saved.values().map(|saved| saved.slot).chain(self.free.iter().chain(&self.spare).copied());
        (slots.collect(), self.saved.values().map(|saved| saved.readers).sum())
    }
}
