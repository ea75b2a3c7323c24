//! The escapes in strings, a character at a time.

use std::fmt::Write;
use std::mem::take;

/// Reads JSON's escapes, and Python's `\'`. Any other stands for itself, as in `\d+` or `C:\users`.
#[derive(Clone, Debug, Default)]
pub struct Unescaper {
    /// An escape that has begun.
    held: String,
    /// The first half of a surrogate pair.
    high: Option<u16>,
}

impl Unescaper {
    /// Whether a quote that came next would be text.
    pub fn follows_backslash(&self) -> bool {
        self.held == "\\"
    }

    /// Adds to `text` what `character` settles.
    pub fn push(&mut self, character: char, text: &mut String) {
        if self.follows_backslash() && character != 'u' {
            let meant = match character {
                '"' | '\'' | '\\' | '/' => Some(character),
                'n' => Some('\n'),
                'r' => Some('\r'),
                't' => Some('\t'),
                'b' => Some('\u{8}'),
                'f' => Some('\u{c}'),
                _ => None,
            };
            if meant.is_some() {
                self.held.clear();
            }
            self.flush(text);
            text.push(meant.unwrap_or(character));
        } else if self.follows_backslash() || !self.held.is_empty() && character.is_ascii_hexdigit() {
            self.held.push(character);
            if self.held.len() == r"\u0000".len() {
                let unit = u16::from_str_radix(&take(&mut self.held)[2..], 16).expect("four hexadecimal digits");
                self.push_unit(unit, text);
            }
        } else if character == '\\' {
            if !self.held.is_empty() {
                self.flush(text);
            }
            self.held.push(character);
        } else {
            self.flush(text);
            text.push(character);
        }
    }

    /// Adds what is held, which no escape came of.
    pub fn flush(&mut self, text: &mut String) {
        text.extend(self.high.take().map(|_| char::REPLACEMENT_CHARACTER));
        text.extend(self.held.drain(..));
    }

    fn push_unit(&mut self, unit: u16, text: &mut String) {
        if (0xd800..0xdc00).contains(&unit) {
            self.flush(text);
            self.high = Some(unit);
            return;
        }
        let units = self.high.take().into_iter().chain([unit]);
        text.extend(char::decode_utf16(units).map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER)));
    }
}

/// Adds `text` as the inside of a JSON string.
pub fn escape(text: &str, json: &mut String) {
    for character in text.chars() {
        match character {
            '"' | '\\' => json.extend(['\\', character]),
            '\n' => *json += r"\n",
            '\r' => *json += r"\r",
            '\t' => *json += r"\t",
            ..' ' => write!(json, r"\u{:04x}", u32::from(character)).expect("a string takes any text"),
            _ => json.push(character),
        }
    }
}

/// `text` as a JSON string.
pub fn quoted(text: &str) -> String {
    let mut json = String::from('"');
    escape(text, &mut json);
    json + "\""
}
