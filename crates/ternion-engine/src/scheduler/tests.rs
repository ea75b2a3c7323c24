//! Drives the scheduler against a pretend device whose next token is a hash of the sequence so far, which it
//! keeps both in cache blocks and as a recurrent state. Penalties move that token by a sum over the history.

use std::collections::HashMap;

use ternion_plan::PenaltyRow;

use super::*;

const CONTEXT: usize = 3 * BLOCK_TOKENS;
const STOP: u32 = 0;
const VOCABULARY: u32 = 40;

fn absorb(state: u32, token: u32) -> u32 {
    (state ^ token).wrapping_add(17).wrapping_mul(0x0100_0193).rotate_left(7)
}

/// What a token adds to that sum, each time that the output has it.
fn weight(token: u32) -> u32 {
    absorb(1, token) % 1000
}

fn request(prompt: Vec<u32>, max_tokens: usize, penalties: Penalties) -> Request {
    Request { prompt, max_tokens, sampling: SamplingRow::default(), penalties, stop_tokens: vec![STOP] }
}

fn alone(request: &Request) -> (Vec<u32>, Finish) {
    let mut tokens = Vec::new();
    while tokens.len() < request.max_tokens {
        let hash = request.prompt.iter().chain(&tokens).copied().fold(0, absorb);
        let in_prompt = (0..VOCABULARY).filter(|token| request.prompt.contains(token));
        let penalty = in_prompt.chain(tokens.iter().copied().map(weight)).sum::<u32>();
        match hash.wrapping_add(if request.penalties.repetition == 1.0 { 0 } else { penalty }) % VOCABULARY {
            STOP => return (tokens, Finish::Stop),
            token => tokens.push(token),
        }
    }
    (tokens, Finish::Length)
}

fn has_each_once<'a>(indices: impl Iterator<Item = &'a u32>, count: usize) -> bool {
    let mut indices: Vec<u32> = indices.copied().collect();
    indices.sort_unstable();
    indices.into_iter().eq(0..count as u32)
}

#[derive(Default)]
struct Device {
    attends: bool,
    cache: HashMap<(u32, usize), u32>,
    states: HashMap<u32, u32>,
    sampled: Vec<u32>,
}

impl Device {
    fn run(&mut self, step: &Step) -> Vec<u32> {
        let resolve = |&token: &u32| token.checked_sub(FROM_SAMPLED).map_or(token, |row| self.sampled[row as usize]);
        let tokens: Vec<u32> = step.tokens.iter().map(resolve).collect();
        let hashes = self.recur(step, &tokens);
        if self.attends {
            assert_eq!(self.attend(step, &tokens), hashes);
        } else {
            assert_eq!(step.tables, []);
        }
        let any_penalized = step.penalties.iter().any(|row| *row != PenaltyRow::NEUTRAL);
        assert_eq!(step.penalties.len(), if any_penalized { step.output_rows.len() } else { 0 });
        let penalties = step.penalties.iter().map(|row| self.penalty(step, row)).chain(std::iter::repeat(0));
        let sample = |(&row, penalty): (&u32, u32)| hashes[row as usize].wrapping_add(penalty) % VOCABULARY;
        self.sampled = step.output_rows.iter().zip(penalties).map(sample).collect();
        self.sampled.clone()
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
        let place = |row: usize, position: usize| {
            (step.tables[step.table_starts[row] as usize + position / BLOCK_TOKENS], position % BLOCK_TOKENS)
        };
        for (row, &token) in tokens.iter().enumerate() {
            self.cache.insert(place(row, step.positions[row] as usize), token);
        }
        let hash = |row: usize| {
            (0..=step.positions[row] as usize).map(|position| self.cache[&place(row, position)]).fold(0, absorb)
        };
        (0..tokens.len()).map(hash).collect()
    }
}

#[test]
fn batched_sequences_give_what_each_gives_alone_and_blocks_and_slots_are_conserved() {
    for seed in 1..200u64 {
        let mut state = seed;
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        let (sequences, runs_ahead, attends) = (1 + below(4), seed % 2 == 0, seed % 3 != 0);
        let blocks = if attends { sequences * CONTEXT / BLOCK_TOKENS } else { 0 };
        let tokens = sequences + below(50);
        let (slots, records) = (sequences, sequences * VOCABULARY as usize);
        let capacity =
            Sizes { tokens, sequences, outputs: sequences, blocks, table_entries: blocks, slots, records, longest: 0 };
        let (mut scheduler, mut device, mut step) =
            (Scheduler::new(capacity), Device { attends, ..Device::default() }, Step::default());
        let (mut live, mut in_flight, mut finished) = (HashMap::new(), Vec::new(), 0);

        for turn in 0.. {
            if turn < 60 && (turn == 59 || below(5) == 0) {
                let prompt: Vec<u32> = (0..1 + below(60)).map(|_| below(VOCABULARY as usize) as u32).collect();
                let max_tokens = 1 + below(CONTEXT - prompt.len());
                let penalties = Penalties { repetition: [1.0, 1.5][below(2)], ..Penalties::default() };
                let request = request(prompt, max_tokens, penalties);
                live.insert(scheduler.submit(request.clone()), (alone(&request), Vec::new()));
            }
            if turn < 59 && below(12) == 0 {
                let cancelled = SequenceId(1 + below(6) as u64);
                scheduler.remove(cancelled);
                live.remove(&cancelled);
            }
            let mut owners = Vec::new();
            scheduler.schedule(&mut step, &mut owners);
            assert!(step.tokens.len() <= capacity.tokens && step.spans.len() <= sequences);
            let mut results: Vec<_> = owners.into_iter().zip(device.run(&step)).collect();
            if runs_ahead {
                std::mem::swap(&mut results, &mut in_flight);
            }
            let mut events = Vec::new();
            results.into_iter().for_each(|(id, token)| scheduler.accept(id, token, &mut events));
            for event in events {
                match event {
                    Event::Token(id, token) => live.get_mut(&id).unwrap().1.push(token),
                    Event::Finished(id, finish) => {
                        let (expected, tokens) = live.remove(&id).unwrap();
                        assert_eq!((tokens, finish), expected, "seed {seed}");
                        finished += 1;
                    }
                }
            }
            let held = scheduler.running.iter().flat_map(|sequence| &sequence.blocks);
            assert!(has_each_once(held.chain(&scheduler.free_blocks), blocks), "seed {seed}");
            let held = scheduler.running.iter().map(|sequence| &sequence.slot);
            assert!(has_each_once(held.chain(&scheduler.free_slots), capacity.slots), "seed {seed}");
            if turn >= 60 && scheduler.is_idle() {
                break;
            }
            assert!(turn < 5000, "seed {seed} makes no progress");
        }
        assert!(live.is_empty() && finished > 0, "seed {seed}");
    }
}

#[test]
fn logits_without_an_answer_end_the_sequence_with_a_fault() {
    let mut scheduler = Scheduler::new(Sizes { tokens: 8, sequences: 1, outputs: 1, slots: 1, ..Sizes::default() });
    let (id, mut events) = (scheduler.submit(request(vec![1], 5, Penalties::default())), Vec::new());
    scheduler.schedule(&mut Step::default(), &mut Vec::new());
    scheduler.accept(id, NO_TOKEN, &mut events);
    assert_eq!(events, [Event::Finished(id, Finish::Fault)]);
    assert!(scheduler.is_idle());
}
