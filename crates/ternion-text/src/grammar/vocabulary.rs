//! A model's tokens as grammars see them.

use std::sync::Arc;

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, panic_utils};

use super::parser::summary;
use crate::{Error, Form, Result, Tokenizer};

/// derivre's units of work for one mask, which are a few seconds' worth. Its default is for masks that hold up a batch.
const MASK_FUEL: u64 = 20_000_000;

pub struct Vocabulary {
    pub factory: ParserFactory,
    /// The first of 256 tokens of one byte each. They lie past the end of a mask, so the model never sees them.
    first_byte: u32,
    /// A mask of the tokens that have a quote, a bracket, a brace or a comma.
    pub signs: Vec<u32>,
}

impl Vocabulary {
    pub fn of(tokenizer: &Tokenizer, form: Form, size: usize, stop_tokens: &[u32]) -> Result<Self> {
        let stop_tokens: Vec<u32> = stop_tokens.iter().copied().filter(|&id| (id as usize) < size).collect();
        let markers = form.markers(tokenizer, true);
        let bytes = |id: u32| {
            let is_text =
                !stop_tokens.contains(&id) && (markers.contains(&id) || tokenizer.visible_token(id).is_some());
            if is_text { tokenizer.token_bytes(id) } else { Ok(Vec::new()) }
        };
        Self::new((0..size as u32).map(bytes).collect::<Result<_>>()?, &stop_tokens)
    }

    pub fn of_bytes() -> Result<Self> {
        Self::new((0..=u8::MAX).map(|byte| vec![byte]).chain([Vec::new()]).collect(), &[256])
    }

    /// A token with no bytes is never allowed.
    fn new(mut words: Vec<Vec<u8>>, stop_tokens: &[u32]) -> Result<Self> {
        let &first_stop = stop_tokens
            .first()
            .ok_or_else(|| Error::Schema("this model has no stop token to end a constrained answer".into()))?;
        let first_byte = words.len().next_multiple_of(u32::BITS as usize);
        words.resize(first_byte, Vec::new());
        words.extend((0..=u8::MAX).map(|byte| vec![byte]));
        // llguidance keeps a byte for itself that UTF-8 never uses.
        words.iter_mut().filter(|word| word.contains(&TokTrie::SPECIAL_TOKEN_MARKER)).for_each(Vec::clear);
        let factory = panic_utils::catch_unwind(|| {
            let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_stop), &words);
            let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(stop_tokens)));
            ParserFactory::new_simple(&tokens)
        });
        let mut factory = factory.map_err(|cause| Error::Tokenizer(summary(&cause)))?;
        // Each of these would end an answer in its middle. The grammar's size was checked when it was compiled.
        let limits = factory.quiet().limits_mut();
        limits.max_items_in_row = usize::MAX;
        limits.step_lexer_fuel = MASK_FUEL;
        limits.initial_lexer_fuel = MASK_FUEL;
        limits.precompute_large_lexemes = false;
        limits.verbose_errors = false;
        let has_sign = |word: &Vec<u8>| u32::from(word.iter().any(|byte| b"\"[]{},".contains(byte)));
        let bits = |words: &[Vec<u8>]| words.iter().rev().fold(0, |bits, word| bits << 1 | has_sign(word));
        Ok(Self { factory, first_byte: first_byte as u32, signs: words.chunks(u32::BITS as usize).map(bits).collect() })
    }

    pub fn bytes(&self, token: u32) -> &[u8] {
        self.factory.tok_env().tok_trie().token(token)
    }

    pub fn byte_token(&self, byte: u8) -> u32 {
        self.first_byte + u32::from(byte)
    }

    /// Clears the bits of the tokens that `keeps` refuses, unless that would leave none.
    pub fn narrow(&self, mask: &mut [u32], keeps: impl FnMut(&[u8]) -> bool) {
        self.narrow_among(mask, None, keeps);
    }

    /// Like [`Self::narrow`], but any token that is not in `suspects` is kept unasked. False if none would be left.
    pub fn narrow_among(
        &self,
        mask: &mut [u32],
        suspects: Option<&[u32]>,
        mut keeps: impl FnMut(&[u8]) -> bool,
    ) -> bool {
        let mut narrowed = mask.to_vec();
        for (at, word) in narrowed.iter_mut().enumerate() {
            let mut unseen = *word & suspects.map_or(u32::MAX, |suspects| suspects[at]);
            while unseen != 0 {
                let bit = unseen.trailing_zeros();
                unseen &= unseen - 1;
                if !keeps(self.bytes(at as u32 * u32::BITS + bit)) {
                    *word &= !(1 << bit);
                }
            }
        }
        let has_any = narrowed.iter().any(|&word| word != 0);
        if has_any {
            mask.copy_from_slice(&narrowed);
        }
        has_any
    }
}
