//! Each keyword of JSON Schema, and schemas that are wrong or would take more than their share.

use serde_json::{Map, Value, json};
use ternion_text::{Form, Format, Thinking, Tool};

use super::{check, json_format, of_format, of_schema, takes, try_calls};
use crate::answer::tools;

#[track_caller]
fn holds(schema: Value, good: &[&str], bad: &[&str]) {
    check(&of_schema(&schema, Thinking::Unexpected), good, bad);
}

fn refusal(schema: &Value, is_strict: bool) -> String {
    of_format(&json_format(schema, is_strict), Thinking::Unexpected).expect_err("it is taken").to_string()
}

fn numbered(count: usize, entry: impl Fn(usize) -> (String, Value)) -> Map<String, Value> {
    (0..count).map(entry).collect()
}

#[test]
fn numbers_keep_to_their_bounds() {
    holds(
        json!({"type": "number", "exclusiveMinimum": -1.5, "maximum": 20.25}),
        &["-1.49", "-1", "0", "0.0", "9", "20.25", "20.2500", "20.2499"],
        &["-1.5", "-1.50", "-2", "-10", "20.2501", "21", "100", "1e9", "01", "-0"],
    );
    holds(json!({"type": "integer", "minimum": 0, "exclusiveMinimum": true}), &["1", "10"], &["0", "-1", "1.5"]);
    holds(json!({"maximum": 9007199254740993_u64}), &["9007199254740993"], &["9007199254740994"]);
    holds(json!({"type": "integer", "multipleOf": 7}), &["0", "-14", "98"], &["15"]);
    holds(json!({"multipleOf": 0.25}), &["3", "0.75", "1.50"], &["0.3", "0.751"]);
    holds(json!({"enum": [1.5, 1.6], "multipleOf": 0.25}), &["1.5"], &["1.6"]);
}

#[test]
fn patterns_are_those_of_javascript_on_the_characters_of_a_string() {
    let pattern = |pattern: &str| json!({"type": "string", "pattern": pattern});
    holds(pattern(r#"^[^"]+$"#), &[r#""a\\\n""#], &[r#""a\"""#, r#""""#]);
    holds(pattern(r"^a|b$"), &[r#""ax""#, r#""xb""#], &[r#""xa""#, r#""bx""#]);
    holds(pattern(r"^\d{2}[\w-.[]{x}$"), &[r#""12-{x}""#, r#""12[{x}""#], &[r#""١٢-{x}""#]);
    holds(pattern(r"^(?=.*\d)(?!.*x).{2,}$"), &[r#""a1""#], &[r#""ab""#, r#""1x""#, r#""1""#]);
    holds(json!({"minLength": 2, "maxLength": 2}), &[r#""é\n""#], &[r#""é""#, r#""abc""#]);
    for (format, good, bad) in [
        ("date", "2024-02-29", "2100-02-29"),
        ("date-time", "2025-12-31T23:59:59.5+01:00", "2025-11-31T23:59:59Z"),
        ("duration", "P1Y2MT3H", "PT"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("ipv4", "10.0.255.1", "10.0.256.1"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uri", "https://[::1]:80/a%20b?c#d", "a b"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    ] {
        holds(json!({"format": format}), &[&format!("\"{good}\"")], &[&format!("\"{bad}\"")]);
    }
}

#[test]
fn names_of_properties_are_held_too() {
    let counts = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}});
    holds(counts(json!({"enum": ["a", "b"]})), &["{}", r#"{"a":1,"b":2}"#], &[r#"{"c":1}"#, r#"{"a":1,"a":1}"#]);
    holds(counts(json!({"pattern": "^x", "maxLength": 2})), &[r#"{"xy":1}"#], &[r#"{"y":1}"#, r#"{"xyz":1}"#]);
    holds(
        json!({"patternProperties": {"^a": {"minimum": 2}, "b$": {"maximum": 3}}, "additionalProperties": false}),
        &[r#"{"a":9,"b":0,"ab":2}"#],
        &[r#"{"ab":9}"#, r#"{"ab":0}"#, r#"{"c":2}"#],
    );
    holds(
        json!({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": {"type": "null"}}),
        &[r#"{"a":1,"b":null}"#],
        &[r#"{"b":1}"#],
    );
}

#[test]
fn one_of_lets_through_nothing_that_fits_two_choices() {
    holds(json!({"oneOf": [{"type": "integer"}, {"minimum": 2}]}), &["1", "2.5"], &["2", "2.0", "1.5"]);
    holds(
        json!({"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}),
        &[r#"{"a":1}"#, r#"{"b":1}"#],
        &["{}", r#"{"a":1,"b":1}"#, "1"],
    );
    let pet = |kind: &str, sound: &str| json!({"properties": {"kind": {"const": kind}, sound: {}}, "type": "object"});
    holds(
        json!({"oneOf": [{"$ref": "#/$defs/cat"}, pet("dog", "bark")], "$defs": {"cat": pet("cat", "purr")}}),
        &[r#"{"kind":"cat","purr":1}"#, r#"{"kind":"dog"}"#],
        &["{}", r#"{"purr":1}"#],
    );
    let map = |values| json!({"type": "object", "additionalProperties": {"type": values}});
    holds(json!({"oneOf": [map("string"), map("null")]}), &[r#"{"a":""}"#, r#"{"a":null}"#], &["{}"]);
}

#[test]
fn conditions_and_dependencies_hold() {
    holds(
        json!({"properties": {"a": {}, "b": {}}, "if": {"properties": {"a": {"const": 1}}, "required": ["a"]},
               "then": {"required": ["b"]}, "else": {"not": {"required": ["b"]}}}),
        &[r#"{"a":1,"b":0}"#, r#"{"a":2}"#, "{}"],
        &[r#"{"a":1}"#, r#"{"a":2,"b":0}"#, r#"{"b":0}"#],
    );
    let properties = numbered(60, |at| (format!("p{at}"), json!({})));
    let pairs = numbered(30, |at| (format!("p{}", 2 * at + at % 2), json!([format!("p{}", 2 * at + 1 - at % 2)])));
    holds(
        json!({"properties": properties, "dependentRequired": pairs}),
        &[r#"{"p0":0,"p1":0,"p2":0}"#, r#"{"p1":0,"p58":0,"p59":0}"#],
        &[r#"{"p0":0}"#, r#"{"p3":0}"#],
    );
    holds(json!({"contains": {"const": 1}}), &["[1]", "[0,1,1,0]"], &["[]", "[0,2]"]);
}

#[test]
fn references_are_followed_by_pointer_anchor_and_id() {
    let definitions =
        json!({"a/b c": {"const": 1}, "d": {"$anchor": "two", "const": 2}, "e": {"$id": "e.json", "const": 3}});
    let references = ["#/$defs/a~1b%20c", "#two", "e.json"].map(|reference| json!({"$ref": reference}));
    holds(json!({"anyOf": references, "$defs": definitions}), &["1", "2", "3"], &["4"]);
    holds(json!({"type": "array", "items": {"$ref": "#", "maxItems": 1}}), &["[[[]],[]]"], &["[[[],[]]]"]);
}

#[test]
fn no_answer_can_begin_what_it_could_not_finish() {
    let endless = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/endless"}}, "required": ["next"]});
    let schema = json!({"properties": {"a": {"$ref": "#/$defs/endless"}, "b": {}}, "$defs": {"endless": endless}});
    let mut constraint = of_schema(&schema, Thinking::Unexpected);
    b"{\"".iter().for_each(|&byte| constraint.advance(byte.into()).unwrap());
    assert_eq!(super::allowed(&mut constraint), [u32::from(b'b')]);
}

#[test]
fn wide_schemas_finish() {
    let properties = numbered(700, |at| (format!("p{at}"), json!({"type": "integer"})));
    holds(json!({"properties": properties}), &[r#"{"p0":1,"p600":2,"p699":3}"#], &[r#"{"p1":1,"p0":1}"#]);
    let arrays: Vec<_> =
        (0..200).map(|at| json!({"type": "array", "items": {"$ref": "#"}, "maxItems": at + 1})).collect();
    holds(json!({"anyOf": arrays}), &["[[[]],[]]"], &[]);
    holds(json!({"minItems": 5, "maxItems": 6}), &["[1,2,3,4,5]", "[1,2,3,4,5,6]"], &["[1,2,3,4]", "[1,2,3,4,5,6,7]"]);
}

#[test]
fn a_lenient_schema_is_enforced_but_for_what_it_lists() {
    let patterns = numbered(1_500, |at| (format!("^p{at}$"), json!({"type": "null"})));
    let properties = json!({"a": {"type": "string", "pattern": r"\bx"}, "b": {"$ref": "https://example.org/b"},
                            "c": {"patternProperties": patterns, "additionalProperties": false}, "d": {"pattern": r"(a)\1"}});
    let schema = json!({"properties": properties, "$defs": {"unused": {"maxContains": 1, "contains": {}}}});
    let constraint = of_format(&json_format(&schema, false), Thinking::Unexpected).unwrap();
    assert_eq!(constraint.unenforced(), ["$ref", "pattern", "patternProperties"]);
    check(&constraint, &[r#"{"a":"y","b":1,"c":{"p1":null}}"#], &[r#"{"a":1}"#]);
    for (name, keyword) in [("a", "`pattern`"), ("b", "`$ref`"), ("c", "`patternProperties`")] {
        assert!(refusal(&properties[name], true).contains(keyword), "{name}");
    }
}

#[test]
fn a_sketch_of_an_answer_is_no_schema() {
    for sketch in [
        json!({"name": "string"}),
        json!({"name": "Ada", "born": 1815}),
        json!({"title": "string", "year": "integer"}),
        json!({"description": "A person.", "name": {"type": "string"}}),
    ] {
        assert!(refusal(&sketch, false).contains("is no keyword"), "{sketch}");
        let tool = Tool { parameters: sketch, ..tools()[0].clone() };
        assert!(try_calls(&[tool], Form::Hermes, true, Thinking::Unexpected).is_err());
    }
    let nested = json!({"properties": {"address": {"street": "string"}}});
    assert!(refusal(&nested, true).contains("`street` is no keyword"));
    assert_eq!(of_format(&json_format(&nested, false), Thinking::Unexpected).unwrap().unenforced(), ["properties"]);
    for schema in [
        json!({}),
        json!({"title": "Anything", "x-order": 1}),
        json!({"type": "object", "name": "string"}),
        json!({"properties": {"a": {"x-kubernetes-int-or-string": true}, "b": {"javaType": "string"}}}),
    ] {
        assert!(takes(&of_schema(&schema, Thinking::Unexpected), "{}"), "{schema}");
    }
}

#[test]
fn a_malformed_schema_is_refused_with_the_reason_even_if_it_is_lenient() {
    for (schema, reason) in [
        (json!({"not": {}}), "nothing fits"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "nothing fits"),
        (json!({"type": "array", "items": {"type": "boolean"}, "minItems": 3, "uniqueItems": true}), "nothing fits"),
        (json!({"type": "wizard"}), "wizard"),
        (json!({"properties": {"name": "string"}}), "an object"),
        (json!({"$ref": "#/$defs/absent"}), "absent"),
        (json!({"$ref": "#"}), "nothing fits"),
        (json!({"maxLength": -1}), "`maxLength`"),
        (json!({"enum": vec!["a".repeat(400); 3000]}), "1 MiB"),
        (json!([]), "an object"),
    ] {
        let message = refusal(&schema, false);
        assert!(message.contains(reason) && message.len() < 400, "{message}");
    }
}

#[test]
fn what_would_take_too_long_is_refused_and_nothing_of_it_runs_on() {
    // Each level has twice the work of the one below.
    let level = |at: usize| json!({"allOf": [{"$ref": format!("#/$defs/a{at}")}, {"$ref": format!("#/$defs/b{at}")}]});
    let mut definitions = numbered(120, |at| (format!("{}{}", ["a", "b"][at % 2], at / 2), level(at / 2 + 1)));
    definitions.extend([("a60".into(), json!({"type": "null"})), ("b60".into(), json!({}))]);
    // The compiler's thread borrows from this one, which it could not outlive.
    assert!(refusal(&json!({"$ref": "#/$defs/a0", "$defs": definitions}), false).contains("more than 5 seconds"));

    let doubling: String = (0..40).map(|at| format!("A{at}: A{} A{}\n", at + 1, at + 1)).collect();
    for format in [
        Format::Regex("a?".repeat(20_000)),
        Format::Regex(format!("(?i){}", r"\pL".repeat(5_000))),
        Format::Regex("^(?=.*a.{40}$)(?!.*a.{40}$|.*b).*".into()),
        Format::Lark(format!("start: \"(\" start | {}", "\"a\"? ".repeat(20_000))),
        Format::Lark(format!("start: A0\n{doubling}A40: \"ab\"")),
    ] {
        let error = of_format(&format, Thinking::Unexpected).unwrap_err().to_string();
        assert!(["too complex", "too large", "too many alternatives"].iter().any(|it| error.contains(it)), "{error}");
    }
}

#[test]
fn a_multiple_may_have_fewer_places_than_its_divisor() {
    for thousandths in [250, 125, 40, 375, 14, 1_002] {
        let multiple = json!({"multipleOf": f64::from(thousandths) / 1e3});
        let [is, is_not] = [&multiple, &json!({"not": multiple})].map(|it| of_schema(it, Thinking::Unexpected));
        for value in (0..3_100).step_by(50).chain([thousandths, 5 * thousandths]) {
            let text = format!("{:?}", f64::from(value) / 1e3);
            let expected = value % thousandths == 0;
            assert_eq!([takes(&is, &text), takes(&is_not, &text)], [expected, !expected], "{text}: {multiple}");
        }
    }
    holds(json!({"oneOf": [{"multipleOf": 0.5}, {"multipleOf": 0.25}]}), &["0.75"], &["0.5", "1.0", "1", "1.50"]);
    let quarter = json!({"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 1});
    holds(json!({"items": quarter, "uniqueItems": true, "minItems": 3}), &["[0.0,0.5,1.0]"], &["[0.5,0.50,1.0]"]);
}

#[test]
fn unevaluated_properties_of_several_choices_cannot_be_ruled_out() {
    let choices = json!([{"properties": {"a": true}}, {"properties": {"b": true}}]);
    let sealed = json!({"anyOf": choices, "unevaluatedProperties": false});
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 1}}, "required": ["a", "b"],
                        "not": sealed});
    assert!(refusal(&schema, true).contains("`unevaluatedProperties`"));
    holds(sealed, &[r#"{"a":1}"#], &[r#"{"c":1}"#]);
}

#[test]
fn odd_schemas_with_a_clear_meaning_are_taken() {
    let word = |length| format!("\"{}\"", "a".repeat(length));
    for pattern in ["^[a-z]+$", "^.+$", "^[a-z][a-z0-9_]*$"] {
        holds(json!({"type": "string", "pattern": pattern, "minLength": 5_000}), &[&word(5_000)], &[&word(4_999)]);
    }
    holds(json!({"pattern": "^a{2,9}$", "maxLength": 3}), &[&word(2), &word(3)], &[&word(1), &word(4), r#""ab""#]);
    let circle = json!({"anyOf": [{"type": "string"}, {"$ref": "#/properties/a"}]});
    holds(json!({"properties": {"a": circle}}), &[r#"{"a":""}"#], &[r#"{"a":1}"#]);
    holds(json!({"nullable": true}), &["null", "1"], &[]);
    holds(json!({"type": "object", "properties": []}), &["{}"], &["1"]);
    let keywords = "type required properties additionalProperties enum items maxLength minimum pattern anyOf not $ref";
    let unset: Map<_, _> = keywords.split(' ').map(|keyword| (keyword.into(), Value::Null)).collect();
    holds(unset.into(), &["1", r#""a""#, "[1]", r#"{"a":1}"#], &[]);
    holds(json!({"const": null}), &["null"], &["1"]);
}

#[test]
fn what_would_take_too_much_memory_or_nests_too_deep_is_refused() {
    let sizes = |keyword: &str| (1..=4_000).map(|most| json!({keyword: most})).collect::<Vec<_>>();
    for schema in [
        json!({"type": "array", "allOf": [{"anyOf": sizes("maxItems")}, {"prefixItems": vec![json!({}); 100_000]}]}),
        json!({"type": "array", "allOf": [{"prefixItems": vec![json!({}); 40_000]}, {"anyOf": sizes("maxItems")}]}),
    ] {
        let message = refusal(&schema, false);
        assert!(message.contains("too large"), "{message}");
    }
    let chain: String = (0..1_600).map(|at| format!("T{at}: (T{} \"b\")*\n", at + 1)).collect();
    let steps: Vec<_> = (1..16).rev().map(|at| format!("T{at}00 & \"zz\"")).collect();
    let source = format!("start: P\nP: ({}) | \"xy\" T0\n{chain}T1600: \"a\"", steps.join(" | "));
    let error = of_format(&Format::Lark(source), Thinking::Unexpected).unwrap_err().to_string();
    assert!(error.contains("nested too deep"), "{error}");
}
