//! Picks the calls out of an answer. What might be one is held back until it is whole, or turns out to be prose.

use std::sync::Arc;

use super::code::Code;
use super::syntax::{Miss, Parser, Progress};
use crate::form::OPENERS;
use crate::{Call, Form, Tool};

/// Each call that never ends is looked through to the answer's end, so after this many the rest is text.
const MAX_UNFINISHED: usize = 16;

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

/// Drops the white space around calls, but for some to keep two texts apart. It leaves all other text as it is.
#[derive(Clone, Debug)]
pub struct CallReader {
    tools: Arc<[Tool]>,
    form: Form,
    binding: Binding,
    place: Place,
    /// White space, which is given out unless a call comes next.
    space: String,
    held: String,
    /// How much of a call at the start of `held` has been looked through.
    progress: Progress,
}

/// What came before the text that is held.
#[derive(Clone, Debug, Default)]
struct Place {
    code: Code,
    has_text: bool,
    line_has_text: bool,
    follows_call: bool,
    unfinished_calls: usize,
}

impl CallReader {
    /// Reads calls of `tools` in `form`, and if the answer is free, in any other form that has an opener.
    pub fn new(tools: &[Tool], form: Form, binding: Binding) -> Self {
        let (place, space, held, progress) = Default::default();
        Self { tools: tools.into(), form, binding, place, space, held, progress }
    }

    /// The text and the calls that `piece` settles, the calls with no ids yet. The last piece settles everything.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, Vec<Call>) {
        self.held += piece;
        let (mut text, mut calls, mut at) = (String::new(), Vec::new(), 0);
        while let Some(character) = self.held[at..].chars().next() {
            if self.may_begin_call(character) {
                let parsed = self.parse(at, is_last);
                if matches!(parsed, Err(Miss::Unfinished)) && !is_last {
                    break;
                }
                self.progress = Progress::default();
                self.place.unfinished_calls += usize::from(matches!(parsed, Err(Miss::Unfinished)));
                if let Ok((found, length)) = parsed {
                    calls.extend(found);
                    self.space.clear();
                    (at, self.place.follows_call, self.place.line_has_text) = (at + length, true, false);
                    continue;
                }
            }
            at += character.len_utf8();
            let place = &mut self.place;
            if !character.is_whitespace() {
                text.extend(self.space.drain(..).chain([character]));
                (place.has_text, place.line_has_text, place.follows_call) = (true, true, false);
            } else if place.has_text || !place.follows_call {
                self.space.push(character);
                place.line_has_text &= character != '\n';
            }
        }
        self.held.drain(..at);
        if is_last && !self.place.follows_call {
            text.extend(self.space.drain(..));
        }
        (text, calls)
    }

    fn may_begin_call(&mut self, character: char) -> bool {
        let place = &mut self.place;
        let is_in_place = match self.binding {
            Binding::Free => !place.code.takes(character, !place.line_has_text),
            Binding::Calls => true,
            Binding::CallsOrJson => !place.has_text,
        };
        is_in_place && matches!(character, '<' | '[' | '{') && place.unfinished_calls < MAX_UNFINISHED
    }

    fn parse(&mut self, at: usize, is_last: bool) -> Result<(Vec<Call>, usize), Miss> {
        let (openers, has_bare_calls) = match self.binding {
            Binding::Free => (&OPENERS[..], self.form.has_bare_calls()),
            Binding::Calls | Binding::CallsOrJson => (self.form.openers(), self.form == Form::Llama),
        };
        let parser = Parser { text: &self.held[at..], is_last, tools: &self.tools, progress: &mut self.progress };
        parser.calls(openers, has_bare_calls && !self.place.has_text, !self.place.line_has_text)
    }
}
