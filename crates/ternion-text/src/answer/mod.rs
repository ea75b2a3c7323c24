//! Takes an answer apart as it streams: its thinking, its text and its calls. How it was cut into pieces does not matter.

mod attempt;
mod calls;
mod code;
mod custom;
mod delimited;
mod escape;
mod filter;
mod messages;
mod quoted;
mod reader;
mod scanner;
mod tagged;
mod thinking;
mod transcode;
mod types;

pub use calls::{Binding, CallReader};
pub use reader::AnswerReader;
pub use thinking::ThinkingReader;
pub use types::{PathSegment, Types};

use crate::form::parser::may_become;

/// A stretch of an answer, after its thinking.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Prose.
    Text(String),
    /// A call begins.
    Call(CallHead),
    /// More of its arguments as compact JSON, or of a custom tool's input as plain text.
    Arguments(String),
    /// The call is whole. One that anything else follows was cut off or malformed, and its JSON stays unfinished.
    CallEnd,
}

impl Part {
    /// Its prose, if it is that.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Call(_) | Self::Arguments(_) | Self::CallEnd => None,
        }
    }
}

/// What is known of a call before its arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallHead {
    /// Ties its result to it. A [`CallReader`] leaves it empty.
    pub id: String,
    /// The tool's.
    pub name: String,
    /// Whether the tool takes plain text.
    pub is_custom: bool,
}

/// What follows a piece of an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequel {
    /// Another piece.
    More,
    /// Nothing: the model has stopped.
    End,
    /// Nothing: the token limit has cut the model off.
    Cut,
}

/// Adds `part`, to the last one if it goes on from that.
fn append(parts: &mut Vec<Part>, part: Part) {
    match (parts.last_mut(), part) {
        (_, Part::Text(more) | Part::Arguments(more)) if more.is_empty() => {}
        (Some(Part::Text(text)), Part::Text(more)) | (Some(Part::Arguments(text)), Part::Arguments(more)) => {
            *text += &more;
        }
        (_, part) => parts.push(part),
    }
}

/// What the model wrote cannot be read as a call, or not in one way only.
#[derive(Clone, Copy, Debug)]
struct Malformed;
