//! Decides which tokens run next. It is integer bookkeeping that ends in a [`Schedule`], and sees no device or buffer.
//!
//! Sequences are admitted when their prompts fit, in [an order](admission) that shares the seats among requests. One lets
//! others pass while an older one computes the beginning of its prompt. When blocks run out, the last in that order gives
//! up its own and waits, and later recomputes whatever the prefix cache has lost of it.

mod admission;
mod drafts;
mod grants;
mod masks;
mod schedule;
mod sequence;

use std::collections::BTreeMap;

use ternion_plan::Sizes;

use self::admission::Group;
pub use self::admission::GroupId;
pub use self::schedule::{Chunk, Guess, Input, Output, Schedule};
pub use self::sequence::Sequence;
use crate::cache::Cache;
use crate::images::{Marks, Sight};
use crate::speculation::{DraftKind, Drafting, Offer};
use crate::{Event, FinishReason, Logprobs, Model, Request, SequenceId};

/// What there is to share out.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    /// The largest step.
    pub step: Sizes,
    /// The most sequences that run together.
    pub seats: usize,
    pub drafting: Option<Drafting>,
    pub vocabulary: usize,
    /// Blocks in each pool. A model with no full attention has that pool on the host only, as the prefix cache's index.
    pub blocks: [usize; 2],
    /// The widest sliding window, if a layer has one.
    pub window: Option<usize>,
    /// See [`ternion_plan::Plan::long_from`].
    pub long_from: Option<usize>,
    /// See [`ternion_plan::Plan::adapters`].
    pub adapters: usize,
    /// See [`ternion_plan::Plan::ngram_size`].
    pub ngram_size: usize,
    /// Set if the plan takes images.
    pub sight: Option<Sight>,
    /// The blocks that old prefixes may keep however light the load. Where memory is committed only as it is touched,
    /// this is less than the pool, whose other blocks are then used only as the load needs them.
    pub prefix_blocks: usize,
    /// The most prompt tokens in a step that also decodes, so that no stream waits long behind them.
    pub beside_decode: usize,
    pub recurrent: bool,
    /// The slots that are kept for the states after guesses.
    pub draft_slots: usize,
    /// See [`crate::Workload::Service`].
    pub serves: bool,
}

impl Resources {
    pub fn draft_kind(&self) -> Option<DraftKind> {
        Some(self.drafting.as_ref()?.model.as_ref()?.kind)
    }

    /// The most tokens in one run of an image's.
    pub fn longest_image_run(&self) -> usize {
        match self.sight {
            // The other sequences may all be in decode, and a window reaches only so far ahead.
            Some(Sight { is_two_way: true, .. }) => {
                (self.step.tokens + 1 - self.seats).min(self.window.unwrap_or(usize::MAX))
            }
            Some(_) | None => usize::MAX,
        }
    }

    fn is_long(&self, length: usize) -> bool {
        self.long_from.is_some_and(|least| length >= least)
    }
}

/// How busy an engine is, and what it has done since it was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    /// Sequences in the batch.
    pub running: usize,
    /// Sequences that have not started, or were preempted.
    pub waiting: usize,
    /// The part of the blocks that running sequences hold, from 0 to 1.
    pub cache_usage: f64,
    /// The prompt tokens of the sequences that have started.
    pub prompt_tokens: u64,
    /// Those among them that the prefix cache had.
    pub cached_tokens: u64,
    /// Tokens sampled, stop tokens included.
    pub generated_tokens: u64,
    /// How often a sequence gave up its seat and its blocks.
    pub preemptions: u64,
    /// Tokens that were guessed, and put through the model on trial.
    pub drafted_tokens: u64,
    /// Those among them that were right, each of which saved its sequence a step.
    pub accepted_tokens: u64,
}

pub struct Scheduler {
    pub resources: Resources,
    cache: Cache,
    waiting: BTreeMap<SequenceId, Sequence>,
    running: BTreeMap<SequenceId, Sequence>,
    groups: BTreeMap<GroupId, Group>,
    marks: Marks,
    submitted: u64,
    /// Ticks at each arrival and each start.
    clock: u64,
    /// The drafts that were chosen last.
    offers: Vec<Offer>,
    /// Only its totals are kept up to date.
    totals: Activity,
}

impl Scheduler {
    pub fn new(resources: Resources) -> Self {
        Self {
            resources,
            cache: Cache::new(&resources),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            groups: BTreeMap::new(),
            marks: Marks::default(),
            submitted: 0,
            clock: 0,
            offers: Vec::new(),
            totals: Activity::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn activity(&self) -> Activity {
        let cache_usage = self.cache.usage();
        Activity { running: self.running.len(), waiting: self.waiting.len(), cache_usage, ..self.totals }
    }

    /// One that is in the batch.
    pub fn running(&self, id: SequenceId) -> Option<&Sequence> {
        self.running.get(&id)
    }

    /// One that is in the schedule that was made last.
    pub fn scheduled(&self, id: SequenceId) -> &Sequence {
        self.running(id).expect("only running sequences are scheduled")
    }

    /// Queues a request whose prompt and output fit the pool.
    pub fn submit(&mut self, request: Request) -> SequenceId {
        self.submitted += 1;
        self.clock += 1;
        let id = SequenceId(self.submitted);
        let sequence = Sequence::new(id, self.clock, request, &mut self.marks, &self.resources);
        self.groups.entry(sequence.group).or_default().waiting.insert(id);
        self.waiting.insert(id, sequence);
        id
    }

    /// Forgets a sequence. Its blocks are free at once, and the prefix cache keeps what it has computed.
    pub fn remove(&mut self, id: SequenceId) {
        let Some(mut sequence) = self.waiting.remove(&id).or_else(|| self.running.remove(&id)) else { return };
        let group = self.groups.get_mut(&sequence.group).expect("a group lasts as long as its sequences");
        if !group.waiting.remove(&id) {
            group.running -= 1;
            sequence.evict(&mut self.cache);
        }
        if group.running == 0 && group.waiting.is_empty() {
            self.groups.remove(&sequence.group);
        }
    }

    pub fn remove_all(&mut self) {
        self.waiting.clear();
        self.groups.clear();
        std::mem::take(&mut self.running).values_mut().for_each(|sequence| sequence.evict(&mut self.cache));
    }

    /// Decides who is in the batch for the next step, before [`Self::grant_tokens`]. At most one step may be in flight.
    pub fn schedule(&mut self, events: &mut impl Extend<(SequenceId, Event)>) {
        for sequence in self.running.values_mut() {
            self.cache.drop_guesses(&mut sequence.holding);
            sequence.publish(&mut self.cache);
        }
        let preemptions = self.totals.preemptions;
        self.restart_the_newly_long();
        self.make_room_to_decode();
        // A sequence that was just preempted may have a token in flight, and cannot come back without it.
        if self.totals.preemptions == preemptions {
            self.admit(events);
        }
        self.fetch_images(events);
    }

    /// Features are asked for a step ahead, so that a tower works beside the prompt, and a long conversation's are never all held.
    fn fetch_images(&mut self, events: &mut impl Extend<(SequenceId, Event)>) {
        let Some(Sight { width, .. }) = self.resources.sight else { return };
        let ahead = 2 * self.resources.step.tokens;
        let failures = self
            .running
            .iter_mut()
            .filter_map(|(&id, it)| Some((id, it.images.fetch(it.fed..it.fed + ahead, width).err()?)));
        for (id, reason) in Vec::from_iter(failures) {
            events.extend([(id, Event::Finished(FinishReason::ImageFailed(reason)))]);
            self.remove(id);
        }
    }

    /// Whether a sequence cannot go on until it has the features of an image.
    pub fn awaits_image(&self) -> bool {
        self.running.values().any(|sequence| sequence.images.is_awaited(sequence.fed))
    }

    /// Lists that step's tokens and output rows.
    pub fn lay_out(&mut self, schedule: &mut Schedule) {
        schedule.clear_for(Model::Main);
        self.running.values_mut().for_each(|sequence| sequence.drafts.has_state = false);
        // Single tokens come first, where kernels can tell them from the prompts.
        for counts in [1..=1, 2..=usize::MAX] {
            for (&id, sequence) in self.running.iter_mut().filter(|(_, it)| counts.contains(&it.granted)) {
                // Outside a service, masks are made on the spot and are never late.
                let is_tentative =
                    self.resources.serves && sequence.lacks_mask(sequence.fed + 1) && sequence.is_decoding();
                let slots = self.cache.slots(&mut sequence.holding, is_tentative);
                sequence.feed(id, slots, self.resources.vocabulary, schedule);
            }
        }
        self.totals.drafted_tokens += schedule.outputs.iter().filter(|it| it.guess.is_some()).count() as u64;
    }

    /// Takes the results of an output row. One that was queued past its sequence's end, or a wrong guess, is dropped.
    pub fn accept(
        &mut self,
        output: &Output,
        token: u32,
        logprobs: Option<Logprobs>,
        events: &mut impl Extend<(SequenceId, Event)>,
    ) {
        let id = output.id;
        let Some(sequence) = self.running.get_mut(&id).or_else(|| self.waiting.get_mut(&id)) else { return };
        if output.is_void || output.guess.is_some_and(|guess| !sequence.confirm(guess, &mut self.cache)) {
            return;
        }
        self.totals.accepted_tokens += u64::from(output.guess.is_some());
        self.totals.generated_tokens += u64::from(output.sampled);
        if let Some(finish) = sequence.accept(output, token, logprobs, events) {
            events.extend([(id, Event::Finished(finish))]);
            self.remove(id);
        } else if let Some(sequence) = self.waiting.get_mut(&id) {
            sequence.salt.is_long |= self.resources.is_long(sequence.tokens.len());
        }
    }
}

#[cfg(test)]
mod tests;
