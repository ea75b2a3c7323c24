//! Calls and thinking as models really write them, whole and streamed.

use serde_json::{Value, json};
use ternion::{Message, Model, Request, Tool, ToolCall, ToolChoice};

use super::agents::{each, joined};
use super::rig::{CHAT, MESSAGES, RESPONSES, Server, with};
use crate::support::{STORY, copy_of};

const PROTOCOLS: [&str; 3] = [CHAT, RESPONSES, MESSAGES];
const LONG: &str = "12345678901234567890123";

/// A request that offers `f`.
fn request(path: &str, more: Value) -> Value {
    let properties = json!({"s": {"type": "string"}, "i": {"type": "integer"}, "b": {"type": "boolean"}, "list": {}});
    let schema = json!({"properties": properties});
    let messages = json!([{"role": "user", "content": "Go."}]);
    let body = match path {
        CHAT => json!({"messages": messages, "tools": [{"function": {"name": "f", "parameters": schema}}]}),
        RESPONSES => json!({"input": messages, "tools": [{"name": "f", "parameters": schema}]}),
        _ => json!({"messages": messages, "tools": [{"name": "f", "input_schema": schema}]}),
    };
    with(body, more)
}

/// An answer in no protocol's shape.
#[derive(Debug, PartialEq)]
struct Answer {
    reasoning: String,
    text: String,
    /// Of each call.
    arguments: Vec<String>,
    /// As chat completions name it.
    finish_reason: &'static str,
}

impl Answer {
    fn of_calls(arguments: &[&str]) -> Self {
        let arguments = arguments.iter().map(|&it| it.into()).collect();
        Self { reasoning: String::new(), text: String::new(), arguments, finish_reason: "tool_calls" }
    }
}

fn finish_reason(name: &Value) -> &'static str {
    match name.as_str().unwrap() {
        "stop" | "end_turn" => "stop",
        "length" | "max_tokens" => "length",
        "tool_calls" | "tool_use" => "tool_calls",
        other => panic!("{other}"),
    }
}

fn strings(values: Vec<Value>) -> Vec<String> {
    values.iter().map(|text| text.as_str().unwrap().into()).collect()
}

fn of_response(response: &Value) -> Answer {
    let items = response["output"].as_array().unwrap();
    let of_type = |kind: &str| items.iter().filter(|item| item["type"] == kind).cloned().collect::<Vec<_>>();
    let finish_reason = match of_type("function_call").iter().any(|call| call["status"] == "completed") {
        _ if response["status"] == "incomplete" => "length",
        true => "tool_calls",
        false => "stop",
    };
    let [reasoning, text] = ["reasoning", "message"].map(|kind| joined(&of_type(kind), "/content/0/text"));
    Answer { reasoning, text, arguments: strings(each(items, "/arguments")), finish_reason }
}

impl Server {
    fn whole(&self, script: &str, path: &str, more: Value) -> Answer {
        let text = self.says(script, path, request(path, more)).text;
        let whole = ternion_text::json::parse(&text).unwrap();
        assert!(!text.contains("$ternion"), "{text}");
        match path {
            CHAT => {
                let message = [whole["choices"][0]["message"].clone()];
                Answer {
                    reasoning: joined(&message, "/reasoning_content"),
                    text: joined(&message, "/content"),
                    arguments: strings(each(
                        message[0]["tool_calls"].as_array().into_iter().flatten(),
                        "/function/arguments",
                    )),
                    finish_reason: finish_reason(&whole["choices"][0]["finish_reason"]),
                }
            }
            RESPONSES => of_response(&whole),
            _ => {
                let blocks = whole["content"].as_array().unwrap();
                Answer {
                    reasoning: joined(blocks, "/thinking"),
                    text: joined(blocks, "/text"),
                    arguments: each(blocks, "/input").iter().map(ternion_text::json::to_string).collect(),
                    finish_reason: finish_reason(&whole["stop_reason"]),
                }
            }
        }
    }

    fn streamed(&self, script: &str, path: &str, more: Value) -> Answer {
        let response = self.says(script, path, request(path, with(more, json!({"stream": true}))));
        let (events, [reasoning, text, reason], [begun, added]) = match path {
            CHAT => (
                each(&response.chunks(), "/choices/0"),
                ["/delta/reasoning_content", "/delta/content", "/finish_reason"],
                ["/delta/tool_calls/0/id", "/delta/tool_calls/0/function/arguments"],
            ),
            MESSAGES => (
                response.events(),
                ["/delta/thinking", "/delta/text", "/delta/stop_reason"],
                ["/content_block/id", "/delta/partial_json"],
            ),
            _ => {
                let events = response.events();
                let answer = of_response(&events.last().unwrap()["response"]);
                assert_eq!(
                    joined(&events, "/delta").len(),
                    answer.reasoning.len() + answer.text.len() + answer.arguments.concat().len()
                );
                let deltas = events.iter().filter(|event| event["type"] == "response.function_call_arguments.delta");
                assert_eq!(strings(each(deltas, "/delta")).concat(), answer.arguments.concat());
                return answer;
            }
        };
        let mut arguments = Vec::new();
        for event in &events {
            arguments.extend(event.pointer(begun).map(|_| String::new()));
            if let Some(more) = event.pointer(added) {
                *arguments.last_mut().unwrap() += more.as_str().unwrap();
            }
        }
        let finish_reason = finish_reason(&each(&events, reason)[0]);
        Answer { reasoning: joined(&events, reasoning), text: joined(&events, text), arguments, finish_reason }
    }

    /// On each protocol, whole and streamed.
    fn assert_reads(&self, script: &str, expected: &Answer) {
        for path in PROTOCOLS {
            assert_eq!(self.whole(script, path, json!({})), *expected, "{path}");
            assert_eq!(self.streamed(script, path, json!({})), *expected, "{path}");
        }
    }
}

fn tagged(arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")
}

fn in_xml(parameters: &[(&str, &str)]) -> String {
    let parameters = parameters.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", parameters.collect::<String>())
}

#[test]
fn numbers_in_calls_keep_their_digits() {
    let arguments = format!(r#"{{"i":{LONG},"list":[0.{LONG}]}}"#);
    let script = tagged(&arguments) + &in_xml(&[("i", LONG), ("list", &format!("[0.{LONG}]"))]);
    Server::start().assert_reads(&script, &Answer::of_calls(&[&arguments, &arguments]));
}

/// Refuses with the tools and the past calls, through `tojson` and as they print.
const SHOWING: &str = "{% set shown %}{{ tools | tojson }}{% for m in messages %}{{ m.content }}\
    {% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}={{ c.function.arguments.i }};\
    {% endfor %}{% endfor %}{% endset %}{{ raise_exception(shown) if 'Show.' in shown else shown }}";

#[test]
fn numbers_in_schemas_and_past_calls_reach_the_prompt_with_their_digits() {
    let server = Server::with_template(SHOWING);
    for number in [LONG, &LONG.repeat(3), &format!("-0.{LONG}")] {
        let schema = json!({"properties": {"i": {"default": "#"}}});
        let text = format!(r#"{{"i": {number}}}"#);
        let show = json!({"role": "user", "content": "Show."});
        let bodies = [
            json!({
                "tools": [{"function": {"name": "f", "parameters": schema}}],
                "messages": [show, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": text}}]}, show],
            }),
            json!({
                "tools": [{"name": "f", "parameters": schema}],
                "input": [show, {"type": "function_call", "name": "f", "arguments": text}, show],
            }),
            json!({
                "tools": [{"name": "f", "input_schema": schema}],
                "messages": [show, {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"i": "#"}}]}, show],
            }),
        ];
        for (path, body) in PROTOCOLS.into_iter().zip(bodies) {
            let body = body.to_string().replace("\"#\"", number);
            let shown = server.send("POST", path, &[], body.as_bytes()).json()["error"]["message"].take();
            for expected in [format!(r#""default": {number}}}"#), format!(r#"f{{"i": {number}}}={number};"#)] {
                assert!(shown.as_str().unwrap().contains(&expected), "{path}: {shown}");
            }
        }
    }
}

#[test]
fn the_library_keeps_digits_and_gives_only_whole_calls() {
    let copy = copy_of(STORY);
    std::fs::write(copy.path().join("chat_template.jinja"), SHOWING).unwrap();
    let mut model = Model::builder(copy.path().to_str().unwrap()).context_size(512).load().unwrap();
    let schema =
        format!(r#"{{"properties": {{"s": {{"const": "one two three", "default": {LONG}}}}}, "required": ["s"]}}"#);
    let tool = Tool::new("f", "", &schema).unwrap();
    let past = Message::assistant("").with_tool_calls(&[ToolCall::new("1", "f", format!(r#"{{"i": {LONG}}}"#))]);
    let request = Request::conversation([Message::user("Go."), past, Message::user("Show.")]).tool(tool.clone());
    let shown = model.generate(&request).err().unwrap().to_string();
    assert_eq!(shown.matches(LONG).count(), 3, "{shown}");

    let request = Request::chat("Go.").tool(tool).tool_choice(ToolChoice::Named("f".into()));
    let mut counts = Vec::new();
    for tokens in (1..80).step_by(4) {
        let mut answer = model.generate(&request.clone().max_tokens(tokens)).unwrap();
        assert_eq!(answer.by_ref().collect::<Result<String, _>>().unwrap().trim(), "");
        assert!(answer.tool_calls().iter().all(|call| call.arguments() == r#"{"s":"one two three"}"#));
        counts.push(answer.tool_calls().len());
    }
    assert!(counts.is_sorted() && counts[0] == 0 && counts.last() == Some(&1), "{counts:?}");
}

#[test]
fn arguments_reach_the_client_before_the_call_is_finished() {
    let server = Server::start();
    let text = "one two three four five six seven eight nine ten";
    for script in [tagged(&json!({"s": text}).to_string()), in_xml(&[("s", text)])] {
        let so_far = server.service.prompter().tokenizer().encode_rendered(script.split(" nine").next().unwrap());
        let tokens = so_far.unwrap().len();
        for path in PROTOCOLS {
            let server = Server::start();
            server.script(&script);
            server.hold_after(tokens);
            let socket = server.open(path, &request(path, json!({"stream": true})));
            let mut lines = std::io::BufRead::lines(socket).map(Result::unwrap).take(1000);
            assert!(lines.any(|line| line.contains(" two")), "{path}");
            assert!(server.control(|steps| !steps.script.is_empty()));
        }
    }
}

#[test]
fn a_call_that_the_token_limit_cuts_off_is_an_unfinished_call() {
    let server = Server::start();
    let whole = r#"{"i":1,"s":"one two three"}"#;
    for script in [tagged(whole), in_xml(&[("i", "1"), ("s", "one two three")])] {
        let script = format!("So.\n{script}");
        let count = |text: &str| server.service.prompter().tokenizer().encode_rendered(text).unwrap().len();
        for tokens in count("So.")..count(&script) {
            let answer = server.whole(&script, CHAT, json!({"max_tokens": tokens}));
            assert_eq!((answer.text.trim(), answer.finish_reason), ("So.", "length"));
            assert!(whole.starts_with(&answer.arguments.concat()), "{answer:?}");
        }
        let limit = json!({"max_tokens": count(script.split(" three").next().unwrap())});
        let cut_off =
            |arguments| Answer { text: "So.".into(), finish_reason: "length", ..Answer::of_calls(&[arguments]) };
        for path in PROTOCOLS {
            let partial = r#"{"i":1,"s":"one two"#;
            assert_eq!(server.streamed(&script, path, limit.clone()), cut_off(partial), "{path}");
            let partial = if path == MESSAGES { r#"{"i":1}"# } else { partial };
            assert_eq!(server.whole(&script, path, limit.clone()), cut_off(partial), "{path}");
        }
        let response = server.says(&script, RESPONSES, request(RESPONSES, limit)).json();
        assert_eq!(each(response["output"].as_array().unwrap(), "/status"), ["completed", "incomplete"]);
    }
}

#[test]
fn a_whole_call_ends_thinking_that_is_never_closed() {
    let server = Server::start();
    let call = tagged(r#"{"i": 1}"#);
    let expected = Answer { reasoning: "Ask.".into(), ..Answer::of_calls(&[r#"{"i":1}"#]) };
    server.assert_reads(&format!("<think>\nAsk.\n\n{call}\n"), &expected);
    let budget = json!({"thinking": {"type": "enabled", "budget_tokens": 500}});
    let opened = Server::with_template("{{ messages[-1].content }}<think>");
    assert_eq!(opened.streamed(&format!("Ask.\n{call}"), MESSAGES, budget), expected);
    let draft =
        Answer { reasoning: format!("Ask.\n{call}"), text: "No.".into(), finish_reason: "stop", arguments: vec![] };
    server.assert_reads(&format!("<think>\nAsk.\n{call}\n</think>No."), &draft);
}

#[test]
fn calls_are_read_as_models_write_them() {
    let script =
        tagged("{\"s\": \"\\d+\n\", \"i\": \"2\"}") + &in_xml(&[("list", "['x', None]"), ("b", "True"), ("s", "True")]);
    let expected = Answer::of_calls(&[r#"{"s":"\\d+\n","i":2}"#, r#"{"list":["x",null],"b":true,"s":"True"}"#]);
    Server::start().assert_reads(&script, &expected);
}

#[test]
fn a_call_that_goes_wrong_is_no_reason_to_run_a_tool_and_loses_no_text() {
    let server = Server::start();
    let script = tagged(r#"{"i": 1, "s": ???}"#);
    for path in PROTOCOLS {
        for answer in [server.whole(&script, path, json!({})), server.streamed(&script, path, json!({}))] {
            assert_eq!((&answer.text, answer.finish_reason), (&script, "stop"), "{path}");
        }
    }
}

#[test]
fn custom_tools_take_plain_text_in_chats_and_responses() {
    const PATCH: &str = "*** Begin Patch\n+\"é\"\n*** End Patch";
    let server = Server::with_template(SHOWING);
    let script = tagged(&json!({"input": PATCH}).to_string());
    let chat = |more| request(CHAT, with(json!({"tools": [{"type": "custom", "custom": {"name": "f"}}]}), more));
    let mut call = server.says(&script, CHAT, chat(json!({}))).json()["choices"][0]["message"]["tool_calls"][0].take();
    assert_eq!([&call["type"], &call["custom"]], [&json!("custom"), &json!({"name": "f", "input": PATCH})]);
    let deltas =
        each(&server.says(&script, CHAT, chat(json!({"stream": true}))).chunks(), "/choices/0/delta/tool_calls/0");
    assert!(deltas.len() > 5 && deltas[0]["type"] == "custom" && joined(&deltas, "/custom/input") == PATCH);

    let group =
        json!({"type": "namespace", "name": "ns", "description": "Edits.", "tools": [{"type": "custom", "name": "f"}]});
    let body = request(RESPONSES, json!({"tools": [group], "stream": true}));
    let events = server.says(&script.replace("\"f\"", "\"ns__f\""), RESPONSES, body).events();
    let of_type = |kind: &str| events.iter().filter(|event| event["type"] == kind).cloned().collect::<Vec<_>>();
    assert_eq!(joined(&of_type("response.custom_tool_call_input.delta"), "/delta"), PATCH);
    assert_eq!(joined(&of_type("response.custom_tool_call_input.done"), "/input"), PATCH);
    let item = &events.last().unwrap()["response"]["output"][0];
    assert_eq!(
        [&item["type"], &item["namespace"], &item["name"], &item["input"]],
        ["custom_tool_call", "ns", "f", PATCH]
    );

    let show = json!({"role": "user", "content": "Show."});
    let output = json!({"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done."});
    call["custom"]["name"] = "ns__f".into();
    let messages = json!([show, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Done."}]);
    for (path, body, offered) in [
        (CHAT, chat(json!({"messages": messages})), r#""required": ["input"]"#),
        (RESPONSES, json!({"input": [show, item, output], "tools": [group]}), r#""ns__f", "description": "Edits.""#),
    ] {
        let shown = server.post(path, &body).json()["error"]["message"].take();
        for expected in [offered, &format!(r#"ns__f{{"input": {}}}=;Done."#, json!(PATCH))] {
            assert!(shown.as_str().unwrap().contains(expected), "{shown}");
        }
    }
}

#[test]
fn a_chosen_custom_tool_is_called_in_its_format() {
    let server = Server::start();
    let grammar = json!({"syntax": "regex", "definition": "[a-c]{3}\"\\n"});
    let is_in_format = |input: &Value| input.as_str().is_some_and(|it| it.len() == 5 && it.ends_with("\"\n"));
    let custom = json!({"name": "f", "format": {"type": "grammar", "grammar": grammar}});
    let tools = json!([{"function": {"name": "g"}}, {"type": "custom", "custom": custom}]);
    let choice = json!({"type": "custom", "custom": {"name": "f"}});
    let answer = server.ask(CHAT, &request(CHAT, json!({"tools": tools, "tool_choice": choice, "max_tokens": 99})));
    assert!(is_in_format(&answer["choices"][0]["message"]["tool_calls"][0]["custom"]["input"]), "{answer}");

    let custom = json!({"type": "custom", "name": "f", "format": with(grammar, json!({"type": "grammar"}))});
    let tools = json!([{"name": "g"}, {"type": "namespace", "name": "ns", "tools": [custom]}]);
    for choice in [
        json!({"type": "custom", "name": "f"}),
        json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "f", "namespace": "ns"}]}),
    ] {
        let more = json!({"tools": tools, "tool_choice": choice, "max_output_tokens": 99});
        let response = server.ask(RESPONSES, &request(RESPONSES, more));
        assert!(is_in_format(&response["output"][0]["input"]), "{response}");
    }
}

#[test]
fn no_stop_string_ends_an_answer_before_its_least_length() {
    let server = Server::start();
    let least = server.service.prompter().tokenizer().encode_rendered("One. Two").unwrap().len();
    let answer = server.whole("One. Two. Three.", CHAT, json!({"stop": ".", "min_tokens": least}));
    assert_eq!((&*answer.text, answer.finish_reason), ("One. Two", "stop"));
}

#[test]
fn a_lone_surrogate_in_a_past_call_leaves_its_arguments_an_object() {
    let call = json!({"type": "function_call", "name": "f", "arguments": r#"{"i": "\ud83d"}"#});
    let show = json!({"role": "user", "content": "Show."});
    let shown = Server::with_template(SHOWING).post(RESPONSES, &json!({"input": [show, call, show]})).text;
    assert!(shown.contains("=\u{fffd};"), "{shown}");
}
