//! Which sequences draft how many tokens, and the draft model's steps.
//!
//! The draft model has its keys and values in the same blocks as the main one. One that lags behind a sequence catches up at
//! the end of each block, since a block is published for both or for neither.
//!
//! A head's entry at a position is made from the token after it. So the last entry of a cached block may be that of another
//! continuation, which can only make a guess worse.

use ternion_plan::{BLOCK_TOKENS, NO_SLOT};

use super::sequence::Sequence;
use super::{Input, Output, Resources, Schedule, Scheduler};
use crate::speculation::{DraftKind, Drafting, Lookup, ModelOdds, Offer};
use crate::{Model, Speculation};

/// After a draft that was all accepted, the draft model lacks its last token and the one that followed.
const USUAL_LAG: usize = 2;
const NO_STATE: [u32; 2] = [NO_SLOT, 0];

/// One sequence's part in speculation.
pub struct Drafts {
    pub lookup: Option<Lookup>,
    pub model_odds: ModelOdds,
    /// Tokens that the draft model's cache has, if it lags.
    pub model_fed: Option<usize>,
    /// Whether it was sampled in the last step, which is the one whose hidden states a head has.
    pub has_state: bool,
    /// How many tokens the draft model is asked for, in the step being formed.
    pub from_model: usize,
    /// The draft in that step.
    pub tokens: Vec<u32>,
    /// The output row with one more token for it, which the host has not read.
    pub unread: Option<u32>,
}

impl Drafts {
    pub fn new(resources: &Resources) -> Self {
        Self {
            lookup: resources.drafting.is_some_and(|it| it.looks_up).then(Lookup::new),
            model_odds: ModelOdds::new(resources.draft_kind().map_or(0.0, DraftKind::prior)),
            model_fed: (resources.draft_kind() == Some(DraftKind::Lagging)).then_some(0),
            has_state: false,
            from_model: 0,
            tokens: Vec::new(),
            unread: None,
        }
    }

    /// Whether the draft model is the better source, and the chance that each length of draft is accepted whole.
    fn prospects(&self, drafting: &Drafting, can_ask_model: bool) -> (bool, impl Iterator<Item = f32>) {
        let mut of_lookup = self.lookup.iter().flat_map(Lookup::chances).peekable();
        let needs_model = drafting.model.as_ref().filter(|_| can_ask_model).is_some_and(|model| {
            let price = model.prices.of_row(0, 0) / drafting.prices.of_row(0, 0);
            of_lookup.peek().is_none_or(|&chance| chance < self.model_odds.chance(0) - price)
        });
        let mut whole = 1.0;
        let next = move |depth| {
            whole *= if needs_model { self.model_odds.chance(depth) } else { of_lookup.next()? };
            Some(whole)
        };
        (needs_model, (0..).map_while(next))
    }
}

impl Scheduler {
    /// Whether any drafts would pay, by the tokens that the host has read. None do beside a prompt, or in a large batch.
    pub fn choose_drafts(&mut self) -> bool {
        let Self { resources, running, offers, cache, .. } = self;
        let Some(drafting) = &resources.drafting else { return false };
        if running.len() >= drafting.rows || !running.values().all(|it| it.is_decoding() || it.held_back > 0) {
            return false;
        }
        offers.clear();
        let decoding = running.iter().filter(|(_, sequence)| sequence.ready() == 1 && sequence.held_back == 0);
        let longest = drafting.fixed_tokens.unwrap_or(usize::MAX).min(Speculation::MAX_TOKENS);
        for (&id, sequence) in decoding.clone() {
            // A draft's masks are made along with the one before them.
            if sequence.guidance.as_ref().is_some_and(|guidance| guidance.has_asked(sequence.fed + 1)) {
                continue;
            }
            // A head writes the entry of the last token that was fed again, which it must not do in a shared block.
            let can_ask_model = !resources.draft_kind().is_some_and(DraftKind::is_head)
                || sequence.drafts.has_state && !cache.is_shared(&sequence.holding, sequence.fed - 1);
            let (needs_model, chances) = sequence.drafts.prospects(drafting, can_ask_model);
            // A match is of use only if the token in flight keeps it up.
            let chances = chances.skip(usize::from(!needs_model && sequence.fed == sequence.tokens.len()));
            // A guess must not be what makes its sequence long.
            let stays_alike = |position: &usize| resources.is_long(position + 1) == sequence.salt.is_long;
            let places =
                (sequence.fed + 1..sequence.end()).take_while(stays_alike).take(longest).zip(chances).enumerate();
            offers.extend(places.map(|(depth, (position, chance))| Offer { id, depth, position, chance, needs_model }));
        }
        drafting.choose(decoding.map(|(_, sequence)| sequence.fed), offers);
        !offers.is_empty()
    }

    /// Gives the step that was just scheduled any drafts that pay, and says whether it has some. None may be in flight.
    pub fn start_drafts(&mut self) -> bool {
        if !self.choose_drafts() {
            return false;
        }
        let mut records: usize = self.running.values().filter(|it| it.granted > 0).map(|it| it.records(0)).sum();
        for offer in &self.offers {
            let sequence = self.running.get_mut(&offer.id).expect("it made the offer");
            let with_this = records + sequence.records(offer.depth + 1);
            let Sequence { drafts, tokens, holding, granted, .. } = sequence;
            // Nobody is preempted or crowded out for a guess.
            if *granted == 0
                || with_this > self.resources.step.records
                || !self.cache.reserve(holding, offer.position, offer.position + 1)
            {
                continue;
            }
            records = with_this;
            self.cache.reserve_guess(holding);
            match &drafts.lookup {
                Some(lookup) if !offer.needs_model => drafts.tokens.push(lookup.guess(tokens, offer.depth)),
                Some(_) | None => drafts.from_model += 1,
            }
        }
        true
    }

    /// Forms a step that brings the draft model's cache up to date, unless it is.
    pub fn lay_out_backlog(&mut self, schedule: &mut Schedule) -> bool {
        schedule.clear_for(Model::Draft);
        for (&id, Sequence { drafts, tokens, fed, granted, .. }) in &mut self.running {
            let goal = match drafts.from_model {
                0 => tokens.len().min(*fed + *granted) / BLOCK_TOKENS * BLOCK_TOKENS,
                _ => tokens.len().saturating_sub(USUAL_LAG),
            };
            let goal = goal.min(drafts.model_fed.unwrap_or(0) + self.resources.step.tokens - schedule.tokens);
            if let Some(start) = drafts.model_fed.filter(|&start| start < goal) {
                schedule.push(id, start, Input::Known(goal - start), NO_STATE);
                drafts.model_fed = Some(goal);
            }
        }
        schedule.tokens > 0
    }

    /// Forms the step in which the draft model guesses the token at `depth` of each draft, unless none is so long.
    pub fn lay_out_guesses(&mut self, schedule: &mut Schedule, depth: usize) -> bool {
        schedule.clear_for(Model::Draft);
        let Some(kind) = self.resources.draft_kind() else { return false };
        for (&id, sequence) in self.running.iter_mut().filter(|(_, it)| it.drafts.from_model > depth) {
            let Sequence { drafts, tokens, last_row, holding, fed, .. } = sequence;
            let pending = (depth > 0).then_some(*last_row);
            let input = pending.map_or(Input::Given(tokens[*fed]), Input::Sampled);
            match kind {
                DraftKind::Lagging if depth > 0 => schedule.push(id, *fed + depth, input, NO_STATE),
                DraftKind::Lagging => {
                    let start = drafts.model_fed.replace(tokens.len()).expect("it lags");
                    schedule.push(id, start, Input::Known(1), NO_STATE);
                    (start + 1..tokens.len()).for_each(|at| schedule.push(id, at, Input::Next(tokens[at]), NO_STATE));
                }
                // It works in the slot of the first guess, which the main model's step then writes again.
                DraftKind::InStep => {
                    let slot = holding.slot_after_guess(0).expect("a guess has a slot");
                    let source = if depth == 0 { self.cache.state_of(holding) } else { slot };
                    schedule.push(id, *fed + depth, input, [source, slot]);
                }
                DraftKind::Head => schedule.push(id, *fed - 1 + depth, input, NO_STATE),
                DraftKind::BorrowingHead => schedule.push(id, *fed - 1, input, NO_STATE),
            }
            schedule.state_rows.extend(kind.is_head().then_some(*last_row));
            // The penalties miss the draft's tokens before its last, which can only make it a worse guess.
            *last_row = schedule.output(Output { pending, ..schedule.sample_last(id, tokens.len() + depth) });
        }
        schedule.tokens > 0
    }

    /// Takes the tokens of that step.
    pub fn take_guesses(&mut self, depth: usize, tokens: &[u32]) {
        self.drafts_beyond(depth).zip(tokens).for_each(|(drafts, &token)| drafts.tokens.push(token));
    }

    /// Leaves the tokens of the last such step on the device, where the main model's step will take them.
    pub fn leave_guesses(&mut self, depth: usize) {
        self.drafts_beyond(depth).zip(0..).for_each(|(drafts, row)| drafts.unread = Some(row));
    }

    /// Tells the `outputs` of the main model's step which `tokens` those were.
    pub fn fill_in_guesses(&mut self, outputs: &mut [Output], tokens: &[u32]) {
        for Output { id, pending, guess, .. } in outputs {
            let (Some(row), Some(guess)) = (pending, guess) else { continue };
            guess.token = tokens[*row as usize];
            // It would not have been tried if the host had known, and can save no step.
            let stops = self.running(*id).is_some_and(|it| it.request.stop_tokens.contains(&guess.token));
            self.totals.drafted_tokens -= u64::from(stops);
        }
    }

    fn drafts_beyond(&mut self, depth: usize) -> impl Iterator<Item = &mut Drafts> {
        self.running.values_mut().map(|it| &mut it.drafts).filter(move |drafts| drafts.from_model > depth)
    }
}
