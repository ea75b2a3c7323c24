//! What sequences hold on the device, and what they leave there for later ones: KV blocks and recurrent states.
//!
//! A device works in order. So what a queued step writes can be promised to any later step, and what it reads can be
//! given to any later step to overwrite. Within one step neither holds, which is why things are only published or let
//! go before a step's sequences are laid out.
//!
//! A state is saved without a copy: its slot is kept, and the sequence's next step reads it and writes to a new one.

mod blocks;
mod idle;
mod states;

use ternion_plan::{BLOCK_TOKENS, NO_SLOT};

use self::blocks::{Blocks, Parent, Salt};
use self::states::States;

/// One sequence's part of the cache.
#[derive(Default)]
pub struct Holding {
    pub blocks: Vec<u32>,
    /// How many of those are in the tree.
    published: usize,
    /// The slot that it writes its state to.
    slot: Option<u32>,
    /// The block whose saved state it goes on from.
    source: Option<u32>,
    /// The block after which it last saved its state.
    last_saved: Option<u32>,
}

/// What the cache has of some tokens.
pub struct Match {
    /// Those that a sequence can go on from.
    blocks: Vec<u32>,
    /// The tokens that an earlier sequence also had. A recurrent state may be missing for the last of them.
    pub common: usize,
}

impl Match {
    pub fn tokens(&self) -> usize {
        self.blocks.len() * BLOCK_TOKENS
    }
}

pub struct Cache {
    blocks: Blocks,
    states: Option<States>,
    keeps_prefixes: bool,
}

impl Cache {
    /// Only a recurrent model has `slots`: two for each sequence if prefixes are kept, and otherwise one.
    pub fn new(blocks: usize, slots: Option<usize>, keeps_prefixes: bool) -> Self {
        Self { blocks: Blocks::new(blocks), states: slots.map(States::new), keeps_prefixes }
    }

    pub fn held_blocks(&self) -> usize {
        self.blocks.held()
    }

    pub fn find(&self, salt: &Salt, tokens: &[u32]) -> Match {
        let mut blocks = self.blocks.find(salt, tokens);
        let common = blocks.len() * BLOCK_TOKENS;
        if let Some(states) = &self.states {
            let last = blocks.iter().rposition(|&block| states.slot_after(block).is_some());
            blocks.truncate(last.map_or(0, |last| last + 1));
        }
        Match { blocks, common }
    }

    /// Holds room for `tokens`, starting with what was `found`, unless that leaves fewer than `spare` blocks.
    pub fn admit(&mut self, found: Match, tokens: usize, spare: usize) -> Option<Holding> {
        let shared = found.blocks.iter().filter(|&&block| self.blocks.holders(block) > 0).count();
        if self.blocks.available() < tokens.div_ceil(BLOCK_TOKENS) - shared + spare {
            return None;
        }
        found.blocks.iter().for_each(|&block| self.blocks.hold(block));
        let mut holding = Holding { published: found.blocks.len(), blocks: found.blocks, ..Holding::default() };
        if let (Some(states), Some(&last)) = (&mut self.states, holding.blocks.last()) {
            states.start_reading(last);
            holding.source = Some(last);
        }
        self.grow(&mut holding, tokens).then_some(holding)
    }

    /// Holds room for `tokens`, or says that the pool has run out.
    pub fn grow(&mut self, holding: &mut Holding, tokens: usize) -> bool {
        while holding.blocks.len() * BLOCK_TOKENS < tokens {
            if self.blocks.available() == 0 {
                return false;
            }
            let block = self.blocks.take();
            self.states.iter_mut().for_each(|states| states.forget(block));
            holding.blocks.push(block);
        }
        true
    }

    /// The slots that the sequence's next step reads and writes.
    pub fn slots(&mut self, holding: &mut Holding) -> [u32; 2] {
        match (&mut self.states, holding.slot) {
            (None, _) => [NO_SLOT, 0],
            (Some(_), Some(slot)) => [slot, slot],
            (Some(states), None) => {
                let source = holding.source.and_then(|block| states.slot_after(block));
                [source.unwrap_or(NO_SLOT), *holding.slot.insert(states.take())]
            }
        }
    }

    /// Publishes what the queued steps make of `computed`, which is all that they hold of the sequence. If that ends
    /// a block, its state is saved: for good if `lasting`, and otherwise until the sequence's next.
    pub fn publish(&mut self, holding: &mut Holding, salt: &Salt, computed: &[u32], lasting: bool) {
        if !self.keeps_prefixes {
            return;
        }
        let (full, partial) = computed.as_chunks();
        for (index, &tokens) in full.iter().enumerate().skip(holding.published) {
            let parent = Parent::after(&holding.blocks[..index], salt);
            holding.blocks[index] = self.blocks.publish(holding.blocks[index], parent, tokens);
        }
        holding.published = full.len();

        let (Some(states), Some(slot)) = (&mut self.states, holding.slot) else { return };
        holding.source.take().into_iter().for_each(|block| states.stop_reading(block));
        let Some(&block) = holding.blocks[..full.len()].last().filter(|_| partial.is_empty()) else { return };
        if states.slot_after(block).is_some() {
            states.start_reading(block);
            states.release(slot);
        } else {
            states.save(block, slot, lasting);
        }
        (holding.slot, holding.source) = (None, Some(block));
        holding.last_saved.replace(block).into_iter().for_each(|earlier| states.supersede(earlier));
    }

    /// Lets go of everything. What was published stays until its room is needed.
    pub fn release(&mut self, holding: Holding) {
        if let Some(states) = &mut self.states {
            holding.source.into_iter().for_each(|block| states.stop_reading(block));
            holding.slot.into_iter().for_each(|slot| states.release(slot));
        }
        holding.blocks.into_iter().rev().for_each(|block| self.blocks.release(block));
    }

    /// Panics unless `holdings` account for every block and slot that is in use.
    #[cfg(test)]
    pub fn audit(&self, holdings: &[&Holding], slots: usize) {
        let mut holders = std::collections::HashMap::new();
        holdings.iter().flat_map(|holding| &holding.blocks).for_each(|&it| *holders.entry(it).or_insert(0) += 1);
        assert_eq!(holders.len(), self.blocks.held());
        assert!(holders.iter().all(|(&block, &count)| self.blocks.holders(block) == count));
        let mut unpublished = holdings.iter().flat_map(|holding| &holding.blocks[holding.published..]);
        assert!(unpublished.all(|block| holders[block] == 1));
        if let Some((mut all, readers)) = self.states.as_ref().map(States::census) {
            all.extend(holdings.iter().filter_map(|holding| holding.slot));
            all.sort_unstable();
            assert!(all.into_iter().eq(0..slots as u32));
            assert_eq!(readers, holdings.iter().filter(|holding| holding.source.is_some()).count());
        }
    }
}
