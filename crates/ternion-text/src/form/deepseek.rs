//! Tokens around each call and around them all. DeepSeek V3 and R1 put the arguments in a code fence, and V3.1 does not.

use serde_json::Value;

use super::definition::messages;
use super::parser::{Body, Evidence, Miss, Opening, Parsed, Parser, Site};
use super::{Definition, Spelling, Syntax, hermes};
use crate::{Call, Tool};

const CALLS: &str = "<｜tool▁calls▁begin｜>";
const CALLS_END: &str = "<｜tool▁calls▁end｜>";
const CALL: &str = "<｜tool▁call▁begin｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";
const FENCE: &str = "```";

pub const FORM: Definition = Definition {
    source_signs: &[&[CALL, SEPARATOR]],
    adapt: |variables, source| adapt(variables, source, &FORM.spelling),
    controls: &[
        CALLS,
        CALLS_END,
        CALL,
        CALL_END,
        SEPARATOR,
        "<｜tool▁outputs▁begin｜>",
        "<｜tool▁outputs▁end｜>",
        "<｜tool▁output▁begin｜>",
        "<｜tool▁output▁end｜>",
        "<｜User｜>",
        "<｜Assistant｜>",
    ],
    openers: &[CALLS],
    open,
    next: call,
    closing_tags: &[FENCE, CALL_END, CALLS_END],
    spelling: Spelling {
        opener: CALLS,
        first: CALL,
        between: CALL,
        after_arguments: CALL_END,
        last: CALLS_END,
        ..Spelling::plain(&["{name}<｜tool▁sep｜>"], Syntax::Json)
    },
    ..hermes::FORM
};

pub const FENCED: Definition = Definition {
    source_signs: &[&[CALL, SEPARATOR, "```json"]],
    adapt: |variables, source| adapt(variables, source, &FENCED.spelling),
    spelling: Spelling {
        between: "\n<｜tool▁call▁begin｜>",
        heads: &["function<｜tool▁sep｜>{name}\n```json\n"],
        after_arguments: "\n```<｜tool▁call▁end｜>",
        ..FORM.spelling
    },
    ..FORM
};

fn open(parser: &mut Parser<'_>, site: Site, tools: &[Tool]) -> Parsed<Opening> {
    parser.outer_token(CALLS, site)?;
    Ok(Opening::new(Evidence::Token, call(parser, tools)?))
}

/// Takes either spelling, since each model has seen its relatives' too.
fn call(parser: &mut Parser<'_>, tools: &[Tool]) -> Parsed<Body> {
    parser.expect(CALL)?;
    let start = *parser;
    let tool = match fenced_head(parser, tools) {
        Err(Miss::Prose) => {
            *parser = start;
            let tool = parser.tool(&['<'], tools)?;
            parser.skip(SEPARATOR).map(|_| tool)?
        }
        head => head?,
    };
    parser.json_or_none(tool, CALL_END)
}

fn fenced_head(parser: &mut Parser<'_>, tools: &[Tool]) -> Parsed<usize> {
    parser.expect("function")?;
    parser.expect(SEPARATOR)?;
    let tool = parser.tool(&['`', '{', '<'], tools)?;
    if parser.skip(FENCE)? {
        parser.skip("json")?;
    }
    Ok(tool)
}

/// The first templates drop calls that follow text, or open only a conversation's first calls. Those get calls as a
/// part of the text. Most of the others take arguments only as JSON text.
fn adapt(variables: &mut Value, source: &str, spelling: &Spelling) {
    let loses_calls = source.contains("'assistant' and message['content']")
        || source.contains("set ns.is_first = true") && !source.contains("set ns.is_first = false");
    let joins_arguments = source.contains("['arguments'] +");
    for message in messages(variables).iter_mut().filter_map(Value::as_object_mut) {
        let Some(calls) = message.get_mut("tool_calls").and_then(Value::as_array_mut) else { continue };
        let functions = calls.iter_mut().map(|call| &mut call["function"]);
        if loses_calls {
            let call = |function: &mut Value| Call {
                id: String::new(),
                name: function["name"].as_str().unwrap_or_default().into(),
                arguments: function["arguments"].take(),
            };
            let calls = spelling.spell(&Vec::from_iter(functions.map(call)));
            message["content"] = format!("{}{calls}", message["content"].as_str().unwrap_or_default()).into();
            message.shift_remove("tool_calls");
        } else if joins_arguments {
            functions
                .for_each(|function| function["arguments"] = crate::json::to_string(&function["arguments"]).into());
        }
    }
}
