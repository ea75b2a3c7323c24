//! The operands of the op that reports log-probabilities.

use bytemuck::{Pod, Zeroable};

use crate::Value;

/// The log-softmax of each row of the logits, at one token and at the most probable ones. A row that would give
/// [`crate::NO_TOKEN`] has NaN for its target, and no most probable tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogProb {
    /// The logits.
    pub logits: Value,
    /// A [`Query`] for each row.
    pub queries: Value,
    /// The tokens (`U32`) that were sampled last, as in [`crate::BasicOp::Embed`].
    pub sampled: Value,
    /// The most probable tokens (`U32`), best first and the lower id first among equals. [`crate::NO_TOKEN`] fills the
    /// places that were not asked for, or that the vocabulary is too small for.
    pub top_tokens: Value,
    /// The target's log-probability, and then that of each of `top_tokens`, or minus infinity where there is none.
    pub out: Value,
}

/// What is asked of one row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Query {
    /// A token, or with [`crate::FROM_SAMPLED`] a row of the sampled ones. One past the vocabulary gives NaN.
    pub target: u32,
    /// How many of the most probable tokens are wanted.
    pub top: u32,
}

impl Query {
    /// The width of a `U32` value that holds one of these in each row.
    pub const WORDS: usize = size_of::<Self>() / 4;
    /// The most probable tokens that a model's plan has room for.
    pub const MAX_TOP: usize = 20;
}
