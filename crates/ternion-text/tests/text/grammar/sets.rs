//! Arrays whose items must differ.

use serde_json::{Value, json};
use ternion_text::{Constraint, Form, Thinking, Tool};

use super::{check, json_format, of_calls, of_format, of_schema, takes, wander};
use crate::answer::tools;

fn set_of(items: Value) -> Value {
    json!({"type": "array", "items": items, "uniqueItems": true})
}

fn compiled(schema: &Value) -> Constraint {
    of_schema(schema, Thinking::Unexpected)
}

#[test]
fn no_item_comes_twice_however_it_is_spelled() {
    check(
        &compiled(&set_of(json!({"type": "string"}))),
        &["[]", r#"["a", "ab", "", "a\"", "[,]"]"#],
        &[r#"["a","a"]"#, "[\n \"a\",\n \"b\",\n \"a\"\n]", r#"["\n","\u000a"]"#],
    );
    check(
        &compiled(&set_of(json!({"type": "integer"}))),
        &["[1, 12, -1, 0]"],
        &["[1,1]", "[1,1 ]", "[1,1,2]", "[0,-0]"],
    );
    check(&compiled(&set_of(json!({"type": "number"}))), &["[1.0, 1.05]"], &["[1.0,1]", "[1.5,1.50]", "[1.0,1e0]"]);
    check(
        &compiled(&set_of(json!({}))),
        &[r#"[{"a":true}, {"a":false}, [[]], [[],[]], null]"#],
        &[r#"[{"a":null,"b":[]},{"b":[],"a":null}]"#, "[[[]],[ [] ]]", "[null,null]"],
    );
}

#[test]
fn only_the_arrays_that_are_sets_are_guarded() {
    let list = json!({"type": "array"});
    let schema =
        json!({"properties": {"list": list, "set": set_of(list.clone()), "sets": {"items": set_of(json!({}))}}});
    check(
        &compiled(&schema),
        &[r#"{"list":[1,1],"set":[[true,true],[true]],"sets":[[true],[true]]}"#],
        &[r#"{"set":[[true],[true]]}"#, r#"{"sets":[[],[true,true]]}"#],
    );
    let tool = Tool { parameters: json!({"properties": {"a": set_of(json!({}))}}), ..tools()[0].clone() };
    let call = |items| format!(r#"[TOOL_CALLS][{{"name": "weather", "arguments": {{"a": {items}}}}}]"#);
    let constraint = of_calls(&[tool], Form::MistralList, true, Thinking::Unexpected);
    check(&constraint, &[&call("[true,false]")], &[&call("[true,true]")]);
}

#[test]
fn a_set_of_few_values_never_runs_into_a_dead_end() {
    let flag = json!({"type": "boolean"});
    let mut seed = 1;
    for (items, count) in [
        (json!({"enum": ["a", "ab", "abc", "b", 1, 12]}), 6),
        (json!({"type": "integer", "minimum": -2, "maximum": 11}), 14),
        (json!({"type": "string", "pattern": "^[aé]{1,2}$"}), 6),
        (json!({"type": "object", "properties": {"a": flag, "b": {"enum": [1, 10]}}}), 9),
    ] {
        for least in [0, count] {
            let mut schema = set_of(items.clone());
            schema["minItems"] = least.into();
            let constraint = compiled(&schema);
            for _ in 0..8 {
                let answer = wander(&constraint, &mut seed);
                let items: Vec<Value> = serde_json::from_str(&answer).unwrap();
                let is_first = |(at, item)| !items[..at].contains(item);
                assert!(items.len() >= least && items.iter().enumerate().all(is_first), "{answer}");
            }
        }
    }
}

#[test]
fn a_set_that_cannot_be_guarded_is_refused_or_listed() {
    let one_name = json!({"type": "object", "propertyNames": {"pattern": "^a$"}, "additionalProperties": {"const": 1}});
    for (items, more, answer) in [
        (set_of(json!({"type": "boolean"})), json!({"minItems": 5}), "[[],[],[],[],[true]]"),
        (one_name, json!({"minItems": 3}), r#"[{},{},{"a":1}]"#),
        (json!({"const": 1}), json!({"prefixItems": [{"type": "string"}], "minItems": 2}), r#"["a",1]"#),
        (json!({"type": "number"}), json!({"contains": {"const": 1}}), "[1,2.5]"),
    ] {
        let mut schema = set_of(items);
        schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let [strict, lenient] = [true, false].map(|it| of_format(&json_format(&schema, it), Thinking::Unexpected));
        assert!(strict.unwrap_err().to_string().contains("`uniqueItems`"), "{schema}");
        let lenient = lenient.unwrap();
        assert!(lenient.unenforced() == ["uniqueItems"] && takes(&lenient, answer), "{schema}");
    }
    let nested = compiled(&set_of(set_of(json!({"type": "string"}))));
    check(&nested, &[r#"[["a"],["a","b"]]"#], &[r#"[["a"],["a"]]"#, r#"[["a","a"]]"#]);
}

#[test]
fn a_dead_end_is_an_error_and_no_repeat() {
    let pairs = json!({"type": "object", "additionalProperties": {"const": 1}, "maxProperties": 2});
    assert!(!takes_or_fails(&compiled(&set_of(pairs)), r#"[{"a":1,"b":1},{"b":1,"a":1}]"#));
}

fn takes_or_fails(constraint: &Constraint, answer: &str) -> bool {
    let mut constraint = constraint.clone();
    let mut mask = [0; super::VOCABULARY.div_ceil(32)];
    answer.bytes().map(u32::from).all(|token| {
        let is_allowed = constraint.allow(&mut mask).is_ok() && mask[token as usize / 32] >> (token % 32) & 1 == 1;
        is_allowed && constraint.advance(token).is_ok()
    })
}

#[test]
fn a_set_does_not_bind_the_other_arrays_of_a_union() {
    let list = json!({"type": "array", "items": {"enum": [true, 1]}});
    let union = json!({"anyOf": [set_of(json!({"enum": [12]})), list]});
    check(&compiled(&union), &["[true,true]", "[1,1]", "[12]"], &["[12,12]"]);
    let either = json!({"oneOf": [set_of(json!({"type": "string"})), set_of(json!({"type": "null"}))]});
    check(&compiled(&either), &[r#"["a","b"]"#, "[null]"], &[r#"["a","a"]"#, "[null,null]", "[]"]);
}
