//! A tokenizer and a template for models that have none, because their weights are random.

use serde_json::{Map, Value, json};

use crate::spelling::byte_character;
use crate::{Result, Tokenizer};

/// A chat template that needs no special tokens.
pub const STAND_IN_TEMPLATE: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:";

impl Tokenizer {
    /// Reads a token for each byte of text. Every other token below `vocabulary` is written as its id and a space.
    pub fn stand_in(vocabulary: usize) -> Result<Self> {
        let spelling = |id: usize| match u8::try_from(id) {
            Ok(byte) => byte_character(byte).to_string(),
            Err(_) => format!("{id}{}", byte_character(b' ')),
        };
        let vocab: Map<String, Value> = (0..vocabulary).map(|id| (spelling(id), id.into())).collect();
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        let description = json!({"model": model, "pre_tokenizer": bytes, "decoder": bytes});
        Self::from_json(&description.to_string())
    }
}
