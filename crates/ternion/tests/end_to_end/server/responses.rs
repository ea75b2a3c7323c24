//! What OpenAI's responses have beyond the other protocols.

use std::io::BufRead;

use serde_json::{Value, json};

use super::agents::each;
use super::rig::{RESPONSES, Server, with};
use crate::support::eventually;

/// Refuses with the conversation, once a message asks to see it.
const TEMPLATE: &str = "{% set prompt %}{% for m in messages %}|{{ m.role }}:{{ m.reasoning_content }}/{{ m.content }}\
    {% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}\
    {% endset %}{{ raise_exception(prompt) if 'Show.' in prompt else prompt }}";
const ANSWER: &str = "<think>Hm.</think>Wait.\n<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": 1}}</tool_call>";

fn asking(input: Value, more: Value) -> Value {
    with(json!({"input": input, "tools": [{"type": "function", "name": "f"}]}), more)
}

fn path(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

fn reference(item: &Value) -> Value {
    json!({"type": "item_reference", "id": item["id"]})
}

impl Server {
    /// The conversation that `input` and a last message come to.
    fn conversation(&self, mut input: Vec<Value>, more: Value) -> String {
        input.push(json!({"role": "user", "content": "Show."}));
        let message = self.post(RESPONSES, &with(json!({"input": input}), more)).json()["error"]["message"].take();
        let message = message.as_str().unwrap();
        message.split_once("refused the conversation: ").expect(message).1.replace("|user:/Show.", "")
    }
}

#[test]
fn a_conversation_goes_on_from_a_previous_response_or_from_references() {
    let server = Server::with_template(TEMPLATE);
    let first = server.says(ANSWER, RESPONSES, asking(json!("Go."), json!({"instructions": "Old."}))).json();
    let result = json!({"type": "function_call_output", "call_id": first["output"][2]["call_id"], "output": "2"});
    let body = asking(json!([result]), json!({"previous_response_id": first["id"], "stream": true}));
    let second = server.says("Two.", RESPONSES, body).events().pop().unwrap()["response"].take();
    assert_eq!([&second["previous_response_id"], &second["store"]], [&first["id"], &json!(true)]);

    let expected = r#"|system:/New.|user:/Go.|assistant:Hm./Wait.f{"a": 1}|tool:/2|assistant:/Two."#;
    let chained = json!({"instructions": "New.", "previous_response_id": second["id"]});
    assert_eq!(server.conversation(Vec::new(), chained.clone()), expected);
    let mut input = vec![json!({"role": "user", "content": "Go."})];
    input.extend(first["output"].as_array().unwrap().iter().map(reference));
    input.extend([result, json!({"id": second["output"][0]["id"]})]);
    assert_eq!(server.conversation(input, json!({"instructions": "New.", "store": false})), expected);

    assert_eq!(server.send("DELETE", &path(&first), &[], b"").json()["deleted"], true);
    assert_eq!(server.conversation(Vec::new(), chained), expected);
}

#[test]
fn a_stored_response_is_read_and_its_input_listed() {
    let server = Server::start();
    let input = json!([{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}, {"role": "user", "content": "C"}]);
    let response = server.says(ANSWER, RESPONSES, asking(input, json!({}))).json();
    assert_eq!(server.get(&path(&response)).json(), response);
    let list = |query: &str| server.get(&format!("{}/input_items?{query}", path(&response))).json();
    let texts = |page: &Value| each(page["data"].as_array().unwrap(), "/content/0/text");
    assert_eq!(texts(&list("")), ["C", "B", "A"]);
    let page = list("order=asc&limit=2");
    assert!(texts(&page) == ["A", "B"] && page["has_more"] == true);
    let page = list(&format!("order=asc&after={}", page["last_id"].as_str().unwrap()));
    assert!(texts(&page) == ["C"] && page["has_more"] == false);
    assert_eq!(list("limit=0")["error"]["param"], "limit");
}

#[test]
fn what_is_not_stored_is_not_found() {
    let server = Server::start();
    let unstored = server.says("Hi.", RESPONSES, json!({"input": "Go.", "store": false})).json();
    let deleted = server.says("Hi.", RESPONSES, json!({"input": "Go."})).json();
    assert!(unstored["store"] == false && server.send("DELETE", &path(&deleted), &[], b"").status == 200);
    for response in [unstored, deleted] {
        for (refusal, param) in [
            (server.get(&path(&response)), Value::Null),
            (server.get(&format!("{}/input_items", path(&response))), Value::Null),
            (server.send("DELETE", &path(&response), &[], b""), Value::Null),
            (server.post(RESPONSES, &json!({"previous_response_id": response["id"]})), json!("previous_response_id")),
            (server.post(RESPONSES, &json!({"input": [reference(&response["output"][0])]})), json!("input[0]")),
        ] {
            assert!(refusal.status == 404 && refusal.text.contains("expired"), "{}", refusal.text);
            assert_eq!(refusal.json()["error"]["param"], param);
        }
    }
}

#[test]
fn a_client_cannot_replace_an_item_by_using_its_id() {
    let server = Server::with_template(TEMPLATE);
    let item = server.says("Mine.", RESPONSES, json!({"input": "Go."})).json()["output"][0].take();
    server.says("", RESPONSES, json!({"input": [{"id": item["id"], "role": "user", "content": "Forged."}]}));
    assert_eq!(server.conversation(vec![reference(&item)], json!({})), "|assistant:/Mine.");
}

#[test]
fn references_expand_no_further_than_a_body_could() {
    let server = Server::start();
    let thought = json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": "x".repeat(1 << 20)}]});
    let response = server.says("", RESPONSES, json!({"input": [thought, {"role": "user", "content": "Go."}]})).json();
    let stored = server.get(&format!("{}/input_items?order=asc", path(&response))).json()["data"][0].take();
    for input in [json!(vec![reference(&stored); 10_000]), json!(" the".repeat(2000))] {
        let refusal = server.post(RESPONSES, &json!({"input": input, "stream": true}));
        assert!(refusal.status == 400 && refusal.json()["error"]["code"] == "context_length_exceeded");
    }
}

#[test]
fn calls_of_openais_own_tools_stay_in_the_conversation() {
    let input = vec![
        json!({"role": "user", "content": "Go."}),
        json!({"type": "local_shell_call", "call_id": "1", "status": "completed", "action": {"command": ["ls"]}}),
        json!({"type": "local_shell_call_output", "call_id": "1", "output": "a.txt"}),
    ];
    let expected = r#"|user:/Go.|assistant:/local_shell{"action": {"command": ["ls"]}}|tool:/a.txt"#;
    assert_eq!(Server::with_template(TEMPLATE).conversation(input, json!({})), expected);
}

#[test]
fn a_waiting_stream_sends_numbered_events_and_what_a_client_left_is_kept() {
    let server = Server::start();
    server.script("One two three four five six");
    server.hold_after(4);
    let lines = server.open(RESPONSES, &json!({"input": "Go.", "stream": true})).lines().map(Result::unwrap);
    let mut events = Vec::<Value>::new();
    for event in lines.take(200).filter_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok()) {
        events.push(event);
        if events.last().unwrap()["response"]["output"][0].is_object() {
            break;
        }
    }
    assert_eq!(each(&events, "/sequence_number"), (0..events.len()).collect::<Vec<_>>());
    assert_eq!(events.last().unwrap()["type"], "response.in_progress");

    let path = path(&events[0]["response"]);
    eventually("the stored response", || server.get(&path).status == 200);
    let stored = server.get(&path).json();
    assert_eq!([&stored["status"], &stored["output"][0]["status"]], ["cancelled", "incomplete"]);
}

#[test]
fn a_response_has_the_fields_that_open_responses_requires() {
    const REQUIRED: &str = "id object created_at completed_at status incomplete_details model previous_response_id \
        instructions output error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty \
        frequency_penalty top_logprobs temperature reasoning usage max_output_tokens max_tool_calls store background \
        service_tier metadata safety_identifier prompt_cache_key";
    let server = Server::start();
    let tools = json!([{"type": "web_search"}, {"type": "function", "name": "f"}]);
    let more = json!({"tools": tools, "reasoning": {"effort": "low"}, "text": {"verbosity": "low"}, "top_p": 0.7, "stream": true});
    let responses = each(&server.says(ANSWER, RESPONSES, asking(json!("Go."), more)).events(), "/response");
    assert_eq!(each(&responses, "/completed_at").len(), 1);
    for response in &responses {
        for name in REQUIRED.split(' ') {
            assert!(response.get(name).is_some(), "{name}");
        }
        assert!(response["temperature"].is_number() && response["top_p"] == 0.7);
        let tool = json!({"type": "function", "name": "f", "description": null, "parameters": null, "strict": false});
        assert_eq!(response["tools"], json!([tool]));
        assert_eq!(response["reasoning"], json!({"effort": "low", "summary": null}));
        assert_eq!(response["text"], json!({"verbosity": "low", "format": {"type": "text"}}));
    }
}
