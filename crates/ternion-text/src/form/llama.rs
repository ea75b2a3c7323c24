//! An answer that is only JSON, as in Llama 3.1 to 3.3.

use super::parser::{Opening, Parsed, Parser, Site};
use super::{BareStart, Definition, Spelling, Syntax, hermes};
use crate::Tool;

const OPENER: &str = "<|python_tag|>";

pub const FORM: Definition = Definition {
    trial_sign: Some(r#""trial_call", "parameters""#),
    markers: &[OPENER],
    openers: &[OPENER],
    bare_start: Some(BareStart::Object),
    open,
    spelling: Spelling {
        between: "; ",
        after_arguments: "}",
        ..Spelling::plain(&[r#"{"name": "{name}", "parameters": "#], Syntax::Json)
    },
    ..hermes::FORM
};

fn open(parser: &mut Parser<'_>, site: Site, _: &[Tool]) -> Parsed<Opening> {
    let evidence = parser.token_or_bare(OPENER, site)?;
    parser.objects(evidence)
}
