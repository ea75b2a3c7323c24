//! Chooses what only adds speed: a larger default batch, the head's shortcut, and longer steps.
//!
//! Each combination is taken only if it leaves enough room for the cache. A budget that falls short of one gives the
//! cache no more than that room either. So a larger budget never gives a smaller cache or context.

use std::iter::successors;

use ternion_plan::{BLOCK_TOKENS, Sizes};

use super::costs::Costs;
use super::{Budget, TYPICAL_TOKENS};
use crate::{Limits, Workload};

#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// With the shortcut or without.
    pub costs: &'a Costs<'a>,
    pub seats: usize,
    /// With no cache yet.
    pub step: Sizes,
    /// The bytes that it needs besides the cache.
    pub fixed: u64,
    /// The least room that a better setup would leave for the cache.
    pub most_cache: u64,
}

impl Budget {
    /// The best setup that the budget affords, or else the plainest.
    pub(super) fn choose<'a>(&self, vocabulary: usize, quick: &'a Costs<'a>, plain: &'a Costs<'a>) -> Setup<'a> {
        let context = self.limits.context.unwrap_or(BLOCK_TOKENS);
        let setup = self.choose_for(vocabulary, context, quick, plain);
        if setup.fixed + self.least_cache(plain, context) <= self.bytes {
            return setup;
        }
        // The refusal then names the context that the default would have.
        self.choose_for(vocabulary, BLOCK_TOKENS, quick, plain)
    }

    fn choose_for<'a>(
        &self,
        vocabulary: usize,
        context: usize,
        quick: &'a Costs<'a>,
        plain: &'a Costs<'a>,
    ) -> Setup<'a> {
        let least_seats =
            if self.limits.workload == (Workload::Service { sequences: None }) { 1 } else { self.sequences };
        // A step that streams weights takes as long however few its tokens are, so it is never shortened.
        let most_tokens = self.limits.step_tokens;
        let least_tokens = if plain.streaming().is_some() { most_tokens } else { most_tokens.min(Limits::STEP_TOKENS) };
        let halves = |most, least| successors(Some(most), move |&it: &usize| (it > least).then(|| (it / 2).max(least)));
        let mut most_cache = u64::MAX;
        let mut plainest = None;
        for seats in halves(self.sequences, least_seats) {
            for costs in [quick, plain] {
                for tokens in halves(most_tokens, least_tokens) {
                    let step = self.step(seats, tokens, vocabulary);
                    if seats > least_seats && !costs.can_address(step) {
                        continue;
                    }
                    let memory = costs.memory(step);
                    let fixed = memory.total();
                    // A shortcut may take a quarter of what the rest leaves.
                    let mut room = self.least_cache(costs, context).max(3 * costs.shortcut);
                    // Longer steps are only a little faster, and not worth much of the room for the cache.
                    if tokens > least_tokens {
                        room = room.max(memory.working).max((16 * memory.working).saturating_sub(fixed));
                    }
                    // A larger batch needs room for its sequences, and is not worth the loss of the shortcut.
                    let for_batch = costs.cache(seats, self.wanted.min(TYPICAL_TOKENS));
                    let for_batch = (seats > least_seats).then_some(for_batch + quick.shortcut - costs.shortcut);
                    room = room.max(for_batch.unwrap_or(0));

                    let setup = Setup { costs, seats, step, fixed, most_cache };
                    if fixed + room <= self.bytes && for_batch.is_none_or(|it| fixed + it <= self.service_bytes(costs))
                    {
                        return setup;
                    }
                    plainest = Some(setup);
                    if self.limits.max_memory.is_some() {
                        most_cache = most_cache.min(room);
                    }
                }
            }
        }
        plainest.expect("the least batch is always tried")
    }

    /// The cache that a context needs.
    fn least_cache(&self, costs: &Costs, context: usize) -> u64 {
        match self.limits.workload {
            Workload::Batch(sequences) => costs.cache(sequences, context),
            Workload::Service { .. } => costs.cache(1, context),
        }
    }
}
