//! Python calls between tags, one a line, as in OLMo 3.

use super::parser::{Evidence, Opening, Parsed, Parser, Site};
use super::{Definition, Spelling, Syntax, hermes};
use crate::Tool;

const CALLS: &str = "<function_calls>";
const CALLS_END: &str = "</function_calls>";

pub const FORM: Definition = Definition {
    source_signs: &[&[CALLS, "<functions>", "<|im_start|>"]],
    markers: &[CALLS, CALLS_END],
    openers: &[CALLS],
    open,
    next: |parser, tools| parser.python_call(tools),
    closing_tags: &[CALLS_END],
    spelling: Spelling {
        opener: CALLS,
        between: "\n",
        last: CALLS_END,
        ..Spelling::plain(&["{name}"], Syntax::Keywords)
    },
    ..hermes::FORM
};

fn open(parser: &mut Parser<'_>, _: Site, tools: &[Tool]) -> Parsed<Opening> {
    parser.expect(CALLS)?;
    let is_in_list = parser.skip("[")?;
    Ok(Opening { evidence: Evidence::Tag, is_in_list, body: parser.python_call(tools)? })
}
