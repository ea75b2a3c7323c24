//! What there is to know of a form: how to tell it from a template, how to read it, and how to write it.

use serde_json::Value;

use super::Spelling;
use super::parser::{Body, Opening, Parsed, Parser, Site};
use crate::Tool;

/// A form's module gives what differs from the Hermes form.
pub struct Definition {
    /// A template has this form if its source has all the words of one of these lists.
    pub source_signs: &'static [&'static [&'static str]],
    /// Failing that, it has this form if it writes this for a call of `trial_call`.
    pub trial_sign: Option<&'static str>,
    /// Puts a template's variables as its source wants them.
    pub adapt: fn(variables: &mut Value, source: &str),
    /// The role that the model knows results by, for a template that writes any role and no calls.
    pub result_role: Option<&'static str>,
    /// The levels of `reasoning_effort` that the model knows, where its template would take any word.
    pub efforts: &'static [&'static str],
    /// Whether the model has seen the keys of JSON only in alphabetical order, and so writes arguments in that order.
    pub sorts_keys: bool,

    /// The parts of calls that a vocabulary may have as special tokens, and that may also be prose.
    pub markers: &'static [&'static str],
    /// The tokens that are never prose, even where a vocabulary does not call them special.
    pub controls: &'static [&'static str],
    /// The tokens that end an answer, whether or not the checkpoint lists them.
    pub stops: &'static [&'static str],
    /// Given if markers part an answer into messages.
    pub envelope: Option<Envelope>,

    /// What turns prose into calls.
    pub openers: &'static [&'static str],
    /// Given if the spelling has no opener.
    pub bare_start: Option<BareStart>,
    /// Reads up to the first call's arguments, or to the object that has them.
    pub open: fn(&mut Parser<'_>, Site, &[Tool]) -> Parsed<Opening>,
    /// Likewise for a call that follows another with no opener of its own.
    pub next: fn(&mut Parser<'_>, &[Tool]) -> Parsed<Body>,
    /// From the innermost to the one that ends the calls.
    pub closing_tags: &'static [&'static str],
    /// How grammars and prompts write calls.
    pub spelling: Spelling,
}

/// How an answer begins that is a call with no marker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BareStart {
    /// With a brace.
    Object,
    /// With a tool's name, and then a brace.
    Name,
}

/// What lies between the messages of an answer.
#[derive(Debug)]
pub struct Envelope {
    /// The markers that end a message's text.
    pub breaks: &'static [&'static str],
    /// Reads from one of those, or from the start of the answer, up to the next text. With no route, the last message
    /// goes on.
    pub route: fn(&mut Parser<'_>, &[Tool]) -> Parsed<Option<Route>>,
    /// Given if every message has a header.
    pub headers: Option<Headers>,
}

/// Whom a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Thinking,
    Text,
    /// The tool with this index.
    Call(usize),
}

/// What grammars write after the role of the assistant.
#[derive(Debug)]
pub struct Headers {
    /// That role, if a template may leave it to the model. The prompt then gets it.
    pub role: &'static str,
    pub thought: &'static str,
    /// Of the last message. The first is the usual one.
    pub answers: &'static [&'static str],
    /// Of prose before a call.
    pub preamble: &'static str,
    /// The marker that the header of prose ends with. Others may end with it too.
    pub end: &'static str,
    /// From the end of one message to the role of the next.
    pub gap: &'static str,
    /// What the model writes between its last message and its stop token.
    pub closer: &'static str,
}

/// The messages among a template's variables.
pub fn messages(variables: &mut Value) -> &mut Vec<Value> {
    variables["messages"].as_array_mut().expect("a template is always given a list of messages")
}

/// Moves the text before a message's calls to the end of its thinking, for a template that has no place for it.
pub fn move_preamble_to_thinking(message: &mut Value) {
    let preamble = message["content"].as_str().unwrap_or_default();
    if message.get("tool_calls").is_none() || preamble.is_empty() {
        return;
    }
    let thinking = match message["reasoning"].as_str() {
        Some(reasoning) => format!("{reasoning}\n\n{preamble}"),
        None => preamble.into(),
    };
    message["reasoning_content"] = thinking.as_str().into();
    message["reasoning"] = thinking.into();
    message["content"] = "".into();
}

/// Gives a message's thinking the name `thinking` too.
pub fn name_thinking(message: &mut Value) {
    if let Some(reasoning) = message.get("reasoning").cloned() {
        message["thinking"] = reasoning;
    }
}
