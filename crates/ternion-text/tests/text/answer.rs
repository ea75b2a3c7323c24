//! Thinking and calls are read the same wherever the pieces are cut.

use serde_json::{Value, json};
use ternion_text::{Binding, CallReader, Form, Part, Sequel, Thinking, ThinkingReader, Tool};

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
pub fn cuttings(text: &str) -> impl Iterator<Item = Vec<&str>> {
    let halves = text.char_indices().map(|(at, _)| vec![&text[..at], &text[at..]]);
    halves.chain([text.split_inclusive(|_| true).collect()])
}

/// The text, and each call's name and arguments.
fn read(form: Form, answer: &str) -> (String, Value) {
    read_bound(form, Binding::Free, answer)
}

pub fn read_bound(form: Form, binding: Binding, answer: &str) -> (String, Value) {
    let reading = read_each_way(&CallReader::new(&tools(), form, binding), answer, Sequel::End);
    let call = |call: &Written| json!([call.name, call.arguments.parse::<Value>().expect(answer)]);
    (reading.text, reading.calls.iter().map(call).collect())
}

/// What a client makes of an answer's parts.
#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    pub text: String,
    pub calls: Vec<Written>,
}

#[derive(Debug, PartialEq)]
pub struct Written {
    pub name: String,
    pub arguments: String,
    pub is_whole: bool,
}

impl Reading {
    fn of(reader: &CallReader, pieces: &[&str], last: Sequel) -> Self {
        let mut reader = reader.clone();
        let pieces = pieces.iter().map(|&piece| (piece, Sequel::More)).chain([("", last)]);
        Self::of_parts(pieces.flat_map(|(piece, sequel)| reader.push(piece, sequel)))
    }

    pub fn of_parts(parts: impl IntoIterator<Item = Part>) -> Self {
        let mut reading = Self::default();
        let mut is_in_call = false;
        for part in parts {
            assert!(is_in_call || matches!(part, Part::Text(_) | Part::Call(_)), "{part:?} after {reading:?}");
            is_in_call = matches!(part, Part::Call(_) | Part::Arguments(_));
            match part {
                Part::Text(text) => reading.text += &text,
                Part::Call(head) => {
                    reading.calls.push(Written { name: head.name, arguments: "".into(), is_whole: false })
                }
                Part::Arguments(text) => reading.calls.last_mut().unwrap().arguments += &text,
                Part::CallEnd => reading.calls.last_mut().unwrap().is_whole = true,
            }
        }
        reading
    }
}

fn read_each_way(reader: &CallReader, answer: &str, last: Sequel) -> Reading {
    let readings = cuttings(answer).map(|pieces| Reading::of(reader, &pieces, last));
    readings.reduce(|first, other| (assert_eq!(first, other, "{answer}"), first).1).unwrap()
}

/// For `weather`, a custom tool, and `f`, whose schema has a property of each kind.
fn reader(form: Form) -> CallReader {
    let properties = json!({
        "s": {"type": "string"}, "i": {"type": "integer"}, "n": {"type": "number"}, "b": {"type": "boolean"},
        "list": {"type": "array", "items": {"type": "string"}},
        "maybe": {"type": "string", "nullable": true},
        "count": {"anyOf": [{"$ref": "#/$defs/alias"}, {"type": "null"}]},
        "id": {"type": ["integer", "string"]},
        "rows": {"allOf": [{"items": {"$ref": "#/$defs/row"}}]},
        "loop": {"$ref": "#/$defs/loop"},
    });
    let definitions = json!({
        "alias": {"$ref": "#/$defs/count"}, "count": {"oneOf": [{"type": "integer"}]},
        "row": {"properties": {"zip": {"type": "string"}}, "additionalProperties": {"type": "boolean"}},
        "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/loop"}]},
    });
    let [weather, _] = tools();
    let parameters = json!({"$ref": "#/$defs/all", "properties": properties, "$defs": definitions});
    let f = Tool { name: "f".into(), parameters, ..weather.clone() };
    CallReader::new(&[weather, f, Tool::custom("patch".into(), String::new(), None)], form, Binding::Free)
}

/// The arguments of the one whole call that `answer` is.
fn arguments(answer: &str) -> String {
    let mut reading = read_each_way(&reader(Form::Hermes), answer, Sequel::End);
    assert!(reading.text.is_empty() && reading.calls.len() == 1 && reading.calls[0].is_whole, "{answer}: {reading:?}");
    reading.calls.remove(0).arguments
}

/// A call of `f` with the string `s`, in each form.
fn calls_with(text: &str) -> [(Form, String); 9] {
    let json = json!({"s": text}).to_string();
    let object = format!(r#"{{"name": "f", "arguments": {json}}}"#);
    [
        (Form::Hermes, format!("<tool_call>\n{object}\n</tool_call>")),
        (Form::Hermes, format!("<tool_call>{}</tool_call>", json!({"name": "f", "arguments": json}))),
        (
            Form::Xml,
            format!("<tool_call>\n<function=f>\n<parameter=s>\n{text}\n</parameter>\n</function>\n</tool_call>"),
        ),
        (Form::Llama, format!(r#"{{"name": "f", "parameters": {json}}}"#)),
        (Form::Llama, format!("<|python_tag|>{object}")),
        (Form::Llama, format!("<function=f>{json}</function>")),
        (Form::MistralList, format!("[TOOL_CALLS][{object}]")),
        (Form::Mistral, format!("[TOOL_CALLS]f[ARGS]{json}")),
        (Form::Granite, format!("<|tool_call|>[{object}]")),
    ]
}

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    pub fn text(&mut self, words: &[&str], most: usize) -> String {
        (0..self.below(most)).map(|_| words[self.below(words.len())]).collect()
    }

    pub fn pieces<'a>(&mut self, mut text: &'a str) -> Vec<&'a str> {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let piece;
            (piece, text) = text.split_at(text.ceil_char_boundary(1 + self.below(12)));
            pieces.push(piece);
        }
        pieces
    }

    pub fn value(&mut self, depth: usize) -> Value {
        match self.below(if depth == 0 { 4 } else { 6 }) {
            0 => [json!(null), json!(true), json!(-12), json!(2.5e-30)][self.below(4)].clone(),
            1..4 => self.text(&AWKWARD, 8).into(),
            4 => (0..self.below(4)).map(|_| self.value(depth - 1)).collect(),
            _ => (0..self.below(4)).map(|_| (self.text(&AWKWARD, 3), self.value(depth - 1))).collect(),
        }
    }
}

pub const AWKWARD: [&str; 18] =
    ["\"", "'", "\\", "\n", " ", ",", ":", "{", "}", "[", "]", "<", "u", "é", "😀", "\u{1}", "1", "<tool_call>"];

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
        r#"<tool_call>{"name": "weather", "arguments": {"city": ...}}</tool_call>"#.into(),
        r#"Write <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}} and stop."#.into(),
        r#"{"name": "weather", "parameters": {"city": "Oslo"}} would do it"#.into(),
        r#"{"name": "weather", "description": "A definition", "parameters": {}}"#.into(),
        r#" {"name": "Ada", "age": 36} "#.into(),
        "<function=weather> begins it".into(),
        "[] [TOOL_CALLS]weather now".into(),
    ] {
        assert_eq!(read(Form::Llama, &answer), (answer.clone(), json!([])));
    }
    assert_eq!(read(Form::Hermes, CALL).0, CALL);
}

#[test]
fn prose_is_not_held_back() {
    let mut reader = CallReader::new(&tools(), Form::Llama, Binding::Free);
    let shown =
        ["Hi ", "{", "<tool", "_call>", " tags"].map(|piece| Reading::of_parts(reader.push(piece, Sequel::More)).text);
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

#[test]
fn arguments_are_given_out_while_they_are_written() {
    let text = "word ".repeat(20) + "HERE and more";
    for (form, answer) in calls_with(&text) {
        let so_far = &answer[..answer.find(" and more").unwrap()];
        let reading = Reading::of_parts(reader(form).push(so_far, Sequel::More));
        assert_eq!(reading.calls[0].arguments, format!(r#"{{"s":"{}HERE"#, "word ".repeat(20)), "{answer}");
    }
}

#[test]
fn a_call_that_is_cut_off_anywhere_is_never_text() {
    let whole = json!({"s": "a \"b\"\n"}).to_string();
    for (form, answer) in calls_with("a \"b\"\n") {
        // Until its first key, JSON with no marker may be the answer itself.
        let shortest = if answer.starts_with('{') { r#"{"name"#.len() } else { 1 };
        for length in shortest..=answer.len() {
            let Reading { text, calls } = Reading::of(&reader(form), &[&answer[..length]], Sequel::Cut);
            assert_eq!(text, "", "{}", &answer[..length]);
            assert!(calls.iter().all(|it| whole.starts_with(&it.arguments) && it.is_whole == (it.arguments == whole)));
            assert!(calls.len() == 1 || !answer[..length].contains("a "), "{}", &answer[..length]);
        }
    }
    for prose in ["1 <", "See [", "[1", r#"{"age": 3"#, r#"{"name": "Ada"#, r#"{"type": "name"#, "`<tool_call>"] {
        assert_eq!(Reading::of(&reader(Form::Llama), &[prose], Sequel::Cut).text, prose);
    }
}

#[test]
fn a_call_that_goes_wrong_stays_unfinished_and_its_text_is_kept() {
    for broken in [
        r#"<tool_call>{"name": "f", "arguments": {"s": "Os"#,
        r#"<tool_call>{"name": "f", "arguments": {"s": "a" + "b"}}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"s": """a"""}}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"i": 1, "s": variable}}</tool_call>"#,
        "<function=f>\n<parameter=s>\nOslo",
    ] {
        let Reading { text, calls } = read_each_way(&reader(Form::Hermes), broken, Sequel::End);
        assert!(text == broken && calls.len() == 1 && !calls[0].is_whole, "{broken}: {text}");
    }
    let two = "<tool_call>{\"name\": \"f\", \"arguments\": {\"i\": 1 ?\n<tool_call>{\"name\": \"f\"}</tool_call>";
    let calls = read_each_way(&reader(Form::Hermes), two, Sequel::End).calls;
    assert_eq!(calls.iter().map(|call| call.is_whole).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn json_is_read_as_models_write_it() {
    for (written, meant) in [
        (r#"{"s": "\d+\.\w C:\users it\'s \u00e9\ud83d\ude00\ud83d"}"#, r#"{"s":"\\d+\\.\\w C:\\users it's é😀�"}"#),
        ("{\"s\": \"a\r\n\tb\"}", r#"{"s":"a\r\n\tb"}"#),
        (
            r#"{'list': ['x', "y's",], b: True, 'x': None, "y": (1, .5),}"#,
            r#"{"list":["x","y's"],"b":true,"x":null,"y":[1,0.5]}"#,
        ),
        (r#"{"s": "print("a", "b")" "i": 1}"#, r#"{"s":"print(\"a\", \"b\")","i":1}"#),
        (r#"{"i": "3", "b": "false", "s": 1.10, "list": "[1]"}"#, r#"{"i":3,"b":false,"s":"1.10","list":["1"]}"#),
        (r#"{"i": "few", "id": "7", "x": "7", "s": null}"#, r#"{"i":"few","id":"7","x":"7","s":null}"#),
        (
            r#"{"rows": [{"zip": 0150, "on": "True"}], "count": "2"}"#,
            r#"{"rows":[{"zip":"0150","on":true}],"count":2}"#,
        ),
        (r#"{"i": 12345678901234567890123, "n": 1.10e400}"#, r#"{"i":12345678901234567890123,"n":1.10e400}"#),
        (r#""{\"i\": 12345678901234567890123}""#, r#"{"i":12345678901234567890123}"#),
        (r#""""#, "{}"),
        ("null", "{}"),
        (r#"{"s": "write("</table>")"}"#, r#"{"s":"write(\"</table>\")"}"#),
    ] {
        assert_eq!(arguments(&format!(r#"<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>"#)), meant);
    }
    for answer in [
        r#"<tool_call>{"arguments": {"i": "1"}, "name": "f"}</tool_call>"#,
        r#"<tool_call>{'name': 'functions.f', 'args': {'i': 1}}</tool_call>"#,
        r#"<tool_call>{{"name": "f", "arguments": {"i": 1}}}</tool_call>"#,
        r#"<tool_call>{"id": 7, "type": "function", "function": {"name": "f", "arguments": {"i": 1}}}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"i": 1}</tool_call>"#,
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"i\": 1\n</tool_call>",
        r#"<tool_call>{"name": "f", "arguments": {"i": 1"#,
        r#"[TOOL_CALLS]f{"i": 1}"#,
        r#"<function=f>{"i":1</function>"#,
        r#"<function=f>{"i":"1"</function>"#,
        r#"<tool_call>{"name": "f", "arguments": {"i": "1"</tool_call>"#,
        "<tool_call>\n<function=f>\n<parameter=i>\n1\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter name=\"i\">1</parameter>\n</tool_call>",
    ] {
        assert_eq!(arguments(answer), r#"{"i":1}"#);
    }
}

#[test]
fn the_schema_decides_what_an_xml_parameter_is() {
    for (key, written, meant) in [
        ("list", "['x', 'y']", r#"["x","y"]"#),
        ("list", "('x', 2)", r#"["x","2"]"#),
        ("list", "[unclosed", r#""[unclosed""#),
        ("s", "['x', 'y']", r#""['x', 'y']""#),
        ("b", "True", "true"),
        ("b", " FALSE ", "false"),
        ("s", "True", r#""True""#),
        ("s", "None", r#""None""#),
        ("s", "", r#""""#),
        ("maybe", "None", "null"),
        ("maybe", "none", r#""none""#),
        ("maybe", "12", r#""12""#),
        ("count", "12", "12"),
        ("count", "", "null"),
        ("id", "12", "12"),
        ("id", "1.10", r#""1.10""#),
        ("i", "12345678901234567890123", "12345678901234567890123"),
        ("x", "12345678901234567890123.0", "12345678901234567890123.0"),
        ("x", "+4712345", r#""+4712345""#),
        ("rows", "[{'zip': 1, 'on': False}]", r#"[{"zip":"1","on":false}]"#),
        ("loop", "1", "1"),
    ] {
        let answer = format!("<function=f>\n<parameter={key}>\n{written}\n</parameter>\n</function>");
        assert_eq!(arguments(&answer), format!(r#"{{"{key}":{meant}}}"#));
    }
    assert_eq!(arguments("<function=f><parameter=i></parameter></function>"), "{}");
}

#[test]
fn what_fits_a_strict_tools_schema_is_left_as_it_is() {
    let parameters = json!({"anyOf": [{"properties": {"a": {"type": "integer"}}}, {"required": ["b"]}]});
    let tool = Tool { parameters, is_strict: true, ..tools()[0].clone() };
    let reader = CallReader::new(&[tool], Form::Mistral, Binding::Calls);
    let reading = Reading::of(&reader, &[r#"[TOOL_CALLS]weather[ARGS]{"a": "1", "b": 2}"#], Sequel::End);
    assert_eq!(reading.calls[0].arguments, r#"{"a":"1","b":2}"#);
}

#[test]
fn a_custom_tools_input_is_plain_text() {
    for written in [r#"{"input": "a\n\"é\""}"#, r#"{"patch": "a\n\"é\""}"#, r#""a\n\"é\"""#] {
        assert_eq!(arguments(&format!(r#"<tool_call>{{"name": "patch", "arguments": {written}}}"#)), "a\n\"é\"");
    }
    assert_eq!(arguments("<function=patch>\n<parameter=input>\n[1]\n</parameter>\n</function>"), "[1]");
    assert_eq!(arguments(r#"[TOOL_CALLS]patch[ARGS]{"a": 1, "b": "c"}"#), r#"{"a":1,"b":"c"}"#);
}

#[test]
fn only_whole_calls_at_the_end_of_open_thinking_are_calls() {
    const CALL: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"i\": 1}}\n</tool_call>";
    let draft = format!("So:\n{CALL}\nOr not.");
    let unfinished = format!("So:\n{}", &CALL[..45]);
    for (thinking, expected, calls) in [
        (format!("So:\n{CALL}\n{CALL}"), "So:", 2),
        (format!("{draft} {CALL}"), &draft, 1),
        (draft.clone(), &draft, 0),
        (unfinished.clone(), &unfinished, 0),
    ] {
        for pieces in cuttings(&thinking) {
            let mut reader = reader(Form::Hermes);
            let pieces = pieces.iter().map(|&piece| (piece, Sequel::More)).chain([("", Sequel::End)]);
            let (thoughts, parts): (String, Vec<_>) =
                pieces.map(|(it, sequel)| reader.push_thought(it, sequel)).unzip();
            let reading = Reading::of_parts(parts.concat());
            assert_eq!((&*thoughts, reading.calls.len(), &*reading.text), (expected, calls, ""));
        }
    }
    let mut reader = reader(Form::Hermes);
    assert_eq!(reader.push_thought(CALL, Sequel::More).0 + &reader.close_thought(), CALL);
}

#[test]
fn valid_arguments_come_out_as_they_went_in() {
    let mut random = Random(1);
    for _ in 0..300 {
        let text = random.text(&AWKWARD, 40);
        let value = json!({"x": random.value(3)});
        let pretty = (Form::Mistral, format!("[TOOL_CALLS]f[ARGS]{value:#}"));
        let strings = calls_with(&text).map(|call| (call, json!({"s": text})));
        for ((form, answer), expected) in strings.into_iter().chain([(pretty, value)]) {
            let Reading { text, calls } = Reading::of(&reader(form), &random.pieces(&answer), Sequel::End);
            assert!(text.is_empty() && calls.len() == 1 && calls[0].is_whole, "{answer}");
            assert_eq!(calls[0].arguments, expected.to_string(), "{answer}");
        }
    }
}

#[test]
fn a_damaged_answer_reads_the_same_in_any_pieces_and_loses_no_prose() {
    let mut random = Random(2);
    let mut counts = [0; 3];
    for round in 0..3000 {
        let (form, call) = &calls_with(&random.text(&AWKWARD, 30))[round % 9];
        let mut answer = format!("{}{call}\n{call}", random.text(&AWKWARD, 2));
        for _ in 0..random.below(6) {
            let start = answer.floor_char_boundary(random.below(answer.len()));
            let end = answer.ceil_char_boundary(start + random.below(4));
            answer.replace_range(start..end, &random.text(&AWKWARD, 3));
        }
        let reader = reader(*form);
        let last = if round % 4 == 0 { Sequel::Cut } else { Sequel::End };
        let whole = Reading::of(&reader, &[&answer], last);
        assert_eq!(whole, Reading::of(&reader, &random.pieces(&answer), last), "{answer}");
        for call in &whole.calls {
            match call.arguments.parse::<Value>() {
                Ok(arguments) => assert!(call.is_whole && arguments.is_object(), "{answer}"),
                Err(error) => assert!(!call.is_whole && error.is_eof(), "{answer}"),
            }
            counts[usize::from(call.is_whole)] += 1;
        }
        if last == Sequel::End && whole.calls.iter().all(|call| !call.is_whole) {
            assert_eq!(whole.text, answer);
            counts[2] += 1;
        }
    }
    assert!(counts.iter().all(|&count| count > 100), "{counts:?}");
}

/// Each of these would take hours if any text were read again for each of its characters.
#[test]
fn long_answers_are_read_to_their_ends() {
    let nested = "<tool_call><function=f><parameter=list>".repeat(10_000);
    for answer in [nested, "<tool_call>".repeat(30_000), format!("<tool_call>{}.", " ".repeat(400_000))] {
        let pieces: Vec<_> = answer.split_inclusive(|_| true).collect();
        assert!(Reading::of(&reader(Form::Xml), &pieces, Sequel::End).text == answer);
    }
}
