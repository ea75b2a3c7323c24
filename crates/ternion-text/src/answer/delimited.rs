//! Turns raw text between two delimiters, such as Gemma's `<|"|>`, into a JSON string.

use super::escape::escape;
use super::{Malformed, may_become};

/// Passes on what lies outside such strings as it is.
#[derive(Clone, Debug, Default)]
pub struct Requoter {
    /// What may be the beginning of a delimiter.
    held: String,
    is_in_string: bool,
}

impl Requoter {
    pub fn is_in_string(&self) -> bool {
        self.is_in_string
    }

    /// The JSON that `character` settles.
    pub fn push(&mut self, character: char, delimiter: &str) -> Result<String, Malformed> {
        self.held.push(character);
        if self.held == delimiter {
            self.held.clear();
            self.is_in_string = !self.is_in_string;
            // The space shows that this quote is the closing one.
            return Ok(if self.is_in_string { "\"" } else { "\" " }.into());
        }
        let mut json = String::new();
        while !may_become(&self.held, delimiter) {
            let first = self.held.remove(0);
            match self.is_in_string {
                true => escape(first.encode_utf8(&mut [0; 4]), &mut json),
                false if self.held.is_empty() => json.push(first),
                false => return Err(Malformed),
            }
        }
        Ok(json)
    }
}
