//! Kimi K2: a call's id, `functions.NAME:N`, is all that names its tool.

use std::collections::HashMap;

use serde_json::Value;

use super::definition::messages;
use super::parser::{Body, Evidence, Miss, NAMESPACE, Opening, Parsed, Parser, Site, find_tool};
use super::{Definition, Spelling, Syntax, hermes};
use crate::Tool;

const CALLS: &str = "<|tool_calls_section_begin|>";
const CALLS_END: &str = "<|tool_calls_section_end|>";
const CALL: &str = "<|tool_call_begin|>";
const CALL_END: &str = "<|tool_call_end|>";
const ARGUMENTS: &str = "<|tool_call_argument_begin|>";

pub const FORM: Definition = Definition {
    source_signs: &[&[CALLS, ARGUMENTS]],
    adapt,
    controls: &[CALLS, CALLS_END, CALL, CALL_END, ARGUMENTS],
    stops: &["<|im_end|>"],
    openers: &[CALLS],
    open,
    next: call,
    closing_tags: &[CALL_END, CALLS_END],
    spelling: Spelling {
        opener: CALLS,
        first: CALL,
        between: CALL,
        after_arguments: CALL_END,
        last: CALLS_END,
        ..Spelling::plain(&["functions.{name}:{number}<|tool_call_argument_begin|>"], Syntax::Json)
    },
    ..hermes::FORM
};

fn open(parser: &mut Parser<'_>, site: Site, tools: &[Tool]) -> Parsed<Opening> {
    parser.outer_token(CALLS, site)?;
    Ok(Opening::new(Evidence::Token, call(parser, tools)?))
}

fn call(parser: &mut Parser<'_>, tools: &[Tool]) -> Parsed<Body> {
    parser.expect(CALL)?;
    let id;
    (id, parser.text) = parser.text.split_at(parser.text.find('<').ok_or(Miss::Unfinished)?);
    // A name may have colons of its own.
    let numbered = id.trim().rsplit_once(':').filter(|(_, number)| number.bytes().all(|byte| byte.is_ascii_digit()));
    let tool = numbered.and_then(|(name, _)| find_tool(name, tools)).or_else(|| find_tool(id.trim(), tools));
    let tool = tool.ok_or(Miss::Prose)?;
    parser.skip(ARGUMENTS)?;
    parser.json_or_none(tool, CALL_END)
}

/// The templates write ids as they are given, and a model that sees a client's ids imitates them and names no tool.
fn adapt(variables: &mut Value, source: &str) {
    // The first template numbers each turn's calls by itself, and only the results by their ids.
    let counts_by_turn = source.contains("+ loop.index0");
    let mut ids = HashMap::new();
    let mut number = 0;
    for message in messages(variables) {
        if let Some(id) = message["tool_call_id"].as_str().and_then(|id| ids.get(id)) {
            message["tool_call_id"] = Value::clone(id);
        }
        if counts_by_turn {
            number = 0;
        }
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            let id = Value::from(format!("{NAMESPACE}{name}:{number}"));
            ids.insert(call["id"].as_str().unwrap_or_default().to_owned(), id.clone());
            call["id"] = id;
            number += 1;
        }
    }
}
