//! A name, and tags for each key and each value: on one line in GLM-4.7 and 5, and on several in 4.5 and 4.6.

use super::hermes::{self, TAG, TAG_END};
use super::parser::{Body, Evidence, Opening, Parsed, Parser, Site};
use super::{Definition, ParameterTags, Spelling, Syntax};
use crate::Tool;

const KEY: &str = "<arg_key>";
const KEY_END: &str = "</arg_key>";
const VALUE: &str = "<arg_value>";
const VALUE_END: &str = "</arg_value>";

const TAGS: ParameterTags = ParameterTags {
    before_key: KEY,
    after_key: "</arg_key><arg_value>",
    after_value: VALUE_END,
    key_openers: &[KEY],
    key_closers: &[KEY_END, VALUE],
    call_openers: &[TAG],
    call_closers: &[TAG_END],
};

pub const FORM: Definition = Definition {
    source_signs: &[&[TAGS.after_key]],
    markers: &[KEY, KEY_END, VALUE, VALUE_END],
    stops: &["<|user|>", "<|observation|>"],
    open,
    spelling: Spelling {
        opener: TAG,
        between: TAG,
        after_arguments: TAG_END,
        ..Spelling::plain(&["{name}"], Syntax::Tagged(&TAGS))
    },
    ..hermes::FORM
};

pub const LINES: Definition = Definition {
    source_signs: &[&[KEY]],
    spelling: Spelling {
        between: "\n<tool_call>",
        heads: &["{name}\n"],
        syntax: Syntax::Tagged(&ParameterTags {
            after_key: "</arg_key>\n<arg_value>",
            after_value: "</arg_value>\n",
            ..TAGS
        }),
        ..FORM.spelling
    },
    ..FORM
};

fn open(parser: &mut Parser<'_>, _: Site, tools: &[Tool]) -> Parsed<Opening> {
    parser.expect(TAG)?;
    let tool = parser.tool(&['<', '{'], tools)?;
    let syntax = if parser.peek()? == '{' { Syntax::Json } else { Syntax::Tagged(&TAGS) };
    Ok(Opening::new(Evidence::Tag, Body::Arguments(tool, syntax)))
}
