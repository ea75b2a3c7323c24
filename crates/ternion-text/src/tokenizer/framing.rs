//! The inputs of encoders: one text or a pair, within the tokenizer's special tokens or within a form.

use tokenizers::{Encoding, Token};

use super::{Tokenizer, failure};
use crate::disguise::{Controls, disguise};
use crate::{Conversation, Result};

impl Tokenizer {
    /// The ids of one text or of a pair, with the special tokens around them, and then the type of each.
    pub fn frame(&self, first: &[u32], second: Option<&[u32]>) -> Result<[Vec<u32>; 2]> {
        let encoding = |ids: &[u32], type_id| {
            Encoding::from_tokens(ids.iter().map(|&id| Token::new(id, String::new(), (0, 0))).collect(), type_id)
        };
        let framed = self.inner.post_process(encoding(first, 0), second.map(|ids| encoding(ids, 1)), true);
        framed.map(|it| [it.get_ids().to_vec(), it.get_type_ids().to_vec()]).map_err(failure)
    }

    /// Like [`Self::encode_rendered`], but it may stop once it has more than `wanted` ids, of which those are right.
    pub fn encode_start(&self, text: &str, wanted: usize) -> Result<Vec<u32>> {
        // A cut changes only the tokens of the word that it splits.
        const SPARE_TOKENS: usize = 256;
        let mut bytes = 64 << 10;
        loop {
            let ids = self.encode_rendered(&text[..text.floor_char_boundary(bytes)])?;
            if bytes >= text.len() || ids.len() > wanted + SPARE_TOKENS {
                return Ok(ids);
            }
            bytes *= 2;
        }
    }

    /// The ids of the text that `lay_out` makes of `conversation`. A special token that a message spells stays text.
    pub fn encode_laid_out(
        &self,
        mut conversation: Conversation,
        lay_out: impl FnOnce(&Conversation) -> Result<String>,
    ) -> Result<Vec<u32>> {
        let controls = Controls::new(self.added_tokens().filter(|&(_, special)| special).map(|(token, _)| token));
        let originals = disguise(&mut conversation, &controls)?;
        let text = lay_out(&conversation)?;
        match originals.is_empty() {
            true => self.encode_rendered(&text),
            false => self.encode_disguised(&text, |it| originals.get(&it).copied().unwrap_or(it)),
        }
    }

    /// Whether `id` is that of a special token.
    pub fn is_special_id(&self, id: u32) -> bool {
        self.visible_token(id).is_none()
    }
}
