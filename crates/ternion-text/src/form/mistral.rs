//! A token before each call's name, as in Ministral 3 and Devstral, or before a JSON list, as in Mistral Nemo.

use serde_json::{Value, json};

use super::definition::messages;
use super::parser::{Body, Evidence, Opening, Parsed, Parser, Site};
use super::{Definition, Spelling, Syntax, hermes};
use crate::Tool;

const OPENER: &str = "[TOOL_CALLS]";
const ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";

pub const FORM: Definition = Definition {
    source_signs: &[&[OPENER, ARGUMENTS]],
    trial_sign: Some("[TOOL_CALLS]trial_call"),
    adapt,
    open: |parser, site, tools| open(parser, Site { takes_bare: false, ..site }, tools),
    spelling: Spelling { opener: OPENER, between: OPENER, ..Spelling::plain(&["{name}[ARGS]"], Syntax::Json) },
    ..LIST
};

pub const LIST: Definition = Definition {
    trial_sign: Some(OPENER),
    markers: &[OPENER, ID, ARGUMENTS],
    openers: &[OPENER],
    open,
    spelling: Spelling::list(OPENER, "]"),
    ..hermes::FORM
};

fn open(parser: &mut Parser<'_>, site: Site, tools: &[Tool]) -> Parsed<Opening> {
    let evidence = parser.token_or_bare(OPENER, site)?;
    if evidence == Evidence::None || matches!(parser.peek()?, '[' | '{') {
        return parser.objects(evidence);
    }
    let tool = parser.tool(&['[', '{'], tools)?;
    if parser.skip(ID)? {
        parser.text = parser.text.trim_start_matches(|it: char| it.is_ascii_alphanumeric());
    }
    // Some converted vocabularies have no text for this marker.
    parser.skip(ARGUMENTS)?;
    parser.expect_peek('{')?;
    Ok(Opening::new(evidence, Body::Arguments(tool, Syntax::Json)))
}

/// The templates of the reasoning models take earlier thinking only as a part of the content.
fn adapt(variables: &mut Value, source: &str) {
    if !source.contains("['thinking']") || source.contains("reasoning_content") {
        return;
    }
    for message in messages(variables).iter_mut().filter(|message| message.get("reasoning").is_some()) {
        let thinking = json!({"type": "thinking", "thinking": message["reasoning"]});
        message["content"] = json!([thinking, {"type": "text", "text": message["content"]}]);
    }
}
