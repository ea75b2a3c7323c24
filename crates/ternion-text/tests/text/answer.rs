//! Thinking and calls are read the same wherever the pieces are cut.

use serde_json::{Value, json};
use ternion_text::{Binding, CallReader, Form, Thinking, ThinkingReader, Tool};

pub fn tools() -> [Tool; 2] {
    let properties = json!({
        "city": {"type": "string"}, "zip": {"type": ["string", "null"]}, "days": {"type": "integer"},
        "hourly": {"type": "boolean"}, "units": {"anyOf": [{"type": "array"}, {"type": "string"}]},
        "level": {"anyOf": [{"$ref": "#/$defs/level"}]}, "version": {"const": "1.10"},
    });
    let tool = |name: &str, parameters| Tool {
        name: name.into(),
        description: "It is.".into(),
        parameters,
        is_strict: false,
        custom: None,
    };
    [
        tool("weather", json!({"properties": properties, "required": ["city"], "$defs": {"level": {"enum": ["1"]}}})),
        tool("weather_now", json!({"properties": {}})),
    ]
}

/// Whole, in two at each place, and a character at a time.
fn cuttings(text: &str) -> impl Iterator<Item = Vec<&str>> {
    let halves = text.char_indices().map(|(at, _)| vec![&text[..at], &text[at..]]);
    halves.chain([text.split_inclusive(|_| true).collect()])
}

/// The text, and each call's name and arguments.
fn read(form: Form, answer: &str) -> (String, Value) {
    read_bound(form, Binding::Free, answer)
}

pub fn read_bound(form: Form, binding: Binding, answer: &str) -> (String, Value) {
    let results = cuttings(answer).map(|pieces| {
        let (mut reader, mut text, mut calls) = (CallReader::new(&tools(), form, binding), String::new(), Vec::new());
        for (piece, is_last) in pieces.into_iter().map(|piece| (piece, false)).chain([("", true)]) {
            let (more, found) = reader.push(piece, is_last);
            text += &more;
            calls.extend(found.into_iter().map(|call| json!([call.name, call.arguments])));
        }
        (text, Value::from(calls))
    });
    results.reduce(|first, other| (assert_eq!(first, other, "{answer}"), first).1).unwrap()
}

#[test]
fn each_familys_calls_are_read() {
    const CITY: &str = r#"{"city": "Tromsø \"}]</tool_call>\\"}"#;
    let expected = json!([["weather", CITY.parse::<Value>().unwrap()], ["weather_now", {}]]);
    let (first, second) =
        (format!(r#"{{"name": "weather", "arguments": {CITY}}}"#), r#"{"name":"weather_now","arguments":{}}"#);
    let llama = first.replace("arguments", "parameters");
    let quoted = json!({"arguments": CITY, "name": "weather"});
    for (form, answer) in [
        (Form::Hermes, format!("<tool_call>\n{first}\n</tool_call>\n<tool_call>\n{second}\n</tool_call>\n")),
        (Form::Hermes, format!("<tool_call>{quoted}<tool_call>{second}")),
        (Form::Llama, format!(" {llama}; {second}")),
        (Form::Llama, format!("<|python_tag|>{llama}\n{second}")),
        (Form::Llama, format!("<function=weather>{CITY}</function><function=weather_now>{{}}</function>")),
        (Form::MistralList, format!("[TOOL_CALLS] [{first}, {{\"name\": \"weather_now\", \"id\": \"abcdefghi\"}}]")),
        (Form::Mistral, format!("[TOOL_CALLS]weather[ARGS]{CITY}[TOOL_CALLS]weather_now[CALL_ID]abc123def[ARGS]{{}}")),
        (Form::Granite, format!("<|tool_call|>[{first}, {second}]")),
        (Form::Granite, format!("<tool_call>[{first}, {second}]")),
        (Form::Granite, format!("[\n{first},\n{second}\n]")),
    ] {
        assert_eq!(read(form, &answer), (String::new(), expected.clone()), "{answer}");
    }
}

#[test]
fn raw_values_get_the_types_of_their_schemas() {
    let call = |values: &[(&str, &str)]| {
        let values = values.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
        let function = format!("<function=weather>\n{}</function>\n</tool_call>", values.collect::<String>());
        assert_eq!(read(Form::Xml, &function), read(Form::Xml, &format!("<tool_call>\n{function}")));
        read(Form::Xml, &function).1[0][1].clone()
    };
    let values = [("city", "42"), ("zip", "0150"), ("days", "3"), ("hourly", "True"), ("units", "[1]"), ("x", "{}")];
    assert_eq!(call(&values), json!({"city": "42", "zip": "0150", "days": 3, "hourly": true, "units": [1], "x": {}}));
    assert_eq!(call(&[("zip", "None"), ("days", "few")]), json!({"zip": null, "days": "few"}));
    let markup = "\n  é </parameter> and </function> \"quoted\"\n";
    assert_eq!(call(&[("city", markup)]), json!({"city": markup}));
    assert_eq!(call(&[]), json!({}));
    assert_eq!(call(&[("level", "1"), ("version", "1.10")]), json!({"level": "1", "version": "1.10"}));
}

#[test]
fn the_slips_of_small_models_lose_no_call() {
    for answer in [
        "<tool_call>{\"name\": \"weather\",\n\"arguments\": {\"city\": \"a\n\tb\", \"days\": 2}}</tool_call>",
        "<function=weather>\n<parameter=city>\na\n\tb\n<parameter=days>\n2\n</parameter>\n</function>",
    ] {
        assert_eq!(read(Form::Xml, answer).1, json!([["weather", {"city": "a\n\tb", "days": 2}]]), "{answer}");
    }
}

#[test]
fn a_bound_answer_has_calls_only_where_its_grammar_had() {
    const CALL: &str = r#"{"name": "weather", "arguments": {}}"#;
    for (binding, answer, calls) in [
        (Binding::Calls, format!("`<tool_call>{CALL}"), 1),
        (Binding::Calls, format!("<|python_tag|>{CALL}"), 0),
        (Binding::CallsOrJson, format!(" <tool_call>{CALL}"), 1),
        (Binding::CallsOrJson, "\"<tool_call><function=weather></function></tool_call>\"".into(), 0),
    ] {
        assert_eq!(read_bound(Form::Hermes, binding, &answer).1.as_array().unwrap().len(), calls, "{answer}");
    }
}

#[test]
fn text_around_calls_is_kept() {
    let answer = "Let me `look` at ``` and ~1.\n\n<tool_call>{\"name\": \"weather_now\"}</tool_call>\n Done. ";
    assert_eq!(
        read(Form::Hermes, answer),
        ("Let me `look` at ``` and ~1.\n Done. ".into(), json!([["weather_now", {}]]))
    );
}

#[test]
fn what_only_resembles_a_call_stays_as_it_is() {
    const CALL: &str = r#"{"name": "weather", "arguments": {}}"#;
    for answer in [
        "Use <tool_call> tags, or [TOOL_CALLS], or <function=f>. 1 < 2 {} [x] <tool".into(),
        format!("<tool_call>{CALL} is how it is done"),
        format!("Like `<tool_call>{CALL}</tool_call>`."),
        format!("```xml\n<tool_call>\n{CALL}\n</tool_call>\n```"),
        format!("~~~\n<tool_call>{CALL}</tool_call>\n~~~"),
        format!("{CALL}; that is how"),
        "Write <function=weather>{}</function> for it.".into(),
        r#"{"name": "weather"}"#.into(),
        format!("Send {CALL}"),
        format!("{CALL} would do it"),
        r#"<tool_call>{"name": "other", "arguments": {}}</tool_call>"#.into(),
        r#"<tool_call>{"name": "weather", "arguments": [1]}</tool_call>"#.into(),
        r#"<tool_call>{"name": "weather", "arguments": {oops}}</tool_call>"#.into(),
        r#"<tool_call>{"name": "weather", "arguments": {"city": "Os"#.into(),
        r#"{"name": "weather", "description": "A definition", "parameters": {}}"#.into(),
        r#" {"name": "Ada", "age": 36} "#.into(),
        "<function=weather>\n<parameter=city>\nOslo".into(),
        "[] [TOOL_CALLS]weather now".into(),
    ] {
        assert_eq!(read(Form::Llama, &answer), (answer.clone(), json!([])));
    }
    assert_eq!(read(Form::Hermes, CALL).0, CALL);
}

#[test]
fn prose_is_not_held_back() {
    let mut reader = CallReader::new(&tools(), Form::Llama, Binding::Free);
    let shown = ["Hi ", "{", "<tool", "_call>", " tags"].map(|piece| reader.push(piece, false).0);
    assert_eq!(shown, ["Hi", " {", "", "", "<tool_call> tags"]);
}

#[test]
fn thinking_is_told_from_the_answer() {
    const OPEN: Thinking = Thinking::Open(["<think>", "</think>"]);
    for (thinking, answer, expected) in [
        (
            Thinking::Unexpected,
            "\n<think>\nOne\n\n é </thin\n</think>\n\nTwo </think> ",
            ["One\n\n é </thin", "Two </think> "],
        ),
        (Thinking::Unexpected, "[THINK]a[/THINK][1]", ["a", "[1]"]),
        (Thinking::Unexpected, " I <think> so", ["", " I <think> so"]),
        (Thinking::Unexpected, " <thin", ["", " <thin"]),
        (OPEN, "\n\n</think>\n\nYes", ["", "Yes"]),
        (OPEN, "Cut off </th", ["Cut off </th", ""]),
    ] {
        for pieces in cuttings(answer) {
            let (mut reader, mut parts) = (ThinkingReader::new(thinking), [String::new(), String::new()]);
            for (piece, is_last) in pieces.iter().map(|&piece| (piece, false)).chain([("", true)]) {
                let (thought, text) = reader.push(piece, is_last);
                parts = [parts[0].clone() + &thought, parts[1].clone() + &text];
            }
            assert_eq!(parts, expected, "{pieces:?}");
        }
    }
}
