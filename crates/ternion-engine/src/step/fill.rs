//! Fills a step's buffers from its [`Schedule`], with what the sequences hold.

use std::mem::take;

use ternion_plan::{FROM_SAMPLED, NO_TOKEN, Query, SamplingRow};

use super::Step;
use crate::Model;
use crate::scheduler::{Chunk, Input, Output, Schedule, Scheduler, Sequence};
use crate::speculation::DraftKind;

impl Step {
    /// Only the tokens of `schedule`, for `model`. `scheduler` has just made it.
    pub fn fill_body(&mut self, model: Model, schedule: &Schedule, scheduler: &Scheduler) {
        self.clear_for(model);
        let kind = scheduler.resources.draft_kind();
        for &Chunk { id, position, input, slots } in &schedule.chunks {
            let Sequence { tokens, images, holding, salt, .. } = scheduler.scheduled(id);
            let first = self.tokens.len();
            match input {
                Input::Known(count) => {
                    self.push(&tokens[position..position + count], position, holding.tables(), slots)
                }
                Input::Sampled(row) => self.push(&[FROM_SAMPLED | row], position, holding.tables(), slots),
                Input::Given(token) => self.push(&[token], position, holding.tables(), slots),
                Input::Next(token) => self.push_next(token, slots),
            }
            if let Some(sight) = scheduler.resources.sight {
                (self.tokens[first..].iter_mut().zip(position..))
                    .for_each(|(token, at)| *token = images.unmarked(at, *token));
                // A draft model guesses without seeing.
                if model == Model::Main {
                    self.set_images_of_last(images, sight);
                }
            }
            match (scheduler.resources.ngram_size, input) {
                (size, _) if size == 0 || model == Model::Draft => {}
                (size, Input::Next(_)) => self.continue_ngrams(size),
                (size, Input::Known(_) | Input::Sampled(_) | Input::Given(_)) => {
                    self.set_ngrams_of_last(size, (0..position).rev().map(|at| images.unmarked(at, tokens[at])));
                }
            }
            if (model, kind) == (Model::Main, Some(DraftKind::Head)) {
                // Those that are yet to be sampled are filled in with the outputs.
                let next = self.positions[self.next_tokens.len()..].iter().map(|&at| at as usize + 1);
                self.next_tokens.extend(next.map(|at| tokens.get(at).map_or(NO_TOKEN, |&it| images.unmarked(at, it))));
            }
            if scheduler.resources.long_from.is_some() {
                self.set_length_of_last(salt.is_long);
            }
            if scheduler.resources.adapters > 0 {
                self.set_adapter_of_last(salt.adapter);
            }
        }
        self.state_rows.extend(&schedule.state_rows);
        if (model, kind) == (Model::Draft, Some(DraftKind::BorrowingHead)) {
            self.next_positions.extend(self.positions.iter().map(|position| position + 1));
        }
    }

    /// Everything but the masks.
    pub fn fill(&mut self, schedule: &Schedule, scheduler: &Scheduler) {
        self.fill_body(schedule.model, schedule, scheduler);
        let draft_model = scheduler.resources.drafting.as_ref().and_then(|drafting| drafting.model.as_ref());
        let draft_model = draft_model.filter(|_| schedule.model == Model::Draft);
        let vocabulary = draft_model.map_or(scheduler.resources.vocabulary, |model| model.vocabulary);
        for output in &schedule.outputs {
            let Sequence { request, tokens, history, .. } = scheduler.scheduled(output.id);
            let target = if output.sampled {
                let row =
                    self.output(output.token_row, SamplingRow { position: output.position as u32, ..request.sampling });
                if let Some(history) = history {
                    self.penalize_last(history, &schedule.drafts[output.draft.clone()], output.pending, vocabulary);
                }
                if let Some(next) = self.next_tokens.get_mut(output.token_row) {
                    *next = FROM_SAMPLED | row;
                }
                FROM_SAMPLED | row
            } else {
                self.output(output.token_row, SamplingRow::default());
                tokens[output.position]
            };
            if output.scored {
                self.query_last(Query { target, top: request.logprobs.unwrap_or(0) as u32 });
            }
            self.is_guided |= output.needs_mask;
        }
    }

    /// Gives a mask to each of `outputs` that still needs one, and tells `scheduler` of the guides that have failed.
    pub fn fill_masks(&mut self, outputs: &mut [Output], scheduler: &mut Scheduler) {
        let mut row = 0;
        for outputs in outputs.chunk_by_mut(|_, next| next.guess.is_some()) {
            let Output { id, needs_mask, is_void, .. } = outputs[0];
            if let Some(sequence) = scheduler.running(id).filter(|_| needs_mask && !is_void)
                && let Some(reason) = self.mask_rows(sequence, row, &mut outputs[1..])
            {
                scheduler.fail_guide(id, reason);
            }
            row += outputs.len();
        }
    }

    /// Masks a sequence's output row, and the rows of its draft, which follow. Returns why it cannot go on, if so.
    fn mask_rows(&mut self, sequence: &Sequence, row: usize, draft: &mut [Output]) -> Option<String> {
        let Some(job) = sequence.guidance.as_ref().and_then(|guidance| guidance.finished(sequence.fed)) else {
            return self.mask_by_rules(sequence, row, 1 + draft.len());
        };
        let mut masks = job.masks();
        masks.next().flatten().into_iter().for_each(|mask| self.mask(row, mask));
        for (row, guess) in (row + 1..).zip(draft.iter_mut().flat_map(|output| &mut output.guess)) {
            match masks.next() {
                Some(mask) => mask.into_iter().for_each(|mask| self.mask(row, mask)),
                // The guide did not get this far, so the row must not count.
                None => guess.token = NO_TOKEN,
            }
        }
        job.failure.clone()
    }

    /// Likewise for so many `rows` of a sequence that has no guide.
    fn mask_by_rules(&mut self, sequence: &Sequence, row: usize, rows: usize) -> Option<String> {
        let mut mask = take(&mut self.spare_mask);
        mask.resize(sequence.mask_rules.words(), 0);
        let mut failure = None;
        for depth in 0..rows {
            match sequence.mask_rules.fill(None, sequence.fed + depth, &mut mask) {
                Ok(true) => self.mask(row + depth, &mask),
                Ok(false) => break,
                Err(reason) => failure = Some(reason),
            }
        }
        self.spare_mask = mask;
        failure
    }
}
