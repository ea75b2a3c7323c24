//! What grammars let through, with a token for each byte.

mod budget;
mod notations;
mod random;
mod schemas;
mod sets;

use std::sync::LazyLock;

use serde_json::{Value, json};
use ternion_text::{Binding, CallRules, Constraint, Form, Format, Grammars, Rules, Thinking, Tool};

use crate::answer::{read_bound, tools};
use crate::fixture::{BOS, EOT, byte_level, bytes};

const VOCABULARY: usize = 270;
const TAGS: [&str; 2] = ["<think>", "</think>"];

pub fn compile(rules: &Rules<'_>) -> ternion_text::Result<Constraint> {
    static GRAMMARS: LazyLock<Grammars> =
        LazyLock::new(|| Grammars::new(&byte_level(), Form::Hermes, VOCABULARY, &[EOT]).unwrap());
    GRAMMARS.compile(rules)
}

fn of_format(format: &Format, thinking: Thinking) -> ternion_text::Result<Constraint> {
    compile(&Rules { thinking, thinking_budget: None, format: Some(format), calls: None })
}

pub fn json_format(schema: &Value, is_strict: bool) -> Format {
    Format::Json { schema: schema.clone(), is_strict }
}

fn of_schema(schema: &Value, thinking: Thinking) -> Constraint {
    of_format(&json_format(schema, true), thinking).unwrap_or_else(|error| panic!("{error}: {schema}"))
}

fn try_calls(tools: &[Tool], form: Form, is_forced: bool, thinking: Thinking) -> ternion_text::Result<Constraint> {
    let calls = CallRules { tools: tools.iter().collect(), form, is_forced, most: 2 };
    compile(&Rules { thinking, thinking_budget: None, format: None, calls: Some(calls) })
}

pub fn of_calls(tools: &[Tool], form: Form, is_forced: bool, thinking: Thinking) -> Constraint {
    try_calls(tools, form, is_forced, thinking).unwrap()
}

/// A seeded choice below `count`.
fn pick(seed: &mut u64, count: usize) -> usize {
    *seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    (*seed >> 33) as usize % count
}

/// An answer whose tokens are picked at random from those allowed.
fn wander(constraint: &Constraint, seed: &mut u64) -> String {
    let mut constraint = constraint.clone();
    let mut tokens = Vec::new();
    loop {
        let allowed = allowed(&mut constraint);
        let token = allowed[pick(seed, allowed.len())];
        if token == EOT {
            return byte_level().decode(&tokens).unwrap();
        }
        constraint.advance(token).unwrap();
        tokens.push(token);
    }
}

/// Each of `good` is taken, and none of `bad`.
#[track_caller]
pub fn check(constraint: &Constraint, good: &[&str], bad: &[&str]) {
    for answer in good {
        assert!(takes(constraint, answer), "{answer} is refused");
    }
    for answer in bad {
        assert!(!takes(constraint, answer), "{answer} is taken");
    }
}

pub fn allowed(constraint: &mut Constraint) -> Vec<u32> {
    let mut mask = [u32::MAX; VOCABULARY.div_ceil(32)];
    constraint.allow(&mut mask).unwrap();
    (0..32 * mask.len() as u32).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

pub fn takes(constraint: &Constraint, answer: &str) -> bool {
    let mut constraint = constraint.clone();
    let step = |token| allowed(&mut constraint).contains(&token) && constraint.advance(token).is_ok();
    bytes(answer).into_iter().all(step) && allowed(&mut constraint).contains(&EOT)
}

#[test]
fn an_answer_fits_its_schema_and_then_ends() {
    let schema = json!({"properties": {"a": {"$ref": "#/$defs/digit"}}, "required": ["a"], "type": "object",
                        "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}}});
    let constraint = of_schema(&schema, Thinking::Unexpected);
    assert!([r#"{"a":1}"#, " {\n  \"a\": 9\n}"].iter().all(|answer| takes(&constraint, answer)));
    let padded = format!("{{{}\"a\":1}}", "\n".repeat(2));
    for answer in ["{}", r#"{"a":10}"#, r#"{"a":1"#, r#"{"a":1} "#, r#"{"a":1,"b":2}"#, "<think></think>{}", &padded] {
        assert!(!takes(&constraint, answer), "{answer}");
    }
}

#[test]
fn special_tokens_and_those_past_the_tokenizers_are_never_text() {
    let mut constraint = of_schema(&json!({"type": "string"}), Thinking::Unexpected);
    constraint.advance(b'"'.into()).unwrap();
    let allowed = allowed(&mut constraint);
    assert!(allowed.contains(&259) && [BOS, EOT, 0xff, 269, 270].iter().all(|token| !allowed.contains(token)));
}

#[test]
fn objects_stay_open_where_closing_them_would_lose_answers() {
    let (a, b) =
        (json!({"properties": {"a": {}}, "required": ["a"]}), json!({"properties": {"b": {}}, "required": ["b"]}));
    for schema in [
        json!({"allOf": [a, b]}),
        json!({"properties": {"a": {}}, "anyOf": [b]}),
        json!({"properties": {"a": {}}, "required": ["a", "b"]}),
        json!({"properties": {"a": {}}, "additionalProperties": true}),
        json!({"type": "object", "properties": {}}),
    ] {
        assert!(takes(&of_schema(&schema, Thinking::Unexpected), r#"{"a":1,"b":2}"#), "{schema}");
    }
}

#[test]
fn thinking_is_free_but_must_end() {
    let [possible, open] =
        [Thinking::Possible(TAGS), Thinking::Open(TAGS)].map(|it| of_schema(&json!({"const": 1}), it));
    let answers = ["1", "<think>\n2 é</think>\n\n1", "2</think>1", "<think>1", "<think></think>2</think>1"];
    assert_eq!(answers.map(|answer| takes(&possible, answer)), [true, true, false, false, false]);
    assert_eq!(answers.map(|answer| takes(&open, answer)), [false, true, true, false, false]);
}

#[test]
fn whatever_a_forced_call_lets_through_is_read_as_calls() {
    let mut seed = 1u64;
    let [mut weather, now] = tools();
    weather.parameters = json!({"properties": {"city": {"type": "string", "maxLength": 3}}, "required": ["city"]});
    for form in [Form::Hermes, Form::Xml, Form::Llama, Form::MistralList, Form::Mistral, Form::Granite] {
        let (fresh, mut counts) =
            (of_calls(&[weather.clone(), now.clone()], form, true, Thinking::Unexpected), Vec::new());
        for _ in 0..12 {
            let answer = wander(&fresh, &mut seed);
            let (text, calls) = read_bound(form, Binding::Calls, &answer);
            let calls = calls.as_array().unwrap();
            let fits = |call: &Value| call[1]["city"].as_str().is_some() == (call[0] == "weather");
            assert!(text.is_empty() && calls.iter().all(fits), "{answer}");
            counts.push(calls.len());
        }
        assert_eq!((counts.iter().min(), counts.iter().max()), (Some(&1), Some(&2)), "{form:?}");
    }
}

#[test]
fn a_strict_tool_is_held_to_its_schema_once_a_call_begins() {
    let [weather, now] = tools();
    let constraint =
        of_calls(&[Tool { is_strict: true, ..weather }, now], Form::Hermes, false, Thinking::Possible(TAGS));
    let call =
        |name, arguments| format!("So:<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>");
    for (answer, is_taken) in [
        ("Just prose.".into(), true),
        ("<think>A <tool_call>?</think>No.".into(), true),
        (call("weather", r#"{"city": "Oslo"}"#), true),
        (call("weather", r#"{"city": 1}"#), false),
        (call("weather_now", r#"{"city": 1}"#), true),
        (call("other", "{}"), false),
    ] {
        assert_eq!(takes(&constraint, &answer), is_taken, "{answer}");
    }
}

#[test]
fn no_opener_of_a_form_gets_past_a_strict_tools_schema() {
    let strict = tools().map(|tool| Tool { is_strict: true, ..tool });
    for (form, before, after) in [
        (Form::Granite, r#"<tool_call>[{"name": "weather", "arguments": "#, "}]"),
        (Form::Granite, r#"So <|tool_call|>[{"name": "weather", "arguments": "#, "}]"),
        (Form::Llama, r#"{"name": "weather", "parameters": "#, "}"),
        (Form::Llama, r#"So <|python_tag|>{"name": "weather", "parameters": "#, "}"),
        (Form::Mistral, "[TOOL_CALLS]weather[ARGS]", ""),
    ] {
        let constraint = of_calls(&strict, form, false, Thinking::Unexpected);
        let answers = [r#"{"city": "a"}"#, r#"{"city": 1}"#].map(|arguments| format!("{before}{arguments}{after}"));
        assert_eq!(answers.each_ref().map(|answer| takes(&constraint, answer)), [true, false], "{before}");
        assert_eq!(read_bound(form, Binding::Calls, &answers[0]).1, json!([["weather", {"city": "a"}]]));
        assert!(takes(&constraint, r#"A person: {"name": "Ada"}"#) && takes(&constraint, ""));
    }
}

#[test]
fn what_generators_of_schemas_add_is_no_reason_to_refuse() {
    for (schema, answer) in [
        (json!({"type": "object", "propertyNames": {"type": "string"}}), r#"{"a":1}"#),
        (json!({"items": {"type": "string", "format": "path"}, "uniqueItems": false}), r#"["a"]"#),
        (json!({"anyOf": [{"not": {}}, {"type": "null"}]}), "null"),
        (json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}), "-1234567890123456789"),
        (json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX}), "1.5"),
    ] {
        assert!(takes(&of_schema(&schema, Thinking::Unexpected), answer), "{schema}");
    }
}

#[test]
fn a_strict_tool_is_refused_by_name_and_a_forced_one_is_lenient() {
    let [weather, mut now] = tools();
    now.parameters = json!({"properties": {"zone": {"type": "string", "pattern": r"(a)\1"}}});
    let lenient = of_calls(&[weather.clone(), now.clone()], Form::Hermes, true, Thinking::Unexpected);
    assert_eq!(lenient.unenforced(), ["pattern"]);
    let strict = [weather, Tool { is_strict: true, ..now }];
    let error = try_calls(&strict, Form::Hermes, true, Thinking::Open(TAGS)).unwrap_err().to_string();
    assert!(error.contains("`pattern`") && error.ends_with("in the tool `weather_now`"), "{error}");
}
