//! Inkling: an answer is messages, and a token in each one's header says whether it is thinking, prose or a call.

use serde_json::Value;

use super::definition::messages;
use super::parser::{Evidence, Miss, Opening, Parsed, Parser, Site, find_tool};
use super::{Definition, Envelope, Headers, Route, Spelling, Syntax, hermes};
use crate::Tool;

const MODEL: &str = "<|message_model|>";
const THINKING: &str = "<|content_thinking|>";
const TEXT: &str = "<|content_text|>";
const CALL: &str = "<|content_invoke_tool_json|>";
/// No tool that a request can offer is called so, and what follows is shown as prose.
const TEXT_CALL: &str = "<|content_invoke_tool_text|>";
const END: &str = "<|end_message|>";
const TURN_END: &str = "<|content_model_end_sampling|>";
const BREAKS: &[&str] = &[MODEL, THINKING, TEXT, TEXT_CALL, END, TURN_END];

pub const FORM: Definition = Definition {
    source_signs: &[&[MODEL, TEXT, END]],
    adapt,
    sorts_keys: true,
    controls: &[MODEL, THINKING, TEXT, CALL, TEXT_CALL, END, TURN_END],
    stops: &[TURN_END],
    envelope: Some(Envelope {
        breaks: BREAKS,
        route,
        headers: Some(Headers {
            role: MODEL,
            thought: THINKING,
            answers: &[TEXT],
            preamble: TEXT,
            end: TEXT,
            gap: "<|end_message|><|message_model|>",
            closer: END,
        }),
    }),
    openers: &[CALL],
    open,
    next: |_, _| Err(Miss::Prose),
    closing_tags: &[END],
    spelling: Spelling {
        between: MODEL,
        after_arguments: "}<|end_message|>",
        ..Spelling::plain(&[r#"{name}<|content_invoke_tool_json|>{"name":"{name}","args":"#], Syntax::Json)
    },
    ..hermes::FORM
};

/// Leaves a call's token to `open`, so that a call is read even if its header names no tool.
fn route(parser: &mut Parser<'_>, tools: &[Tool]) -> Parsed<Option<Route>> {
    let mut recipient = None;
    while !{ *parser }.skip(CALL)? {
        match parser.skip_any(BREAKS)? {
            Some(THINKING) => return Ok(Some(Route::Thinking)),
            Some(TEXT | TEXT_CALL) => return Ok(Some(Route::Text)),
            Some(_) => {}
            None => {
                let mut after = *parser;
                let name = after.word()?;
                // A word before anything else is the text of a message that lacks its header.
                if { after }.skip_any(&[THINKING, TEXT, CALL, TEXT_CALL])?.is_none() {
                    return Ok(None);
                }
                recipient = find_tool(name, tools);
                *parser = after;
            }
        }
    }
    Ok(Some(recipient.map_or(Route::Text, Route::Call)))
}

fn open(parser: &mut Parser<'_>, _: Site, _: &[Tool]) -> Parsed<Opening> {
    parser.expect(CALL)?;
    Ok(Opening::new(Evidence::Token, parser.object()?))
}

/// Some of the templates would write an empty message of prose before a turn's calls.
fn adapt(variables: &mut Value, _: &str) {
    for message in messages(variables).iter_mut().filter(|it| it.get("tool_calls").is_some() && it["content"] == "") {
        message["content"] = Value::Null;
    }
}
