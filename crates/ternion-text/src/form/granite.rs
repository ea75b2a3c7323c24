//! A token and a JSON list, as in Granite 3.

use super::hermes::{self, TAG};
use super::parser::{Evidence, Opening, Parsed, Parser, Site};
use super::{Definition, Spelling};
use crate::Tool;

const OPENER: &str = "<|tool_call|>";

pub const FORM: Definition = Definition {
    trial_sign: Some(OPENER),
    result_role: Some("tool_response"),
    markers: &[OPENER],
    // Granite 3.1 often spells the plain tag in place of its token.
    openers: &[OPENER, TAG],
    open,
    spelling: Spelling::list(OPENER, "]"),
    ..hermes::FORM
};

fn open(parser: &mut Parser<'_>, site: Site, _: &[Tool]) -> Parsed<Opening> {
    let evidence = if parser.skip(TAG)? { Evidence::Tag } else { parser.token_or_bare(OPENER, site)? };
    parser.objects(evidence)
}
