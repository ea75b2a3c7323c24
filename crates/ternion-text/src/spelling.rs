//! The bytes that a single token stands for, which need not be whole characters.

use crate::{Result, Tokenizer};

impl Tokenizer {
    /// What `id` adds in the middle of a text. A special token gives its spelling, and an unknown one nothing.
    pub fn token_bytes(&self, id: u32) -> Result<Vec<u8>> {
        let spelling = self.inner.id_to_token(id).unwrap_or_default();
        if let Some(byte) = fallback_byte(&spelling) {
            return Ok(vec![byte]);
        }
        let alone = self.decode_with_special(&[id])?;
        if alone.contains(char::REPLACEMENT_CHARACTER) {
            let byte = |character| (0..=u8::MAX).find(|&byte| byte_character(byte) == character);
            return Ok(spelling.chars().map(byte).collect::<Option<_>>().unwrap_or(alone.into_bytes()));
        }
        // The first token of a text may lose its leading space, and the second does not.
        let twice = self.decode_with_special(&[id, id])?;
        Ok(twice.strip_prefix(&alone).unwrap_or(&alone).into())
    }
}

/// The byte of a token that is spelled like `<0x0A>`.
pub fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// How byte-level vocabularies write a byte: the visible ones of Latin-1 as themselves, and the others from U+0100 on.
pub fn byte_character(byte: u8) -> char {
    let invisible_before = match byte {
        0..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 0x21,
        0xad => 0x43,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(invisible_before)).expect("these are Latin letters")
}
