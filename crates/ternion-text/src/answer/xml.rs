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
            let mut ends =
                rest.match_indices(PARAMETER_END).map(|(at, _)| (&rest[..at], &rest[at + PARAMETER_END.len()..]));
            // A value may hold the closing tag itself.
            let is_true_end = |(_, after): &(_, &str)| {
                [PARAMETER, FUNCTION_END].iter().any(|tag| after.trim_start().starts_with(tag))
            };
            let (raw, after) = ends.find(is_true_end).ok_or(Miss::Unfinished)?;
            let raw = raw.strip_prefix('\n').unwrap_or(raw);
            let raw = raw.strip_suffix('\n').unwrap_or(raw);
            arguments.insert(key.into(), typed(raw, &tool.parameters["properties"][key]));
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

fn typed(raw: &str, schema: &Value) -> Value {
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
    if allows(schema, "string") && !kinds.iter().any(|kind| allows(schema, kind)) { raw.into() } else { parsed }
}

/// Whether `schema` names the type `kind`.
fn allows(schema: &Value, kind: &str) -> bool {
    let items = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == kind
        || items("type").any(|named| named == kind)
        || items("anyOf").chain(items("oneOf")).any(|choice| allows(choice, kind))
        || kind == "string" && items("enum").next().is_some() && items("enum").all(Value::is_string)
}
