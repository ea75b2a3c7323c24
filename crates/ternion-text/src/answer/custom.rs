//! A custom tool takes plain text, which the model writes as the one argument of a function.

use serde_json::Value;

use super::escape::Unescaper;
use crate::{Tool, json};

/// How the compact JSON of such arguments begins.
pub const OPENING: &str = r#"{"input":""#;

/// Picks the text out of a call's compact JSON as that streams.
#[derive(Clone, Debug)]
pub enum InputReader {
    /// The JSON so far.
    Waiting(String),
    Reading(Unescaper),
    Done,
}

impl InputReader {
    pub fn new() -> Self {
        Self::Waiting(String::new())
    }

    /// The text that more of the JSON settles.
    pub fn push(&mut self, json: &str) -> String {
        let mut text = String::new();
        for character in json.chars() {
            match self {
                Self::Waiting(held) => {
                    held.push(character);
                    if held == OPENING {
                        *self = Self::Reading(Unescaper::default());
                    }
                }
                Self::Reading(unescaper) if character == '"' && !unescaper.follows_backslash() => *self = Self::Done,
                Self::Reading(unescaper) => unescaper.push(character, &mut text),
                Self::Done => {}
            }
        }
        text
    }

    /// The text of whole arguments that began otherwise. Models make up a name for the argument, such as `patch`, and
    /// some write the tool's own JSON in place of the arguments.
    pub fn finish(self) -> String {
        let Self::Waiting(held) = self else { return String::new() };
        let Ok(Value::Object(arguments)) = json::parse(&held) else { return held };
        let only = arguments.values().next().filter(|_| arguments.len() == 1);
        match arguments.get(Tool::INPUT).or(only).and_then(Value::as_str) {
            Some(text) => text.into(),
            None if arguments.is_empty() => String::new(),
            None => held,
        }
    }
}
