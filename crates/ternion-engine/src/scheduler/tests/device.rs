//! A pretend device whose next token is a hash of the sequence so far, which it keeps both in cache blocks and as a
//! recurrent state. Penalties move that token by a sum over the history, and a mask to the next that it allows.
//! A draft head takes that hash as its state.

use std::array::from_fn;
use std::collections::{HashMap, HashSet};

use ternion_plan::{
    BLOCK_TOKENS, FROM_SAMPLED, Mask, NO_SLOT, NO_TOKEN, PenaltyRow, Query, Result, SamplingRow, Sizes,
};

use crate::executor::Results;
use crate::pipeline::StepRunner;
use crate::scheduler::Resources;
use crate::speculation::DraftKind;
use crate::step::Step;
use crate::{Event, FinishReason, Logprobs, Model, Request};

pub const VOCABULARY: u32 = 200;
const WORDS: usize = VOCABULARY.div_ceil(32) as usize;

pub fn absorb(state: u32, token: u32) -> u32 {
    (state ^ token).wrapping_add(17).wrapping_mul(0x0100_0193).rotate_left(7)
}

/// What a token adds to that sum, each time that the output has it.
fn weight(token: u32) -> u32 {
    absorb(1, token) % 1000
}

/// Top-k leaves so few tokens that the output repeats itself.
fn choose(hash: u32, penalty: u32, settings: SamplingRow, allows: impl Fn(u32) -> bool) -> Option<u32> {
    let draw = absorb(hash.wrapping_add(penalty), settings.position);
    let favourite = draw.checked_rem(settings.top_k).map_or(draw % VOCABULARY, |rank| 1 + rank);
    (favourite..VOCABULARY).chain(0..favourite).find(|&token| allows(token))
}

fn has(mask: &[u32], token: u32) -> bool {
    (mask[token as usize / 32] >> (token % 32)) & 1 == 1
}

/// Shows the row and the target that a query met.
fn answer(hash: u32, Query { target, top }: Query) -> Logprobs {
    Logprobs { logprob: target as f32, top: vec![(hash, top as f32)] }
}

/// The events of `request` after its start, worked out with no scheduler.
pub fn alone(request: &Request) -> Vec<Event> {
    let prompt = &request.prompt;
    let mut output = Vec::new();
    let mut events = Vec::new();
    let query = |target| Query { target, top: request.logprobs.unwrap_or(0) as u32 };
    let mut hash = absorb(0, prompt[0]);
    for &token in &prompt[1..] {
        events.extend(request.score_prompt.then(|| Event::Scored(answer(hash, query(token)))));
        hash = absorb(hash, token);
    }
    let of_prompt: u32 = prompt.iter().collect::<HashSet<_>>().into_iter().sum();
    let (mut guide, mut mask) = (request.guide.clone(), [0; WORDS]);
    let finish = loop {
        let penalty = of_prompt + output.iter().copied().map(weight).sum::<u32>();
        let penalty = if request.penalties.repetition == 1.0 { 0 } else { penalty };
        let is_masked = match guide.as_mut().map_or(Ok(false), |guide| guide.allow(&mut mask)) {
            Ok(is_masked) => is_masked,
            Err(reason) => break FinishReason::GuideFailed(reason),
        };
        let settings = SamplingRow { position: (prompt.len() + output.len()) as u32, ..request.sampling };
        let allows = |token| !is_masked || has(&mask, token);
        let goes_on = |token| allows(token) && !request.stop_tokens.contains(&token);
        let early = choose(hash, penalty, settings, goes_on).filter(|_| output.len() < request.min_tokens);
        let Some(token) = early.or_else(|| choose(hash, penalty, settings, allows)) else {
            break FinishReason::GuideFailed("no token may come next".into());
        };
        if request.stop_tokens.contains(&token) {
            break FinishReason::Stop;
        }
        events.push(Event::Token(token, request.logprobs.map(|_| answer(hash, query(token)))));
        output.push(token);
        hash = absorb(hash, token);
        if output.len() == request.max_tokens {
            break FinishReason::Length;
        }
        if let Some(Err(reason)) = guide.as_mut().map(|guide| guide.advance(token)) {
            break FinishReason::GuideFailed(reason);
        }
    };
    [events, vec![Event::Finished(finish)]].concat()
}

/// An output row's token, and the answer to its query.
type Row = (u32, Option<Logprobs>);

pub struct Pretend {
    resources: Resources,
    runs_ahead: bool,
    /// The percentage of the draft model's tokens that differ from the main one's.
    pub draft_errors: u32,
    /// Of each model.
    caches: [HashMap<u32, [u32; BLOCK_TOKENS]>; 2],
    /// Likewise, each token with the hash up to it.
    windows: [HashMap<u32, [(u32, u32); BLOCK_TOKENS]>; 2],
    /// Likewise.
    states: [HashMap<u32, u32>; 2],
    /// A head's cache, with the hash up to each token and the token after it.
    followed: HashMap<u32, [(u32, u32); BLOCK_TOKENS]>,
    /// The hash up to each token of the step that was begun last.
    all_hashes: Vec<u32>,
    /// Of the output rows of the step that was begun last.
    hashes: Vec<u32>,
    sampled: Vec<u32>,
    /// What it was asked to do, in order.
    pub calls: Vec<&'static str>,
}

impl StepRunner for Pretend {
    type Tickets = Vec<Row>;

    fn runs_ahead(&self) -> bool {
        self.runs_ahead
    }

    fn begin(&mut self, step: &mut Step) -> Result<()> {
        self.calls.push("begin");
        check_sizes(step, self.resources.step);
        let tokens: Vec<u32> = step.tokens.iter().map(|&token| self.resolve(token)).collect();
        if step.model == Model::Draft && self.resources.draft_kind().is_some_and(DraftKind::is_head) {
            self.hashes = self.guess(step, &tokens);
            return Ok(());
        }
        let from_states = self.resources.recurrent.then(|| self.recur(step, &tokens));
        let from_cache = (self.resources.step.blocks[0] > 0).then(|| self.attend(step, &tokens));
        let from_window = self.resources.window.map(|window| self.attend_within(window, step, &tokens));
        let mut all = [from_states, from_cache, from_window].into_iter().flatten();
        let hashes = all.next().unwrap();
        assert!(all.all(|other| other == hashes));
        self.hashes = step.output_rows.iter().map(|&row| hashes[row as usize]).collect();
        self.all_hashes = hashes;
        Ok(())
    }

    fn conclude(&mut self, step: &Step) -> Result<Vec<Row>> {
        self.calls.push("conclude");
        assert_eq!(step.mask_choices.len(), if step.masks.is_empty() { 0 } else { self.hashes.len() });
        let sample = |(row, &hash): (usize, &u32)| {
            let penalty = step.penalties.get(row).map_or(0, |it| self.penalty(step, it));
            let mask = step.mask_choices.get(row).filter(|&&choice| choice != Mask::NONE);
            let mask = mask.map(|&choice| &step.masks[choice as usize * WORDS..][..WORDS]);
            let allows = |token| mask.is_none_or(|mask| has(mask, token));
            let token = choose(hash, penalty, step.settings[row], allows).unwrap_or(NO_TOKEN);
            let errs = step.model == Model::Draft && absorb(hash, 5) % 100 < self.draft_errors;
            if errs { (token + 1 + hash % 3) % (VOCABULARY + 1) } else { token }
        };
        if !self.hashes.is_empty() {
            self.sampled = self.hashes.iter().enumerate().map(sample).collect();
        }
        for (row, &next) in step.next_tokens.iter().enumerate() {
            self.follow(step, row, (self.all_hashes[row], self.resolve(next)));
        }
        let answer =
            |row: usize, it: &Query| answer(self.hashes[row], Query { target: self.resolve(it.target), ..*it });
        let result = |row: usize| (self.sampled[row], step.queries.get(row).map(|query| answer(row, query)));
        Ok((0..self.hashes.len()).map(result).collect())
    }

    fn collect(&mut self, rows: Vec<Row>, results: &mut Results) -> Result<()> {
        self.calls.push("collect");
        *results = Results { tokens: rows.iter().map(|&(token, _)| token).collect(), ..Results::default() };
        for Logprobs { logprob, top } in rows.into_iter().filter_map(|(_, answer)| answer) {
            results.logprobs.push(from_fn(|place| if place == 0 { logprob } else { top[0].1 }));
            results.top_tokens.push(from_fn(|place| if place == 0 { top[0].0 } else { NO_TOKEN }));
        }
        Ok(())
    }
}

impl Pretend {
    pub fn new(resources: Resources, runs_ahead: bool) -> Self {
        let (caches, windows, states, followed, all_hashes, hashes, sampled, calls) = Default::default();
        let draft_errors = 0;
        Self {
            resources,
            runs_ahead,
            draft_errors,
            caches,
            windows,
            states,
            followed,
            all_hashes,
            hashes,
            sampled,
            calls,
        }
    }

    fn follow(&mut self, step: &Step, row: usize, entry: (u32, u32)) {
        let position = step.positions[row] as usize;
        let block = step.tables[step.table_starts[0][row] as usize + position / BLOCK_TOKENS];
        self.followed.entry(block).or_default()[position % BLOCK_TOKENS] = entry;
    }

    /// A head's step. Each entry of its cache must lead to the next, except where a block was cached before another token.
    fn guess(&mut self, step: &Step, tokens: &[u32]) -> Vec<u32> {
        let states = Vec::from_iter(step.state_rows.iter().map(|&row| self.hashes[row as usize]));
        let has_head = self.resources.draft_kind() == Some(DraftKind::Head);
        for row in (0..tokens.len()).filter(|_| has_head) {
            let (position, table) = (step.positions[row] as usize, &step.tables[step.table_starts[0][row] as usize..]);
            assert_eq!(readers(step, 0, usize::MAX, table[position / BLOCK_TOKENS]), 1, "a shared block is written");
            self.follow(step, row, (states[row], tokens[row]));
            let entries = Vec::from_iter(table.iter().flat_map(|block| self.followed[block]).take(position + 1));
            for (at, pair) in (1usize..).zip(entries.windows(2)) {
                assert!(
                    absorb(pair[0].0, pair[0].1) == pair[1].0 || at.is_multiple_of(BLOCK_TOKENS),
                    "entry {at} is stale"
                );
            }
        }
        states.into_iter().zip(tokens).map(|(state, &token)| absorb(state, token)).collect()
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
        let states = &mut self.states[step.model as usize];
        for (index, (&[first, count], &[source, destination])) in step.spans.iter().zip(&step.slots).enumerate() {
            let is_continued = step.slots.get(index + 1).is_some_and(|&[next, _]| next == destination);
            assert!(!is_continued || step.spans.len() == tokens.len());
            let users = step.slots.iter().filter(|slots| slots.contains(&destination)).count();
            assert_eq!(users, 1 + usize::from(is_continued), "a slot is shared");
            let mut state = if source == NO_SLOT { 0 } else { states[&source] };
            for &token in &tokens[first as usize..][..count as usize] {
                state = absorb(state, token);
                hashes.push(state);
            }
            states.insert(destination, state);
        }
        hashes
    }

    /// The hash up to each token, from the cache.
    fn attend(&mut self, step: &Step, tokens: &[u32]) -> Vec<u32> {
        let mut hashes = Vec::new();
        let cache = &mut self.caches[step.model as usize];
        for &[first, count] in &step.spans {
            let first = first as usize;
            let count = count as usize;
            let table = &step.tables[step.table_starts[0][first] as usize..];
            let start = step.positions[first] as usize;
            for (position, &token) in (start..).zip(&tokens[first..][..count]) {
                let block = table[position / BLOCK_TOKENS];
                if position == start || position.is_multiple_of(BLOCK_TOKENS) {
                    assert_eq!(readers(step, 0, usize::MAX, block), 1, "a shared block is written");
                }
                cache.entry(block).or_default()[position % BLOCK_TOKENS] = token;
            }
            let seen = table.iter().flat_map(|block| cache[block]).take(start + count);
            let running = seen.scan(0, |hash, token| {
                *hash = absorb(*hash, token);
                Some(*hash)
            });
            hashes.extend(running.skip(start));
        }
        hashes
    }

    /// The hash up to each token, from the hash before it in the window. All of the window must follow from its start.
    fn attend_within(&mut self, window: usize, step: &Step, tokens: &[u32]) -> Vec<u32> {
        let cache = &mut self.windows[step.model as usize];
        let block_of = |row: usize, position| step.tables[step.table_starts[1][row] as usize + position / BLOCK_TOKENS];
        let mut hashes = Vec::new();
        for (row, &token) in tokens.iter().enumerate() {
            let position = step.positions[row] as usize;
            let before = position.checked_sub(1).map_or(0, |at| cache[&block_of(row, at)][at % BLOCK_TOKENS].1);
            hashes.push(absorb(before, token));
            if row == 0
                || position.is_multiple_of(BLOCK_TOKENS)
                || step.table_starts[1][row - 1] != step.table_starts[1][row]
            {
                assert_eq!(readers(step, 1, window, block_of(row, position)), 1, "a shared block is written");
            }
            cache.entry(block_of(row, position)).or_default()[position % BLOCK_TOKENS] = (token, hashes[row]);
        }
        // As on a device, all of a step's tokens are written before any is read.
        for &[first, count] in &step.spans {
            let start = step.positions[first as usize] as usize;
            let seen = (start + 1).saturating_sub(window)..start + count as usize;
            let entries = seen.map(|at| cache[&block_of(first as usize, at)][at % BLOCK_TOKENS]);
            let last = entries.reduce(|(_, before), (token, hash)| {
                assert_eq!(hash, absorb(before, token), "a block of the window was overwritten");
                (token, hash)
            });
            assert_eq!(last.unwrap().1, hashes[(first + count - 1) as usize]);
        }
        hashes
    }
}

/// How many of the step's tables in `pool` have `block` within the reach of their tokens.
fn readers(step: &Step, pool: usize, window: usize, block: u32) -> usize {
    let mut row = 0;
    let reads = |starts: &&[u32]| {
        let first = (step.positions[row] as usize + 1).saturating_sub(window) / BLOCK_TOKENS;
        row += starts.len();
        step.tables[starts[0] as usize..][first..=step.positions[row - 1] as usize / BLOCK_TOKENS].contains(&block)
    };
    step.table_starts[pool].chunk_by(|a, b| a == b).filter(reads).count()
}

fn check_sizes(step: &Step, most: Sizes) {
    assert!(step.tokens.len() <= most.tokens && step.spans.len() <= most.sequences);
    assert!(step.output_rows.len() <= most.outputs && step.tables.len() <= most.table_entries);
    assert!(step.records.len() <= most.records);
    assert!(step.tables.iter().all(|&block| (block as usize) < most.blocks[0].max(most.blocks[1])));
    let penalized = step.penalties.iter().any(|row| *row != PenaltyRow::NEUTRAL);
    assert_eq!(step.penalties.len(), if penalized { step.output_rows.len() } else { 0 });
    assert!([0, step.output_rows.len()].contains(&step.queries.len()));
}
