//! One request's progress, which outlives any preemption.

use std::mem::take;

use ternion_plan::{BLOCK_TOKENS, FROM_SAMPLED, NO_TOKEN};

use super::drafts::Drafts;
use super::{GroupId, Guess, Input, Output, Resources, Schedule};
use crate::cache::{Cache, Holding, Match, Salt};
use crate::guide::{Guidance, MaskRules};
use crate::images::{Images, Marks};
use crate::penalties::History;
use crate::{Event, FinishReason, Logprobs, Request, SequenceId};

/// Room for this much output is set aside at the start, so that most sequences decode with no allocation.
const RESERVED_TOKENS: usize = 4096;
/// Other requests wait for a prompt that they share only until it has sat out this many steps for its mask.
const FOLLOWERS_PATIENCE: usize = 8;

pub struct Sequence {
    /// Its prompt, its images and its guide have moved to fields of their own.
    pub request: Request,
    pub group: GroupId,
    /// Its place in line among the sequences of other groups. It is final once it has started.
    pub turn: u64,
    prompt_len: usize,
    /// The prompt, and the output as far as the host has read it.
    pub tokens: Vec<u32>,
    pub images: Images,
    /// Kept only if it has penalties.
    pub history: Option<History>,
    pub mask_rules: MaskRules,
    pub guidance: Option<Guidance>,
    /// Why it got no mask. It ends when that row is read, and so after any scores of its prompt.
    pub guide_failure: Option<String>,
    /// Whether it is sampled in the step that was begun, in a row that has yet to get its mask.
    pub needs_mask: bool,
    /// The steps that it has sat out for a mask that is still being made.
    pub held_back: usize,
    /// The steps that it has sat out in a row because they had no room for its penalty records.
    pub crowded_out: usize,
    /// The tokens that it has been granted outside of decode.
    pub prefilled: usize,
    pub salt: Salt,
    pub holding: Holding,
    /// Tokens that the cache has, or will have once the queued steps are done.
    pub fed: usize,
    /// The output row in which its newest token was sampled. That is its next input if the host has not read it yet.
    pub last_row: u32,
    /// The first position of the prompt whose logits still have to score the next token, if there is one.
    unscored: Option<usize>,
    /// Lengths at which later requests are likely to branch off, so that its state and its window there are worth keeping.
    branches: Vec<usize>,
    pub started: bool,
    /// How many tokens it gets in the step being formed, besides any draft.
    pub granted: usize,
    pub drafts: Drafts,
}

impl Sequence {
    pub fn new(id: SequenceId, turn: u64, mut request: Request, marks: &mut Marks, resources: &Resources) -> Self {
        let mask_rules = MaskRules::new(&request, resources.vocabulary);
        let mut tokens = take(&mut request.prompt);
        let reserved = request.max_tokens.min(RESERVED_TOKENS);
        let prompt_len = tokens.len();
        tokens.reserve(reserved);
        let group = request.group.map_or(GroupId::Alone(id), GroupId::Shared);
        let guidance =
            request.guide.take().map(|guide| Guidance::new(id, group, guide, mask_rules.clone(), prompt_len));
        // A repeat of the request has to run at least the last token.
        let settled = prompt_len.saturating_sub(request.unsettled.max(1));
        let history = History::new(&request.penalties, &tokens, reserved);
        Self {
            history,
            images: Images::new(take(&mut request.images), &mut tokens, marks, resources.sight),
            unscored: (request.score_prompt && prompt_len > 1).then_some(0),
            branches: vec![settled / BLOCK_TOKENS * BLOCK_TOKENS],
            group,
            turn,
            guidance,
            guide_failure: None,
            needs_mask: false,
            held_back: 0,
            crowded_out: 0,
            prefilled: 0,
            salt: Salt {
                of_client: request.cache_salt.clone(),
                is_long: resources.is_long(prompt_len),
                adapter: request.adapter,
            },
            holding: Holding::default(),
            fed: 0,
            last_row: 0,
            started: false,
            granted: 0,
            drafts: Drafts::new(resources),
            mask_rules,
            request,
            prompt_len,
            tokens,
        }
    }

    /// The most tokens that it feeds. The last of its output is never an input.
    pub fn end(&self) -> usize {
        self.prompt_len + self.request.max_tokens - 1
    }

    /// The tokens that could go into the next step.
    pub fn ready(&self) -> usize {
        self.tokens.len().max(self.fed + 1).min(self.end()) - self.fed
    }

    /// True once only its newest token is left to feed. False while it is in its prompt, or catching up after a preemption.
    pub fn is_decoding(&self) -> bool {
        self.fed >= self.prompt_len && self.ready() <= 1
    }

    pub fn is_scoring(&self) -> bool {
        self.unscored.is_some()
    }

    pub fn may_grow(&self) -> bool {
        self.holding.blocks.len() * BLOCK_TOKENS < self.end()
    }

    /// Whether its guide has yet to give the mask for the token at `position`.
    pub fn lacks_mask(&self, position: usize) -> bool {
        self.guidance.as_ref().is_some_and(|guidance| guidance.finished(position).is_none())
    }

    /// The penalty records of a row at `depth` in its draft, at most.
    pub fn records(&self, depth: usize) -> usize {
        self.history.as_ref().map_or(0, |history| history.records() + depth)
    }

    /// The tokens whose logits it does not need, and which may therefore come from the cache.
    pub fn skippable(&self) -> &[u32] {
        &self.tokens[..self.unscored.unwrap_or(self.tokens.len() - 1)]
    }

    /// Whether it is about to compute blocks that `follower` could start from. If so, it saves its state after them.
    pub fn lead(&mut self, follower: &Self) -> bool {
        // One that is scored recomputes what the cache may have already.
        if self.is_decoding() || self.is_scoring() || self.salt != follower.salt {
            return false;
        }
        if self.held_back > FOLLOWERS_PATIENCE && self.group != follower.group {
            return false;
        }
        let [own, its] = [&self.tokens[..], follower.skippable()].map(|tokens| tokens.as_chunks::<BLOCK_TOKENS>().0);
        let shared = own.iter().zip(its).take_while(|(own, its)| own == its).count() * BLOCK_TOKENS;
        if shared > self.fed && !self.branches.contains(&shared) {
            self.branches.push(shared);
        }
        shared > self.fed
    }

    /// What `cache` has of its tokens.
    pub fn find_in(&self, cache: &Cache) -> Match {
        cache.find(&self.salt, self.skippable())
    }

    /// Takes its place in the cache, unless that would leave fewer than `spare` blocks.
    pub fn admit(&mut self, cache: &mut Cache, spare: usize) -> bool {
        let found = self.find_in(cache);
        let fed = found.tokens();
        let common = found.common;
        let Some(holding) = cache.admit(found, self.tokens.len(), spare) else { return false };
        (self.holding, self.fed) = (holding, fed);
        self.drafts.model_fed = self.drafts.model_fed.and(Some(fed));
        self.branches.extend((common > fed).then_some(common));
        true
    }

    /// Offers what it has computed to the prefix cache, and lets go of what its window has passed.
    pub fn publish(&mut self, cache: &mut Cache) {
        let in_both_models = self.drafts.model_fed.map_or(self.fed, |model_fed| model_fed.min(self.fed));
        // The host may not know the last token that was fed, if the sequence failed in the step before.
        if let Some(computed) = self.tokens.get(..in_both_models) {
            cache.publish(&mut self.holding, &self.salt, computed, self.branches.contains(&self.fed));
        }
        cache.slide(&mut self.holding, in_both_models, &self.branches);
    }

    pub fn evict(&mut self, cache: &mut Cache) {
        self.publish(cache);
        cache.release(take(&mut self.holding));
        self.fed = 0;
        self.images.release();
        self.drafts.has_state = false;
    }

    /// Shortens a chunk of its prompt to end where a state can be saved.
    pub fn align_grant(&mut self) {
        let branches = self.branches.iter().copied().filter(|&branch| branch > self.fed);
        let end = branches.fold(self.fed + self.granted, usize::min);
        let aligned = end / BLOCK_TOKENS * BLOCK_TOKENS;
        self.granted = if end < self.tokens.len() && aligned > self.fed { aligned } else { end } - self.fed;
    }

    /// Adds the tokens that it was granted to `schedule`, with their output rows.
    pub fn feed(&mut self, id: SequenceId, slots: [u32; 2], vocabulary: usize, schedule: &mut Schedule) {
        let start = self.fed;
        let first_row = schedule.tokens;
        self.fed += self.granted;
        let pending = (self.fed > self.tokens.len()).then_some(self.last_row);
        schedule.push(id, start, pending.map_or(Input::Known(self.granted), Input::Sampled), slots);

        while let Some(position) = self.unscored.filter(|&position| position < self.fed) {
            let token_row = first_row + position - start;
            schedule.output(Output {
                token_row,
                sampled: false,
                scored: true,
                ..schedule.sample_last(id, position + 1)
            });
            self.unscored = Some(position + 1).filter(|next| next + 1 < self.prompt_len);
        }
        if self.fed >= self.tokens.len() {
            let scored = self.request.logprobs.is_some();
            let needs_mask = self.guidance.is_some() || self.mask_rules.forbids_stop(self.fed);
            self.last_row =
                schedule.output(Output { scored, pending, needs_mask, ..schedule.sample_last(id, self.fed) });
            self.needs_mask = needs_mask;
            self.drafts.has_state = true;
            self.feed_draft(id, slots, vocabulary, schedule);
        }
    }

    /// Adds a row like the last for each token of its draft. They count as fed only once they are confirmed, so a wrong
    /// one is never published, and is overwritten by the next step.
    fn feed_draft(&mut self, id: SequenceId, mut slots: [u32; 2], vocabulary: usize, schedule: &mut Schedule) {
        let from_model = take(&mut self.drafts.from_model);
        let is_from_model = from_model > 0;
        let can_be_fed = |token: &&u32| (**token as usize) < vocabulary && !self.request.stop_tokens.contains(token);
        let known = self.drafts.tokens.iter().take_while(can_be_fed).map(|&token| (token, None));
        let unread = self.drafts.unread.take().filter(|_| known.clone().count() == self.drafts.tokens.len());
        let (first, rows) = (schedule.drafts.len(), schedule.tokens);
        for (depth, (token, pending)) in known.chain(unread.map(|row| (FROM_SAMPLED | row, Some(row)))).enumerate() {
            let position = self.fed + depth;
            slots = self.holding.slot_after_guess(depth).map_or(slots, |own| [slots[1], own]);
            schedule.push(id, position, Input::Next(token), slots);
            schedule.drafts.extend(pending.is_none().then_some(token));
            schedule.output(Output {
                scored: self.request.logprobs.is_some(),
                pending,
                draft: first..schedule.drafts.len(),
                guess: Some(Guess { token, position, depth, is_from_model, is_fed_to_model: depth + 1 < from_model }),
                ..schedule.sample_last(id, position + 1)
            });
        }
        if let Some(guidance) = &mut self.guidance {
            guidance.draft.extend(&schedule.drafts[first..]);
        }
        self.drafts.model_odds.rest_beyond(from_model);
        if is_from_model && schedule.tokens == rows {
            self.drafts.model_odds.note(0, false);
        }
        self.drafts.tokens.clear();
    }

    /// Whether it has the token that was guessed, and had those before it. If so, the cache has that token too.
    pub fn confirm(&mut self, guess: Guess, cache: &mut Cache) -> bool {
        if self.fed != guess.position {
            return false;
        }
        let is_right = self.tokens[self.fed] == guess.token;
        if guess.is_from_model {
            self.drafts.model_odds.note(guess.depth, is_right);
        }
        if !is_right {
            return false;
        }
        // No step will end here, so this is the only chance to save the state after a block.
        if self.fed.is_multiple_of(BLOCK_TOKENS) && self.holding.slot_after_guess(0).is_some() {
            self.publish(cache);
        }
        cache.keep_guess(&mut self.holding);
        self.fed += 1;
        self.last_row += 1;
        self.drafts.model_fed = self.drafts.model_fed.map(|own| if guess.is_fed_to_model { self.fed } else { own });
        true
    }

    /// Takes the results of one of its output rows, and says how it ended, if it did.
    pub fn accept(
        &mut self,
        output: &Output,
        token: u32,
        logprobs: Option<Logprobs>,
        events: &mut impl Extend<(SequenceId, Event)>,
    ) -> Option<FinishReason> {
        if token == NO_TOKEN {
            return Some(FinishReason::Fault);
        }
        if !output.sampled {
            events.extend(logprobs.map(|logprobs| (output.id, Event::Scored(logprobs))));
            return None;
        }
        if let Some(reason) = self.guide_failure.take() {
            return Some(FinishReason::GuideFailed(reason));
        }
        self.tokens.push(token);
        if self.request.stop_tokens.contains(&token) {
            return Some(FinishReason::Stop);
        }
        if let Some(history) = &mut self.history {
            history.add_output(token);
        }
        self.drafts.lookup.iter_mut().for_each(|lookup| lookup.follow(&self.tokens));
        events.extend([(output.id, Event::Token(token, logprobs))]);
        (self.tokens.len() > self.end()).then_some(FinishReason::Length)
    }
}
