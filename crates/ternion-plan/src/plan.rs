//! A model's forward pass as data, and the values through which the host talks to it.

use crate::{Batch, CachePool, Graph, Mask, NgramTable, Op, Sizes, Value};

/// The parts of a plan that are submitted separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// From tokens to hidden states, filling the cache.
    Body,
    /// From the hidden states of the output rows to their logits, by way of any last block that only they need. Or
    /// from each sequence's hidden states to its vector.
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
    /// The head, the penalties, the masks and sampling in one. It stands in for those four when no row needs all of its
    /// logits, on a back end that has a [`crate::Shortcut`] for it.
    Shortcut,
    /// Gives a draft head the hidden states of the outputs, and fills its cache for the step's tokens. It comes after
    /// sampling, since a head takes each token's state with the token after it.
    Follow,
}

impl Stage {
    /// Every stage, in order.
    pub const ALL: [Self; 8] =
        [Self::Body, Self::Head, Self::Penalize, Self::Mask, Self::Sample, Self::Score, Self::Shortcut, Self::Follow];

    /// How many rows it has in a step of these `sizes`.
    pub fn rows(self, sizes: Sizes) -> usize {
        if [Self::Body, Self::Follow].contains(&self) { sizes.tokens } else { sizes.outputs }
    }
}

/// The values through which the host talks to a plan.
#[derive(Clone, Copy)]
pub struct Ports {
    /// In: the step's token ids.
    pub tokens: Value,
    /// In: where they lie, with the block tables of [`CachePool::Full`].
    pub batch: Batch,
    /// In: where each token's table of [`CachePool::Window`] starts, among the same tables.
    pub window_table_starts: Value,
    /// In, if the plan has [`Plan::long_from`]: each token's position and then zero, or the reverse in a long sequence.
    pub positions_by_length: Value,
    /// In, if the plan has [`Plan::adapters`]: the number of the adapter that each token takes, or zero for none.
    pub adapters: Value,
    /// Likewise, for each output.
    pub output_adapters: Value,
    /// In, for [`Stage::Follow`]: the token after each, which may be [`crate::FROM_SAMPLED`] in the same step.
    pub next_tokens: Value,
    /// In, for a draft head: each token's position plus one.
    pub next_positions: Value,
    /// In, for a draft head: the output of the step before whose hidden state goes with each token.
    pub state_rows: Value,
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

impl Ports {
    /// Where the step's tokens lie in `pool`.
    pub fn batch_in(&self, pool: CachePool) -> Batch {
        match pool {
            CachePool::Full => self.batch,
            CachePool::Window => Batch { table_starts: self.window_table_starts, ..self.batch },
        }
    }
}

/// The inputs that only some plans have. All but `unpooled` have a row for every token of the step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OptionalInputs {
    /// See [`crate::Attention::horizons`].
    pub horizons: Option<Value>,
    /// Positions for RoPE (`U32`), on one axis or several, which need not be the tokens' indices in the cache.
    pub coordinates: Option<Value>,
    /// Which of a pair's texts each token belongs to (`U32`).
    pub token_types: Option<Value>,
    /// For each sequence, how many of its first tokens the pooling leaves out (`U32`).
    pub unpooled: Option<Value>,
    /// Whether each token's embedding is given (`U32`), and those embeddings.
    pub given_embeddings: Option<[Value; 2]>,
    /// The numbers that each token is made from, such as the pixels of a patch.
    pub patches: Option<Value>,
}

/// What a plan gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// Logits, from which the later stages sample. The host may write their masks after the body is queued.
    Logits(Mask),
    /// A row for each token, which the body writes.
    HiddenStates(Value),
    /// A row for each sequence, or for each of [`Plan::cell_tokens`], which the head writes.
    Pooled(Value),
}

/// A model's forward pass, for any device and any batch.
#[derive(Clone)]
pub struct Plan {
    /// Its operands.
    pub graph: Graph,
    /// The inputs and outputs that every plan has.
    pub ports: Ports,
    /// Its other inputs.
    pub inputs: OptionalInputs,
    /// The tables whose rows the host gives it. The host must then know each token before its step is queued.
    pub ngrams: Vec<NgramTable>,
    /// Its result.
    pub ending: Ending,
    /// The widest window among the layers of [`CachePool::Window`], if it has any.
    pub window: Option<usize>,
    /// The length from which a sequence is *long*, if that changes the keys of all of its tokens, as under LongRoPE.
    pub long_from: Option<usize>,
    /// How many adapters a token may choose from.
    pub adapters: usize,
    /// Set if its outputs are not its sequences, but *cells* of so many neighbouring tokens.
    pub cell_tokens: Option<usize>,
    /// The ops of each of [`Stage::ALL`]. Only a draft head has [`Stage::Follow`], which runs in its model's steps.
    pub stages: [Vec<Op>; Stage::ALL.len()],
}

impl Plan {
    /// The tokens of its longest n-gram, or zero.
    pub fn ngram_size(&self) -> usize {
        self.ngrams.iter().map(|table| table.hash.size()).max().unwrap_or(0)
    }
}
