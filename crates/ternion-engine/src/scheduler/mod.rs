//! Decides which tokens run next. It is integer bookkeeping, and sees no device.
//!
//! Requests are admitted in order when their prompts fit, except that one lets others pass while an older one computes
//! the beginning of its prompt. When blocks run out, the youngest sequence gives up its own and waits, and later
//! recomputes whatever the prefix cache has lost of it. The oldest advances in every step.

mod drafts;
mod sequence;

use std::collections::BTreeMap;

use ternion_plan::Sizes;

use self::sequence::Sequence;
use crate::cache::Cache;
use crate::speculation::{Drafting, Offer};
use crate::step::Step;
use crate::{Event, Logprobs, Model, Request, SequenceId};

/// What there is to share out.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    /// The largest step.
    pub step: Sizes,
    /// The most sequences that run together.
    pub seats: usize,
    pub drafting: Option<Drafting>,
    pub vocabulary: usize,
    /// Blocks in the pool. A model with no attention has them on the host only, as an index of its saved states.
    pub blocks: usize,
    /// The most prompt tokens in a step that also decodes, so that no stream waits long behind them.
    pub beside_decode: usize,
    pub recurrent: bool,
    /// See [`crate::Duty::Service`].
    pub serves: bool,
}

/// What an output row of a step is for.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub id: SequenceId,
    /// Otherwise it lies within the prompt.
    pub sampled: bool,
    pub scored: bool,
    /// Its input, if that is of a draft.
    pub guess: Option<Guess>,
}

/// A token of a draft. Its row counts only if the sequence turns out to have it.
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    token: u32,
    position: usize,
    is_from_model: bool,
    /// Whether the draft model has it in its cache, as it has all of its own draft but the last.
    is_fed_to_model: bool,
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
    /// How often a sequence gave up its blocks.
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
    submitted: u64,
    /// The drafts that were chosen last.
    offers: Vec<Offer>,
    /// Only its totals are kept up to date.
    totals: Activity,
}

impl Scheduler {
    pub fn new(resources: Resources) -> Self {
        let Resources { step, blocks, recurrent, serves, .. } = resources;
        let (cache, totals) = (Cache::new(blocks, recurrent.then_some(step.slots), serves), Activity::default());
        Self {
            resources,
            cache,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            submitted: 0,
            offers: Vec::new(),
            totals,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn activity(&self) -> Activity {
        let cache_usage = self.cache.held_blocks() as f64 / self.resources.blocks as f64;
        Activity { running: self.running.len(), waiting: self.waiting.len(), cache_usage, ..self.totals }
    }

    /// Queues a request whose prompt and output fit the pool.
    pub fn submit(&mut self, request: Request) -> SequenceId {
        self.submitted += 1;
        self.waiting.insert(SequenceId(self.submitted), Sequence::new(request, &self.resources));
        SequenceId(self.submitted)
    }

    /// Forgets a sequence. Its blocks are free at once, and the prefix cache keeps what it has computed.
    pub fn remove(&mut self, id: SequenceId) {
        self.waiting.remove(&id);
        if let Some(mut sequence) = self.running.remove(&id) {
            sequence.evict(&mut self.cache);
        }
    }

    pub fn remove_all(&mut self) {
        self.waiting.clear();
        std::mem::take(&mut self.running).values_mut().for_each(|sequence| sequence.evict(&mut self.cache));
    }

    /// Decides who runs in the next step, and for how many tokens. At most one step may be in flight.
    pub fn schedule(&mut self, events: &mut impl Extend<(SequenceId, Event)>) {
        self.running.values_mut().for_each(|sequence| sequence.publish(&mut self.cache));
        let preemptions = self.totals.preemptions;
        self.make_room_to_decode();
        // A sequence that was just preempted may have a token in flight, and cannot come back without it.
        if self.totals.preemptions == preemptions {
            self.admit(events);
        }
        self.grant_tokens();
    }

    /// Forms that step, and lists what its output rows are for.
    pub fn lay_out(&mut self, step: &mut Step, outputs: &mut Vec<Output>) {
        step.clear_for(Model::Main);
        outputs.clear();
        // Single tokens come first, where kernels can tell them from the prompts.
        for counts in [1..=1, 2..=usize::MAX] {
            for (&id, sequence) in self.running.iter_mut().filter(|(_, it)| counts.contains(&it.granted)) {
                let slots = self.cache.slots(&mut sequence.holding);
                sequence.feed(id, slots, self.resources.vocabulary, step, outputs);
            }
        }
        self.totals.drafted_tokens += outputs.iter().filter(|output| output.guess.is_some()).count() as u64;
    }

    /// Takes the results of an output row. One that was queued past its sequence's end, or a wrong guess, is dropped.
    pub fn accept(
        &mut self,
        output: Output,
        token: u32,
        logprobs: Option<Logprobs>,
        events: &mut impl Extend<(SequenceId, Event)>,
    ) {
        let id = output.id;
        let Some(sequence) = self.running.get_mut(&id).or_else(|| self.waiting.get_mut(&id)) else { return };
        if output.guess.is_some_and(|guess| !sequence.confirm(guess)) {
            return;
        }
        self.totals.accepted_tokens += u64::from(output.guess.is_some());
        self.totals.generated_tokens += u64::from(output.sampled);
        if let Some(finish) = sequence.accept(output, token, logprobs, events) {
            events.extend([(id, Event::Finished(finish))]);
            self.remove(id);
        }
    }

    /// Gives the guided rows of `step` their masks. The results of every earlier step must have been accepted.
    pub fn make_masks(&mut self, step: &mut Step, outputs: &mut [Output]) {
        let mut end = 0;
        for outputs in outputs.chunk_by_mut(|_, next| next.guess.is_some()) {
            end += outputs.len();
            if let Some(sequence) = self.running.get_mut(&outputs[0].id).filter(|_| outputs[0].sampled) {
                sequence.make_masks(step, end - outputs.len(), &mut outputs[1..], self.resources.vocabulary);
            }
        }
    }

    fn make_room_to_decode(&mut self) {
        let grow = |cache: &mut Cache, it: &mut Sequence| {
            let tokens = it.fed + it.ready();
            cache.grow(&mut it.holding, tokens)
        };
        while !self.running.values_mut().all(|sequence| grow(&mut self.cache, sequence)) {
            let (id, mut youngest) = self.running.pop_last().expect("one of them could not grow");
            youngest.evict(&mut self.cache);
            self.waiting.insert(id, youngest);
            self.totals.preemptions += 1;
        }
    }

    fn admit(&mut self, events: &mut impl Extend<(SequenceId, Event)>) {
        let seats = self.resources.seats - self.running.len();
        for id in self.waiting.keys().copied().take(seats).collect::<Vec<_>>() {
            let sequence = self.waiting.get_mut(&id).expect("it is waiting");
            // It keeps its seat, and starts once the shared part of the two prompts is in the cache.
            if self.resources.serves && self.running.range_mut(..id).any(|(_, older)| older.lead(sequence)) {
                continue;
            }
            // With a block to spare for each of the others, it is not preempted again at once.
            if !sequence.admit(&mut self.cache, self.running.values().filter(|running| running.may_grow()).count()) {
                break;
            }
            if !std::mem::replace(&mut sequence.started, true) {
                self.totals.prompt_tokens += sequence.tokens.len() as u64;
                self.totals.cached_tokens += sequence.fed as u64;
                events.extend([(id, Event::Started { cached: sequence.fed })]);
            }
            self.running.extend(self.waiting.remove_entry(&id));
        }
    }

    /// Decode gets a token each. The oldest prompt gets half of what prompts may have, and the shortest get the rest,
    /// so that a long prompt holds up no short one and is not held up for ever itself.
    fn grant_tokens(&mut self) {
        let Resources { step, beside_decode, recurrent, serves, .. } = self.resources;
        let may_decode = serves || self.running.values().all(Sequence::is_decoding);
        let (mut decoding, mut prompts) = (0, Vec::new());
        for sequence in self.running.values_mut() {
            sequence.granted = if may_decode && sequence.is_decoding() { sequence.ready() } else { 0 };
            decoding += sequence.granted;
            prompts.extend((!sequence.is_decoding()).then_some(sequence));
        }
        let share = if decoding == 0 { step.tokens } else { beside_decode };
        let mut tokens = share.min(step.tokens - decoding);
        // Each prompt may end in an output row, and one that is scored has a row for every token.
        let mut scored_rows = step.outputs - decoding - prompts.iter().filter(|it| !it.is_scoring()).count();

        let half = tokens.div_ceil(2);
        let mut grant = |sequence: &mut Sequence, most: usize| {
            let most = if sequence.is_scoring() { most.min(scored_rows) } else { most };
            let more = (sequence.ready() - sequence.granted).min(most).min(tokens);
            sequence.granted += more;
            tokens -= more;
            scored_rows -= if sequence.is_scoring() { more } else { 0 };
        };
        prompts.iter_mut().take(1).for_each(|oldest| grant(oldest, half));
        prompts.sort_by_key(|sequence| sequence.ready() - sequence.granted);
        for sequence in prompts {
            grant(sequence, usize::MAX);
            if recurrent && serves {
                sequence.align_grant();
            }
        }
    }
}

#[cfg(test)]
mod tests;
