//! Random schemas, against a validator that follows the standard word by word.

use serde_json::{Value, json};
use ternion_text::Thinking;

use super::{json_format, of_format, pick, takes};

fn values() -> Vec<Value> {
    let scalars = json!([null, true, 0, 1, 2.5, "", "a", "ab"]).as_array().unwrap().clone();
    let containers = json!([
        [], ["a"], [null], ["a", "a"], ["a", null], [[]], {}, {"a": 1}, {"a": "a"}, {"b": 1}, {"c": null},
        {"a": 1, "b": "a"}, {"a": {"a": 1}}, {"a": ["a"], "c": 0},
    ]);
    [scalars, containers.as_array().unwrap().clone()].concat()
}

fn schema(seed: &mut u64, depth: usize) -> Value {
    let mut schema = json!({});
    for _ in 0..=pick(seed, 2) {
        let name = ["a", "b"][pick(seed, 2)];
        let count = pick(seed, 3);
        let choice = pick(seed, if depth == 0 { 9 } else { 24 });
        let mut inner = || self::schema(seed, depth - 1);
        let more = match choice {
            0 | 1 => json!({"type": (["string", "integer", "number", "array", "object", "null"][pick(seed, 6)])}),
            2 => json!({"enum": [values()[pick(seed, values().len())], values()[pick(seed, values().len())]]}),
            3 => json!({"minimum": count}),
            4 => json!({(["minLength", "minItems", "minProperties"][pick(seed, 3)]): count}),
            5 => json!({(["maxLength", "maxItems", "maxProperties"][pick(seed, 3)]): count}),
            6 => json!({"required": [name]}),
            7 => json!({"uniqueItems": true}),
            8 => json!({"pattern": name, "dependentRequired": {name: ["b"]}}),
            9 | 10 => json!({"properties": {name: inner()}, "additionalProperties": true}),
            11 => json!({"properties": {"a": inner()}, "additionalProperties": inner()}),
            12 => json!({"items": inner()}),
            13 => json!({"prefixItems": [inner()]}),
            14 => json!({"contains": inner()}),
            15 => json!({"propertyNames": inner()}),
            16 => json!({"patternProperties": {name: inner()}}),
            17 | 18 => json!({"not": inner()}),
            19 => json!({"if": inner(), "then": inner(), "else": inner()}),
            20 => json!({"anyOf": [inner(), inner()]}),
            21 => json!({"allOf": [inner(), inner()]}),
            _ => json!({"oneOf": [inner(), inner(), inner()]}),
        };
        schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    }
    schema
}

fn fits(schema: &Value, value: &Value) -> bool {
    let Some(keywords) = schema.as_object() else { return *schema != false };
    let items = || value.as_array().into_iter().flatten();
    let entries = || value.as_object().into_iter().flatten();
    let has = |name: &Value| !value.is_object() || value.get(name.as_str().unwrap()).is_some();
    keywords.iter().all(|(keyword, content)| {
        let list = || content.as_array().unwrap().iter();
        let size = match keyword.get(3..) {
            Some("Length") => value.as_str().map(str::len),
            Some("Items") => value.as_array().map(Vec::len),
            Some("Properties") => value.as_object().map(|entries| entries.len()),
            _ => None,
        };
        let patterned = |name: &str| {
            let patterns = schema["patternProperties"].as_object().into_iter().flatten();
            patterns.filter(|(pattern, _)| name.contains(*pattern)).map(|(_, inner)| inner).collect::<Vec<_>>()
        };
        match &**keyword {
            "type" => match content.as_str().unwrap() {
                "string" => value.is_string(),
                "integer" => value.is_i64(),
                "number" => value.is_number(),
                "array" => value.is_array(),
                "object" => value.is_object(),
                _ => value.is_null(),
            },
            "enum" => list().any(|listed| listed == value),
            "minimum" => !value.is_number() || value.as_f64() >= content.as_f64(),
            "minLength" | "minItems" | "minProperties" => size.is_none_or(|size| Some(size as u64) >= content.as_u64()),
            "maxLength" | "maxItems" | "maxProperties" => size.is_none_or(|size| Some(size as u64) <= content.as_u64()),
            "required" => list().all(has),
            "uniqueItems" => items().all(|item| items().filter(|other| *other == item).count() == 1),
            "pattern" => value.as_str().is_none_or(|text| text.contains(content.as_str().unwrap())),
            "dependentRequired" => entries().all(|(name, _)| content[name].as_array().into_iter().flatten().all(has)),
            "properties" => entries().all(|(name, inner)| fits(&content[name], inner)),
            "patternProperties" => entries().all(|(name, inner)| patterned(name).iter().all(|it| fits(it, inner))),
            "additionalProperties" => entries().all(|(name, inner)| {
                schema["properties"].get(name).is_some() || !patterned(name).is_empty() || fits(content, inner)
            }),
            "items" => items().skip(schema.get("prefixItems").map_or(0, |_| 1)).all(|item| fits(content, item)),
            "prefixItems" => list().zip(items()).all(|(inner, item)| fits(inner, item)),
            "contains" => !value.is_array() || items().any(|item| fits(content, item)),
            "propertyNames" => entries().all(|(name, _)| fits(content, &json!(name))),
            "not" => !fits(content, value),
            "if" => fits(&schema[if fits(content, value) { "then" } else { "else" }], value),
            "anyOf" => list().any(|inner| fits(inner, value)),
            "allOf" => list().all(|inner| fits(inner, value)),
            "oneOf" => list().filter(|inner| fits(inner, value)).count() == 1,
            _ => true,
        }
    })
}

#[test]
fn a_strict_schema_takes_nothing_that_is_invalid_and_every_valid_scalar() {
    let mut seed = 1;
    let mut valid = 0;
    let mut taken = 0;
    for _ in 0..100 {
        let schema = schema(&mut seed, 2);
        let constraint = match of_format(&json_format(&schema, true), Thinking::Unexpected) {
            Err(error) if !error.to_string().contains("nothing fits") => continue,
            constraint => constraint.ok(),
        };
        for value in values() {
            let is_valid = fits(&schema, &value);
            let is_taken = constraint.as_ref().is_some_and(|constraint| takes(constraint, &value.to_string()));
            let may_be_lost = is_valid && (value.is_array() || value.is_object());
            assert!(is_taken == is_valid || may_be_lost, "{value} is valid: {is_valid}, for {schema}");
            valid += usize::from(may_be_lost);
            taken += usize::from(may_be_lost && is_taken);
        }
    }
    // The order of properties is fixed, and an array or an object goes against a schema in only some of the ways it could.
    assert!(valid > 500 && taken * 100 > valid * 95, "{taken} of {valid}");
}
