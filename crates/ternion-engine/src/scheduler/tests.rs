//! Drives the scheduler against a pretend device whose next token is a hash of everything in the sequence's cache.

use std::collections::HashMap;

use super::*;

const CONTEXT: usize = 3 * BLOCK_TOKENS;
const STOP: u32 = 0;

fn next_token(history: impl Iterator<Item = u32>) -> u32 {
    history.fold(17u32, |hash, token| (hash ^ token).wrapping_mul(0x0100_0193).rotate_left(7)) % 40
}

fn alone(request: &Request) -> (Vec<u32>, Finish) {
    let mut tokens = Vec::new();
    while tokens.len() < request.max_tokens {
        match next_token(request.prompt.iter().chain(&tokens).copied()) {
            STOP => return (tokens, Finish::Stop),
            token => tokens.push(token),
        }
    }
    (tokens, Finish::Length)
}

#[derive(Default)]
struct Device {
    cache: HashMap<(u32, usize), u32>,
    sampled: Vec<u32>,
}

impl Device {
    fn run(&mut self, step: &Step) -> Vec<u32> {
        let slot = |row: usize, position: usize| {
            (step.tables[step.table_starts[row] as usize + position / BLOCK_TOKENS], position % BLOCK_TOKENS)
        };
        for (row, &token) in step.tokens.iter().enumerate() {
            let token = token.checked_sub(FROM_SAMPLED).map_or(token, |row| self.sampled[row as usize]);
            self.cache.insert(slot(row, step.positions[row] as usize), token);
        }
        let sample = |&row: &u32| {
            let positions = 0..=step.positions[row as usize] as usize;
            next_token(positions.map(|position| self.cache[&slot(row as usize, position)]))
        };
        self.sampled = step.output_rows.iter().map(sample).collect();
        self.sampled.clone()
    }
}

#[test]
fn batched_sequences_give_what_each_gives_alone_and_blocks_are_conserved() {
    for seed in 1..200u64 {
        let mut state = seed;
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        let (sequences, runs_ahead) = (1 + below(4), seed % 2 == 0);
        let blocks = sequences * CONTEXT / BLOCK_TOKENS;
        let tokens = sequences + below(50);
        let capacity = Sizes { tokens, sequences, outputs: sequences, blocks, table_entries: blocks, slots: 0 };
        let (mut scheduler, mut device, mut step) = (Scheduler::new(capacity), Device::default(), Step::default());
        let (mut live, mut in_flight, mut finished) = (HashMap::new(), Vec::new(), 0);

        for turn in 0.. {
            if turn < 60 && (turn == 59 || below(5) == 0) {
                let prompt: Vec<u32> = (0..1 + below(60)).map(|_| below(40) as u32).collect();
                let max_tokens = 1 + below(CONTEXT - prompt.len());
                let request = Request { prompt, max_tokens, sampling: SamplingRow::default(), stop_tokens: vec![STOP] };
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
            let mut all: Vec<u32> = held.chain(&scheduler.free_blocks).copied().collect();
            all.sort_unstable();
            assert_eq!(all, (0..blocks as u32).collect::<Vec<_>>(), "seed {seed}");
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
    let mut scheduler =
        Scheduler::new(Sizes { tokens: 8, sequences: 1, outputs: 1, blocks: 1, table_entries: 1, slots: 0 });
    let request = Request { prompt: vec![1], max_tokens: 5, sampling: SamplingRow::default(), stop_tokens: vec![] };
    let (id, mut events) = (scheduler.submit(request), Vec::new());
    scheduler.schedule(&mut Step::default(), &mut Vec::new());
    scheduler.accept(id, NO_TOKEN, &mut events);
    assert_eq!(events, [Event::Finished(id, Finish::Fault)]);
    assert!(scheduler.is_idle());
}
