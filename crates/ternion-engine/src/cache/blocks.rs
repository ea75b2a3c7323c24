//! The pool of KV blocks. Full ones form a tree of prefixes, and stay in it until their room is needed.
//!
//! Whoever holds a block holds all before it, and lets go from the last to the first. So no block has been idle for
//! longer than those after it, and evicting the oldest always takes a leaf.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use ternion_plan::BLOCK_TOKENS;

use super::idle::Idle;

/// A block's contents in full, so that a hit is never a collision of hashes.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Prefix {
    parent: Parent,
    tokens: [u32; BLOCK_TOKENS],
}

/// What comes before a block. Each salt has a root of its own, which lasts only as long as the blocks under it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Parent {
    Root(Salt),
    Block(u32),
}

/// What keeps equal tokens from sharing their blocks.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Salt {
    /// See [`crate::Request::cache_salt`].
    pub of_client: Option<Arc<str>>,
    /// See [`ternion_plan::Plan::long_from`].
    pub is_long: bool,
    /// See [`crate::Request::adapter`].
    pub adapter: usize,
}

impl Parent {
    /// That of the block after `blocks`.
    pub fn after(blocks: &[u32], salt: &Salt) -> Self {
        blocks.last().map_or_else(|| Self::Root(salt.clone()), |&block| Self::Block(block))
    }
}

#[derive(Default)]
struct Block {
    holders: usize,
    prefix: Option<Prefix>,
}

#[derive(Default)]
pub struct Blocks {
    capacity: usize,
    /// See [`crate::scheduler::Resources::prefix_blocks`].
    for_prefixes: usize,
    /// The most that have been held at once.
    peak: usize,
    /// Those that have ever been used.
    blocks: Vec<Block>,
    /// The most recently freed is last, so that memory already touched is used first.
    free: Vec<u32>,
    tree: HashMap<Prefix, u32>,
    /// Those in the tree that nobody holds.
    idle: Idle,
}

impl Blocks {
    pub fn new(capacity: usize, for_prefixes: usize) -> Self {
        Self { capacity, for_prefixes, ..Self::default() }
    }

    /// How many it uses before old prefixes give way. Twice the peak lets a request run without evicting all others.
    pub fn worth_using(&self) -> usize {
        self.for_prefixes.saturating_add(2 * self.peak)
    }

    pub fn held(&self) -> usize {
        self.blocks.len() - self.free.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    pub fn holders(&self, block: u32) -> usize {
        self.blocks[block as usize].holders
    }

    /// The blocks that hold the longest known prefix of `tokens`.
    pub fn find(&self, salt: &Salt, tokens: &[u32]) -> Vec<u32> {
        let mut blocks = Vec::new();
        for &tokens in tokens.as_chunks().0 {
            let Some(&block) = self.tree.get(&Prefix { parent: Parent::after(&blocks, salt), tokens }) else { break };
            blocks.push(block);
        }
        blocks
    }

    /// Holds a block to write to, evicting a prefix if need be. One must be available.
    pub fn take(&mut self) -> u32 {
        self.peak = self.peak.max(self.held() + 1);
        if self.free.is_empty() && self.blocks.len() < self.capacity.min(self.worth_using()) {
            self.free.push(self.blocks.len() as u32);
            self.blocks.push(Block::default());
        }
        let block = self.free.pop().or_else(|| self.idle.pop_oldest()).expect("a block is available");
        if let Some(prefix) = self.blocks[block as usize].prefix.take() {
            self.tree.remove(&prefix);
        }
        self.hold(block);
        block
    }

    pub fn hold(&mut self, block: u32) {
        self.blocks[block as usize].holders += 1;
        self.idle.remove(block);
    }

    pub fn release(&mut self, block: u32) {
        let Block { holders, prefix } = &mut self.blocks[block as usize];
        *holders -= 1;
        match (*holders, prefix) {
            (0, Some(_)) => self.idle.insert(block),
            (0, None) => self.free.push(block),
            _ => {}
        }
    }

    /// Puts a full block into the tree. If that has its contents already, the holder gets that copy in its place.
    pub fn publish(&mut self, block: u32, parent: Parent, tokens: [u32; BLOCK_TOKENS]) -> u32 {
        match self.tree.entry(Prefix { parent, tokens }) {
            Entry::Vacant(place) => {
                self.blocks[block as usize].prefix = Some(place.key().clone());
                *place.insert(block)
            }
            Entry::Occupied(known) => {
                let known = *known.get();
                self.hold(known);
                self.release(block);
                known
            }
        }
    }
}
