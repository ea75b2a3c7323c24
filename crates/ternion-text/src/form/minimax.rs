//! MiniMax M2: one tag around all calls, one for each call, and one for each argument.

use super::parser::{Body, Evidence, Opening, Parsed, Parser, Site};
use super::{Definition, ParameterTags, Spelling, Syntax, hermes};
use crate::Tool;

const CALLS: &str = "<minimax:tool_call>";
const CALLS_END: &str = "</minimax:tool_call>";
const INVOKE: &str = "<invoke name=";
const CLOSING_TAGS: &[&str] = &["</invoke>", CALLS_END];

const ARGUMENTS: Syntax = Syntax::Tagged(&ParameterTags {
    before_key: "<parameter name=\"",
    after_key: "\">",
    after_value: "</parameter>\n",
    key_openers: &["<parameter name="],
    key_closers: &[">"],
    call_openers: &[CALLS, INVOKE],
    call_closers: CLOSING_TAGS,
});

pub const FORM: Definition = Definition {
    source_signs: &[&[CALLS, "<parameter name="]],
    markers: &[CALLS, CALLS_END],
    stops: &["[e~["],
    openers: &[CALLS],
    open,
    next: invoke,
    closing_tags: CLOSING_TAGS,
    spelling: Spelling {
        opener: CALLS,
        first: "\n<invoke name=",
        between: INVOKE,
        after_arguments: "</invoke>\n",
        last: CALLS_END,
        ..Spelling::plain(&["\"{name}\">\n"], ARGUMENTS)
    },
    ..hermes::FORM
};

fn open(parser: &mut Parser<'_>, _: Site, tools: &[Tool]) -> Parsed<Opening> {
    parser.expect(CALLS)?;
    Ok(Opening::new(Evidence::Tag, invoke(parser, tools)?))
}

/// The name may be in either kind of quotes, or in none.
fn invoke(parser: &mut Parser<'_>, tools: &[Tool]) -> Parsed<Body> {
    parser.expect(INVOKE)?;
    let quote = parser.skip_any(&["\"", "'"])?;
    let tool = parser.tool(&[quote.and_then(|quote| quote.chars().next()).unwrap_or('>')], tools)?;
    quote.into_iter().chain([">"]).try_for_each(|sign| parser.expect(sign))?;
    Ok(Body::Arguments(tool, ARGUMENTS))
}
