//! Muse Glimmer: messages as in Harmony, with a recipient and no channel, and a tag for each argument.

use serde_json::Value;

use super::definition::{messages, move_preamble_to_thinking};
use super::harmony::{Header, MESSAGE, START};
use super::parser::{Body, Evidence, Miss, Opening, Parsed, Parser, Site, find_tool};
use super::{Definition, Envelope, Headers, ParameterTags, Route, Spelling, Syntax, hermes};
use crate::Tool;

const MESSAGE_END: &str = "<|eom|>";
const TURN_END: &str = "<|eot|>";
const CONTROLS: &[&str] = &[START, MESSAGE, MESSAGE_END, TURN_END];
const GAP: &str = "<|eom|><|start|>assistant";
const CALLS: &str = "<atem:function_calls>";
const INVOKE: &str = "<atem:invoke name=\"";
const CLOSING_TAGS: &[&str] = &["</atem:invoke>", "</atem:function_calls>"];

const ARGUMENTS: Syntax = Syntax::Tagged(&ParameterTags {
    before_key: "<atem:parameter name=\"",
    after_key: "\">",
    after_value: "</atem:parameter>\n",
    key_openers: &["<atem:parameter name="],
    key_closers: &[">"],
    call_openers: &[CALLS, INVOKE],
    call_closers: CLOSING_TAGS,
});

pub const FORM: Definition = Definition {
    source_signs: &[&[START, MESSAGE, MESSAGE_END]],
    adapt,
    efforts: &["low", "medium", "high", "xhigh"],
    controls: CONTROLS,
    stops: &[TURN_END],
    envelope: Some(Envelope {
        breaks: CONTROLS,
        route,
        headers: Some(Headers {
            role: "",
            thought: " to=self<|message|>",
            answers: &[" to=user<|message|>", MESSAGE],
            preamble: " to=user<|message|>",
            end: MESSAGE,
            gap: GAP,
            closer: "",
        }),
    }),
    openers: &[CALLS],
    open,
    next: invoke,
    closing_tags: CLOSING_TAGS,
    spelling: Spelling {
        between: GAP,
        after_arguments: "</atem:invoke>\n</atem:function_calls>",
        ..Spelling::plain(&[" to={name}<|message|><atem:function_calls>\n<atem:invoke name=\"{name}\">\n"], ARGUMENTS)
    },
    ..hermes::FORM
};

fn route(parser: &mut Parser<'_>, tools: &[Tool]) -> Parsed<Option<Route>> {
    let header = Header::parse(parser, CONTROLS)?;
    let route = match header.recipient {
        Some("self") => Route::Thinking,
        Some("user") | None => Route::Text,
        Some(name) => find_tool(name, tools).map_or(Route::Text, Route::Call),
    };
    Ok(header.begins_message.then_some(route))
}

fn open(parser: &mut Parser<'_>, _: Site, tools: &[Tool]) -> Parsed<Opening> {
    parser.expect(CALLS)?;
    Ok(Opening::new(Evidence::Tag, invoke(parser, tools)?))
}

fn invoke(parser: &mut Parser<'_>, tools: &[Tool]) -> Parsed<Body> {
    parser.expect(INVOKE)?;
    let (name, rest) = parser.text.split_once('"').ok_or(Miss::Unfinished)?;
    parser.text = rest;
    parser.expect(">")?;
    // The template lists a tool with no namespace as a namespace of its own, so the model may write its name twice.
    let undoubled = name.split_once('.').filter(|(namespace, name)| namespace == name).map(|(name, _)| name);
    let tool = find_tool(name, tools).or_else(|| find_tool(undoubled?, tools)).ok_or(Miss::Prose)?;
    Ok(Body::Arguments(tool, ARGUMENTS))
}

/// The template has a name of its own for the effort, and drops the text before a call unless it knows of commentary.
fn adapt(variables: &mut Value, source: &str) {
    if variables.get("reasoning_strength").is_none()
        && let Some(effort) = variables.get("reasoning_effort").cloned()
    {
        variables["reasoning_strength"] = effort;
    }
    if !source.contains("to=commentary") {
        messages(variables).iter_mut().for_each(move_preamble_to_thinking);
    }
}
