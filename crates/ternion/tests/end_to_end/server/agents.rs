//! Thinking and calls in each protocol's answers, from a model that says what the test has scripted.

use serde_json::{Value, json};

use super::rig::{CHAT, MESSAGES, RESPONSES, Server, fox, read_until, with};

const ANSWER: &str = r#"<think>
It rains. END
</think>

I'll look.
<tool_call>
{"name": "weather", "arguments": {"city": "Tromsø"}}
</tool_call>
<tool_call>
{"name": "weather", "arguments": {"city": "Lima"}}
</tool_call>"#;
const THOUGHT: &str = "It rains. END";
const ARGUMENTS: [&str; 2] = [r#"{"city":"Tromsø"}"#, r#"{"city":"Lima"}"#];

fn chat(more: Value) -> Value {
    fox(with(json!({"max_tokens": 300, "tools": [{"type": "function", "function": {"name": "weather"}}]}), more))
}

fn messages(more: Value) -> Value {
    fox(with(json!({"max_tokens": 300, "tools": [{"name": "weather", "input_schema": {}}]}), more))
}

fn responses(more: Value) -> Value {
    with(json!({"input": "Rain?", "tools": [{"type": "function", "name": "weather"}]}), more)
}

/// What is at `pointer` in each value that has it.
pub fn each<'a>(values: impl IntoIterator<Item = &'a Value>, pointer: &str) -> Vec<Value> {
    values.into_iter().filter_map(|value| value.pointer(pointer)).filter(|it| !it.is_null()).cloned().collect()
}

pub fn joined(values: &[Value], pointer: &str) -> String {
    each(values, pointer).iter().map(|text| text.as_str().unwrap()).collect()
}

/// The events' types, with each run of one as one.
fn outline(events: &[Value]) -> String {
    let mut kinds: Vec<_> = events.iter().map(|it| it["type"].as_str().unwrap().replace("response.", "")).collect();
    kinds.dedup();
    kinds.join(" ")
}

impl Server {
    pub(super) fn says(&self, text: &str, path: &str, body: Value) -> super::rig::Response {
        self.script(text);
        let response = self.post(path, &body);
        assert_eq!(response.status, 200, "{}", response.text);
        response
    }
}

#[test]
fn a_chat_has_thinking_text_and_calls_whole_and_streamed() {
    let server = Server::start();
    let whole = server.says(ANSWER, CHAT, chat(json!({"stop": ["END", "\n", "Lima"]}))).json();
    let (choice, message) = (&whole["choices"][0], &whole["choices"][0]["message"]);
    assert_eq!(
        [&choice["finish_reason"], &message["reasoning_content"], &message["content"]],
        ["tool_calls", THOUGHT, "I'll look."]
    );
    assert_eq!(each(message["tool_calls"].as_array().unwrap(), "/function/arguments"), ARGUMENTS);
    let thought = server.service.prompter().tokenizer().encode_rendered(ANSWER.split("\n\n").next().unwrap());
    assert_eq!(whole["usage"]["completion_tokens_details"]["reasoning_tokens"], thought.unwrap().len());

    let chunks = server.says(ANSWER, CHAT, chat(json!({"stream": true}))).chunks();
    let deltas = each(&chunks, "/choices/0/delta");
    assert_eq!([joined(&deltas, "/reasoning_content"), joined(&deltas, "/content")], [THOUGHT, "I'll look."]);
    let calls = each(&deltas, "/tool_calls/0");
    let ids = each(&calls, "/id");
    assert!(ids.len() == 2 && ids[0] != ids[1] && each(&calls, "/function/name") == ["weather"; 2]);
    for (index, arguments) in ARGUMENTS.into_iter().enumerate() {
        let deltas: Vec<_> = calls.iter().filter(|call| call["index"] == index).cloned().collect();
        assert!(
            deltas.len() > 1 && deltas[0]["id"] == ids[index] && joined(&deltas, "/function/arguments") == arguments
        );
    }
    assert_eq!(each(&chunks, "/choices/0/finish_reason"), ["tool_calls"]);
}

#[test]
fn a_stream_opens_every_choice_first_and_ends_after_its_last_call() {
    let server = Server::start();
    let chunks = server.says(ANSWER, CHAT, chat(json!({"stream": true, "parallel_tool_calls": false}))).chunks();
    let [.., call, end] = &each(&chunks, "/choices/0")[..] else { panic!("{chunks:?}") };
    assert!(call["delta"]["tool_calls"].is_array() && call["finish_reason"].is_null());
    assert!(end["delta"]["tool_calls"].is_null() && end["finish_reason"] == "tool_calls");

    let chunks = server.says("", CHAT, chat(json!({"stream": true, "n": 3, "max_tokens": 3}))).chunks();
    assert_eq!(each(&chunks[..3], "/choices/0/index"), [0, 1, 2]);
    assert_eq!(each(&chunks[..3], "/choices/0/delta/role"), ["assistant"; 3]);
}

#[test]
fn anthropics_thinking_is_off_between_tools_and_no_tokens_warm_the_cache() {
    let server = Server::with_template("{{ messages[0].content }}{% if enable_thinking %} Think.{% endif %}");
    let [enabled, disabled, between_tools] = ["enabled", "disabled", "between_tools"]
        .map(|kind| server.ask("/v1/messages/count_tokens", &fox(json!({"thinking": {"type": kind}}))));
    assert!(between_tools == disabled && enabled != disabled);

    let warming = json!({"max_tokens": 0, "messages": [{"role": "user", "content": " the".repeat(40)}]});
    let cached = [(); 2].map(|()| server.ask(MESSAGES, &warming)["usage"]["cache_read_input_tokens"].take());
    assert_eq!(cached, [0, 32]);
}

#[test]
fn the_choice_of_tools_is_kept() {
    let server = Server::start();
    let choice = |more| server.says(ANSWER, CHAT, chat(more)).json()["choices"][0].take();
    let single = choice(json!({"parallel_tool_calls": false}));
    assert!(single["message"]["tool_calls"].as_array().unwrap().len() == 1 && single["finish_reason"] == "tool_calls");
    let others = json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}});
    for tool_choice in [json!("none"), others] {
        let prose = choice(json!({"tool_choice": tool_choice}));
        assert_eq!(
            [&prose["finish_reason"], &prose["message"]["content"]],
            ["stop", ANSWER.split_once("\n\n").unwrap().1]
        );
    }
}

#[test]
fn a_forced_call_needs_nothing_of_the_template_or_the_model() {
    let server = Server::start();
    let parameters = json!({"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]});
    let tools = json!([{"function": {"name": "time"}}, {"function": {"name": "weather", "parameters": parameters}}]);
    let named = json!({"type": "function", "function": {"name": "weather"}});
    let answer = server.ask(CHAT, &chat(json!({"tools": tools, "tool_choice": named, "n": 3, "temperature": 1})));
    for choice in answer["choices"].as_array().unwrap() {
        let calls = each(choice["message"]["tool_calls"].as_array().unwrap(), "/function");
        assert!(choice["finish_reason"] == "tool_calls" && choice["message"]["content"].is_null(), "{choice}");
        assert!(
            calls.len() == 1 && [r#"{"city":"Oslo"}"#, ARGUMENTS[1]].contains(&calls[0]["arguments"].as_str().unwrap())
        );
    }
}

#[test]
fn a_schema_binds_only_what_follows_the_thinking() {
    let server = Server::with_template("{{ messages[0].content }}<think>");
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": [1]}}});
    // The script is taken away before its stop token, and the model has to go on by itself.
    server.script("Not JSON.</think>");
    server.control(|steps| steps.script.pop_back());
    let message =
        &server.ask(CHAT, &fox(json!({"response_format": format, "max_tokens": 99})))["choices"][0]["message"];
    assert_eq!(message["reasoning_content"], "Not JSON.");
    assert_eq!(message["content"].as_str().unwrap().parse::<Value>().unwrap(), json!([1]));
}

#[test]
fn anthropics_message_has_a_block_for_each_part() {
    let server = Server::start();
    let whole = server.says(ANSWER, MESSAGES, messages(json!({}))).json();
    let blocks = whole["content"].as_array().unwrap();
    assert_eq!(each(blocks, "/type"), ["thinking", "text", "tool_use", "tool_use"]);
    assert_eq!(
        [&blocks[0]["thinking"], &blocks[3]["input"]["city"], &whole["stop_reason"]],
        [THOUGHT, "Lima", "tool_use"]
    );

    let events = server.says(ANSWER, MESSAGES, messages(json!({"stream": true}))).events();
    let block = "content_block_start content_block_delta content_block_stop ";
    assert_eq!(outline(&events), format!("message_start {}message_delta message_stop", block.repeat(4)));
    assert_eq!(joined(&events, "/delta/thinking"), THOUGHT);
    assert_eq!(joined(&events, "/delta/partial_json"), ARGUMENTS.concat());
    assert_eq!(each(&events, "/content_block/input"), [json!({}), json!({})]);
    let (first, again) = (&whole["usage"], &each(&events, "/usage")[0]);
    let cached = again["cache_read_input_tokens"].as_u64().unwrap();
    assert!(cached > 0 && first["input_tokens"] == cached + again["input_tokens"].as_u64().unwrap());
    assert_eq!(server.ask("/v1/messages/count_tokens", &messages(json!({})))["input_tokens"], first["input_tokens"]);

    let stopped = server.says("One. Two", MESSAGES, messages(json!({"stop_sequences": ["x", " Tw"]}))).json();
    assert_eq!(
        [&stopped["content"][0]["text"], &stopped["stop_reason"], &stopped["stop_sequence"]],
        ["One.", "stop_sequence", " Tw"]
    );
    assert_eq!(server.says("", MESSAGES, messages(json!({}))).json()["content"], json!([{"type": "text", "text": ""}]));
}

#[test]
fn anthropics_stream_pings_while_it_waits_and_its_errors_have_its_shape() {
    let server = Server::start();
    server.hold_after(0);
    let mut socket = server.open(MESSAGES, &messages(json!({"stream": true})));
    for _ in 0..2 {
        read_until(&mut socket, "event: ping");
    }
    server.control(|steps| steps.fault = Some(|| ternion_plan::Error::Device("lost".into())));
    server.release();
    read_until(&mut socket, r#"data: {"type":"error","error":{"type":"api_error""#);

    let server = Server::start();
    let long = json!({"messages": [{"role": "user", "content": " the".repeat(2000)}]});
    for (path, body, status, words) in [
        (MESSAGES, long, 400, "prompt is too long"),
        (MESSAGES, messages(json!({"tool_choice": {"type": "tool", "name": "x"}})), 400, "`tool_choice`"),
        ("/v1/messages/batches", json!({}), 404, "there is no"),
    ] {
        let response = server.post(path, &body);
        let (kind, message) = (response.json()["type"].take(), response.json()["error"]["message"].take());
        assert!(response.status == status && kind == "error" && message.as_str().unwrap().contains(words), "{message}");
    }
}

#[test]
fn a_function_in_a_namespace_is_called_by_both_names() {
    let server = Server::start();
    let tools =
        json!([{"type": "namespace", "name": "mcp__sky__", "tools": [{"type": "function", "name": "weather"}]}]);
    let answer = ANSWER.replace("weather", "mcp__sky__weather");
    let call = server.says(&answer, RESPONSES, responses(json!({"tools": tools}))).json()["output"][2].take();
    assert_eq!([&call["namespace"], &call["name"], &call["arguments"]], ["mcp__sky__", "weather", ARGUMENTS[0]]);
}

#[test]
fn a_response_has_an_item_for_each_part() {
    let server = Server::start();
    let events = server.says(ANSWER, RESPONSES, responses(json!({"stream": true}))).events();
    let item = |within: &str| format!("output_item.added {within} output_item.done");
    let text = |topic| item(&format!("content_part.added {topic}.delta {topic}.done content_part.done"));
    let call = item("function_call_arguments.delta function_call_arguments.done");
    let items = [text("reasoning_text"), text("output_text"), call.clone(), call].join(" ");
    assert_eq!(outline(&events), format!("created in_progress {items} completed"));
    assert_eq!(each(&events, "/sequence_number"), (0..events.len()).collect::<Vec<_>>());
    assert_eq!(joined(&events, "/delta"), [THOUGHT, "I'll look.", ARGUMENTS[0], ARGUMENTS[1]].concat());
    let done = each(events.iter().filter(|event| event["type"] == "response.output_item.done"), "/item");
    assert_eq!(events.last().unwrap()["response"]["output"], json!(done));
    assert_eq!(
        (each(&done, "/content/0/text"), each(&done, "/arguments")),
        (vec![json!(THOUGHT), json!("I'll look.")], ARGUMENTS.map(Value::from).into())
    );

    let cut_off = server.says("One two three", RESPONSES, responses(json!({"max_output_tokens": 2}))).json();
    assert_eq!([&cut_off["status"], &cut_off["output"][0]["status"]], ["incomplete"; 2]);
}

#[test]
fn ollamas_chat_has_thinking_and_whole_calls_and_takes_their_results_by_name() {
    let server = Server::start();
    let lines = server.says(ANSWER, "/api/chat", chat(json!({"think": true})));
    assert_eq!(lines.headers["content-type"], "application/x-ndjson");
    let objects = Vec::from_iter(lines.text.lines().map(|line| line.parse::<Value>().unwrap()));
    assert_eq!([joined(&objects, "/message/thinking"), joined(&objects, "/message/content")], [THOUGHT, "I'll look."]);
    let arguments = ARGUMENTS.map(|text| text.parse::<Value>().unwrap());
    assert_eq!(each(&objects, "/message/tool_calls/0/function/arguments"), arguments);
    assert_eq!(objects.iter().position(|it| it["done"] == true), Some(objects.len() - 1));

    let whole = server.says(ANSWER, "/api/chat", chat(json!({"stream": false}))).json();
    assert_eq!([&whole["message"]["thinking"], &whole["done_reason"]], [THOUGHT, "stop"]);
    assert_eq!(each(whole["message"]["tool_calls"].as_array().unwrap(), "/function/arguments"), arguments);

    // The same history in OpenAI's form makes the same prompt.
    let history = |call: Value, result: Value| {
        json!([{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "", "tool_calls": [call]},
            with(json!({"role": "tool", "content": "wet"}), result)])
    };
    let own =
        history(json!({"function": {"name": "weather", "arguments": arguments[0]}}), json!({"tool_name": "weather"}));
    let call = json!({"id": "a", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS[0]}});
    let other =
        server.says("Yes.", CHAT, chat(json!({"messages": history(call, json!({"tool_call_id": "a"}))}))).json();
    let answer = server.says("Yes.", "/api/chat", chat(json!({"messages": own, "stream": false}))).json();
    assert_eq!(answer["prompt_eval_count"], other["usage"]["prompt_tokens"]);
}
