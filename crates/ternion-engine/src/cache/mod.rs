//! What sequences hold on the device, and what they leave there for later ones: KV blocks and recurrent states.
//!
//! A device works in order. So what a queued step writes can be promised to any later step, and what it reads can be
//! given to any later step to overwrite. Within one step neither holds, which is why things are only published or let
//! go before a step's sequences are laid out.
//!
//! The blocks of full attention form the prefix tree. Window blocks and saved states hang from its blocks, and may be
//! evicted before them, so a hit is the longest prefix that all three can serve.
//!
//! A state is saved without a copy: its slot is kept, and the sequence's next step reads it and writes to a new one.
//! A guess is taken back likewise: each writes a slot of its own, which becomes the sequence's if the guess was right.

mod blocks;
mod idle;
mod states;
mod windows;

use std::collections::{HashMap, HashSet};

use ternion_plan::{BLOCK_TOKENS, CachePool, NO_SLOT};

pub use self::blocks::Salt;
use self::blocks::{Blocks, Parent};
use self::states::States;
use self::windows::Windows;
use crate::scheduler::Resources;

/// A service would like a saved recurrent state for every so many blocks of its pool.
pub const BLOCKS_PER_STATE: usize = 8;

/// One sequence's part of the cache.
#[derive(Default)]
pub struct Holding {
    pub blocks: Vec<u32>,
    /// How many of those are in the tree.
    published: usize,
    /// Its table in the pool of windows. The entries before `passed` are no longer its own.
    window_blocks: Vec<u32>,
    passed: usize,
    /// The slot that it writes its state to.
    slot: Option<u32>,
    /// The slot with its state before the step that was begun, while that step may be taken back.
    earlier_slot: Option<u32>,
    /// The slots with its states after each guess of the step that has yet to be confirmed.
    guess_slots: Vec<u32>,
    /// The block whose saved state it goes on from.
    source: Option<u32>,
    /// The block after which it last saved its state.
    last_saved: Option<u32>,
}

impl Holding {
    /// Its block table in each pool.
    pub fn tables(&self) -> [&[u32]; 2] {
        [&self.blocks, &self.window_blocks]
    }

    /// The slot for its state after so many unconfirmed guesses and one more, if the model is recurrent.
    pub fn slot_after_guess(&self, depth: usize) -> Option<u32> {
        self.guess_slots.get(depth).copied()
    }

    /// The blocks that it holds in each.
    fn held(&self) -> [&[u32]; 2] {
        [&self.blocks, &self.window_blocks[self.passed..]]
    }
}

/// What the cache has of some tokens.
pub struct Match {
    /// Those that a sequence can go on from.
    blocks: Vec<u32>,
    /// Those of the window at their end.
    window_blocks: Vec<u32>,
    /// The tokens that an earlier sequence also had. A window or a recurrent state may be missing for the last of them.
    pub common: usize,
}

impl Match {
    pub fn tokens(&self) -> usize {
        self.blocks.len() * BLOCK_TOKENS
    }
}

pub struct Cache {
    blocks: Blocks,
    windows: Option<Windows>,
    states: Option<States>,
    keeps_prefixes: bool,
}

impl Cache {
    /// A recurrent model has two slots for each sequence if it serves, and otherwise one, besides those for guesses.
    pub fn new(resources: &Resources) -> Self {
        let &Resources { step, blocks: [full, sliding], window, prefix_blocks, recurrent, serves, .. } = resources;
        Self {
            blocks: Blocks::new(full, prefix_blocks),
            windows: window.map(|window| Windows::new(window, sliding, prefix_blocks)),
            states: recurrent.then(|| States::new(step.slots, resources.draft_slots)),
            keeps_prefixes: serves,
        }
    }

    /// The part of the fuller pool that sequences hold, from 0 to 1.
    pub fn usage(&self) -> f64 {
        let of_windows = self.windows.as_ref().map_or(0.0, |it| it.held() as f64 / it.capacity as f64);
        of_windows.max(self.blocks.held() as f64 / (self.blocks.held() + self.blocks.available()) as f64)
    }

    pub fn find(&self, salt: &Salt, tokens: &[u32]) -> Match {
        let mut blocks = self.blocks.find(salt, tokens);
        let common = blocks.len() * BLOCK_TOKENS;
        // The window's blocks are there from index `unbroken` on.
        let mut unbroken = 0;
        let mut longest = 0;
        for (length, &block) in (1..).zip(&blocks) {
            if self.windows.as_ref().is_some_and(|windows| windows.attached_to(block).is_none()) {
                unbroken = length;
            }
            let has_window = self.windows.as_ref().is_none_or(|it| unbroken <= it.first_seen(length * BLOCK_TOKENS));
            if has_window && self.states.as_ref().is_none_or(|states| states.slot_after(block).is_some()) {
                longest = length;
            }
        }
        blocks.truncate(longest);
        let window_blocks = self.windows.iter().flat_map(|windows| {
            blocks[windows.first_seen(longest * BLOCK_TOKENS)..].iter().filter_map(|&node| windows.attached_to(node))
        });
        Match { window_blocks: window_blocks.collect(), blocks, common }
    }

    /// How many blocks each pool lacks for [`Self::admit`].
    pub fn shortfall(&self, found: &Match, tokens: usize, spare: usize) -> [usize; 2] {
        let lacking = |pool, found_blocks: &[u32], tokens: usize, available| {
            let idle = found_blocks.iter().filter(|&&block| self.holders(pool, block) == 0).count();
            (idle + tokens.div_ceil(BLOCK_TOKENS) - found.blocks.len() + spare).saturating_sub(available)
        };
        let of_windows = self.windows.as_ref().map_or(0, |windows| {
            lacking(1, &found.window_blocks, self.window_reserve(found.tokens(), tokens), windows.available())
        });
        [lacking(0, &found.blocks, tokens, self.blocks.available()), of_windows]
    }

    /// Counts how far each holding that it is given would lessen that shortfall, if released after those before it.
    pub fn yields(&self, found: &Match) -> impl FnMut(&Holding) -> [usize; 2] {
        let wanted =
            [&found.blocks, &found.window_blocks].map(|blocks| HashSet::<u32>::from_iter(blocks.iter().copied()));
        let mut holders = HashMap::new();
        move |holding| {
            [0, 1].map(|pool| {
                let is_freed = |&&block: &&u32| {
                    let left = holders.entry((pool, block)).or_insert_with(|| self.holders(pool, block));
                    *left -= 1;
                    *left == 0 && !wanted[pool].contains(&block)
                };
                holding.held()[pool].iter().filter(is_freed).count()
            })
        }
    }

    /// Holds room for `tokens`, starting with what was `found`, unless that leaves fewer than `spare` blocks.
    pub fn admit(&mut self, found: Match, tokens: usize, spare: usize) -> Option<Holding> {
        if self.shortfall(&found, tokens, spare) != [0; 2] {
            return None;
        }
        let fed = found.tokens();
        found.blocks.iter().for_each(|&block| self.blocks.hold(block));
        let mut holding = Holding { published: found.blocks.len(), blocks: found.blocks, ..Holding::default() };
        if let Some(windows) = &mut self.windows {
            found.window_blocks.iter().for_each(|&block| windows.hold(block));
            holding.passed = windows.first_seen(fed);
            holding.window_blocks = [vec![0; holding.passed], found.window_blocks].concat();
        }
        if let (Some(states), Some(&last)) = (&mut self.states, holding.blocks.last()) {
            states.start_reading(last);
            holding.source = Some(last);
        }
        self.reserve(&mut holding, fed, tokens).then_some(holding)
    }

    /// Holds room for `tokens`, of which `fed` are in the cache, or says that a pool has run out. A window gets only
    /// enough to be sure of its next token, and more [as it is granted them](Self::extend_window).
    pub fn reserve(&mut self, holding: &mut Holding, fed: usize, tokens: usize) -> bool {
        while holding.blocks.len() * BLOCK_TOKENS < tokens {
            if self.blocks.available() == 0 {
                return false;
            }
            let block = self.blocks.take();
            self.states.iter_mut().for_each(|states| states.forget(block));
            self.windows.iter_mut().for_each(|windows| windows.forget(block));
            holding.blocks.push(block);
        }
        let tokens = self.window_reserve(fed, tokens);
        self.extend_window(holding, tokens) == tokens
    }

    /// Holds as much room for `tokens` as the pool of windows has, and says for how many that is.
    pub fn extend_window(&mut self, holding: &mut Holding, tokens: usize) -> usize {
        let Some(windows) = &mut self.windows else { return tokens };
        while holding.window_blocks.len() * BLOCK_TOKENS < tokens && windows.available() > 0 {
            holding.window_blocks.push(windows.take());
        }
        tokens.min(holding.window_blocks.len() * BLOCK_TOKENS)
    }

    /// A prompt's first window is held from its start, so that the prompt is not admitted only to be preempted.
    fn window_reserve(&self, fed: usize, tokens: usize) -> usize {
        self.windows.as_ref().map_or(tokens, |windows| tokens.min(windows.window.max(fed + 1)))
    }

    fn holders(&self, pool: usize, block: u32) -> usize {
        match self.windows.as_ref().filter(|_| pool == CachePool::Window as usize) {
            Some(windows) => windows.holders(block),
            None => self.blocks.holders(block),
        }
    }

    /// The slots that the sequence's next step reads and writes. A step that `is_tentative` leaves the state that it reads
    /// intact, until [`Self::keep_step`] or [`Self::undo_step`].
    pub fn slots(&mut self, holding: &mut Holding, is_tentative: bool) -> [u32; 2] {
        let source = self.state_of(holding);
        let Some(states) = &mut self.states else { return [NO_SLOT, 0] };
        if let Some(slot) = holding.slot.filter(|_| !is_tentative) {
            return [slot, slot];
        }
        let destination = states.take(self.blocks.worth_using() / BLOCKS_PER_STATE);
        holding.earlier_slot = holding.slot.replace(destination);
        [source, destination]
    }

    /// The slot with the sequence's state, or [`NO_SLOT`] if it has none yet.
    pub fn state_of(&self, holding: &Holding) -> u32 {
        holding.slot.or_else(|| self.states.as_ref()?.slot_after(holding.source?)).unwrap_or(NO_SLOT)
    }

    /// Whether another sequence holds the block of `position` too.
    pub fn is_shared(&self, holding: &Holding, position: usize) -> bool {
        self.blocks.holders(holding.blocks[position / BLOCK_TOKENS]) > 1
    }

    /// Holds a slot for the state after one more guess.
    pub fn reserve_guess(&mut self, holding: &mut Holding) {
        holding.guess_slots.extend(self.states.as_mut().map(States::take_spare));
    }

    /// Makes the state after the first unconfirmed guess the sequence's own.
    pub fn keep_guess(&mut self, holding: &mut Holding) {
        let Some(states) = &mut self.states else { return };
        let earlier = holding.slot.replace(holding.guess_slots.remove(0));
        let spare = earlier.unwrap_or_else(|| states.take(self.blocks.worth_using() / BLOCKS_PER_STATE));
        states.return_spare(spare);
    }

    /// Lets go of the states after the guesses that were not confirmed.
    pub fn drop_guesses(&mut self, holding: &mut Holding) {
        if let Some(states) = &mut self.states {
            holding.guess_slots.drain(..).for_each(|slot| states.return_spare(slot));
        }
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
            if let Some(windows) = self.windows.as_mut().filter(|_| index >= holding.passed) {
                holding.window_blocks[index] = windows.attach(holding.window_blocks[index], holding.blocks[index]);
            }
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

    /// Lets go of the window blocks that no token of the block of `position`, or a later one, attends to. So another
    /// request can go on from the last full block. Those that one would need at any of `branches` are lasting.
    pub fn slide(&mut self, holding: &mut Holding, position: usize, branches: &[usize]) {
        let Some(windows) = &mut self.windows else { return };
        while holding.passed < windows.first_seen(position / BLOCK_TOKENS * BLOCK_TOKENS) {
            let is_needed =
                |&branch: &usize| (windows.first_seen(branch)..branch / BLOCK_TOKENS).contains(&holding.passed);
            windows.release(holding.window_blocks[holding.passed], branches.iter().any(is_needed));
            holding.passed += 1;
        }
    }

    /// Lets go of everything. What was published stays until its room is needed.
    pub fn release(&mut self, mut holding: Holding) {
        self.drop_guesses(&mut holding);
        if let Some(states) = &mut self.states {
            holding.earlier_slot.into_iter().for_each(|slot| states.release(slot));
            holding.source.into_iter().for_each(|block| states.stop_reading(block));
            holding.slot.into_iter().for_each(|slot| states.release(slot));
        }
        if let Some(windows) = &mut self.windows {
            holding.held()[1].iter().rev().for_each(|&block| windows.release(block, true));
        }
        holding.blocks.into_iter().rev().for_each(|block| self.blocks.release(block));
    }

    /// Panics unless `holdings` account for every block and slot that is in use.
    #[cfg(test)]
    pub fn audit(&self, holdings: &[&Holding], slots: usize) {
        let held = [self.blocks.held(), self.windows.as_ref().map_or(0, Windows::held)];
        for (pool, held) in held.into_iter().enumerate() {
            let mut holders = HashMap::new();
            holdings
                .iter()
                .flat_map(|holding| holding.held()[pool])
                .for_each(|&it| *holders.entry(it).or_insert(0) += 1);
            assert_eq!(holders.len(), held);
            assert!(holders.iter().all(|(&block, &count)| self.holders(pool, block) == count));
            let mut unpublished =
                holdings.iter().flat_map(|it| it.tables()[pool].iter().skip(it.published.max(it.passed)));
            assert!(unpublished.all(|block| holders[block] == 1));
        }
        if let Some((mut all, readers)) = self.states.as_ref().map(States::census) {
            all.extend(holdings.iter().flat_map(|holding| [holding.slot, holding.earlier_slot]).flatten());
            all.extend(holdings.iter().flat_map(|holding| &holding.guess_slots));
            all.sort_unstable();
            assert!(all.into_iter().eq(0..slots as u32));
            assert_eq!(readers, holdings.iter().filter(|holding| holding.source.is_some()).count());
        }
    }
}
