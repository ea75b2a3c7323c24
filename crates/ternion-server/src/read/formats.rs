//! Reads the format that an answer is held to, as OpenAI, Anthropic, vLLM and llama.cpp spell it.

use serde_json::{Value, json};
use ternion_text::Format;

use super::{Field, Fields, parse_json, unsupported};
use crate::Result;

type Reader = fn(Field) -> Result<Option<Format>>;

/// The fields of a request that give a format. Those that begin with `guided` are vLLM's older names.
const FIELDS: [(&str, Reader); 9] = [
    ("response_format", format),
    ("output_format", format),
    ("structured_outputs", structured_outputs),
    ("json_schema", schema),
    ("grammar", grammar),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", grammar),
];

/// Within `structured_outputs`.
const KINDS: [(&str, Reader); 5] =
    [("json", schema), ("json_object", any_object), ("regex", regex), ("choice", choice), ("grammar", grammar)];

/// Whether a request may have a grammar to compile. It only chooses the request's lane, so it may err.
pub fn may_compile(body: &Value) -> bool {
    fn is_bound(tool: &Value) -> bool {
        let mut members = tool["tools"].as_array().into_iter().flatten();
        let mut inner = [tool, &tool["function"], &tool["custom"]].into_iter();
        inner.any(|it| it["strict"] == true || it["format"]["type"] == "grammar") || members.any(is_bound)
    }
    let formats = FIELDS.iter().map(|(name, _)| &body[name]);
    let mut formats = formats.chain([&body["text"]["format"], &body["output_config"]["format"], &body["format"]]);
    let choice = body["tool_choice"].get("type").unwrap_or(&body["tool_choice"]);
    let is_forced = !choice.is_null() && choice != "auto" && choice != "none";
    let added_tools = body["input"].as_array().into_iter().flatten();
    is_forced
        || formats.any(|format| !format.is_null() && format["type"] != "text")
        || [body].into_iter().chain(added_tools).any(is_bound)
}

/// The field of `body` that may give its format, if any of those that all protocols take does.
pub fn field_of(body: &Fields) -> Option<&'static str> {
    let gives_format = |value: &Value| !value.is_null() && value["type"] != "text" && value != "";
    FIELDS.iter().map(|&(name, _)| name).find(|name| gives_format(body.peek(name)))
}

/// The request's one format. `own` is the one that a protocol has found in its own place.
pub fn read(own: Option<Format>, body: &mut Fields) -> Result<Option<Format>> {
    only_one(own, body, &FIELDS)
}

fn only_one(mut found: Option<Format>, fields: &mut Fields, readers: &[(&str, Reader)]) -> Result<Option<Format>> {
    for (name, read) in readers {
        let Some(field) = fields.take(name) else { continue };
        let conflict = field.refuse("the request has another format already, and an answer can be held to only one");
        match (read(field)?, &found) {
            (Some(format), Some(earlier)) if format != *earlier => return Err(conflict),
            (format, _) => found = format.or(found),
        }
    }
    Ok(found)
}

/// A format as the protocols give it. Chat completions have the schema one level further down than the other two.
pub fn format(format: Field) -> Result<Option<Format>> {
    let mut format = format.object()?;
    let kind = format.require("type")?.one_of(&["text", "json_object", "json_schema"])?;
    let mut format = format.get("json_schema", Field::object)?.unwrap_or(format);
    let schema = match kind {
        "text" => return Ok(None),
        // llama.cpp's clients give a schema here too.
        "json_object" => format.get("schema", Field::json_object)?.unwrap_or_else(|| json!({"type": "object"})),
        _ => format.require("schema")?.json_object()?,
    };
    Ok(Some(Format::Json { schema, is_strict: format.flag("strict")? }))
}

fn structured_outputs(field: Field) -> Result<Option<Format>> {
    let mut fields = field.object()?;
    unsupported::refuse_any(&mut fields, unsupported::IN_STRUCTURED_OUTPUTS)?;
    only_one(None, &mut fields, &KINDS)
}

/// An object, or its JSON in a string.
fn schema(mut field: Field) -> Result<Option<Format>> {
    if let Some(text) = field.value.as_str() {
        field.value = parse_json(text.as_bytes()).map_err(|_| field.refuse("this string is not a schema in JSON"))?;
    }
    Ok(Some(Format::Json { schema: field.json_object()?, is_strict: false }))
}

fn any_object(field: Field) -> Result<Option<Format>> {
    Ok(field.boolean()?.then(|| Format::Json { schema: json!({"type": "object"}), is_strict: false }))
}

fn regex(field: Field) -> Result<Option<Format>> {
    Ok(Some(Format::Regex(field.string()?)))
}

fn choice(field: Field) -> Result<Option<Format>> {
    Ok(Some(Format::Choice(field.list(Field::string)?)))
}

/// llama.cpp's clients send an empty one for none.
fn grammar(field: Field) -> Result<Option<Format>> {
    Ok(Some(field.string()?).filter(|text| !text.is_empty()).map(Format::Lark))
}
