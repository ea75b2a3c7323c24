//! Keeps a form's control tokens out of prose, where a stray one or a call that went wrong has left them.

use std::mem::take;

use super::code::Code;
use super::may_become;

/// Leaves those in Markdown's code, where they are being shown.
#[derive(Clone, Debug)]
pub struct ControlFilter {
    controls: &'static [&'static str],
    /// What may be the beginning of one.
    held: String,
    code: Code,
    line_has_text: bool,
}

impl ControlFilter {
    pub fn new(controls: &'static [&'static str]) -> Self {
        Self { controls, held: String::new(), code: Code::default(), line_has_text: false }
    }

    /// The text that `piece` settles.
    pub fn push(&mut self, piece: &str) -> String {
        if self.controls.is_empty() {
            return piece.into();
        }
        let mut text = String::new();
        for character in piece.chars() {
            let is_code = self.code.takes(character, !self.line_has_text);
            self.line_has_text = character != '\n' && (self.line_has_text || !character.is_whitespace());
            self.held.push(character);
            if !is_code && self.controls.contains(&self.held.as_str()) {
                self.held.clear();
            }
            while !self.controls.iter().any(|control| may_become(&self.held, control)) {
                text.push(self.held.remove(0));
            }
        }
        text
    }

    /// The text still held back, which no control token came of.
    pub fn finish(&mut self) -> String {
        take(&mut self.held)
    }
}
