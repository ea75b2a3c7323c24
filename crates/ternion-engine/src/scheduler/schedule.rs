//! What the scheduler decides for one step. [`crate::step::Step::fill`] turns it into the device's buffers.

use std::ops::Range;

use crate::{Model, SequenceId};

/// It is cleared and refilled, so that decode allocates nothing.
#[derive(Debug, Default)]
pub struct Schedule {
    pub model: Model,
    /// In the order of the step's tokens.
    pub chunks: Vec<Chunk>,
    /// In the order of its output rows.
    pub outputs: Vec<Output>,
    /// The tokens of its drafts, end to end.
    pub drafts: Vec<u32>,
    /// For a draft head: the output of the step before whose hidden state goes with each token.
    pub state_rows: Vec<u32>,
    /// How many tokens the chunks have.
    pub tokens: usize,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub id: SequenceId,
    /// That of the first.
    pub position: usize,
    pub input: Input,
    /// The slots that its recurrent state is read from and written to.
    pub slots: [u32; 2],
}

#[derive(Clone, Copy, Debug)]
pub enum Input {
    /// This many of the tokens that the sequence has.
    Known(usize),
    /// The token of this output row of the step before, which the host has not read yet.
    Sampled(u32),
    /// One token, whichever the sequence has at that position.
    Given(u32),
    /// One token after those of the chunk before. To the device it is a sequence of its own with the same blocks.
    Next(u32),
}

/// What an output row of a step is for.
#[derive(Clone, Debug)]
pub struct Output {
    pub id: SequenceId,
    /// The step's token whose logits it takes.
    pub token_row: usize,
    /// That of the token which those predict.
    pub position: usize,
    /// True if that token is sampled, and false if it is a known one of the prompt.
    pub sampled: bool,
    /// Whether its log-probability is wanted.
    pub scored: bool,
    /// The output row of the step before with a token that the sequence's history lacks. That is the guess, if it has one.
    pub pending: Option<u32>,
    /// The tokens of [`Schedule::drafts`] that the history lacks.
    pub draft: Range<usize>,
    /// Its input, if that is of a draft.
    pub guess: Option<Guess>,
    /// True if it and the rows of its draft get masks, once the step has gone forward.
    pub needs_mask: bool,
    /// True if its mask came too late, so that its result is dropped.
    pub is_void: bool,
}

/// A token of a draft. Its row counts only if the sequence turns out to have it.
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub token: u32,
    pub(super) position: usize,
    /// The tokens before it in the draft.
    pub(super) depth: usize,
    pub(super) is_from_model: bool,
    /// Whether the draft model has it in its cache, as it has all of its own draft but the last.
    pub(super) is_fed_to_model: bool,
}

impl Schedule {
    pub(super) fn clear_for(&mut self, model: Model) {
        self.model = model;
        self.chunks.clear();
        self.outputs.clear();
        self.drafts.clear();
        self.state_rows.clear();
        self.tokens = 0;
    }

    pub(super) fn push(&mut self, id: SequenceId, position: usize, input: Input, slots: [u32; 2]) {
        self.chunks.push(Chunk { id, position, input, slots });
        self.tokens += match input {
            Input::Known(count) => count,
            Input::Sampled(_) | Input::Given(_) | Input::Next(_) => 1,
        };
    }

    /// A plain row that samples the token at `position`, after the last token so far.
    pub(super) fn sample_last(&self, id: SequenceId, position: usize) -> Output {
        Output {
            id,
            token_row: self.tokens - 1,
            position,
            sampled: true,
            scored: false,
            pending: None,
            draft: 0..0,
            guess: None,
            needs_mask: false,
            is_void: false,
        }
    }

    /// Returns its row.
    pub(super) fn output(&mut self, output: Output) -> u32 {
        self.outputs.push(output);
        self.outputs.len() as u32 - 1
    }
}
