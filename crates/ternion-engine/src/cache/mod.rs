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

use std::collections::{HashMap, HashSet};

use ternion_plan::{BLOCK_TOKENS, NO_SLOT};

use self::blocks::{Blocks, Parent, Salt};
use self::states::States;

/// A service would like a saved recurrent state for every so many blocks of its pool.
pub const BLOCKS_PER_STATE: usize = 8;

/// One sequence's part of the cache.
#[derive(Default)]
pub struct Holding {
    pub blocks: Vec<u32>,
    /// How many of those are in the tree.
    published: usize,
    /// The slot that it writes its state to.
    slot: Option<u32>,
    /// The slot with its state before the step that was begun, while that step may be taken back.
    earlier_slot: Option<u32>,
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
    pub fn new(blocks: usize, prefix_blocks: usize, slots: Option<usize>, keeps_prefixes: bool) -> Self {
        Self { blocks: Blocks::new(blocks, prefix_blocks), states: slots.map(States::new), keeps_prefixes }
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

    /// How many blocks are lacking for [`Self::admit`].
    pub fn shortfall(&self, found: &Match, tokens: usize, spare: usize) -> usize {
        let shared = found.blocks.iter().filter(|&&block| self.blocks.holders(block) > 0).count();
        (tokens.div_ceil(BLOCK_TOKENS) - shared + spare).saturating_sub(self.blocks.available())
    }

    /// Counts how far each holding that it is given would lessen that shortfall, if released after those before it.
    pub fn yields(&self, found: &Match) -> impl FnMut(&Holding) -> usize {
        let wanted: HashSet<u32> = found.blocks.iter().copied().collect();
        let mut holders = HashMap::new();
        move |holding| {
            let is_freed = |&&block: &&u32| {
                let left = holders.entry(block).or_insert_with(|| self.blocks.holders(block));
                *left -= 1;
                *left == 0 && !wanted.contains(&block)
            };
            holding.blocks.iter().filter(is_freed).count()
        }
    }

    /// Holds room for `tokens`, starting with what was `found`, unless that leaves fewer than `spare` blocks.
    pub fn admit(&mut self, found: Match, tokens: usize, spare: usize) -> Option<Holding> {
        if self.shortfall(&found, tokens, spare) > 0 {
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

    /// The slots that the sequence's next step reads and writes. A step that `is_tentative` leaves the state that it reads
    /// intact, until [`Self::keep_step`] or [`Self::undo_step`].
    pub fn slots(&mut self, holding: &mut Holding, is_tentative: bool) -> [u32; 2] {
        let Some(states) = &mut self.states else { return [NO_SLOT, 0] };
        if let Some(slot) = holding.slot.filter(|_| !is_tentative) {
            return [slot, slot];
        }
        let source = holding.slot.or_else(|| states.slot_after(holding.source?));
        let destination = states.take(self.blocks.worth_using() / BLOCKS_PER_STATE);
        holding.earlier_slot = holding.slot.replace(destination);
        [source.unwrap_or(NO_SLOT), destination]
    }

    pub fn keep_step(&mut self, holding: &mut Holding) {
        if let (Some(states), Some(slot)) = (&mut self.states, holding.earlier_slot.take()) {
            states.release(slot);
        }
    }

    /// The keys and values need no undoing, since the step will write them again.
    pub fn undo_step(&mut self, holding: &mut Holding) {
        std::mem::swap(&mut holding.slot, &mut holding.earlier_slot);
        self.keep_step(holding);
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
            holding.earlier_slot.into_iter().for_each(|slot| states.release(slot));
            holding.source.into_iter().for_each(|block| states.stop_reading(block));
            holding.slot.into_iter().for_each(|slot| states.release(slot));
        }
        holding.blocks.into_iter().rev().for_each(|block| self.blocks.release(block));
    }

    /// Panics unless `holdings` account for every block and slot that is in use.
    #[cfg(test)]
    pub fn audit(&self, holdings: &[&Holding], slots: usize) {
        let mut holders = HashMap::new();
        holdings.iter().flat_map(|holding| &holding.blocks).for_each(|&it| *holders.entry(it).or_insert(0) += 1);
        assert_eq!(holders.len(), self.blocks.held());
        assert!(holders.iter().all(|(&block, &count)| self.blocks.holders(block) == count));
        let mut unpublished = holdings.iter().flat_map(|holding| &holding.blocks[holding.published..]);
        assert!(unpublished.all(|block| holders[block] == 1));
        if let Some((mut all, readers)) = self.states.as_ref().map(States::census) {
            all.extend(holdings.iter().flat_map(|holding| [holding.slot, holding.earlier_slot]).flatten());
            all.sort_unstable();
            assert!(all.into_iter().eq(0..slots as u32));
            assert_eq!(readers, holdings.iter().filter(|holding| holding.source.is_some()).count());
        }
    }
}
