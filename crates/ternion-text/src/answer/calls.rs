//! Picks the calls out of an answer. What might be one is held back until it is whole, or turns out to be prose.

use std::sync::Arc;

use super::code::Code;
use super::syntax::{Miss, Parser, Progress};
use crate::{Call, Form, Tool};

/// Drops the white space around calls, and leaves all other text as it is.
#[derive(Clone, Debug)]
pub struct CallReader {
    tools: Arc<[Tool]>,
    /// Whether JSON with no marker would be a call here: only before any text.
    takes_bare: bool,
    follows_call: bool,
    code: Code,
    /// White space, which is given out unless a call comes next.
    space: String,
    held: String,
    /// How much of a call at the start of `held` has been looked through.
    progress: Progress,
}

impl CallReader {
    /// Reads calls of `tools` in any form that has a marker, and those of `form`.
    pub fn new(tools: &[Tool], form: Form) -> Self {
        let (code, space, held, progress) = Default::default();
        Self {
            tools: tools.into(),
            takes_bare: form.has_bare_calls(),
            follows_call: false,
            code,
            space,
            held,
            progress,
        }
    }

    /// The text and the calls that `piece` settles, the calls with no ids yet. The last piece settles everything.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, Vec<Call>) {
        self.held += piece;
        let (mut text, mut calls, mut at) = (String::new(), Vec::new(), 0);
        while let Some(character) = self.held[at..].chars().next() {
            if !self.code.takes(character) && matches!(character, '<' | '[' | '{') {
                let parser =
                    Parser { text: &self.held[at..], is_last, tools: &self.tools, progress: &mut self.progress };
                let parsed = parser.calls(self.takes_bare);
                if matches!(parsed, Err(Miss::Unfinished)) && !is_last {
                    break;
                }
                self.progress = Progress::default();
                if let Ok((found, length)) = parsed {
                    calls.extend(found);
                    self.space.clear();
                    (at, self.follows_call) = (at + length, true);
                    continue;
                }
            }
            at += character.len_utf8();
            if !character.is_whitespace() {
                text.extend(self.space.drain(..).chain([character]));
                (self.takes_bare, self.follows_call) = (false, false);
            } else if !self.follows_call {
                self.space.push(character);
            }
        }
        self.held.drain(..at);
        if is_last {
            text.extend(self.space.drain(..));
        }
        (text, calls)
    }
}
