//! Objects that the standard takes for schemas of anything, although their authors meant something else.

use serde_json::{Map, Value};

use crate::grammar::meter::{Fault, Outcome};

const CONSTRAINTS: &str = "$ref $dynamicRef $recursiveRef type enum const allOf anyOf oneOf not if then else properties \
    patternProperties additionalProperties unevaluatedProperties required propertyNames minProperties maxProperties \
    dependencies dependentRequired dependentSchemas items prefixItems additionalItems unevaluatedItems contains \
    minContains maxContains minItems maxItems uniqueItems minLength maxLength pattern format minimum maximum \
    exclusiveMinimum exclusiveMaximum multipleOf";
const NOTES: &str = "$schema $id id $anchor $dynamicAnchor $recursiveAnchor $vocabulary $comment $defs definitions title \
    description default nullable examples deprecated readOnly writeOnly contentEncoding contentMediaType contentSchema";
/// As people write them in a sketch of an answer.
const TYPE_NAMES: &str = "string str number float integer int boolean bool array list object dict";

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

fn names_type(value: &Value) -> bool {
    value.as_str().is_some_and(|name| is_in(TYPE_NAMES, name))
}

/// The entries that are no keywords, if none of the others constrains.
fn unknown_alone(schema: &Map<String, Value>) -> impl Iterator<Item = (&String, &Value)> {
    let constrains = schema.keys().any(|key| is_in(CONSTRAINTS, key));
    schema.iter().filter(move |(key, _)| !constrains && !is_in(NOTES, key))
}

pub fn check_root(root: &Map<String, Value>) -> Outcome<()> {
    let wraps = ["schema", "json_schema"].into_iter().any(|key| root.get(key).is_some_and(Value::is_object));
    if wraps && !["$ref", "allOf", "anyOf", "oneOf", "properties", "items"].iter().any(|key| root.contains_key(*key)) {
        return Err(Fault::Invalid("this is a wrapper; give only the object under its `schema`".into()));
    }
    // A sketch may well have a field named like a note, such as `title`.
    let is_sketch = root.values().any(|value| names_type(value) || value.get("type").is_some_and(names_type));
    let has_no_keyword = root.keys().all(|key| !is_in(NOTES, key));
    match unknown_alone(root).next() {
        Some((key, _)) if is_sketch || has_no_keyword => Err(Fault::Invalid(no_keyword(key))),
        Some(_) | None => Ok(()),
    }
}

/// Real schemas have parts with only their vendors' keywords, so inside one only a name with a type counts.
pub fn sketch(schema: &Map<String, Value>) -> Option<String> {
    let is_vendors = |key: &str| key.starts_with("x-") || key.to_ascii_lowercase().ends_with("type");
    unknown_alone(schema).find(|(key, value)| names_type(value) && !is_vendors(key)).map(|(key, _)| no_keyword(key))
}

fn no_keyword(key: &str) -> String {
    format!(
        "`{key:.60}` is no keyword of JSON Schema, so this would allow anything; an object is described like \
         {{\"type\": \"object\", \"properties\": {{\"name\": {{\"type\": \"string\"}}}}}}"
    )
}
