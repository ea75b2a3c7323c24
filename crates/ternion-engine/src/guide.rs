//! Limits on a sequence's tokens, such as a grammar's.

use std::fmt::Debug;

use ternion_plan::Mask;

use crate::Penalties;

/// Limits the tokens that may come next in a sequence.
pub trait Guide: Send + Sync + Debug {
    /// Sets bit `t % 32` of word `t / 32` for each token that may come next, and clears the others; `mask` has
    /// `vocabulary.div_ceil(32)` words. `Ok(false)` means that any token may come, and `mask` is then unspecified.
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String>;
    /// Takes the token that came. Not called for a stop token. It may have been a fork that allowed the token.
    fn advance(&mut self, token: u32) -> Result<(), String>;
    /// A copy in the same state.
    fn fork(&self) -> Box<dyn Guide>;
}

impl Clone for Box<dyn Guide> {
    fn clone(&self) -> Self {
        self.fork()
    }
}

/// [`Guide::allow`], which here also fails if no token is left. On the device that would look like damaged weights.
pub fn fill_mask(
    guide: &mut dyn Guide,
    penalties: &Penalties,
    vocabulary: usize,
    mask: &mut [u32],
) -> Result<bool, String> {
    if !guide.allow(mask)? {
        return Ok(false);
    }
    if let Some(last) = mask.last_mut() {
        *last &= u32::MAX >> (vocabulary.next_multiple_of(Mask::WORD_TOKENS) - vocabulary);
    }
    let is_empty = |mask: &[u32]| mask.iter().all(|&word| word == 0);
    if is_empty(mask) {
        return Err("no token may come next".into());
    }
    for token in penalties.banned() {
        mask[token as usize / Mask::WORD_TOKENS] &= !(1 << (token % u32::BITS));
    }
    if is_empty(mask) { Err("the logit bias bans every token that may come next".into()) } else { Ok(true) }
}
