//! Requests that are wrong, or that may not be made.

use std::io::{BufReader, Write};
use std::net::TcpStream;

use serde_json::json;
use ternion_server::{Access, Defaults, Hosts, MAX_BODY_BYTES};

use super::rig::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, fox, read_until, with};

#[test]
fn each_bad_field_is_named() {
    let server = Server::start();
    let user = |content| json!({"messages": [{"role": "user", "content": content}]});
    let in_chat = [
        (json!({"messages": null}), "messages"),
        (json!({"messages": []}), "messages"),
        (json!({"messages": "hi"}), "messages"),
        (json!({"messages": [{"role": "wizard", "content": ""}]}), "messages[0].role"),
        (json!({"messages": [{"role": "function", "content": ""}]}), "messages[0].role"),
        (json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (json!({"messages": [{"role": "assistant", "tool_calls": [{}]}]}), "messages[0].tool_calls[0].name"),
        (json!({"tools": [{"type": "function"}]}), "tools[0].name"),
        (json!({"tools": [{"function": {"name": "a b"}}]}), "tools"),
        (json!({"tools": [{"function": {"name": "a"}}, {"function": {"name": "a"}}]}), "tools"),
        (json!({"tools": [{"function": {"name": "a", "strict": true, "parameters": {"not": {}}}}]}), "tools"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "a"}}}), "tool_choice"),
        (json!({"reasoning_effort": "heroic"}), "reasoning_effort"),
        (json!({"chat_template_kwargs": {"messages": []}}), "chat_template_kwargs"),
        (json!({"chat_template_kwargs": {"enable_thinking": "no"}}), "chat_template_kwargs.enable_thinking"),
        (json!({"response_format": {"type": "json_schema"}}), "response_format.schema"),
        (user(json!(5)), "messages[0].content"),
        (user(json!([{"type": "text", "text": ""}, {"type": "image_url"}])), "messages[0].content[1].type"),
        (json!({"top_logprobs": 2}), "top_logprobs"),
        (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs"),
        (json!({"echo": true}), "echo"),
    ];
    let in_completions = [
        (json!({"prompt": null}), "prompt"),
        (json!({"prompt": []}), "prompt"),
        (json!({"prompt": [1, 4096]}), "prompt[1]"),
        (json!({"prompt": [[1], [-1]]}), "prompt[1][0]"),
        (json!({"prompt": vec!["a"; 65], "n": 2}), "prompt"),
        (json!({"logprobs": true}), "logprobs"),
        (json!({"suffix": "end"}), "suffix"),
        (json!({"tools": [{}]}), "tools"),
    ];
    let format = |schema| json!({"type": "json_schema", "json_schema": {"schema": schema, "strict": true}});
    let (deep, large) = ((0..60).fold(json!({}), |inner, _| json!({"items": inner})), "a".repeat(1_100_000));
    let in_both = [
        ("temperature", json!([-0.1, 2.1, "hot"])),
        ("top_p", json!([1.5, -1, 1e300])),
        ("min_p", json!([2])),
        ("top_k", json!([-2, 1.5])),
        ("max_tokens", json!([0, -2, 1e30, "8"])),
        ("max_completion_tokens", json!([0])),
        ("n", json!([0, 129])),
        ("best_of", json!([2])),
        ("seed", json!([0.5, 1e30])),
        ("frequency_penalty", json!([2.5])),
        ("presence_penalty", json!([-3])),
        ("repetition_penalty", json!([0])),
        ("logit_bias", json!([{"x": 1}, {"5": 101}, {"4096": 1}, {"5": "a"}, {"5": 1, "05": 1}, [1]])),
        ("stop", json!([5, vec!["a"; 65], "a".repeat(257)])),
        ("stream", json!(["yes"])),
        ("stream_options", json!([true])),
        ("ignore_eos", json!([1])),
        ("response_format", json!(["json", format(json!({"not": {}})), format(deep), format(json!({"const": large}))])),
    ];
    let values = in_both.iter().flat_map(|(name, values)| values.as_array().unwrap().iter().map(move |it| (*name, it)));
    let in_both = values.map(|(name, value)| (json!({name: value}), name));
    let chats = in_both.clone().chain(in_chat).map(|(more, name)| (CHAT, fox(more), name));
    let completions =
        in_both.chain(in_completions).map(|(more, name)| (COMPLETIONS, with(json!({"prompt": "a"}), more), name));
    for (route, body, name) in chats.chain(completions) {
        let response = server.post(route, &body);
        let error = &response.json()["error"];
        assert_eq!((response.status, error["param"].as_str()), (400, Some(name)), "{body}");
        assert!(error["type"] == "invalid_request_error" && error["message"].as_str().unwrap().contains(name));
    }
    assert_eq!(server.metric("vllm:num_requests_waiting") + server.metric("vllm:prompt_tokens_total"), 0.0);
}

#[test]
fn unknown_fields_nulls_and_values_that_ask_for_nothing_change_nothing() {
    let server = Server::start();
    let harmless = json!({
        "model": "gpt-4", "flavour": {"of": "the month"}, "user": "u", "stop": [""], "top_p": null,
        "seed": -5, "top_k": -1, "n": 1.0, "temperature": 0,
        "tools": [{}], "tool_choice": "none", "response_format": {"type": "text"}, "store": false,
    });
    let with_mark = format!("\u{feff}{}\r\n", fox(harmless));
    let response = server.send("POST", CHAT, &[], with_mark.as_bytes());
    assert_eq!(response.json()["choices"], server.ask(CHAT, &fox(json!({})))["choices"]);
}

#[test]
fn a_prompt_past_the_context_gets_both_counts_and_the_words_that_agents_look_for() {
    let server = Server::start();
    let user = |content: String| json!({"messages": [{"role": "user", "content": content}]});
    for (route, body, count) in [
        (COMPLETIONS, json!({"prompt": vec![7; 1500], "stream": true}), "1500 tokens"),
        (CHAT, user(" the".repeat(100_000)), "100007 tokens"),
        (CHAT, user("a".repeat(3 << 20)), "3145728 bytes"),
        (MESSAGES, user(" the".repeat(2000)), "2007 tokens"),
        (RESPONSES, json!({"input": " the".repeat(2000), "stream": true}), "2007 tokens"),
    ] {
        let error = &server.post(route, &body).json()["error"];
        let message = error["message"].as_str().unwrap();
        assert!(route == MESSAGES || error["code"] == "context_length_exceeded", "{error}");
        for words in [count, "prompt is too long", "maximum context length is 1024 tokens"] {
            assert!(message.contains(words), "{error}");
        }
    }
}

#[test]
fn bodies_and_routes_that_make_no_sense_get_errors_of_the_same_shape() {
    let server = Server::start();
    let (too_large, too_deep) = (vec![b' '; MAX_BODY_BYTES + 1], "[".repeat(100_000));
    let too_many_lists = format!(r#"{{"unknown": [{}0]}}"#, "[[[0]]],".repeat(1_000_000));
    let one_long_word = format!(r#"{{"prompt": "{}"}}"#, "a".repeat(3 << 20));
    for (method, path, body, status) in [
        ("POST", CHAT, &b"{\"messages\": "[..], 400),
        ("POST", CHAT, b"", 400),
        ("POST", CHAT, b"[]", 400),
        ("POST", CHAT, too_deep.as_bytes(), 400),
        ("POST", COMPLETIONS, b"{\"prompt\": \"\xe9\"}", 400),
        ("POST", "/tokenize", &too_large, 413),
        ("POST", CHAT, too_many_lists.as_bytes(), 413),
        ("POST", "/tokenize", one_long_word.as_bytes(), 400),
        ("POST", "/chat", b"{}", 404),
        ("GET", CHAT, b"", 405),
    ] {
        let response = server.send(method, path, &[], body);
        assert!(response.status == status && response.json()["error"]["message"].is_string(), "{}", response.text);
    }
    // The refusal does not wait for the body.
    let mut socket = TcpStream::connect(server.address).unwrap();
    write!(socket, "POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999999\r\n\r\n").unwrap();
    read_until(&mut BufReader::new(socket), "HTTP/1.1 413");
}

#[test]
fn the_key_guards_everything_but_the_health_check() {
    let server =
        Server::with(1, 1, Access { api_key: Some("sesame".into()), ..Access::default() }, Defaults::default());
    let body = fox(json!({"prompt": "a", "tokens": [1]}));
    let (body, as_input) = (body.to_string(), json!({"input": "a", "max_output_tokens": 1}).to_string());
    for (path, body) in [(MESSAGES, &body), (RESPONSES, &as_input)] {
        let status = |key| server.send("POST", path, &[("x-api-key", key)], body.as_bytes()).status;
        assert_eq!(["sesame", "sesam", ""].map(status), [200, 401, 401]);
    }
    let posts = [CHAT, COMPLETIONS, "/v1/messages/count_tokens", "/tokenize", "/detokenize"].map(|path| ("POST", path));
    for (method, path) in posts.into_iter().chain([("GET", "/v1/models"), ("GET", "/metrics")]) {
        let status = |value| server.send(method, path, &[("authorization", value)], body.as_bytes()).status;
        assert_eq!(["Bearer sesame", "bearer  sesame"].map(status), [200; 2], "{path}");
        assert_eq!(["", "Bearer", "sesame", "Bearer sesam", "Bearer sesame1", "Basic sesame"].map(status), [401; 6]);
    }
    assert_eq!(["/health", "/health/../metrics", "/nothing"].map(|path| server.get(path).status), [200, 401, 401]);
    assert_eq!(server.get("/metrics").json()["error"]["code"], "invalid_api_key");
}

#[test]
fn pages_of_other_origins_are_let_in_only_if_they_are_named() {
    const ALLOWED: &str = "access-control-allow-origin";
    let preflight = |server: &Server, origin| {
        let headers = [("origin", origin), ("access-control-request-method", "POST")];
        server.send("OPTIONS", CHAT, &headers, b"").headers.get(ALLOWED).is_some_and(|allowed| allowed == origin)
    };
    let (closed, body) = (Server::start(), fox(json!({})).to_string());
    assert!(!preflight(&closed, "http://a.test"));
    let as_form =
        closed.send("POST", CHAT, &[("origin", "http://a.test"), ("content-type", "text/plain")], body.as_bytes());
    assert!(as_form.status == 415 && !as_form.headers.contains_key(ALLOWED));

    let access = Access { api_key: Some("k".into()), origins: vec!["http://a.test".into()], ..Access::default() };
    let open = Server::with(1, 1, access, Defaults::default());
    assert_eq!(["http://a.test", "http://a.test.b.test"].map(|origin| preflight(&open, origin)), [true, false]);
    let headers = [("origin", "http://a.test"), ("content-type", "application/json"), ("authorization", "Bearer k")];
    let answered = open.send("POST", CHAT, &headers, body.as_bytes());
    assert!(answered.status == 200 && answered.headers[ALLOWED] == "http://a.test");
}

#[test]
fn json_in_strings_and_in_repeated_settings_has_limits_too() {
    let server = Server::start();
    let call = json!({"function": {"name": "f", "arguments": format!(r#"{{"a": [{}0]}}"#, "[],".repeat(50_000))}});
    let messages = vec![json!({"role": "assistant", "tool_calls": [call]}); 3];
    assert_eq!(server.post(CHAT, &json!({"messages": messages})).status, 413);
    let repeated = json!({"input": "a", "metadata": {"a": "x".repeat(3 << 20)}});
    assert_eq!(server.post(RESPONSES, &repeated).json()["error"]["param"], "metadata");
}

#[test]
fn a_refused_request_takes_no_stored_responses_room() {
    let server = Server::start();
    let id = server.ask(RESPONSES, &json!({"input": "a", "max_output_tokens": 1}))["id"].clone();
    let flood = json!({"input": vec![json!({"role": "user", "content": "", "id": "i".repeat(50)}); 90_000]});
    let message = server.post(RESPONSES, &flood).json()["error"]["message"].clone();
    // It was refused as soon as its items took twice a body's limit, and not for their text.
    assert!(message.as_str().unwrap().starts_with("prompt is too long: it has 1677"), "{message}");
    assert_eq!(server.get(&format!("{RESPONSES}/{}", id.as_str().unwrap())).status, 200);
}

#[test]
fn only_local_and_named_hosts_are_answered() {
    let hosts = Hosts::LocalAnd(vec!["proxy.test".into()]);
    let server = Server::with(1, 1, Access { hosts, ..Access::default() }, Defaults::default());
    let status = |path, host| server.send("GET", path, &[("host", host)], b"").status;
    for host in ["localhost", "LOCALHOST.:80", "app.localhost", "127.0.0.1:8080", "[::1]:8080", "Proxy.test:443"] {
        assert_eq!(status("/v1/models", host), 200, "{host}");
    }
    for host in ["rebind.test", "localhost.rebind.test", "127.0.0.1.rebind.test", "a.proxy.test", "notlocalhost"] {
        assert_eq!(["/v1/models", "/", "/health"].map(|path| status(path, host)), [403; 3], "{host}");
    }
}

#[test]
fn a_response_that_could_be_too_large_must_be_streamed() {
    let server = Server::with(1, 128, Access::default(), Defaults::default());
    let request =
        |top| json!({"prompt": "a", "n": 128, "max_tokens": 1 << 30, "logprobs": top, "logit_bias": {"2": 100}});
    // With the device held, anything that had been queued would keep its place.
    server.hold_after(0);
    for _ in 0..2 {
        assert_eq!(server.post(COMPLETIONS, &request(20)).json()["error"]["param"], "logprobs");
    }
    assert_eq!((server.control(|steps| steps.begun), server.service.activity().waiting), (0, 0));
    server.release();
    assert_eq!(server.post(COMPLETIONS, &with(request(20), json!({"stream": true}))).status, 200);
    server.ask(COMPLETIONS, &request(10));
}
