//! The operands of penalties and logit bias. The host sends each row's history with the step, so the device keeps none.

use bytemuck::{Pod, Zeroable};

use crate::Value;

/// Adjusts the logits of the tokens that each row has a record of, in this order:
///
/// 1. The bias is added.
/// 2. If the token is in the prompt or the output, a positive logit is divided by `repetition`, and a negative one is
///    multiplied by it.
/// 3. If it is in the output, `presence` is subtracted, and `frequency` for each time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalize {
    /// Changed in place.
    pub logits: Value,
    /// A [`PenaltyRow`] for each row of the logits.
    pub penalties: Value,
    /// The rows' [`TokenRecord`]s, end to end.
    pub records: Value,
    /// The tokens (`U32`) of an earlier step, as in [`crate::BasicOp::Embed`].
    pub sampled: Value,
}

/// One row's penalties, and where its history lies.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct PenaltyRow {
    /// Above zero. One changes nothing.
    pub repetition: f32,
    /// Zero changes nothing.
    pub frequency: f32,
    /// Zero changes nothing.
    pub presence: f32,
    /// Its first record and their count. Their tokens are distinct, and within the vocabulary.
    pub span: [u32; 2],
    /// The row of `sampled` with an output token that the records do not count yet, or [`Self::NONE_PENDING`]. That
    /// token need have no record, and is ignored if it is past the vocabulary.
    pub pending: u32,
}

impl PenaltyRow {
    /// The width of a `U32` value that holds one of these in each row.
    pub const WORDS: usize = size_of::<Self>() / 4;
    /// Says that the host has seen all of the row's output.
    pub const NONE_PENDING: u32 = u32::MAX;
    /// Leaves its row as it is.
    pub const NEUTRAL: Self =
        Self { repetition: 1.0, frequency: 0.0, presence: 0.0, span: [0, 0], pending: Self::NONE_PENDING };
}

/// What a sequence holds for or against one token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct TokenRecord {
    /// The token.
    pub token: u32,
    /// How often the output has it.
    pub in_output: u32,
    /// One if the prompt has it, or else zero.
    pub in_prompt: u32,
    /// Minus infinity bans it.
    pub bias: f32,
}

impl TokenRecord {
    /// The width of a `U32` value that holds one of these in each row.
    pub const WORDS: usize = size_of::<Self>() / 4;
}
