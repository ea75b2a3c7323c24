//! The operands of token masks, which structured output needs.

use crate::Value;

/// Sets each logit that its row's mask forbids to minus infinity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mask {
    /// Changed in place.
    pub logits: Value,
    /// For each row of the logits, its row of `masks` or [`Self::NONE`] (`U32`). So only masks in use are uploaded.
    pub choices: Value,
    /// Bit `t % 32` of word `t / 32` of a row (`U32`) allows token `t`. Bits past the vocabulary mean nothing.
    pub masks: Value,
}

impl Mask {
    /// Allows every token.
    pub const NONE: u32 = u32::MAX;
    /// The tokens in a word of a mask.
    pub const WORD_TOKENS: usize = u32::BITS as usize;

    /// The width of a mask.
    pub fn words(vocabulary: usize) -> usize {
        vocabulary.div_ceil(Self::WORD_TOKENS)
    }
}
