//! The pool of blocks for the layers that have a sliding window. A sequence holds only those that its window reaches.
//!
//! A full one is attached to the block of the prefix tree that has the same tokens, and stays so until its room is
//! needed. Those that a window has merely passed give way before those at a place that a later request may start from.

use std::collections::HashMap;

use ternion_plan::BLOCK_TOKENS;

use super::idle::Idle;

#[derive(Default)]
struct WindowBlock {
    holders: usize,
    /// The block of the tree that it is attached to. Whoever holds this one holds that one too.
    node: Option<u32>,
    is_lasting: bool,
}

#[derive(Default)]
pub struct Windows {
    /// The positions that a token sees, its own included.
    pub window: usize,
    pub capacity: usize,
    /// These two are as in [`super::blocks::Blocks`].
    for_prefixes: usize,
    peak: usize,
    /// Those that have ever been used.
    blocks: Vec<WindowBlock>,
    free: Vec<u32>,
    by_node: HashMap<u32, u32>,
    /// The attached ones that nobody holds: those that are not lasting, and then those that are.
    idle: [Idle; 2],
}

impl Windows {
    pub fn new(window: usize, capacity: usize, for_prefixes: usize) -> Self {
        Self { window, capacity, for_prefixes, ..Self::default() }
    }

    /// The index in its table of the first block that the token at `position` attends to.
    pub fn first_seen(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window) / BLOCK_TOKENS
    }

    pub fn held(&self) -> usize {
        self.blocks.len() - self.free.len() - self.idle.iter().map(Idle::len).sum::<usize>()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    pub fn holders(&self, block: u32) -> usize {
        self.blocks[block as usize].holders
    }

    pub fn attached_to(&self, node: u32) -> Option<u32> {
        self.by_node.get(&node).copied()
    }

    /// Holds a block to write to, detaching an idle one if need be. One must be available.
    pub fn take(&mut self) -> u32 {
        self.peak = self.peak.max(self.held() + 1);
        if self.free.is_empty()
            && self.blocks.len() < self.capacity.min(self.for_prefixes.saturating_add(2 * self.peak))
        {
            self.free.push(self.blocks.len() as u32);
            self.blocks.push(WindowBlock::default());
        }
        let block =
            self.free.pop().or_else(|| self.idle.iter_mut().find_map(Idle::pop_oldest)).expect("one is available");
        let earlier =
            std::mem::replace(&mut self.blocks[block as usize], WindowBlock { holders: 1, ..Default::default() });
        earlier.node.into_iter().for_each(|node| _ = self.by_node.remove(&node));
        block
    }

    pub fn hold(&mut self, block: u32) {
        self.blocks[block as usize].holders += 1;
        self.idle.iter_mut().for_each(|idle| idle.remove(block));
    }

    /// Once it `is_lasting` for any holder, it stays so.
    pub fn release(&mut self, block: u32, is_lasting: bool) {
        let it = &mut self.blocks[block as usize];
        it.holders -= 1;
        it.is_lasting |= is_lasting;
        match (it.holders, it.node) {
            (0, Some(_)) => self.idle[usize::from(it.is_lasting)].insert(block),
            (0, None) => self.free.push(block),
            _ => {}
        }
    }

    /// Attaches a full block to `node`. If that has one already, the holder gets that copy in its place.
    pub fn attach(&mut self, block: u32, node: u32) -> u32 {
        let attached = *self.by_node.entry(node).or_insert(block);
        if attached == block {
            self.blocks[block as usize].node = Some(node);
        } else {
            self.hold(attached);
            self.release(block, false);
        }
        attached
    }

    /// Frees the block of a node that has left the tree.
    pub fn forget(&mut self, node: u32) {
        let Some(block) = self.by_node.remove(&node) else { return };
        self.blocks[block as usize].node = None;
        self.idle.iter_mut().for_each(|idle| idle.remove(block));
        self.free.push(block);
    }
}
