//! Clients that leave or stall, queues that fill, devices that fail, and shutting down.

use std::net::TcpStream;

use serde_json::json;
use ternion_plan::Error;
use ternion_server::{Access, Defaults};

use super::rig::{CHAT, COMPLETIONS, STEP_TOKENS, Server, fox, read_until};
use crate::support::eventually;

#[test]
fn a_client_that_leaves_frees_its_blocks_within_two_steps_and_its_prefill_stays_cached() {
    for (stream, prompt_tokens) in [(true, 900), (false, 900), (true, 10), (false, 10)] {
        let server = Server::start();
        let prompt: Vec<usize> = (100..100 + prompt_tokens).collect();
        server.hold_after(3);
        let request = json!({"prompt": prompt, "max_tokens": 100, "ignore_eos": true, "stream": stream});
        let socket = server.open(COMPLETIONS, &request);
        server.wait_until_held();
        assert!(server.metric("vllm:kv_cache_usage_perc") > 0.0 && server.metric("vllm:num_requests_running") == 1.0);

        drop(socket);
        eventually("the server's noticing", || server.connections() == 0);
        server.hold_after(1);
        eventually("the release", || server.metric("vllm:kv_cache_usage_perc") == 0.0);
        assert_eq!(["running", "waiting"].map(|it| server.metric(&format!("vllm:num_requests_{it}"))), [0.0; 2]);

        server.release();
        let usage = &server.ask(COMPLETIONS, &json!({"prompt": prompt, "max_tokens": 1}))["usage"];
        let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize;
        assert!(prompt_tokens < STEP_TOKENS || (4..=5).contains(&(cached / STEP_TOKENS)), "{cached}");
    }
}

#[test]
fn a_stream_sends_its_headers_and_keep_alives_before_any_token() {
    let server = Server::start();
    server.hold_after(0);
    let mut socket = server.open(CHAT, &fox(json!({"stream": true})));
    let before = read_until(&mut socket, ":");
    assert!(before[0].contains("200") && before.contains(&"content-type: text/event-stream".into()), "{before:?}");
    assert!(!before.iter().any(|line| line.starts_with("data:")));
    server.release();
    read_until(&mut socket, "data: [DONE]");
}

#[test]
fn a_client_that_stops_reading_stalls_nobody_and_loses_nothing() {
    let server = Server::start();
    // Some 7 MB, which is more than the sockets hold.
    let wordy =
        json!({"stream": true, "n": 4, "max_tokens": 900, "ignore_eos": true, "logprobs": true, "top_logprobs": 20});
    let mut stalled = server.open(CHAT, &fox(wordy));
    read_until(&mut stalled, "data:");
    // This waits for a place in the batch.
    assert_eq!(server.ask(CHAT, &fox(json!({"n": 4})))["usage"]["completion_tokens"], 4 * 8);
    let lines = read_until(&mut stalled, "data: [DONE]");
    assert_eq!(lines.iter().filter(|line| line.contains(r#""top_logprobs":[{"#)).count(), 4 * 900);
}

#[test]
fn a_full_queue_gets_429_until_there_is_room() {
    let server = Server::with(1, 1, Access::default(), Defaults::default());
    server.hold_after(1);
    let mut accepted = [(); 2].map(|()| server.open(CHAT, &fox(json!({"stream": true}))));
    accepted.iter_mut().for_each(|socket| drop(read_until(socket, "HTTP/1.1 200")));
    let refused = server.post(CHAT, &fox(json!({"stream": true})));
    assert_eq!((refused.status, &refused.json()["error"]["type"]), (429, &json!("rate_limit_error")));
    assert_eq!(refused.headers["retry-after"], "1");
    // Until then a request may move from one count to the other between the two readings.
    server.wait_until_held();
    assert_eq!(server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting"), 2.0);
    // Waiting would never help this one.
    assert_eq!(server.post(CHAT, &fox(json!({"n": 3}))).json()["error"]["param"], "n");

    server.release();
    accepted.iter_mut().for_each(|socket| drop(read_until(socket, "data: [DONE]")));
    server.ask(CHAT, &fox(json!({"n": 2})));
}

#[test]
fn a_device_fault_or_a_panic_fails_every_request_and_the_health_check() {
    let faults: [(fn() -> Error, _); 2] =
        [(|| Error::Device("it fell off the bus".into()), "bus"), (|| panic!("planned"), "bug")];
    for (fault, word) in faults {
        let server = Server::with(1, 4, Access::default(), Defaults::default());
        assert_eq!(server.get("/health").status, 200);
        server.hold_after(3);
        let mut running = server.open(CHAT, &fox(json!({"stream": true})));
        read_until(&mut running, "data:");
        let mut waiting = server.open(CHAT, &fox(json!({})));
        eventually("the second request", || server.metric("vllm:num_requests_waiting") == 1.0);

        server.control(|steps| (steps.fault, steps.allowed) = (Some(fault), None));
        let lines = read_until(&mut running, "data: [DONE]");
        assert!(lines.iter().any(|line| line.starts_with(r#"data: {"error""#) && line.contains(word)), "{lines:?}");
        read_until(&mut waiting, "HTTP/1.1 503");
        for response in [server.get("/health"), server.post(CHAT, &fox(json!({"stream": true})))] {
            assert!(response.status == 503 && response.json()["error"]["message"].as_str().unwrap().contains(word));
        }
    }
}

#[test]
fn stopping_takes_no_more_connections_and_finishes_running_and_waiting_requests() {
    let mut server = Server::with(1, 4, Access::default(), Defaults::default());
    server.hold_after(1);
    let _silent = TcpStream::connect(server.address).unwrap();
    let mut sockets = [(); 2].map(|()| server.open(CHAT, &fox(json!({"stream": true}))));
    sockets.iter_mut().for_each(|socket| drop(read_until(socket, "HTTP/1.1 200")));
    drop(server.stop.take());
    eventually("the refusal of connections", || TcpStream::connect(server.address).is_err());
    assert!(!server.task.is_finished());

    server.release();
    for socket in &mut sockets {
        assert!(read_until(socket, "data: [DONE]").iter().any(|line| line.contains(r#""finish_reason":"length""#)));
    }
    eventually("the end", || server.task.is_finished());
    assert_eq!(server.service.activity().generated_tokens, 2 * 8);
}
