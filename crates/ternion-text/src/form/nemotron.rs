//! A JSON list between tags, as in Nemotron Nano 2 and Nemotron-H. Nemotron 3 has the XML form.

use super::parser::{Evidence, Opening, Parsed, Parser, Site};
use super::{Definition, Spelling, hermes};
use crate::Tool;

const CALLS: &str = "<TOOLCALL>";
const CALLS_END: &str = "</TOOLCALL>";

pub const FORM: Definition = Definition {
    source_signs: &[&[CALLS]],
    markers: &[CALLS, CALLS_END],
    openers: &[CALLS],
    open,
    closing_tags: &[CALLS_END],
    spelling: Spelling::list(CALLS, "]</TOOLCALL>"),
    ..hermes::FORM
};

fn open(parser: &mut Parser<'_>, _: Site, _: &[Tool]) -> Parsed<Opening> {
    parser.expect(CALLS)?;
    parser.objects(Evidence::Tag)
}
