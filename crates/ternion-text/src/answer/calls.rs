//! Picks the calls out of an answer, and out of the end of thinking that the model forgot to close.

use std::mem::{replace, take};

use super::scanner::Scanner;
use super::{Part, Sequel};
use crate::{Form, Tool};

/// What a grammar has made of an answer. Only what it took for a call has been held to a tool's schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// There is none.
    Free,
    /// Text, and then calls from the first of the form's own openers on.
    Calls,
    /// Either calls or JSON, whose strings may spell anything.
    CallsOrJson,
}

/// Gives out calls while they are written. A call names a tool that was offered; all else is prose.
#[derive(Clone, Debug)]
pub struct CallReader {
    answer: Scanner,
    /// A grammar leaves thinking free, so with one, no call is taken from there.
    thought: Option<Thought>,
}

/// The calls that thinking ends with so far. They are drafts if anything follows them.
#[derive(Clone, Debug)]
struct Thought {
    scanner: Scanner,
    /// The text since the last prose.
    held: String,
    parts: Vec<Part>,
}

impl Thought {
    fn beside(answer: &Scanner) -> Self {
        Self { scanner: answer.for_thinking(), held: String::new(), parts: Vec::new() }
    }
}

impl CallReader {
    /// Reads calls of `tools` in `form`, and if the answer is free, in the common forms too.
    pub fn new(tools: &[Tool], form: Form, binding: Binding) -> Self {
        let answer = Scanner::new(tools.into(), form, binding);
        Self { thought: (binding == Binding::Free).then(|| Thought::beside(&answer)), answer }
    }

    /// Settles one message's text, and starts on another's, which is a call if it has a `recipient`.
    pub(super) fn next_message(&mut self, recipient: Option<usize>) -> Vec<Part> {
        let parts = self.answer.push("", Sequel::End);
        self.answer.begin_message(recipient);
        parts
    }

    /// Whether the next character is part of a call's arguments.
    pub(super) fn is_in_arguments(&self) -> bool {
        self.answer.is_in_arguments()
    }

    /// The parts that `piece` settles. The last piece settles everything.
    pub fn push(&mut self, piece: &str, sequel: Sequel) -> Vec<Part> {
        self.answer.push(piece, sequel)
    }

    /// The thinking that a `piece` of it settles, and the whole calls that it ends with if the answer ends here.
    pub fn push_thought(&mut self, piece: &str, sequel: Sequel) -> (String, Vec<Part>) {
        let Some(thought) = &mut self.thought else { return (piece.into(), Vec::new()) };
        thought.held += piece;
        for part in thought.scanner.push(piece, sequel) {
            match part {
                Part::Text(text) if text.trim().is_empty() => {}
                Part::Text(_) => thought.parts.clear(),
                Part::Call(_) | Part::Arguments(_) | Part::CallEnd => super::append(&mut thought.parts, part),
            }
        }
        let settled = thought.held.len() - thought.scanner.bytes_after_prose();
        let text: String = thought.held.drain(..settled).collect();
        match sequel {
            Sequel::More => (text, Vec::new()),
            Sequel::End | Sequel::Cut if thought.parts.last() == Some(&Part::CallEnd) => {
                (text, take(&mut thought.parts))
            }
            Sequel::End | Sequel::Cut => (text + &self.close_thought(), Vec::new()),
        }
    }

    /// The thinking that was held back, now that its closing tag has come.
    pub fn close_thought(&mut self) -> String {
        let Some(thought) = &mut self.thought else { return String::new() };
        replace(thought, Thought::beside(&self.answer)).held
    }
}
