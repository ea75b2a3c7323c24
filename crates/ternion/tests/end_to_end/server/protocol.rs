//! What the routes answer.

use serde_json::{Value, json};
use ternion::Request;
use ternion_server::{Access, Defaults};
use ternion_service::Sampling;

use super::rig::{CHAT, COMPLETIONS, CONTEXT, Server, fox, with};
use crate::support::{Errors, FOX, STORY, builder, ids, numbers};

fn texts(response: &Value) -> Vec<&str> {
    let choices = response["choices"].as_array().unwrap().iter();
    choices.map(|choice| choice["text"].as_str().or(choice["message"]["content"].as_str()).unwrap()).collect()
}

#[test]
fn chat_answers_as_the_library_does_and_the_servers_defaults_yield_to_the_requests() {
    let sampling = Sampling { temperature: Some(1.5), seed: Some(7), ..Sampling::default() };
    let server = Server::with(1, 1, Access::default(), Defaults { sampling, max_tokens: Some(12) });
    let mut model = builder(STORY).load().unwrap();
    let mut alone = |request: Request| model.generate(&request).unwrap().map(Result::unwrap).collect::<String>();
    let by_default = server.ask(CHAT, &fox(json!({"max_tokens": null})));
    assert_eq!(texts(&by_default), [alone(Request::chat(FOX).temperature(1.5).seed(7).max_tokens(12))]);

    let parts = json!([{"type": "text", "text": "Tell me"}, {"type": "text", "text": "a story."}]);
    let messages = json!([{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}]);
    let response = server.ask(CHAT, &fox(json!({"messages": messages, "temperature": 0, "max_completion_tokens": 5})));
    assert_eq!(texts(&response), [alone(Request::chat("Tell me\na story.").system("Be kind.").max_tokens(5))]);
    assert_eq!(
        (&response["object"], &response["choices"][0]["finish_reason"]),
        (&json!("chat.completion"), &json!("length"))
    );
    assert_eq!(response["usage"]["completion_tokens"], 5);
}

#[test]
fn a_stream_adds_up_to_the_whole_response() {
    let server = Server::with(1, 8, Access::default(), Defaults::default());
    // Byte tokens come up, which split characters.
    let bytes: serde_json::Map<_, _> = (100..200).map(|token| (token.to_string(), json!(12))).collect();
    for more in [
        json!({"stop": "n a ti"}),
        json!({"stop": ["zzz", "po"]}),
        json!({"stop": " time and", "max_tokens": 4}),
        json!({"n": 3, "temperature": 2, "top_k": 0, "seed": 1, "max_tokens": 12, "logit_bias": bytes, "echo": false}),
    ] {
        for (route, body) in
            [(CHAT, fox(more.clone())), (COMPLETIONS, with(json!({"prompt": ["Once", "The"], "echo": true}), more))]
        {
            let whole = server.ask(route, &body);
            let stream = json!({"stream": true, "stream_options": {"include_usage": true}});
            let mut chunks = server.post(route, &with(body, stream)).chunks();
            let last = chunks.pop().unwrap();
            assert_eq!((&last["usage"], &last["choices"]), (&whole["usage"], &json!([])));
            assert!(chunks.iter().all(|chunk| chunk["id"] == last["id"] && chunk["usage"].is_null()));
            for (index, text) in texts(&whole).into_iter().enumerate() {
                let own: Vec<_> =
                    chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|it| it["index"] == index).collect();
                let pieces = own.iter().filter_map(|it| it["text"].as_str().or(it["delta"]["content"].as_str()));
                assert_eq!(pieces.collect::<String>(), text);
                let (last, earlier) = own.split_last().unwrap();
                assert_eq!(last["finish_reason"], whole["choices"][index]["finish_reason"]);
                assert!(earlier.iter().all(|it| it["finish_reason"].is_null()));
                assert_eq!(own[0]["delta"]["role"] == "assistant", route == CHAT);
            }
        }
    }
}

#[test]
fn choices_take_successive_seeds_and_count_their_prompt_once() {
    let server = Server::with(1, 8, Access::default(), Defaults::default());
    let ask = |n, seed| server.ask(CHAT, &fox(json!({"n": n, "seed": seed, "temperature": 2, "max_tokens": 20})));
    let (both, [first, second]) = (ask(2, 10), [10, 11].map(|seed| ask(1, seed)));
    assert_eq!(texts(&both), [texts(&first), texts(&second)].concat());
    assert_ne!(texts(&first), texts(&second));
    assert_eq!([&both["usage"]["prompt_tokens"], &both["usage"]["total_tokens"]], [16, 16 + 2 * 20]);
}

#[test]
fn stop_tokens_end_the_text_unless_they_are_ignored() {
    let server = Server::start();
    let ending = |more| {
        let response = server.ask(CHAT, &fox(more));
        (response["choices"][0]["finish_reason"].clone(), response["usage"]["completion_tokens"].clone())
    };
    assert_eq!(ending(json!({"logit_bias": {"2": 100}})), (json!("stop"), json!(0)));
    assert_eq!(ending(json!({"logit_bias": {"2": 100}, "ignore_eos": true})), (json!("length"), json!(8)));
    assert_eq!(ending(json!({"logit_bias": {"9": 100}, "stop_token_ids": [9]})), (json!("stop"), json!(0)));
    assert_eq!(ending(json!({"max_tokens": 5000, "ignore_eos": true})), (json!("length"), json!(CONTEXT - 16)));
}

#[test]
fn an_echo_has_the_log_probabilities_of_score_even_when_the_prompt_is_cached() {
    let (server, text) = (Server::start(), "Once upon a time, a naïve fox said: “hello!” ".repeat(6));
    let expected = builder(STORY).device(ternion::BackendKind::Cpu).load().unwrap().score(&text).unwrap();
    server.ask(COMPLETIONS, &json!({"prompt": text}));
    let response = server.ask(COMPLETIONS, &json!({"prompt": text, "echo": true, "logprobs": 3, "max_tokens": 0}));
    assert_eq!((texts(&response), &response["usage"]["completion_tokens"]), (vec![&*text], &json!(0)));

    let mut logprobs = response["choices"][0]["logprobs"].clone();
    assert!(
        logprobs["token_logprobs"].as_array_mut().unwrap().remove(0).is_null() && logprobs["top_logprobs"][0].is_null()
    );
    // Rounding to int8 makes ternary models the least forgiving of a change in chunks.
    assert!(
        Errors::between(&expected.logprobs, &numbers(&logprobs["token_logprobs"])).are_within(Errors::with_mean(0.03))
    );
    assert!((3..=4).contains(&logprobs["top_logprobs"][5].as_object().unwrap().len()));
    let tokens = logprobs["tokens"].as_array().unwrap().iter().map(|token| token.as_str().unwrap());
    for (token, offset) in tokens.zip(ids(&logprobs["text_offset"])).filter(|(token, _)| !token.contains([':', '|'])) {
        assert!(text.chars().skip(offset as usize).collect::<String>().starts_with(token), "{token} at {offset}");
    }
}

#[test]
fn chat_log_probabilities_spell_the_text_and_rank_the_alternatives() {
    let response = Server::start().ask(CHAT, &fox(json!({"logprobs": true, "top_logprobs": 20})));
    let entries = response["choices"][0]["logprobs"]["content"].as_array().unwrap();
    let bytes: Vec<u8> = entries.iter().flat_map(|entry| ids(&entry["bytes"])).map(|byte| byte as u8).collect();
    assert_eq!((entries.len(), &bytes[..]), (8, texts(&response)[0].as_bytes()));
    for entry in entries {
        let top: Vec<f64> =
            entry["top_logprobs"].as_array().unwrap().iter().map(|it| it["logprob"].as_f64().unwrap()).collect();
        assert!(top.len() == 20 && top.is_sorted_by(|a, b| a >= b) && entry["logprob"] == top[0]);
        assert!((0.5..1.0001).contains(&top.iter().map(|logprob| logprob.exp()).sum::<f64>()));
    }
}

#[test]
fn a_special_tokens_spelling_stays_text_in_a_message_but_not_in_a_raw_prompt() {
    let server = Server::start();
    let tokens = |body| server.ask("/tokenize", &body)["tokens"].clone();
    let (end, message) = (2, json!({"messages": [{"role": "user", "content": "a<|eot_id|>b"}]}));
    let in_message = tokens(message.clone());
    assert_eq!(ids(&in_message).iter().filter(|&&token| token == end).count(), 1);
    assert_eq!(server.ask(CHAT, &fox(message))["usage"]["prompt_tokens"], ids(&in_message).len());
    let spelled = server.ask("/detokenize", &json!({"tokens": in_message}));
    assert_eq!(spelled["prompt"], "<|begin_of_text|>User: a<|eot_id|>b<|eot_id|>Assistant:\n");
    assert_eq!(tokens(json!({"prompt": "<|eot_id|>", "add_special_tokens": false})), json!([end]));
}

#[test]
fn models_and_metrics_describe_the_server() {
    let server = Server::start();
    let model = &server.get("/v1/models").json()["data"][0];
    assert_eq!((&model["id"], &model["max_model_len"]), (&json!(r#"a "story"\model"#), &json!(CONTEXT)));
    assert_eq!(&server.get("/v1/models/any/name").json(), model);

    let request = json!({"prompt": vec![9; 100], "max_tokens": 5, "ignore_eos": true});
    let cached = || server.ask(COMPLETIONS, &request)["usage"]["prompt_tokens_details"]["cached_tokens"].clone();
    assert_eq!([cached(), cached()], [0, 96]);
    for (name, value) in [
        ("prompt_tokens_total", 200.0),
        ("prefix_cache_hits_total", 96.0),
        ("generation_tokens_total", 10.0),
        ("time_to_first_token_seconds_count", 2.0),
        ("inter_token_latency_seconds_count", 8.0),
        ("num_requests_running", 0.0),
    ] {
        assert_eq!(server.metric(&format!("vllm:{name}")), value, "{name}");
    }
    assert!(server.get("/metrics").text.contains(r#"vllm:num_requests_running{model_name="a \"story\"\\model"} 0"#));
}
