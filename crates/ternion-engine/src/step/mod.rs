//! One step as the device sees it: a flat list of tokens from any number of sequences.

mod fill;

use std::iter::repeat;
use std::ops::Range;

use bytemuck::cast_slice;
use ternion_plan::{Mask, NO_TOKEN, PenaltyRow, Ports, Query, SamplingRow, Sizes, TokenRecord, Value};

use crate::Model;
use crate::images::{Given, Images, Sight};
use crate::penalties::History;

/// The contents of a plan's input ports. It is cleared and refilled, so that decode allocates nothing.
#[derive(Debug, Default)]
pub struct Step {
    /// Whether the device has each pool of the KV cache, and so needs its block tables.
    has_pool: [bool; 2],
    pub model: Model,
    /// Whether its tokens come from the back end's shortcut.
    pub takes_shortcut: bool,
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// Empty unless the plan takes them.
    pub positions_by_length: Vec<[u32; 2]>,
    /// Of each token and of each output. Empty unless the plan takes them.
    pub adapters: Vec<u32>,
    pub output_adapters: Vec<u32>,
    /// Whether each token's embedding is given, its coordinates in turn, and its horizon. Each may be empty unless the plan takes it.
    pub is_given: Vec<u32>,
    pub coordinates: Vec<u32>,
    pub horizons: Vec<u32>,
    pub given: Vec<Given>,
    /// For each token, itself and those before it, latest first. Empty unless the plan has n-grams.
    pub ngrams: Vec<u32>,
    /// Empty unless a draft head takes them.
    pub next_tokens: Vec<u32>,
    pub next_positions: Vec<u32>,
    pub state_rows: Vec<u32>,
    /// In each pool.
    pub table_starts: [Vec<u32>; 2],
    pub spans: Vec<[u32; 2]>,
    pub slots: Vec<[u32; 2]>,
    pub tables: Vec<u32>,
    pub output_rows: Vec<u32>,
    pub settings: Vec<SamplingRow>,
    /// One for each output row, or none at all if no row has penalties.
    pub penalties: Vec<PenaltyRow>,
    /// Likewise, or none if no row is scored.
    pub queries: Vec<Query>,
    pub records: Vec<TokenRecord>,
    /// Whether a row may get a mask, which is made only once the step has gone forward.
    pub is_guided: bool,
    /// Each output row's mask, or none at all if no row has one.
    pub mask_choices: Vec<u32>,
    pub masks: Vec<u32>,
    /// Room for a mask that needs no guide.
    spare_mask: Vec<u32>,
}

impl Step {
    /// With room for the lists that grow as sequences do.
    pub fn new(capacity: Sizes) -> Self {
        let tables = Vec::with_capacity(capacity.table_entries);
        let records = Vec::with_capacity(capacity.records);
        Self { has_pool: capacity.blocks.map(|blocks| blocks > 0), tables, records, ..Self::default() }
    }

    /// The input ports that one copy carries, and their bytes, in the order that they lie in on the device. The tables
    /// have much more room than they use, so they are last, and the records go by themselves.
    pub fn inputs(&self, ports: Ports) -> [(Value, &[u8]); 11] {
        [
            (ports.output_rows, cast_slice(&self.output_rows)),
            (ports.settings, cast_slice(&self.settings)),
            (ports.penalties, cast_slice(&self.penalties)),
            (ports.queries, cast_slice(&self.queries)),
            (ports.tokens, cast_slice(&self.tokens)),
            (ports.batch.positions, cast_slice(&self.positions)),
            (ports.batch.table_starts, cast_slice(&self.table_starts[0])),
            (ports.window_table_starts, cast_slice(&self.table_starts[1])),
            (ports.batch.spans, cast_slice(&self.spans)),
            (ports.slots, cast_slice(&self.slots)),
            (ports.batch.tables, cast_slice(&self.tables)),
        ]
    }

    /// Those of its body. That does not depend on the outputs, so leaving them out lets more steps share a recording.
    pub fn sizes(&self, capacity: Sizes) -> Sizes {
        let longest = self.positions.iter().max().map_or(0, |&last| last as usize + 1);
        let singles = self.spans.iter().take_while(|&&[_, count]| count == 1).count();
        Sizes { tokens: self.tokens.len(), sequences: self.spans.len(), singles, outputs: 0, longest, ..capacity }
    }

    /// The body's inputs for some of its `tokens`, as a step that comes after one with those before them.
    pub fn part(&self, tokens: Range<usize>) -> Self {
        fn of<T: Copy>(list: &[T], tokens: &Range<usize>) -> Vec<T> {
            list.get(tokens.clone()).unwrap_or_default().to_vec()
        }
        let [start, end] = [tokens.start as u32, tokens.end as u32];
        let clip = |(&[first, count], &[from, to]): (&[u32; 2], &[u32; 2])| {
            let own = first.max(start)..(first + count).min(end);
            // A sequence that has begun goes on from the state that it left.
            (!own.is_empty())
                .then(|| ([own.start - start, own.end - own.start], [if first < start { to } else { from }, to]))
        };
        let axes = self.coordinates.len() / self.tokens.len();
        let (spans, slots) = self.spans.iter().zip(&self.slots).filter_map(clip).unzip();
        Self {
            tokens: of(&self.tokens, &tokens),
            positions: of(&self.positions, &tokens),
            positions_by_length: of(&self.positions_by_length, &tokens),
            adapters: of(&self.adapters, &tokens),
            is_given: of(&self.is_given, &tokens),
            coordinates: of(&self.coordinates, &(axes * tokens.start..axes * tokens.end)),
            horizons: of(&self.horizons, &tokens),
            given: self.given.iter().filter_map(|it| it.within(&tokens)).collect(),
            table_starts: self.table_starts.each_ref().map(|starts| of(starts, &tokens)),
            tables: self.tables.clone(),
            spans,
            slots,
            ..Self::default()
        }
    }

    pub fn clear_for(&mut self, model: Model) {
        self.model = model;
        self.takes_shortcut = false;
        self.tokens.clear();
        self.positions.clear();
        self.positions_by_length.clear();
        self.adapters.clear();
        self.output_adapters.clear();
        self.is_given.clear();
        self.coordinates.clear();
        self.horizons.clear();
        self.given.clear();
        self.ngrams.clear();
        self.next_tokens.clear();
        self.next_positions.clear();
        self.state_rows.clear();
        self.table_starts.iter_mut().for_each(Vec::clear);
        self.spans.clear();
        self.slots.clear();
        self.tables.clear();
        self.output_rows.clear();
        self.settings.clear();
        self.penalties.clear();
        self.queries.clear();
        self.records.clear();
        self.is_guided = false;
        self.mask_choices.clear();
        self.masks.clear();
    }

    /// Adds a sequence's `tokens`, the first of which is at `position`. Each of `tables` covers the last, and the recurrent
    /// state goes from the first of `slots` to the second.
    pub fn push(&mut self, tokens: &[u32], position: usize, tables: [&[u32]; 2], slots: [u32; 2]) {
        self.spans.push([self.tokens.len() as u32, tokens.len() as u32]);
        self.slots.push(slots);
        self.tokens.extend(tokens);
        self.positions.extend((position as u32..).take(tokens.len()));
        for pool in (0..tables.len()).filter(|&pool| self.has_pool[pool]) {
            self.table_starts[pool].resize(self.tokens.len(), self.tables.len() as u32);
            self.tables.extend(tables[pool]);
        }
    }

    /// Adds the token after the last, as a sequence of its own with the same blocks. A layer's keys are all written
    /// before any are read, so it sees those before it, and the step still takes decode's kernels and recordings.
    pub fn push_next(&mut self, token: u32, slots: [u32; 2]) {
        let last = self.tokens.len() - 1;
        self.spans.push([last as u32 + 1, 1]);
        self.slots.push(slots);
        self.tokens.push(token);
        self.positions.push(self.positions[last] + 1);
        self.table_starts.iter_mut().for_each(|starts| starts.extend(starts.last().copied()));
    }

    /// Says whether the sequence just added is [long](ternion_plan::Plan::long_from), for a plan that asks.
    pub fn set_length_of_last(&mut self, is_long: bool) {
        let new = self.positions[self.positions_by_length.len()..].iter();
        self.positions_by_length.extend(new.map(|&at| if is_long { [0, at] } else { [at, 0] }));
    }

    /// Says which adapter the sequence just added takes, for a plan that asks.
    pub fn set_adapter_of_last(&mut self, adapter: usize) {
        self.adapters.resize(self.tokens.len(), adapter as u32);
    }

    /// Adds the n-grams of this `size` of the sequence just added, given the tokens `before` it, latest first.
    pub fn set_ngrams_of_last(&mut self, size: usize, before: impl Iterator<Item = u32>) {
        self.ngrams.push(self.tokens[self.ngrams.len() / size]);
        self.ngrams.extend(before.chain(repeat(NO_TOKEN)).take(size - 1));
        self.continue_ngrams(size);
    }

    /// Likewise, for tokens that follow the last one which has them.
    pub fn continue_ngrams(&mut self, size: usize) {
        for &token in &self.tokens[self.ngrams.len() / size..] {
            let last = self.ngrams.len() - size;
            self.ngrams.push(token);
            self.ngrams.extend_from_within(last..last + size - 1);
        }
    }

    /// Says which `images` the sequence just added has, for a plan with this `sight`.
    pub fn set_images_of_last(&mut self, images: &Images, sight: Sight) {
        let first = self.is_given.len();
        let start = self.positions[first] as usize;
        let indices = start..start + self.tokens.len() - first;
        self.is_given.resize(self.tokens.len(), 0);
        images.given(indices.clone()).for_each(|given| self.give(first, given));
        if sight.has_axes {
            self.coordinates.extend(indices.clone().flat_map(|index| images.coordinates(index)));
        }
        if sight.is_two_way {
            self.horizons.extend(indices.map(|index| images.horizon(index) as u32));
        }
    }

    /// Replaces embeddings with those `given`, whose tokens count from the step's token at `first`.
    pub fn give(&mut self, first: usize, given: Given) {
        let tokens = first + given.tokens.start..first + given.tokens.end;
        self.is_given[tokens.clone()].fill(1);
        self.given.push(Given { tokens, ..given });
    }

    /// Whether a token sees a later one, so that the step cannot be run in parts.
    pub fn looks_ahead(&self) -> bool {
        self.horizons.iter().zip(&self.positions).any(|(horizon, position)| horizon > position)
    }

    /// Asks for a token to be sampled after the step's token at `row`, and returns its output row.
    pub fn output(&mut self, row: usize, settings: SamplingRow) -> u32 {
        self.output_rows.push(row as u32);
        self.output_adapters.extend(self.adapters.get(row));
        self.settings.push(settings);
        if !self.penalties.is_empty() {
            self.penalties.push(PenaltyRow::NEUTRAL);
        }
        if !self.queries.is_empty() {
            self.queries.push(Query::default());
        }
        self.settings.len() as u32 - 1
    }

    /// Penalizes the last output row. `history` lacks the tokens of `draft`, and that of the row `pending` of the step
    /// before. The logits are as wide as `vocabulary`.
    pub fn penalize_last(&mut self, history: &History, draft: &[u32], pending: Option<u32>, vocabulary: usize) {
        let first = self.records.len();
        history.write(draft, vocabulary, &mut self.records);
        let span = [first as u32, (self.records.len() - first) as u32];
        self.penalties.resize(self.settings.len() - 1, PenaltyRow::NEUTRAL);
        self.penalties.push(PenaltyRow { span, pending: pending.unwrap_or(PenaltyRow::NONE_PENDING), ..history.row });
    }

    /// Gives an output row a mask. It must have all of its output rows.
    pub fn mask(&mut self, row: usize, mask: &[u32]) {
        // Neighbours often have the same one, which is then uploaded once.
        if !self.masks.ends_with(mask) {
            self.masks.extend_from_slice(mask);
        }
        self.mask_choices.resize(self.settings.len(), Mask::NONE);
        self.mask_choices[row] = (self.masks.len() / mask.len() - 1) as u32;
    }

    /// Takes its tokens from the shortcut, which always reads the penalties. It must have all of its output rows.
    pub fn take_shortcut(&mut self) {
        self.takes_shortcut = true;
        self.penalties.resize(self.settings.len(), PenaltyRow::NEUTRAL);
    }

    /// Scores the last output row.
    pub fn query_last(&mut self, query: Query) {
        self.queries.resize(self.settings.len() - 1, Query::default());
        self.queries.push(query);
    }
}
