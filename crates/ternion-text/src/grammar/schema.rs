//! Narrows a JSON Schema to what is worth generating. Whatever fits the result fits the original.

use serde_json::{Map, Value, json};

use crate::{Error, Result};

type Schema = Map<String, Value>;

/// A space, or a new line and its indent. With no bound, a model that is lost may write nothing else.
const WHITE_SPACE: &str = r" |\n[ \t]{0,24}";

/// Keywords that give schemas for the same value as their own.
const COMBINERS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// Those that llguidance enforces. The standard makes any other a mere note.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// llguidance's bounds lie well within 64 bits, and generators of schemas write those of their types.
const LARGEST_BOUND: f64 = 9e18;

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
    // As a schema, OpenAI's wrapper around one would allow anything.
    let wraps = ["schema", "json_schema"].into_iter().any(|key| root.get(key).is_some_and(Value::is_object));
    if wraps && !COMBINERS.into_iter().chain(["properties", "items"]).any(|key| root.contains_key(key)) {
        return Err(Error::Schema("this is a wrapper; give only the object under its `schema`".into()));
    }
    simplify(&mut root);
    let mut closed = root.clone();
    if close(&mut closed, is_arguments) {
        root = closed;
    }
    root.insert("x-guidance".into(), json!({"whitespace_pattern": WHITE_SPACE}));
    Ok(root.into())
}

/// Takes out what llguidance would refuse although it constrains nothing, as Pydantic and Zod write it.
fn simplify(schema: &mut Schema) {
    schema.retain(|key, value| match &**key {
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        "format" => FORMATS.iter().any(|known| value == known),
        _ => true,
    });
    for (key, value) in &mut *schema {
        let is_past = |sign: f64| value.as_f64().is_some_and(|bound| bound * sign > LARGEST_BOUND);
        match &**key {
            "maximum" | "exclusiveMaximum" if is_past(1.0) => *value = LARGEST_BOUND.into(),
            "minimum" | "exclusiveMinimum" if is_past(-1.0) => *value = (-LARGEST_BOUND).into(),
            "anyOf" => value.as_array_mut().into_iter().for_each(|all| all.retain(|it| *it != json!({"not": {}}))),
            _ => {}
        }
    }
    inner_schemas(schema).for_each(simplify);
}

/// Keeps each object that lists its properties to those, unless it says otherwise: authors seldom mean to ask for
/// invented ones. It fails where schemas add up, since one's list could then shut out another's, and at `oneOf`, where
/// narrower choices could let through a value that fits two.
fn close(schema: &mut Schema, even_if_empty: bool) -> bool {
    let has = |key: &str| schema.contains_key(key);
    let combiners = COMBINERS.into_iter().filter(|key| has(key)).count();
    let constraints = ["properties", "required", "minProperties"].into_iter().any(has);
    if has("allOf") || has("oneOf") || combiners + usize::from(constraints) > 1 {
        return false;
    }
    let listed = schema.get("properties").and_then(Value::as_object).filter(|it| even_if_empty || !it.is_empty());
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    if listed.is_some_and(|listed| required.all(|name| listed.contains_key(name))) && !has("minProperties") {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    inner_schemas(schema).all(|inner| close(inner, false))
}

fn inner_schemas(schema: &mut Schema) -> impl Iterator<Item = &mut Schema> {
    let values = schema.iter_mut().flat_map(|(key, value)| match (&**key, value) {
        ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
            named.values_mut().collect()
        }
        ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(items)) => items.iter_mut().collect(),
        ("items" | "additionalProperties", inner) => vec![inner],
        _ => Vec::new(),
    });
    values.filter_map(Value::as_object_mut)
}
