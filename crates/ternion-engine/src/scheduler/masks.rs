//! When a sequence's masks are asked for, and what becomes of it while they are not ready.
//!
//! A sequence in decode joins a step before its mask is made, so that the two overlap. If the mask comes too late, its
//! rows are void, and it sits out until the mask is there. So each mask can cost the others one short wait at most.
//! The last chunk of a prompt is too much work to risk, and waits for its mask beforehand.

use std::mem::take;

use super::sequence::Sequence;
use super::{Output, Scheduler};
use crate::SequenceId;
use crate::guide::MaskJob;

impl Scheduler {
    /// The jobs for all masks that will be needed next, and whose tokens the host has read.
    pub fn ask_for_masks(&mut self) -> impl Iterator<Item = Box<MaskJob>> {
        let is_due = |it: &&mut Sequence| if it.needs_mask { it.fed == it.tokens.len() } else { !it.is_decoding() };
        self.running.values_mut().filter(is_due).filter_map(|it| it.guidance.as_mut()?.ask(&it.tokens))
    }

    pub fn take_masks(&mut self, job: Box<MaskJob>) {
        let Some(sequence) = self.running.get_mut(&job.id).or_else(|| self.waiting.get_mut(&job.id)) else { return };
        sequence.held_back = 0;
        sequence.guidance.as_mut().expect("it asked").take_back(job);
    }

    /// How many of the running sequences have guides.
    pub fn guided(&self) -> usize {
        self.running.values().filter(|sequence| sequence.guidance.is_some()).count()
    }

    /// Whether a sequence is sitting out for its mask.
    pub fn is_held_back(&self) -> bool {
        self.running.values().any(|sequence| sequence.held_back > 0)
    }

    /// Whether a row of the step that was begun is still without its mask.
    pub fn awaits_masks(&self) -> bool {
        self.running.values().any(Sequence::awaits_mask)
    }

    /// Whether waiting for those would hold up any other sequence.
    pub fn has_other_work(&self) -> bool {
        !self.waiting.is_empty() || self.running.values().any(|it| it.held_back == 0 && !it.awaits_mask())
    }

    /// Takes back the rows whose masks are not there yet. The results of every earlier step must have been accepted.
    pub fn void_unmasked(&mut self, outputs: &mut [Output]) {
        for outputs in outputs.chunk_by_mut(|_, next| next.guess.is_some()) {
            let Some(sequence) = self.running.get_mut(&outputs[0].id).filter(|_| outputs[0].sampled) else { continue };
            if !take(&mut sequence.needs_mask) {
                continue;
            }
            if sequence.lacks_mask(sequence.fed) {
                outputs.iter_mut().for_each(|output| output.is_void = true);
                self.cache.undo_step(&mut sequence.holding);
                sequence.unfeed();
            } else {
                self.cache.keep_step(&mut sequence.holding);
            }
        }
    }

    /// Makes a sequence end when its row of the step that was begun is read.
    pub fn fail_guide(&mut self, id: SequenceId, reason: String) {
        self.running.entry(id).and_modify(|sequence| sequence.guide_failure = Some(reason));
    }
}

impl Sequence {
    fn awaits_mask(&self) -> bool {
        self.needs_mask && self.lacks_mask(self.fed)
    }

    /// Takes back its token in decode.
    fn unfeed(&mut self) {
        self.fed -= 1;
        self.drafts.model_fed = self.drafts.model_fed.map(|model_fed| model_fed.min(self.fed));
        self.drafts.has_state = false;
        self.held_back = 1;
    }
}
