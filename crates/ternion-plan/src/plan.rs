//! A model's forward pass as data, and the values through which the host talks to it.

use crate::{Batch, Graph, Mask, Op, Value};

/// The parts of a plan that are submitted separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// From tokens to hidden states, filling the cache.
    Body,
    /// From the hidden states of the output rows to their logits, by way of any last block that only they need.
    Head,
    /// Applies penalties and biases to the logits. It runs only if a row has some.
    Penalize,
    /// Rules out the tokens that may not come next. It runs only if a row has a mask.
    Mask,
    /// From logits to tokens.
    Sample,
    /// From logits to the log-probabilities of given or sampled tokens, and of the best guesses. It runs only if a row
    /// asks.
    Score,
    /// Stands in for the head, the penalties, the masks and sampling when no row needs all of its logits. It has no ops
    /// unless the head is dense.
    Screen,
}

impl Stage {
    /// Every stage, in order.
    pub const ALL: [Self; 7] =
        [Self::Body, Self::Head, Self::Penalize, Self::Mask, Self::Sample, Self::Score, Self::Screen];
}

/// The values through which the host talks to a plan.
#[derive(Clone, Copy)]
pub struct Ports {
    /// In: the step's token ids.
    pub tokens: Value,
    /// In: where they lie.
    pub batch: Batch,
    /// In: the slots of each sequence's recurrent state. See [`crate::State`].
    pub slots: Value,
    /// In: the tokens of the step whose logits are wanted.
    pub output_rows: Value,
    /// In: a [`crate::SamplingRow`] for each output.
    pub settings: Value,
    /// In: a [`crate::PenaltyRow`] for each output.
    pub penalties: Value,
    /// In: the [`crate::TokenRecord`]s that those refer to.
    pub records: Value,
    /// In: a [`crate::Query`] for each output.
    pub queries: Value,
    /// Out: each output's sampled token.
    pub sampled: Value,
    /// Out: the log-probabilities of each output's target, and of its most probable tokens.
    pub logprobs: Value,
    /// Out: those tokens.
    pub top_tokens: Value,
}

/// A model's forward pass, for any device and any batch.
#[derive(Clone)]
pub struct Plan {
    /// Its operands.
    pub graph: Graph,
    /// Its inputs and outputs.
    pub ports: Ports,
    /// The inputs that the host may write after the body is queued.
    pub mask: Mask,
    /// The ops of each of [`Stage::ALL`].
    pub stages: [Vec<Op>; Stage::ALL.len()],
    /// The width of the logits.
    pub vocabulary: usize,
}
