//! Conversations as real clients send them, and the prompts that they become.

use serde_json::{Value, json};

use super::rig::{CHAT, MESSAGES, RESPONSES, Server, fox, with};

/// Takes a system message only at the start. With `show`, it refuses with the prompt as its complaint.
const TEMPLATE: &str = "{% set prompt %}{{ tools | map(attribute='function.name') | join if tools }}\
    {% for m in messages %}{{ raise_exception('late') if m.role == 'system' and not loop.first }}\
    |{{ m.role }}:{{ m.reasoning_content }}/{{ m.content }}{{ m.tool_call_id }}{{ m.name }}\
    {% for c in m.tool_calls %}{{ c.id }}{{ c.function.name }}({{ c.function.arguments.items() | map('join') | join }})\
    {% endfor %}{% endfor %}|{{ enable_thinking }}{{ reasoning_effort }}{% endset %}\
    {{ raise_exception(prompt) if show else prompt }}";

fn prompt(server: &Server, path: &str, mut body: Value) -> String {
    body["chat_template_kwargs"]["show"] = true.into();
    let message = server.post(path, &body).json()["error"]["message"].as_str().unwrap().replace('\n', " ");
    message.split_once("refused the conversation: ").expect(&message).1.into()
}

#[test]
fn the_three_protocols_give_one_prompt() {
    const BILLING: &str = "x-anthropic-billing-header: cc_version=2; cch=1a2b3;";
    let text = |text| json!({"type": "text", "text": text});
    let call = |id, arguments| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
    let chat = json!({
        "tools": [{"type": "web_search"}, {"type": "function", "function": {"name": "f"}}],
        "chat_template_kwargs": {"enable_thinking": true},
        "messages": [
            {"role": "system", "content": format!("{BILLING}\nS")},
            {"role": "user", "content": [text("Q"), {"type": "image_url", "image_url": {"url": "data:"}}]},
            {"role": "assistant", "content": "A", "reasoning": "R", "tool_calls": [call("1", r#"{"x": 5}"#), call("2", "")]},
            {"role": "tool", "tool_call_id": "1", "content": "T"},
            {"role": "tool", "tool_call_id": "2", "content": [text("Error: U")]},
            {"role": "user", "content": "V"},
            {"role": "developer", "content": "D"},
        ],
    });
    let messages = json!({
        "tools": [{"type": "web_search_20250305", "name": "web_search"}, {"name": "f", "input_schema": {}}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "system": [text(BILLING), {"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": [text("Q"), {"type": "image", "source": {}}]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "R", "signature": ""}, {"type": "redacted_thinking"}, text("A"),
                {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 5}}, {"type": "tool_use", "id": "2", "name": "f"},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": "T"},
                {"type": "tool_result", "tool_use_id": "2", "content": [text("U")], "is_error": true}, text("V"),
            ]},
            {"role": "system", "content": "D"},
        ],
    });
    let responses = json!({
        "tools": [{"type": "file_search"}, {"type": "function", "name": "f"}],
        "chat_template_kwargs": {"thinking": true},
        "instructions": "S",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Q"}, {"type": "input_image"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
            {"type": "web_search_call"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": r#"{"x": 5}"#},
            {"type": "function_call", "call_id": "2", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "T"},
            {"type": "function_call_output", "call_id": "2", "output": "Error: U"},
            {"role": "user", "content": "V"},
            {"role": "developer", "content": "D"},
        ],
    });
    let expected = "f|system:/S|user:/Q [An image was here, which you cannot see.]|assistant:R/A1f(x5)2f()\
                    |tool:/T1f|tool:/Error: U2f|user:/V  D|True";
    let server = Server::with_template(TEMPLATE);
    for (path, body) in [(CHAT, chat), (MESSAGES, messages), (RESPONSES, responses)] {
        assert_eq!(prompt(&server, path, body), expected, "{path}");
    }
}

#[test]
fn each_protocol_has_its_switch_for_thinking() {
    let server = Server::with_template(TEMPLATE);
    for (path, more, ending) in [
        (CHAT, json!({}), "|"),
        (CHAT, json!({"reasoning_effort": "none"}), "|False"),
        (CHAT, json!({"reasoning_effort": "high"}), "|Truehigh"),
        (CHAT, json!({"chat_template_kwargs": {"enable_thinking": false}}), "|False"),
        (MESSAGES, json!({}), "|False"),
        (MESSAGES, json!({"thinking": {"type": "adaptive"}}), "|True"),
        (RESPONSES, json!({"reasoning": {"effort": "minimal"}}), "|False"),
    ] {
        assert!(prompt(&server, path, fox(with(json!({"input": "a"}), more.clone()))).ends_with(ending), "{more}");
    }
}

#[test]
fn an_image_that_a_user_has_just_sent_is_refused() {
    let server = Server::start();
    let user = json!({"role": "user", "content": [{"type": "image"}]});
    for (path, body) in [
        (CHAT, json!({"messages": [user, {"role": "system", "content": "S"}]})),
        (MESSAGES, json!({"messages": [user]})),
        (RESPONSES, json!({"input": [user]})),
    ] {
        let response = server.post(path, &body);
        assert!(response.status == 400 && response.text.contains("reads only text"), "{}", response.text);
    }
}

#[test]
fn an_image_in_the_newest_result_becomes_a_notice() {
    let server = Server::with_template(TEMPLATE);
    let image = json!([{"type": "image"}]);
    let result = json!([{"type": "tool_result", "tool_use_id": "1", "content": image}]);
    for (path, body) in [
        (CHAT, json!({"messages": [{"role": "tool", "content": image}]})),
        // A tool's message has no images in OpenAI's protocol, so agents send them in a user's after it.
        (CHAT, json!({"messages": [{"role": "tool", "content": "T"}, {"role": "user", "content": image}]})),
        (MESSAGES, json!({"messages": [{"role": "user", "content": result}]})),
        (RESPONSES, json!({"input": [{"type": "function_call_output", "call_id": "1", "output": image}]})),
    ] {
        assert!(prompt(&server, path, body).contains("/[An image was here, which you cannot see.]"), "{path}");
    }
    let screenshot = json!({"type": "computer_screenshot", "image_url": "data:image/png;base64,AAAA"});
    let input = json!([{"type": "computer_call_output", "call_id": "1", "output": screenshot}]);
    let prompt = prompt(&server, RESPONSES, json!({"input": input}));
    assert!(prompt.contains("was here, which you cannot see.]") && !prompt.contains("AAAA"), "{prompt}");
}

#[test]
fn a_refusal_and_thinking_among_an_answers_parts_reach_the_template() {
    let parts = json!([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]);
    let messages = json!([
        {"role": "user", "content": "Q"}, {"role": "assistant", "content": parts},
        {"role": "user", "content": "U"}, {"role": "assistant", "content": null, "refusal": "No"},
    ]);
    let prompt = prompt(&Server::with_template(TEMPLATE), CHAT, json!({"messages": messages}));
    assert_eq!(prompt, "|user:/Q|assistant:R/A|user:/U|assistant:/No|");
}

#[test]
fn a_chat_can_end_within_its_last_message_or_with_no_header() {
    let server = Server::start();
    let messages = json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "Once"}]);
    let history = "<|begin_of_text|>User: Q<|eot_id|>Assistant:";
    for (more, ending) in [
        (json!({}), " Once<|eot_id|>Assistant:\n"),
        (json!({"add_generation_prompt": false}), " Once<|eot_id|>"),
        (json!({"continue_final_message": true}), " Once"),
        (json!({"continue_final_message": true, "add_generation_prompt": false}), " Once"),
    ] {
        let tokens = server.ask("/tokenize", &with(json!({"messages": messages, "n": 2}), more));
        assert_eq!(server.ask("/detokenize", &tokens)["prompt"], format!("{history}{ending}"));
    }
    let begun = fox(json!({"messages": messages, "continue_final_message": true, "max_tokens": 3}));
    assert_eq!(server.ask(CHAT, &begun)["choices"][0]["message"]["content"], " upon a time");
    for body in [with(begun, json!({"add_generation_prompt": true})), fox(json!({"continue_final_message": true}))] {
        assert_eq!(server.post(CHAT, &body).json()["error"]["param"], "continue_final_message");
    }
}

#[test]
fn an_answer_goes_on_from_the_beginning_that_anthropics_client_gives() {
    let server = Server::start();
    let text = |body: &Value| server.ask(MESSAGES, body)["content"][0]["text"].as_str().unwrap().to_owned();
    let (mut begun, whole) = (fox(json!({"max_tokens": 5})), text(&fox(json!({"max_tokens": 7}))));
    let beginning = text(&fox(json!({"max_tokens": 2})));
    begun["messages"].as_array_mut().unwrap().push(json!({"role": "assistant", "content": beginning}));
    assert_eq!(beginning + &text(&begun), whole);
}
