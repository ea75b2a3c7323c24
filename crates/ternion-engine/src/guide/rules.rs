//! From what a guide allows to the mask that the device gets.

use ternion_plan::Mask;

use crate::{Guide, Request};

/// What a request rules out besides what its guide does.
#[derive(Clone)]
pub struct MaskRules {
    vocabulary: usize,
    banned: Vec<u32>,
    stop_tokens: Vec<u32>,
    /// The least position at which a stop token may come.
    earliest_stop: usize,
}

impl MaskRules {
    pub fn new(request: &Request, vocabulary: usize) -> Self {
        let stop_tokens = request.stop_tokens.iter().copied().filter(|&token| (token as usize) < vocabulary);
        let stop_tokens: Vec<u32> = stop_tokens.collect();
        let min_tokens = if stop_tokens.is_empty() { 0 } else { request.min_tokens };
        Self {
            vocabulary,
            banned: request.penalties.banned().collect(),
            stop_tokens,
            earliest_stop: request.prompt.len().saturating_add(min_tokens),
        }
    }

    /// The width of a mask.
    pub fn words(&self) -> usize {
        Mask::words(self.vocabulary)
    }

    /// Whether the token at `position` comes too early to end the sequence.
    pub fn forbids_stop(&self, position: usize) -> bool {
        position < self.earliest_stop
    }

    /// [`Guide::allow`] for the token at `position`, within these rules. It fails if no token is left, which on the
    /// device would look like damaged weights.
    pub fn fill(&self, guide: Option<&mut dyn Guide>, position: usize, mask: &mut [u32]) -> Result<bool, String> {
        if !guide.map_or(Ok(false), |guide| guide.allow(mask))? {
            if !self.forbids_stop(position) {
                return Ok(false);
            }
            mask.fill(u32::MAX);
        }
        if let Some(last) = mask.last_mut() {
            *last &= u32::MAX >> (self.vocabulary.next_multiple_of(Mask::WORD_TOKENS) - self.vocabulary);
        }
        if is_empty(mask) {
            return Err("no token may come next".into());
        }
        self.banned.iter().for_each(|&token| forbid(mask, token));
        if is_empty(mask) {
            return Err("the logit bias bans every token that may come next".into());
        }
        if self.forbids_stop(position) && self.allows_more_than_stops(mask) {
            self.stop_tokens.iter().for_each(|&token| forbid(mask, token));
        }
        Ok(true)
    }

    fn allows_more_than_stops(&self, mask: &[u32]) -> bool {
        let words = (0..).step_by(Mask::WORD_TOKENS).zip(mask).filter(|&(_, &word)| word != 0);
        let mut tokens = words.flat_map(|(first, _)| first..first + u32::BITS);
        tokens.any(|token| allows(mask, token) && !self.stop_tokens.contains(&token))
    }
}

pub fn allows(mask: &[u32], token: u32) -> bool {
    (mask[token as usize / Mask::WORD_TOKENS] >> (token % u32::BITS)) & 1 == 1
}

fn forbid(mask: &mut [u32], token: u32) {
    mask[token as usize / Mask::WORD_TOKENS] &= !(1 << (token % u32::BITS));
}

fn is_empty(mask: &[u32]) -> bool {
    mask.iter().all(|&word| word == 0)
}
