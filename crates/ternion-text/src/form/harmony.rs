//! gpt-oss's Harmony: an answer is messages, and each one's header says whether it is thinking, prose or a call.

use serde_json::Value;

use super::definition::{messages, move_preamble_to_thinking, name_thinking};
use super::parser::{Body, Evidence, Miss, Opening, Parsed, Parser, Site, find_tool};
use super::{Definition, Envelope, Headers, Route, Spelling, Syntax, hermes};
use crate::Tool;

pub const START: &str = "<|start|>";
pub const MESSAGE: &str = "<|message|>";
const CHANNEL: &str = "<|channel|>";
const END: &str = "<|end|>";
const CALL: &str = "<|call|>";
const RETURN: &str = "<|return|>";
const CONTROLS: &[&str] = &[START, MESSAGE, CHANNEL, "<|constrain|>", END, CALL, RETURN];

/// Words of no meaning in a header, such as its content's type, are no longer than this.
const MAX_NOTE_BYTES: usize = 32;

pub const FORM: Definition = Definition {
    source_signs: &[&[START, CHANNEL, MESSAGE]],
    adapt,
    efforts: &["low", "medium", "high"],
    controls: CONTROLS,
    stops: &[RETURN, CALL],
    envelope: Some(Envelope {
        breaks: CONTROLS,
        route,
        headers: Some(Headers {
            role: "",
            thought: "<|channel|>analysis<|message|>",
            answers: &["<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"],
            preamble: "<|channel|>commentary<|message|>",
            end: MESSAGE,
            gap: "<|end|><|start|>assistant",
            closer: "",
        }),
    }),
    openers: &[],
    open,
    next: |_, _| Err(Miss::Prose),
    closing_tags: &[END],
    spelling: Spelling { between: "<|end|><|start|>assistant", ..Spelling::plain(HEADS, Syntax::Json) },
    ..hermes::FORM
};

/// The models write the first, and their template the third.
const HEADS: &[&str] = &[
    "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.{name}<|message|>",
    " to=functions.{name}<|channel|>commentary json<|message|>",
    " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>",
];

/// What lies between two messages' texts.
#[derive(Default)]
pub struct Header<'a> {
    channel: Option<&'static str>,
    pub recipient: Option<&'a str>,
    /// False for a stray marker.
    pub begins_message: bool,
}

impl<'a> Header<'a> {
    /// Takes its parts in any order, since the recipient may be on either side of the channel, and a marker missing.
    pub fn parse(parser: &mut Parser<'a>, markers: &[&'static str]) -> Parsed<Self> {
        let mut header = Self::default();
        loop {
            match parser.skip_any(markers)? {
                Some(MESSAGE) => return Ok(Self { begins_message: true, ..header }),
                Some(CHANNEL) => {
                    header.channel = parser.skip_any(&["analysis", "commentary", "final"])?.or(header.channel)
                }
                Some(_) => drop(parser.skip("assistant")?),
                None if parser.skip("to=")? => header.recipient = Some(parser.word()?),
                None if header.begins_message && skip_note(parser)? => {}
                None => return Ok(header),
            }
            header.begins_message = header.channel.is_some() || header.recipient.is_some();
        }
    }
}

/// Passes a word that another part of the header follows. Anything else is the text of a message that lacks its marker.
fn skip_note(parser: &mut Parser<'_>) -> Parsed<bool> {
    let mut after = Parser { text: parser.text.trim_start(), ..*parser };
    let is_note = |word: &str| !word.is_empty() && word.len() <= MAX_NOTE_BYTES && !word.starts_with('{');
    if !is_note(after.word()?) || { after }.skip_any(&[MESSAGE, CHANNEL, "<|constrain|>", "to="])?.is_none() {
        return Ok(false);
    }
    *parser = after;
    Ok(true)
}

fn route(parser: &mut Parser<'_>, tools: &[Tool]) -> Parsed<Option<Route>> {
    let header = Header::parse(parser, CONTROLS)?;
    // The models call tools from the analysis too, among them a browser and Python that nobody has offered.
    let route = match header.recipient.and_then(|name| find_tool(name, tools)) {
        Some(tool) => Route::Call(tool),
        None if header.channel == Some("analysis") => Route::Thinking,
        None => Route::Text,
    };
    Ok(header.begins_message.then_some(route))
}

fn open(parser: &mut Parser<'_>, site: Site, _: &[Tool]) -> Parsed<Opening> {
    let tool = site.recipient.ok_or(Miss::Prose)?;
    if parser.is_at_end()? {
        return Ok(Opening::new(Evidence::Token, Body::Empty(tool)));
    }
    parser.expect_peek('{')?;
    Ok(Opening::new(Evidence::Token, Body::Arguments(tool, Syntax::Json)))
}

/// The template shows the text before a call as analysis, and refuses a call that has both that and thinking.
fn adapt(variables: &mut Value, _: &str) {
    for message in messages(variables).iter_mut().filter(|message| message.get("reasoning").is_some()) {
        move_preamble_to_thinking(message);
        name_thinking(message);
    }
}
