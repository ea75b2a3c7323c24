//! Finds the places where a call may begin, and gives all else out as prose.

use std::mem::take;
use std::sync::Arc;

use super::attempt::{Attempt, Verdict};
use super::code::Code;
use super::{Binding, Part, Sequel, append};
use crate::form::BareStart;
use crate::form::parser::Site;
use crate::{Form, Tool};

/// A failed attempt is read again, since a call may begin inside it. Once an answer has been read this many times over,
/// no call begins in text that is being read again.
const MAX_READINGS: usize = 8;

/// Drops the white space around calls, but for some to keep two texts apart. It leaves all other text as it is.
#[derive(Clone, Debug)]
pub struct Scanner {
    tools: Arc<[Tool]>,
    form: Form,
    binding: Binding,
    /// Whether the text may begin with a call that has no marker.
    takes_bare: bool,
    place: Place,
    /// White space, which is given out unless a call comes next.
    space: String,
    attempt: Option<Attempt>,
    /// What is to be read again, from its end to its beginning.
    unread: String,
    pushed_bytes: usize,
    reread_bytes: usize,
    /// The offset at which the prose ends that has been given out.
    prose_end: usize,
}

/// What came before the next character.
#[derive(Clone, Debug, Default)]
struct Place {
    code: Code,
    has_text: bool,
    line_has_text: bool,
    follows_call: bool,
}

impl Scanner {
    pub fn new(tools: Arc<[Tool]>, form: Form, binding: Binding) -> Self {
        Self {
            tools,
            form,
            binding,
            // A grammar knows of such calls only if it writes them itself.
            takes_bare: binding == Binding::Free || form.definition().bare_start.is_some(),
            place: Place::default(),
            space: String::new(),
            attempt: None,
            unread: String::new(),
            pushed_bytes: 0,
            reread_bytes: 0,
            prose_end: 0,
        }
    }

    /// One for thinking, where only a marker begins a call.
    pub fn for_thinking(&self) -> Self {
        Self { takes_bare: false, ..Self::new(self.tools.clone(), self.form, self.binding) }
    }

    /// Starts afresh on a message, which is a call if it has a `recipient`.
    pub fn begin_message(&mut self, recipient: Option<usize>) {
        self.place = Place::default();
        self.space.clear();
        self.attempt = recipient.map(|_| Attempt::new(Site { recipient, ..self.site() }, true));
    }

    pub fn is_in_arguments(&self) -> bool {
        self.attempt.as_ref().is_some_and(Attempt::is_in_arguments)
    }

    /// How many of the last bytes are calls and white space, or may be.
    pub fn bytes_after_prose(&self) -> usize {
        self.pushed_bytes - self.prose_end
    }

    pub fn push(&mut self, piece: &str, sequel: Sequel) -> Vec<Part> {
        let mut parts = Vec::new();
        for character in piece.chars() {
            self.pushed_bytes += character.len_utf8();
            self.unread.push(character);
            self.catch_up(&mut parts);
        }
        while sequel != Sequel::More
            && let Some(attempt) = &mut self.attempt
        {
            let verdict = match sequel {
                Sequel::Cut => attempt.cut(&self.tools, &mut parts),
                Sequel::End | Sequel::More => attempt.push(None, &self.tools, &mut parts),
            };
            self.settle(if matches!(verdict, Verdict::Undecided) { Verdict::Failed } else { verdict }, &mut parts);
            self.catch_up(&mut parts);
        }
        if sequel != Sequel::More && !self.place.follows_call {
            append(&mut parts, Part::Text(take(&mut self.space)));
        }
        parts
    }

    fn catch_up(&mut self, parts: &mut Vec<Part>) {
        while let Some(character) = self.unread.pop() {
            if self.attempt.is_none() && self.may_begin_call(character) {
                self.attempt = Some(Attempt::new(self.site(), self.binding == Binding::Calls));
            }
            match &mut self.attempt {
                Some(attempt) => {
                    let verdict = attempt.push(Some(character), &self.tools, parts);
                    self.settle(verdict, parts);
                }
                None => self.add_prose(character, parts),
            }
        }
    }

    fn may_begin_call(&mut self, character: char) -> bool {
        let place = &mut self.place;
        let is_in_place = match self.binding {
            Binding::Free => !place.code.takes(character, !place.line_has_text),
            Binding::Calls => true,
            Binding::CallsOrJson => !place.has_text,
        };
        let is_affordable = self.unread.is_empty() || self.reread_bytes <= MAX_READINGS * self.pushed_bytes;
        let starts_with_name = self.form.definition().bare_start == Some(BareStart::Name);
        let may_be_name = starts_with_name && self.takes_bare && !place.has_text && !character.is_whitespace();
        is_in_place && is_affordable && (matches!(character, '<' | '[' | '{') || may_be_name)
    }

    fn site(&self) -> Site {
        Site {
            form: self.form,
            is_free: self.binding == Binding::Free,
            takes_bare: self.takes_bare && !self.place.has_text,
            starts_line: !self.place.line_has_text,
            recipient: None,
        }
    }

    fn settle(&mut self, verdict: Verdict, parts: &mut Vec<Part>) {
        match verdict {
            Verdict::Undecided => {}
            Verdict::Ended(rest) => {
                self.attempt = None;
                self.space.clear();
                self.place.follows_call = true;
                self.place.line_has_text = false;
                self.unread.extend(rest.chars().rev());
            }
            Verdict::Failed => {
                let source = self.attempt.take().map(|attempt| attempt.source).unwrap_or_default();
                self.reread_bytes += source.len();
                self.unread.extend(source.chars().rev());
                if let Some(first) = self.unread.pop() {
                    self.add_prose(first, parts);
                }
            }
        }
    }

    fn add_prose(&mut self, character: char, parts: &mut Vec<Part>) {
        let place = &mut self.place;
        if !character.is_whitespace() {
            self.space.push(character);
            append(parts, Part::Text(take(&mut self.space)));
            self.prose_end = self.pushed_bytes - self.unread.len();
            place.has_text = true;
            place.line_has_text = true;
            place.follows_call = false;
        } else if place.has_text || !place.follows_call {
            self.space.push(character);
            place.line_has_text &= character != '\n';
        }
    }
}
