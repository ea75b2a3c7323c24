//! GLM-4-0414: each call is a turn of the assistant's, with the tool's name in its header and JSON for its text.

use std::mem::take;

use serde_json::{Value, json};

use super::definition::messages;
use super::parser::{Body, Miss, Opening, Parsed, Parser, Site};
use super::{BareStart, Definition, Spelling, Syntax, hermes};
use crate::Tool;

const TURN: &str = "<|assistant|>";
const RESULT: &str = "<|observation|>";

pub const FORM: Definition = Definition {
    source_signs: &[&[RESULT, "metadata"]],
    adapt,
    controls: &[TURN],
    stops: &["<|user|>", RESULT],
    openers: &[TURN],
    bare_start: Some(BareStart::Name),
    open,
    next: |_, _| Err(Miss::Prose),
    closing_tags: &[],
    spelling: Spelling { between: TURN, ..Spelling::plain(&["{name}\n", "{name} \n"], Syntax::Json) },
    ..hermes::FORM
};

fn open(parser: &mut Parser<'_>, site: Site, tools: &[Tool]) -> Parsed<Opening> {
    let evidence = parser.token_or_bare(TURN, site)?;
    let tool = parser.tool(&['{'], tools)?;
    Ok(Opening::new(evidence, Body::Arguments(tool, Syntax::Json)))
}

/// The template knows neither `tool_calls` nor the role `tool`.
fn adapt(variables: &mut Value, source: &str) {
    if source.contains("tool_calls") {
        return;
    }
    let turns = messages(variables);
    for mut message in take(turns) {
        if message["role"] == "tool" {
            message["role"] = "observation".into();
        }
        let calls = message["tool_calls"].as_array().cloned().unwrap_or_default();
        if calls.is_empty() || message["content"] != "" {
            turns.push(message);
        }
        for call in calls {
            let arguments = crate::json::to_string(&call["function"]["arguments"]);
            turns.push(json!({"role": "assistant", "metadata": call["function"]["name"], "content": arguments}));
        }
    }
}
