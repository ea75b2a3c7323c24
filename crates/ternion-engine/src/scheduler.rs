//! Decides which tokens run next and which cache blocks and state slots they use. It is integer bookkeeping, and sees
//! no device.
//!
//! The pool has room for every running sequence at full length, so none is ever preempted. Prompts go before decode.

use std::collections::VecDeque;

use ternion_plan::{BLOCK_TOKENS, FROM_SAMPLED, NO_SLOT, NO_TOKEN, SamplingRow, Sizes};

use crate::Penalties;
use crate::penalties::History;
use crate::step::Step;

/// Names a request from its submission on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(u64);

/// Tokens to continue.
#[derive(Clone, Debug)]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<u32>,
    /// The most tokens to generate, which is at least one.
    pub max_tokens: usize,
    /// How to choose them. The engine fills in the position.
    pub sampling: SamplingRow,
    /// Applied first, also to greedy choices.
    pub penalties: Penalties,
    /// Tokens that end the sequence, and are not reported.
    pub stop_tokens: Vec<u32>,
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// It produced a stop token.
    Stop,
    /// It reached `max_tokens`.
    Length,
    /// Its logits were not finite.
    Fault,
}

/// What a step produced for a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// One more token.
    Token(SequenceId, u32),
    /// Its last event.
    Finished(SequenceId, Finish),
}

struct Sequence {
    id: SequenceId,
    request: Request,
    blocks: Vec<u32>,
    /// Where its recurrent state lies, once it runs.
    slot: u32,
    /// Kept only if it has penalties.
    history: Option<History>,
    /// Tokens that have been put into steps.
    fed: usize,
    /// Tokens that the host has seen sampled.
    generated: usize,
    /// The input of the next decode step: a token, or a row of the step still in flight.
    next: u32,
}

impl Sequence {
    fn prompt_left(&self) -> &[u32] {
        self.request.prompt.get(self.fed..).unwrap_or_default()
    }

    /// Tokens sampled, or queued to be.
    fn sampled(&self) -> usize {
        (self.fed + 1).saturating_sub(self.request.prompt.len())
    }
}

/// The blocks that a sequence of this many tokens holds. A model with no attention has no cache, and needs none.
pub fn blocks_for(tokens: usize, capacity: Sizes) -> usize {
    if capacity.blocks == 0 { 0 } else { tokens.div_ceil(BLOCK_TOKENS) }
}

pub struct Scheduler {
    capacity: Sizes,
    /// The most recently freed block is last, so that memory already touched is used first.
    free_blocks: Vec<u32>,
    free_slots: Vec<u32>,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    submitted: u64,
}

impl Scheduler {
    pub fn new(capacity: Sizes) -> Self {
        let [free_blocks, free_slots] = [capacity.blocks, capacity.slots].map(|all| (0..all as u32).rev().collect());
        Self { capacity, free_blocks, free_slots, waiting: VecDeque::new(), running: Vec::new(), submitted: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Queues a request whose prompt and output fit the context.
    pub fn submit(&mut self, request: Request) -> SequenceId {
        self.submitted += 1;
        let id = SequenceId(self.submitted);
        let blocks = Vec::with_capacity(blocks_for(request.prompt.len() + request.max_tokens, self.capacity));
        let history = History::new(&request.penalties, &request.prompt, request.max_tokens.min(self.capacity.records));
        self.waiting.push_back(Sequence {
            id,
            request,
            blocks,
            slot: NO_SLOT,
            history,
            fed: 0,
            generated: 0,
            next: NO_TOKEN,
        });
        id
    }

    /// Forgets a sequence. A device works in order, so a step in flight is done with its blocks and its slot before a
    /// later step writes to them.
    pub fn remove(&mut self, id: SequenceId) {
        self.waiting.retain(|sequence| sequence.id != id);
        for sequence in self.running.extract_if(.., |sequence| sequence.id == id) {
            self.free_blocks.extend(sequence.blocks.iter().rev());
            self.free_slots.push(sequence.slot);
        }
    }

    pub fn remove_all(&mut self) {
        *self = Self { submitted: self.submitted, ..Self::new(self.capacity) };
    }

    /// Forms the next step, and lists the owner of each of its output rows. At most one step may be in flight.
    pub fn schedule(&mut self, step: &mut Step, owners: &mut Vec<SequenceId>) {
        step.clear();
        owners.clear();
        let admitted = self.waiting.len().min(self.capacity.sequences - self.running.len());
        for sequence in self.waiting.drain(..admitted) {
            let slot = self.free_slots.pop().expect("there is a slot for every running sequence");
            self.running.push(Sequence { slot, ..sequence });
        }

        let prefilling = self.running.iter().any(|sequence| !sequence.prompt_left().is_empty());
        for sequence in &mut self.running {
            let count = match prefilling {
                true => sequence.prompt_left().len().min(self.capacity.tokens - step.tokens.len()),
                false => usize::from(sequence.sampled() < sequence.request.max_tokens),
            };
            if count == 0 {
                continue;
            }
            while sequence.blocks.len() < blocks_for(sequence.fed + count, self.capacity) {
                sequence.blocks.push(self.free_blocks.pop().expect("the pool holds every sequence at full length"));
            }
            let tokens = if prefilling { &sequence.prompt_left()[..count] } else { &[sequence.next] };
            step.push(tokens, sequence.fed, &sequence.blocks, sequence.slot);
            sequence.fed += count;
            if sequence.prompt_left().is_empty() {
                let settings = SamplingRow { position: sequence.fed as u32, ..sequence.request.sampling };
                let row = step.sample_last(settings);
                if let Some(history) = &sequence.history {
                    step.penalize_last(history, sequence.next.checked_sub(FROM_SAMPLED).filter(|_| !prefilling));
                }
                sequence.next = FROM_SAMPLED | row;
                owners.push(sequence.id);
            }
        }
    }

    /// Takes the token that a step sampled for `id`. One that was queued past the sequence's end is dropped.
    pub fn accept(&mut self, id: SequenceId, token: u32, events: &mut impl Extend<Event>) {
        let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) else { return };
        sequence.generated += 1;
        if sequence.generated == sequence.sampled() {
            sequence.next = token;
        }
        let finish = if token == NO_TOKEN {
            Some(Finish::Fault)
        } else if sequence.request.stop_tokens.contains(&token) {
            Some(Finish::Stop)
        } else {
            if let Some(history) = &mut sequence.history {
                history.add_output(token);
            }
            events.extend([Event::Token(id, token)]);
            (sequence.generated == sequence.request.max_tokens).then_some(Finish::Length)
        };
        if let Some(finish) = finish {
            events.extend([Event::Finished(id, finish)]);
            self.remove(id);
        }
    }
}

#[cfg(test)]
mod tests;
