//! Takes an answer's text through the readers in their order: messages or thinking, then calls, then stray markers.

use std::mem::take;

use super::filter::ControlFilter;
use super::messages::{Event, MessageSplitter};
use super::{Binding, CallReader, Part, Sequel, ThinkingReader, append};
use crate::form::Route;
use crate::{Form, Thinking, Tool};

/// What comes between the texts of two messages, and between two thoughts.
const PARAGRAPH_BREAK: &str = "\n\n";

/// Gives an answer's thinking, prose and calls while they are written.
#[derive(Clone, Debug)]
pub struct AnswerReader {
    division: Division,
    body: Body,
}

/// What tells thinking from the rest.
#[derive(Clone, Debug)]
enum Division {
    /// Thinking stays in the text.
    None,
    Tags(ThinkingReader),
    Messages(Messages),
}

/// What reads the text once it has been divided, and what that has given since the last piece.
#[derive(Clone, Debug)]
struct Body {
    calls: Option<CallReader>,
    reasoning_filter: ControlFilter,
    prose_filter: ControlFilter,
    /// Whether the prose so far ends in something other than white space.
    ends_in_word: bool,
    /// Whether the next prose is that of another message.
    is_in_new_message: bool,
    reasoning: String,
    parts: Vec<Part>,
}

#[derive(Clone, Debug)]
struct Messages {
    splitter: MessageSplitter,
    route: Route,
    /// Whether a format binds the prose, which may then spell any marker.
    has_format: bool,
    /// Whether this message has more than white space.
    has_text: bool,
    /// What comes before more thinking: its own white space, or the break after an earlier thought.
    space: String,
}

impl AnswerReader {
    /// For the answer of a model with `form`, to a prompt that offered `tools` and left `thinking` so. Without
    /// `separates_thinking`, thinking between plain tags stays in the text.
    pub fn new(form: Form, thinking: Thinking, separates_thinking: bool, tools: &[Tool], binding: Binding) -> Self {
        let definition = form.definition();
        let has_format = binding == Binding::CallsOrJson;
        let division = match &definition.envelope {
            Some(envelope) => Division::Messages(Messages {
                splitter: MessageSplitter::new(envelope, thinking, tools),
                route: if matches!(thinking, Thinking::Open(_)) { Route::Thinking } else { Route::Text },
                has_format,
                has_text: false,
                space: String::new(),
            }),
            None if separates_thinking => Division::Tags(ThinkingReader::new(thinking)),
            None => Division::None,
        };
        let body = Body {
            calls: (!tools.is_empty()).then(|| CallReader::new(tools, form, binding)),
            reasoning_filter: ControlFilter::new(definition.controls),
            prose_filter: ControlFilter::new(if has_format { &[] } else { definition.controls }),
            ends_in_word: false,
            is_in_new_message: false,
            reasoning: String::new(),
            parts: Vec::new(),
        };
        Self { division, body }
    }

    /// Whether thinking has been opened, and not yet closed.
    pub fn is_thinking(&self) -> bool {
        match &self.division {
            Division::None => false,
            Division::Tags(reader) => reader.is_thinking(),
            Division::Messages(messages) => messages.route == Route::Thinking,
        }
    }

    /// The thinking and the parts that `piece` settles. The last piece settles everything.
    pub fn push(&mut self, piece: &str, sequel: Sequel) -> (String, Vec<Part>) {
        let body = &mut self.body;
        match &mut self.division {
            Division::None => body.push_text(piece, sequel),
            Division::Tags(reader) => {
                let was_thinking = reader.is_thinking();
                let (thought, text) = reader.push(piece, sequel != Sequel::More);
                if reader.is_thinking() {
                    body.push_thought(&thought, sequel);
                } else {
                    if was_thinking {
                        body.close_thought();
                    }
                    body.add_reasoning(&thought);
                    body.push_text(&text, sequel);
                }
            }
            Division::Messages(messages) => messages.push(piece, sequel, body),
        }
        if sequel != Sequel::More {
            body.reasoning += &body.reasoning_filter.finish();
            body.finish_prose();
        }
        (take(&mut body.reasoning), take(&mut body.parts))
    }
}

impl Messages {
    fn push(&mut self, piece: &str, sequel: Sequel, body: &mut Body) {
        for character in piece.chars() {
            self.splitter.push(character);
            self.catch_up(false, body);
        }
        if sequel == Sequel::More {
            return;
        }
        if sequel == Sequel::Cut {
            self.splitter.cut();
        }
        self.catch_up(true, body);
        match self.route {
            Route::Thinking => body.push_thought("", sequel),
            Route::Text | Route::Call(_) => body.push_text("", sequel),
        }
    }

    fn catch_up(&mut self, is_last: bool, body: &mut Body) {
        loop {
            let is_formatted = self.has_format && self.route == Route::Text && self.has_text;
            let is_verbatim = is_formatted || body.calls.as_ref().is_some_and(CallReader::is_in_arguments);
            match self.splitter.next(is_verbatim, is_last) {
                Some(Event::Message(route)) => self.begin(route, body),
                Some(Event::Character(character)) => self.add(character, body),
                None => return,
            }
        }
    }

    fn begin(&mut self, route: Route, body: &mut Body) {
        if self.route == Route::Thinking {
            body.close_thought();
            if self.has_text {
                self.space = PARAGRAPH_BREAK.into();
            }
        }
        body.next_message(route);
        self.route = route;
        self.has_text = false;
    }

    fn add(&mut self, character: char, body: &mut Body) {
        self.has_text |= !character.is_whitespace();
        match self.route {
            Route::Thinking if character.is_whitespace() => self.space.extend(self.has_text.then_some(character)),
            Route::Thinking => {
                self.space.push(character);
                body.push_thought(&take(&mut self.space), Sequel::More);
            }
            Route::Text | Route::Call(_) => body.push_text(character.encode_utf8(&mut [0; 4]), Sequel::More),
        }
    }
}

impl Body {
    fn push_thought(&mut self, thought: &str, sequel: Sequel) {
        let Some(calls) = &mut self.calls else { return self.add_reasoning(thought) };
        let (thought, parts) = calls.push_thought(thought, sequel);
        self.add_reasoning(&thought);
        self.add_parts(parts);
    }

    fn close_thought(&mut self) {
        let held = self.calls.as_mut().map(CallReader::close_thought).unwrap_or_default();
        self.add_reasoning(&held);
    }

    fn add_reasoning(&mut self, thought: &str) {
        self.reasoning += &self.reasoning_filter.push(thought);
    }

    fn push_text(&mut self, text: &str, sequel: Sequel) {
        let parts = self.calls.as_mut().map_or_else(|| vec![Part::Text(text.into())], |calls| calls.push(text, sequel));
        self.add_parts(parts);
    }

    fn next_message(&mut self, route: Route) {
        let recipient = if let Route::Call(tool) = route { Some(tool) } else { None };
        let parts = self.calls.as_mut().map(|calls| calls.next_message(recipient)).unwrap_or_default();
        self.add_parts(parts);
        self.reasoning += &self.reasoning_filter.finish();
        self.finish_prose();
        self.is_in_new_message = true;
    }

    fn add_parts(&mut self, parts: Vec<Part>) {
        for part in parts {
            if let Part::Text(text) = part {
                let prose = self.prose_filter.push(&text);
                self.add_prose(prose);
            } else {
                self.finish_prose();
                append(&mut self.parts, part);
            }
        }
    }

    fn finish_prose(&mut self) {
        let held = self.prose_filter.finish();
        self.add_prose(held);
    }

    fn add_prose(&mut self, mut prose: String) {
        if prose.is_empty() {
            return;
        }
        if take(&mut self.is_in_new_message) && self.ends_in_word {
            prose.insert_str(0, PARAGRAPH_BREAK);
        }
        self.ends_in_word = !prose.ends_with(char::is_whitespace);
        append(&mut self.parts, Part::Text(prose));
    }
}
