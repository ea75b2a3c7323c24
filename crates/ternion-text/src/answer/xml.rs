//! `<function=f>`, with Qwen's parameters or Llama's JSON. Qwen's values are raw text, so the schema gives their types.

use serde_json::{Map, Value};

use super::syntax::{Miss, Parsed, Parser, call};
use crate::Call;

const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
const FUNCTION_END: &str = "</function>";

impl Parser<'_> {
    /// What follows `<function=`.
    pub(super) fn function(&mut self) -> Parsed<Call> {
        let tool = self.tool('>')?;
        self.expect(">")?;
        if self.peek()? == '{' {
            let arguments = self.json()?;
            self.expect(FUNCTION_END)?;
            return call(tool, arguments);
        }
        let (body, mut arguments) = (self.text, Map::new());
        while self.skip(PARAMETER)? {
            if arguments.is_empty() {
                self.await_end(body)?;
            }
            let (key, rest) = self.text.split_once('>').ok_or(Miss::Unfinished)?;
            let (raw, after) = split_value(rest, &tool.parameters["properties"]).ok_or(Miss::Unfinished)?;
            let raw = raw.strip_prefix('\n').unwrap_or(raw);
            let raw = raw.strip_suffix('\n').unwrap_or(raw);
            arguments.insert(key.into(), typed(raw, &tool.parameters["properties"][key], &tool.parameters));
            self.text = after;
        }
        self.expect(FUNCTION_END)?;
        call(tool, arguments.into())
    }

    /// Long values are not worth reading until the function's end has come.
    fn await_end(&mut self, body: &str) -> Parsed<()> {
        let from = body.floor_char_boundary(self.progress.searched.saturating_sub(FUNCTION_END.len()));
        let found = body[from..].find(FUNCTION_END);
        self.progress.searched = found.map_or(body.len(), |at| from + at);
        found.map(drop).ok_or(Miss::Unfinished)
    }
}

/// A value, and what follows it. It may hold the closing tag itself, or lack it before another of `properties`.
fn split_value<'a>(text: &'a str, properties: &Value) -> Option<(&'a str, &'a str)> {
    text.match_indices('<').find_map(|(at, _)| {
        let (value, rest) = text.split_at(at);
        if let Some(after) = rest.strip_prefix(PARAMETER_END) {
            return [PARAMETER, FUNCTION_END]
                .iter()
                .any(|tag| after.trim_start().starts_with(tag))
                .then_some((value, after));
        }
        let (key, _) = rest.strip_prefix(PARAMETER).filter(|_| value.ends_with('\n'))?.split_once('>')?;
        properties.get(key).map(|_| (value, rest))
    })
}

fn typed(raw: &str, schema: &Value, root: &Value) -> Value {
    // Templates write past values as Python does, so models do too.
    let parsed = match raw.trim() {
        "True" => Value::Bool(true),
        "False" => Value::Bool(false),
        "None" => Value::Null,
        json => json.parse().unwrap_or_else(|_| raw.into()),
    };
    let kinds: &[&str] = match parsed {
        Value::Null => &["null"],
        Value::Bool(_) => &["boolean"],
        Value::Number(_) => &["number", "integer"],
        Value::Array(_) => &["array"],
        Value::Object(_) => &["object"],
        Value::String(_) => return raw.into(),
    };
    if allows(schema, root, "string") && !kinds.iter().any(|kind| allows(schema, root, kind)) {
        raw.into()
    } else {
        parsed
    }
}

/// Whether `schema` or one of its choices names the type `kind`. Each may be a reference into `root`.
fn allows<'a>(schema: &'a Value, root: &'a Value, kind: &str) -> bool {
    let resolved =
        |it: &'a Value| it["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)).unwrap_or(it);
    let items = |it: &'a Value, key: &str| it[key].as_array().into_iter().flatten();
    let schema = resolved(schema);
    let choices = ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| items(schema, key)).map(resolved);
    choices.chain([schema]).any(|it| {
        let lists_strings =
            it["const"].is_string() || it["enum"][0].is_string() && items(it, "enum").all(Value::is_string);
        it["type"] == kind || items(it, "type").any(|named| named == kind) || kind == "string" && lists_strings
    })
}
