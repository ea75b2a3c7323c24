//! Gemma 4: a channel for thinking, and calls whose strings are raw text between two tokens.

use std::mem::take;

use serde_json::{Value, json};

use super::definition::{messages, move_preamble_to_thinking};
use super::parser::{Body, Evidence, Miss, Opening, Parsed, Parser, Site};
use super::{Definition, Envelope, Route, Spelling, Syntax, Tags, hermes};
use crate::Tool;

const CHANNEL: &str = "<|channel>";
const CHANNEL_END: &str = "<channel|>";
const CALL: &str = "<|tool_call>";
const CALL_END: &str = "<tool_call|>";
const RESULT: &str = "<|tool_response>";
const QUOTE: &str = "<|\"|>";

pub const THINKING: Tags = ["<|channel>thought", CHANNEL_END];

pub const FORM: Definition = Definition {
    source_signs: &[&[CALL], &[CHANNEL]],
    adapt,
    controls: &[CHANNEL, CHANNEL_END, CALL, CALL_END, RESULT, "<tool_response|>", QUOTE],
    // Results are part of the model's own turn, so after its calls it begins one.
    stops: &["<turn|>", RESULT],
    envelope: Some(Envelope { breaks: &[CHANNEL, CHANNEL_END], route, headers: None }),
    openers: &[CALL],
    open,
    next: |_, _| Err(Miss::Prose),
    closing_tags: &[CALL_END],
    spelling: Spelling {
        opener: CALL,
        between: CALL,
        after_arguments: CALL_END,
        ..Spelling::plain(&["call:{name}"], Syntax::Delimited(QUOTE))
    },
    ..hermes::FORM
};

/// The channel may open anywhere, also with thinking switched off, and may close where it was never opened.
fn route(parser: &mut Parser<'_>, _: &[Tool]) -> Parsed<Option<Route>> {
    if parser.skip(CHANNEL)? {
        parser.skip("thought")?;
        return Ok(Some(Route::Thinking));
    }
    parser.expect(CHANNEL_END)?;
    parser.skip_space()?;
    Ok(Some(Route::Text))
}

fn open(parser: &mut Parser<'_>, _: Site, tools: &[Tool]) -> Parsed<Opening> {
    parser.expect(CALL)?;
    parser.skip("call:")?;
    let tool = parser.tool(&['{', '<'], tools)?;
    let body = if parser.peek()? == '{' { Body::Arguments(tool, Syntax::Delimited(QUOTE)) } else { Body::Empty(tool) };
    Ok(Opening::new(Evidence::Token, body))
}

/// The template writes a message's text after the results of its calls, and ends the turn there. In the turn that is
/// still going on, that would leave the model no turn to answer in.
fn adapt(variables: &mut Value, source: &str) {
    let turns = messages(variables);
    if source.contains("tool_responses") && !source.contains("tool_call_id") {
        return join_results_to_calls(turns);
    }
    turns.iter_mut().rev().take_while(|message| message["role"] != "user").for_each(move_preamble_to_thinking);
}

/// The first templates take results, and the answer after them, only in the message that has the calls.
fn join_results_to_calls(turns: &mut Vec<Value>) {
    for mut message in take(turns) {
        let has_calls = message.get("tool_calls").is_some();
        match turns.last_mut().filter(|last| last.get("tool_calls").is_some() && last["content"] == "") {
            Some(calling) if message["role"] == "tool" => {
                let result = json!({"name": message["name"], "response": message["content"]});
                match calling["tool_responses"].as_array_mut() {
                    Some(results) => results.push(result),
                    None => calling["tool_responses"] = json!([result]),
                }
            }
            Some(calling) if message["role"] == "assistant" && !has_calls => {
                calling["content"] = message["content"].take()
            }
            Some(_) | None => {
                if has_calls && message["content"] != "" {
                    turns.push(json!({"role": "assistant", "content": message["content"]}));
                    message["content"] = "".into();
                }
                turns.push(message);
            }
        }
    }
}
