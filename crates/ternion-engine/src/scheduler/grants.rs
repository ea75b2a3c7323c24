//! How many tokens each running sequence gets in a step.

use std::cmp::Reverse;

use super::sequence::Sequence;
use super::{Resources, Scheduler};

/// The most tokens in a tile of any GPU's products.
const TILE_TOKENS: usize = 256;

impl Scheduler {
    /// Decode gets a token each. The oldest prompt gets half of what prompts may have, and the shortest get the rest,
    /// so that a long prompt holds up no short one and is not held up for ever itself. A prompt counts as longer by what
    /// the others of its group have had, so many short prompts in one request count as one long one.
    pub fn grant_tokens(&mut self) {
        self.ration_records();
        let Resources { step, beside_decode, recurrent, serves, .. } = self.resources;
        let may_decode = serves || self.running.values().all(Sequence::is_decoding);
        let mut decoding = 0;
        let mut prompts = Vec::new();
        for sequence in self.running.values_mut() {
            sequence.granted = 0;
            if sequence.held_back > 0 {
                sequence.held_back += 1;
            } else if sequence.crowded_out > 0 {
                continue;
            } else if !sequence.is_decoding() {
                prompts.push(sequence);
            } else if may_decode {
                sequence.granted = sequence.ready();
                decoding += sequence.granted;
            }
        }
        // A GPU takes as long for a part of a tile as for all of it, so the step as a whole ends on a tile's edge.
        let overhang = if beside_decode >= 2 * TILE_TOKENS { decoding % TILE_TOKENS } else { 0 };
        let share = if decoding == 0 { step.tokens } else { beside_decode - overhang };
        let mut tokens = share.min(step.tokens - decoding);
        // Each prompt may end in an output row, and one that is scored has a row for every token.
        let mut scored_rows = step.outputs - decoding - prompts.iter().filter(|it| !it.is_scoring()).count();

        // An image that must be read whole may take the rest of the step too.
        let mut spare = step.tokens - decoding - tokens;

        let half = tokens.div_ceil(2);
        let mut grant = |sequence: &mut Sequence, most: usize| {
            let most = if sequence.is_scoring() { most.min(scored_rows) } else { most };
            let start = sequence.fed + sequence.granted;
            let mut more = (sequence.ready() - sequence.granted).min(most).min(tokens);
            let least = sequence.images.horizon(start) + 1 - start;
            if sequence.granted == 0 && (1..least).contains(&more) && least <= tokens + spare {
                more = least;
            }
            let more = sequence.images.last_end(start..start + more) - start;
            sequence.granted += more;
            spare -= more.saturating_sub(tokens);
            tokens = tokens.saturating_sub(more);
            scored_rows -= if sequence.is_scoring() { more } else { 0 };
        };
        prompts.iter_mut().min_by_key(|it| it.turn).into_iter().for_each(|oldest| grant(oldest, half));
        prompts.sort_by_key(|it| it.ready() - it.granted + self.groups[&it.group].prefilled - it.prefilled);
        for sequence in prompts {
            grant(sequence, usize::MAX);
            let end = self.cache.extend_window(&mut sequence.holding, sequence.fed + sequence.granted);
            sequence.granted = sequence.images.last_end(sequence.fed..end) - sequence.fed;
            if recurrent && serves {
                sequence.align_grant();
            }
            // All of the chunk waits, since cutting it would make the rounding depend on the clock.
            if sequence.granted == sequence.ready() && sequence.lacks_mask(sequence.tokens.len()) {
                sequence.granted = 0;
                sequence.held_back = 1;
            }
            sequence.prefilled += sequence.granted;
            self.groups.entry(sequence.group).and_modify(|group| group.prefilled += sequence.granted);
        }
    }

    /// A step has room for the longest history, but not for a batch of those. Where they overflow it, they take turns.
    fn ration_records(&mut self) {
        let mut room = self.resources.step.records;
        if self.running.values().map(|sequence| sequence.records(0)).sum::<usize>() <= room {
            return self.running.values_mut().for_each(|sequence| sequence.crowded_out = 0);
        }
        let mut sequences: Vec<_> = self.running.values_mut().filter(|sequence| sequence.held_back == 0).collect();
        sequences.sort_by_key(|sequence| Reverse(sequence.crowded_out));
        for sequence in sequences {
            let left = room.checked_sub(sequence.records(0));
            sequence.crowded_out = if left.is_some() { 0 } else { sequence.crowded_out + 1 };
            room = left.unwrap_or(room);
        }
    }
}
