//! Arrays whose items must differ.

use serde_json::{Value, json};
use ternion_text::{Constraint, Form, Thinking, Tool};

use super::{check, of_calls, of_schema, wander};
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
