//! A Python list of calls between two tokens, as in LFM2 and LFM2.5.

use super::definition::{messages, name_thinking};
use super::parser::{Opening, Parsed, Parser, Site};
use super::{Definition, Spelling, Syntax, hermes};
use crate::Tool;

const CALLS: &str = "<|tool_call_start|>";
const CALLS_END: &str = "<|tool_call_end|>";

pub const FORM: Definition = Definition {
    // The first templates never write a call.
    source_signs: &[&[CALLS], &["<|tool_list_start|>"], &["List of tools: [", "<|im_start|>"]],
    adapt: |variables, _| messages(variables).iter_mut().for_each(name_thinking),
    controls: &[CALLS, CALLS_END],
    openers: &[CALLS],
    open,
    next: |parser, tools| parser.python_call(tools),
    closing_tags: &[CALLS_END],
    spelling: Spelling {
        heads: &["{name}"],
        syntax: Syntax::Keywords,
        after_arguments: "",
        ..Spelling::list(CALLS, "]<|tool_call_end|>")
    },
    ..hermes::FORM
};

/// The models write JSON in place of Python if the system message asks for it.
fn open(parser: &mut Parser<'_>, site: Site, tools: &[Tool]) -> Parsed<Opening> {
    let evidence = parser.token_or_bare(CALLS, site)?;
    let is_in_list = parser.skip("[")?;
    Ok(Opening { evidence, is_in_list, body: parser.python_call(tools)? })
}
