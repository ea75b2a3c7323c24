//! Parts an answer into messages at its form's markers, which it drops.

use std::sync::Arc;

use super::may_become;
use crate::form::parser::{MAX_SYNTAX_BYTES, Miss, Parser};
use crate::form::{Envelope, Route};
use crate::{Thinking, Tool};

/// What comes next in an answer.
pub enum Event {
    /// A message begins.
    Message(Route),
    /// The message goes on.
    Character(char),
}

#[derive(Clone, Debug)]
pub struct MessageSplitter {
    envelope: &'static Envelope,
    tools: Arc<[Tool]>,
    /// What may be a header.
    held: String,
    is_in_header: bool,
}

impl MessageSplitter {
    /// For the answer to a prompt that left `thinking` so.
    pub fn new(envelope: &'static Envelope, thinking: Thinking, tools: &[Tool]) -> Self {
        let is_in_header = matches!(thinking, Thinking::InHeader(_)) && envelope.headers.is_some();
        Self { envelope, tools: tools.into(), held: String::new(), is_in_header }
    }

    pub fn push(&mut self, character: char) {
        self.held.push(character);
    }

    /// The next event that is settled. Where the text `is_verbatim`, a marker is part of it.
    pub fn next(&mut self, is_verbatim: bool, is_last: bool) -> Option<Event> {
        while !self.held.is_empty() {
            if !self.is_in_header {
                // Even such text is followed by what closes the last message.
                let closer = self.envelope.headers.as_ref().map_or("", |headers| headers.closer);
                if is_verbatim && (self.held == closer || !is_last && may_become(&self.held, closer)) {
                    return None;
                }
                let breaks = if is_verbatim { &[] } else { self.envelope.breaks };
                if !is_last && breaks.iter().any(|marker| may_become(&self.held, marker)) {
                    return None;
                }
                if !breaks.iter().any(|marker| self.held.starts_with(marker)) {
                    return Some(Event::Character(self.held.remove(0)));
                }
            }
            let mut parser = Parser { text: &self.held, is_last: is_last || self.held.len() >= MAX_SYNTAX_BYTES };
            let route = match (self.envelope.route)(&mut parser, &self.tools) {
                Ok(route) => route,
                Err(Miss::Unfinished) => return None,
                Err(Miss::Prose) => unreachable!("a form reads a header from each of its own markers"),
            };
            let length = self.held.len() - parser.text.len();
            self.held.drain(..length);
            self.is_in_header = false;
            if let Some(route) = route {
                return Some(Event::Message(route));
            }
        }
        None
    }

    /// Drops a header that the token limit has cut off.
    pub fn cut(&mut self) {
        if self.is_in_header || self.envelope.breaks.iter().any(|marker| self.held.starts_with(marker)) {
            self.held.clear();
        }
    }
}
