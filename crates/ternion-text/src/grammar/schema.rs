//! Narrows a JSON Schema to what is worth generating. Whatever fits the result fits the original.

use serde_json::{Map, Value, json};

use crate::{Error, Result};

/// A space, or a new line and its indent. With no bound, a model that is lost may write nothing else.
const WHITE_SPACE: &str = r" |\n[ \t]{0,24}";

/// Keywords that give schemas for the same value as their own.
const COMBINERS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

pub fn prepare(schema: &Value, is_arguments: bool) -> Result<Value> {
    let mut root = match schema {
        Value::Object(root) => root.clone(),
        Value::Bool(true) => Map::new(),
        Value::Null | Value::Bool(false) | Value::Number(_) | Value::String(_) | Value::Array(_) => {
            return Err(Error::Schema("a JSON Schema is an object".into()));
        }
    };
    if is_arguments && *root.entry("type").or_insert("object".into()) != "object" {
        return Err(Error::Schema("a tool's parameters must have the type `object`".into()));
    }
    let mut closed = root.clone();
    if close(&mut closed, is_arguments) {
        root = closed;
    }
    root.insert("x-guidance".into(), json!({"whitespace_pattern": WHITE_SPACE}));
    Ok(root.into())
}

/// Keeps each object that lists its properties to those, unless it says otherwise: authors seldom mean to ask for
/// invented ones. It fails where schemas add up, since one's list could then shut out another's.
fn close(schema: &mut Map<String, Value>, even_if_empty: bool) -> bool {
    let has = |key: &str| schema.contains_key(key);
    let combiners = COMBINERS.into_iter().filter(|key| has(key)).count();
    let constraints = ["properties", "required", "minProperties"].into_iter().any(has);
    if has("allOf") || combiners + usize::from(constraints) > 1 {
        return false;
    }
    let listed = schema.get("properties").and_then(Value::as_object).filter(|it| even_if_empty || !it.is_empty());
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    if listed.is_some_and(|listed| required.all(|name| listed.contains_key(name))) && !has("minProperties") {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    let close_value = |value: &mut Value| value.as_object_mut().is_none_or(|inner| close(inner, false));
    schema.iter_mut().all(|(key, value)| match &**key {
        "properties" | "$defs" | "definitions" => {
            value.as_object_mut().is_none_or(|named| named.values_mut().all(close_value))
        }
        // Narrowing the choices of `oneOf` could let through a value that fits two of them.
        "anyOf" | "prefixItems" => value.as_array_mut().is_none_or(|items| items.iter_mut().all(close_value)),
        "oneOf" => false,
        "items" | "additionalProperties" => close_value(value),
        _ => true,
    })
}
