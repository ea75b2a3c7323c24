//! A tag for the function and one for each argument, as in Qwen3-Coder, Qwen 3.5 and Nemotron 3.

use super::hermes::{self, TAG, TAG_END};
use super::parser::{Body, Evidence, Miss, Opening, Parsed, Parser, Site};
use super::{Definition, ParameterTags, Spelling, Syntax};
use crate::Tool;

pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";

const ARGUMENTS: Syntax = Syntax::Tagged(&ParameterTags {
    before_key: "<parameter=",
    after_key: ">\n",
    after_value: "\n</parameter>\n",
    key_openers: &["<parameter=", "<parameter name="],
    key_closers: &[">"],
    call_openers: &[TAG, FUNCTION],
    call_closers: &[FUNCTION_END, TAG_END],
});

pub const FORM: Definition = Definition {
    trial_sign: Some("<parameter="),
    open,
    spelling: Spelling {
        heads: &["<function={name}>\n"],
        syntax: ARGUMENTS,
        after_arguments: FUNCTION_END,
        ..hermes::FORM.spelling
    },
    ..hermes::FORM
};

/// Llama 3.1 writes the function's tag too, with JSON inside it.
fn open(parser: &mut Parser<'_>, site: Site, tools: &[Tool]) -> Parsed<Opening> {
    // With no tag around it, a function within a sentence is an example.
    let needs_tag = !site.is_free || !site.starts_line;
    if !parser.skip(TAG)? && needs_tag {
        return Err(Miss::Prose);
    }
    parser.expect(FUNCTION)?;
    let tool = parser.tool(&['>'], tools)?;
    parser.expect(">")?;
    let syntax = if parser.peek()? == '{' { Syntax::Json } else { ARGUMENTS };
    Ok(Opening::new(Evidence::Tag, Body::Arguments(tool, syntax)))
}
