//! A JSON list between two tokens, as in Phi-4-mini.

use serde_json::{Value, json};

use super::definition::messages;
use super::parser::{Opening, Parsed, Parser, Site};
use super::{Definition, Spelling, hermes};
use crate::Tool;

const CALLS: &str = "<|tool_call|>";
const CALLS_END: &str = "<|/tool_call|>";

pub const FORM: Definition = Definition {
    source_signs: &[&["<|/tool|>"]],
    adapt,
    result_role: Some("tool_response"),
    controls: &[CALLS, CALLS_END, "<|tool|>", "<|/tool|>", "<|tool_response|>"],
    stops: &["<|end|>"],
    openers: &[CALLS],
    open,
    closing_tags: &[CALLS_END],
    spelling: Spelling::list(CALLS, "]<|/tool_call|>"),
    ..hermes::FORM
};

fn open(parser: &mut Parser<'_>, site: Site, _: &[Tool]) -> Parsed<Opening> {
    let evidence = parser.token_or_bare(CALLS, site)?;
    parser.objects(evidence)
}

/// The template takes the tools only as JSON text, in a system message.
fn adapt(variables: &mut Value, _: &str) {
    let Some(tools) = variables["tools"].as_array() else { return };
    let functions: Value = tools.iter().map(|tool| tool["function"].clone()).collect();
    let turns = messages(variables);
    if turns.first().is_none_or(|first| first["role"] != "system") {
        turns.insert(0, json!({"role": "system", "content": "You can call these tools."}));
    }
    turns[0]["tools"] = crate::json::to_string(&functions).into();
}
