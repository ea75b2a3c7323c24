//! A pretend device whose next token is a hash of the sequence so far, which it keeps both in cache blocks and as a
//! recurrent state. Penalties move that token by a sum over the history.

use std::collections::{HashMap, HashSet};

use ternion_plan::{BLOCK_TOKENS, FROM_SAMPLED, NO_SLOT, PenaltyRow, Query, Sizes};

use crate::scheduler::Resources;
use crate::step::Step;
use crate::{Event, Finish, Logprobs, Request};

pub const VOCABULARY: u32 = 200;

fn absorb(state: u32, token: u32) -> u32 {
    (state ^ token).wrapping_add(17).wrapping_mul(0x0100_0193).rotate_left(7)
}

/// What a token adds to that sum, each time that the output has it.
fn weight(token: u32) -> u32 {
    absorb(1, token) % 1000
}

fn choose(hash: u32, penalty: u32, position: u32) -> u32 {
    absorb(hash.wrapping_add(penalty), position) % VOCABULARY
}

/// Shows the row and the target that a query met.
fn answer(hash: u32, Query { target, top }: Query) -> Logprobs {
    Logprobs { logprob: target as f32, top: vec![(hash, top as f32)] }
}

/// The events of `request` after its start, worked out with no scheduler.
pub fn alone(request: &Request) -> Vec<Event> {
    let (prompt, mut output, mut events) = (&request.prompt, Vec::new(), Vec::new());
    let query = |target| Query { target, top: request.logprobs.unwrap_or(0) as u32 };
    let mut hash = absorb(0, prompt[0]);
    for &token in &prompt[1..] {
        events.extend(request.score_prompt.then(|| Event::Scored(answer(hash, query(token)))));
        hash = absorb(hash, token);
    }
    let of_prompt: u32 = prompt.iter().collect::<HashSet<_>>().into_iter().sum();
    while output.len() < request.max_tokens {
        let penalty = of_prompt + output.iter().copied().map(weight).sum::<u32>();
        let penalty = if request.penalties.repetition == 1.0 { 0 } else { penalty };
        let token = choose(hash, penalty, (prompt.len() + output.len()) as u32);
        if request.stop_tokens.contains(&token) {
            return [events, vec![Event::Finished(Finish::Stop)]].concat();
        }
        events.push(Event::Token(token, request.logprobs.map(|_| answer(hash, query(token)))));
        output.push(token);
        hash = absorb(hash, token);
    }
    [events, vec![Event::Finished(Finish::Length)]].concat()
}

/// An output row's token, and the answer to its query.
pub type Row = (u32, Option<Logprobs>);

#[derive(Default)]
pub struct Device {
    cache: HashMap<u32, [u32; BLOCK_TOKENS]>,
    states: HashMap<u32, u32>,
    sampled: Vec<u32>,
}

impl Device {
    pub fn run(&mut self, step: &Step, resources: Resources) -> Vec<Row> {
        check_sizes(step, resources.step);
        let tokens: Vec<u32> = step.tokens.iter().map(|&token| self.resolve(token)).collect();
        let from_states = resources.recurrent.then(|| self.recur(step, &tokens));
        let from_cache = (resources.step.blocks > 0).then(|| self.attend(step, &tokens));
        assert!(from_states.is_none() || from_cache.is_none() || from_states == from_cache);
        let hashes = from_states.or(from_cache).unwrap();

        let hashes: Vec<u32> = step.output_rows.iter().map(|&row| hashes[row as usize]).collect();
        let sample = |(row, &hash): (usize, &u32)| {
            choose(hash, step.penalties.get(row).map_or(0, |it| self.penalty(step, it)), step.settings[row].position)
        };
        if !hashes.is_empty() {
            self.sampled = hashes.iter().enumerate().map(sample).collect();
        }
        let answer =
            |row: usize, query: &Query| answer(hashes[row], Query { target: self.resolve(query.target), ..*query });
        (0..hashes.len()).map(|row| (self.sampled[row], step.queries.get(row).map(|it| answer(row, it)))).collect()
    }

    fn resolve(&self, token: u32) -> u32 {
        token.checked_sub(FROM_SAMPLED).map_or(token, |row| self.sampled[row as usize])
    }

    fn penalty(&self, step: &Step, row: &PenaltyRow) -> u32 {
        let records = &step.records[row.span[0] as usize..][..row.span[1] as usize];
        let pending = (row.pending != PenaltyRow::NONE_PENDING).then(|| weight(self.sampled[row.pending as usize]));
        records.iter().map(|it| it.in_prompt * it.token + it.in_output * weight(it.token)).chain(pending).sum()
    }

    /// The hash up to each token, from the states.
    fn recur(&mut self, step: &Step, tokens: &[u32]) -> Vec<u32> {
        let mut hashes = Vec::new();
        for (&[first, count], &[source, destination]) in step.spans.iter().zip(&step.slots) {
            assert_eq!(step.slots.iter().filter(|slots| slots.contains(&destination)).count(), 1, "a slot is shared");
            let mut state = if source == NO_SLOT { 0 } else { self.states[&source] };
            for &token in &tokens[first as usize..][..count as usize] {
                state = absorb(state, token);
                hashes.push(state);
            }
            self.states.insert(destination, state);
        }
        hashes
    }

    /// The hash up to each token, from the cache.
    fn attend(&mut self, step: &Step, tokens: &[u32]) -> Vec<u32> {
        let mut hashes = Vec::new();
        for &[first, count] in &step.spans {
            let (first, count) = (first as usize, count as usize);
            let (table, start) = (&step.tables[step.table_starts[first] as usize..], step.positions[first] as usize);
            for (position, &token) in (start..).zip(&tokens[first..][..count]) {
                let block = table[position / BLOCK_TOKENS];
                assert_eq!(step.tables.iter().filter(|&&it| it == block).count(), 1, "a shared block is written");
                self.cache.entry(block).or_default()[position % BLOCK_TOKENS] = token;
            }
            let seen = table.iter().flat_map(|block| self.cache[block]).take(start + count);
            let running = seen.scan(0, |hash, token| {
                *hash = absorb(*hash, token);
                Some(*hash)
            });
            hashes.extend(running.skip(start));
        }
        hashes
    }
}

fn check_sizes(step: &Step, most: Sizes) {
    assert!(step.tokens.len() <= most.tokens && step.spans.len() <= most.sequences);
    assert!(step.output_rows.len() <= most.outputs && step.tables.len() <= most.table_entries);
    assert!(step.tables.iter().all(|&block| (block as usize) < most.blocks));
    let penalized = step.penalties.iter().any(|row| *row != PenaltyRow::NEUTRAL);
    assert_eq!(step.penalties.len(), if penalized { step.output_rows.len() } else { 0 });
    assert!([0, step.output_rows.len()].contains(&step.queries.len()));
}
