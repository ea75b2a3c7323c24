//! JSON between tags, as in Hermes, Qwen 2.5 and 3, Granite 4 and SmolLM3. A template that shows no form has this one.

use super::parser::{Evidence, Opening, Parsed, Parser, Site};
use super::xml::FUNCTION_END;
use super::{Definition, Spelling};
use crate::Tool;

pub const TAG: &str = "<tool_call>";
pub const TAG_END: &str = "</tool_call>";

pub const FORM: Definition = Definition {
    source_signs: &[],
    trial_sign: None,
    adapt: |_, _| (),
    result_role: None,
    efforts: &[],
    sorts_keys: false,
    markers: &[TAG, TAG_END],
    controls: &[],
    stops: &[],
    envelope: None,
    openers: &[TAG],
    bare_start: None,
    open,
    next: |parser, _| parser.object(),
    closing_tags: &[FUNCTION_END, TAG_END],
    spelling: Spelling {
        first: "\n",
        between: "\n</tool_call>\n<tool_call>\n",
        ..Spelling::list(TAG, "\n</tool_call>")
    },
};

pub fn open(parser: &mut Parser<'_>, _: Site, _: &[Tool]) -> Parsed<Opening> {
    parser.expect(TAG)?;
    parser.objects(Evidence::Tag)
}
