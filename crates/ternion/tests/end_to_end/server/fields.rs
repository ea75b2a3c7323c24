//! The fields that vLLM and llama.cpp add to the protocols. Each is honoured or refused, on every route.

use serde_json::{Value, json};
use ternion_server::{Access, Defaults};
use ternion_service::Sampling;

use super::rig::{CHAT, COMPLETIONS, CONTEXT, MESSAGES, RESPONSES, Server, fox, with};
use crate::support::{FOX, STORY, copy_of, json};

const ROUTES: [&str; 4] = [CHAT, COMPLETIONS, MESSAGES, RESPONSES];

/// A body that any route takes.
fn request(more: Value) -> Value {
    with(fox(json!({"prompt": "Once upon a time", "input": FOX})), more)
}

fn post(server: &Server, route: &str, more: Value) -> super::rig::Response {
    let mut body = request(more);
    // There it names a stored prompt.
    if route == RESPONSES {
        body["prompt"].take();
    }
    server.post(route, &body)
}

fn answer(server: &Server, route: &str, more: Value) -> Value {
    let response = post(server, route, more);
    assert_eq!(response.status, 200, "{route}: {}", response.text);
    response.json()
}

fn text(server: &Server, route: &str, more: Value) -> String {
    let places = ["/choices/0/message/content", "/choices/0/text", "/content/0/text", "/output/0/content/0/text"];
    let answer = answer(server, route, more);
    places.iter().find_map(|place| answer.pointer(place)?.as_str()).unwrap().into()
}

fn usage(answer: &Value, places: &[&str]) -> u64 {
    places.iter().find_map(|place| answer["usage"].pointer(place)?.as_u64()).unwrap()
}

fn output_tokens(server: &Server, route: &str, more: Value) -> u64 {
    usage(&answer(server, route, more), &["/completion_tokens", "/output_tokens"])
}

#[test]
fn what_cannot_be_honoured_is_refused_unless_it_asks_for_nothing() {
    let server = Server::start();
    // A value that asks for nothing, and one that does.
    let fields = json!({
        "mirostat": [0, 2], "dry_multiplier": [0.0, 0.8], "lora": [[{"id": 0, "scale": 0.0}], [{"id": 0, "scale": 1}]],
        "typical_p": [1, 0.9], "dynatemp_range": [0.0, 0.5], "xtc_probability": [0, 0.5], "top_n_sigma": [-1, 2],
        "adaptive_target": [-1.0, 0.5], "min_keep": [0, 5], "samplers": [[], ["temperature"]], "n_indent": [0, 4],
        "t_max_predict_ms": [0, 500], "n_probs": [0, 5], "grammar_lazy": [false, true], "bad_words": [[], ["a"]],
        "allowed_token_ids": [null, [1]], "use_beam_search": [false, true], "truncate_prompt_tokens": [null, 5],
        "skip_special_tokens": [true, false], "include_stop_str_in_output": [false, true], "best_of": [1, 2],
        "repetition_detection": [null, {"min_count": 3}], "prompt_logprobs": [null, 0], "return_token_ids": [false, true],
    });
    let fields = fields.as_object().unwrap();
    for route in ROUTES {
        let harmless: Value = fields.iter().map(|(name, values)| (name, values[0].clone())).collect();
        assert_eq!(text(&server, route, harmless), text(&server, route, json!({})));
        for (name, values) in fields {
            let response = post(&server, route, json!({name: values[1]}));
            assert!(response.status == 400 && response.text.contains(&format!("`{name}`")), "{route}: {name}");
        }
    }
    for more in [json!({"n": 2}), json!({"logprobs": true}), json!({"suffix": "a"})] {
        assert_eq!([MESSAGES, RESPONSES].map(|route| post(&server, route, more.clone()).status), [400; 2], "{more}");
    }
}

#[test]
fn llama_cpps_names_mean_what_ours_do() {
    let server = Server::start();
    for route in ROUTES {
        let text = |more| text(&server, route, with(json!({"max_tokens": 30}), more));
        let plain = text(json!({}));
        let penalized = text(json!({"repetition_penalty": 5}));
        assert_ne!(penalized, plain);
        assert_eq!(text(json!({"repeat_penalty": 5, "repeat_last_n": -1})), penalized);
        assert_eq!(text(json!({"repeat_penalty": 5, "repeat_last_n": 0})), plain);
        assert_eq!(text(json!({"repeat_penalty": 1, "repeat_last_n": 64})), plain);
        assert_eq!(text(json!({"logit_bias": [[500, 100], [7, false]]})), text(json!({"logit_bias": {"500": 100}})));
        assert_eq!(output_tokens(&server, route, json!({"max_tokens": null, "n_predict": 3})), 3);
        let order = json!({"samplers": ["penalties", "top_k", "typ_p", "top_p", "min_p", "temperature"]});
        assert_eq!(text(with(order.clone(), json!({"temperature": 0}))), plain);
        for unclear in [json!({"repeat_last_n": 64}), json!({"repetition_penalty": 2}), order] {
            assert_eq!(post(&server, route, with(json!({"repeat_penalty": 5}), unclear)).status, 400);
        }
    }
}

#[test]
fn minus_one_is_a_random_seed_and_no_limit_whatever_the_defaults() {
    let defaults = Defaults { sampling: Sampling { seed: Some(1), ..Sampling::default() }, max_tokens: Some(4) };
    let server = Server::with(4, 16, Access::default(), defaults);
    for route in ROUTES {
        let hot = |seed| json!({"seed": seed, "temperature": 2, "top_k": 0, "max_tokens": 16, "ignore_eos": true});
        assert_eq!(text(&server, route, hot(-2)), text(&server, route, hot(-2)));
        assert_ne!(text(&server, route, hot(-1)), text(&server, route, hot(-1)));
    }
    let unlimited = json!({"prompt": vec![7; CONTEXT - 20], "max_tokens": -1, "ignore_eos": true});
    assert_eq!(output_tokens(&server, COMPLETIONS, unlimited), 20);
    for route in [CHAT, MESSAGES, RESPONSES] {
        assert_eq!(text(&server, route, json!({"max_tokens": -1, "stop": ","})), "Once upon a time");
    }
}

#[test]
fn stop_tokens_and_least_lengths_hold_on_every_route() {
    let server = Server::start();
    for route in ROUTES {
        let tokens = |more| output_tokens(&server, route, with(json!({"logit_bias": {"2": 100}}), more));
        assert_eq!(tokens(json!({})), 0);
        assert_eq!(tokens(json!({"min_tokens": 5})), 5);
        assert_eq!(tokens(json!({"min_tokens": 20, "max_tokens": null})), 20);
        assert_eq!(tokens(json!({"ignore_eos": true})), 8);
        assert_eq!(tokens(json!({"logit_bias": {"500": 100}, "stop_token_ids": [500]})), 0);
        for wrong in [json!({"min_tokens": 9}), json!({"stop_token_ids": [4096]})] {
            assert_eq!(post(&server, route, wrong).status, 400);
        }
    }
}

#[test]
fn only_requests_with_one_salt_share_the_prefix_cache() {
    let long = FOX.repeat(8);
    for route in ROUTES {
        let server = Server::start();
        let is_cached = |more| {
            let prompts = json!({"messages": [{"role": "user", "content": long}], "prompt": long, "input": long});
            let places = ["/prompt_tokens_details/cached_tokens", "/input_tokens_details/cached_tokens"];
            usage(&answer(&server, route, with(prompts, more)), &[places[0], places[1], "/cache_read_input_tokens"]) > 0
        };
        let salts = [Some("a"), Some("b"), None, Some("a"), None];
        assert_eq!(salts.map(|salt| is_cached(json!({"cache_salt": salt}))), [false, false, false, true, true]);
        assert_eq!([(); 2].map(|()| is_cached(json!({"cache_prompt": false}))), [false; 2]);
        assert_eq!(post(&server, route, json!({"cache_salt": ""})).status, 400);
    }
}

#[test]
fn each_spelling_of_a_format_holds_the_answer() {
    let server = Server::start();
    let schema = json!({"const": "owl"});
    for (more, expected) in [
        (json!({"structured_outputs": {"json": schema}}), r#""owl""#),
        (json!({"structured_outputs": {"json": schema.to_string(), "regex": null}}), r#""owl""#),
        (json!({"structured_outputs": {"regex": "o[w]l"}}), "owl"),
        (json!({"structured_outputs": {"choice": ["owl"]}}), "owl"),
        (json!({"structured_outputs": {"grammar": r#"start: "o" "wl""#}}), "owl"),
        (json!({"json_schema": schema, "grammar": ""}), r#""owl""#),
        (json!({"grammar": r#"root ::= "owl""#}), "owl"),
        (json!({"guided_choice": ["owl"]}), "owl"),
        (json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}), r#""owl""#),
    ] {
        for route in ROUTES {
            assert_eq!(text(&server, route, with(more.clone(), json!({"max_tokens": 20}))).trim(), expected, "{more}");
        }
    }
    let two = json!({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}});
    for wrong in [two, json!({"structured_outputs": {"regex": "("}})] {
        assert_eq!(post(&server, CHAT, wrong).json()["error"]["param"], "structured_outputs");
    }
}

#[test]
fn what_a_lenient_schema_leaves_unenforced_is_named_in_a_header() {
    let server = Server::start();
    let schema = json!({"type": "string", "pattern": r"(a)\1"});
    let format = |is_strict| json!({"type": "json_schema", "json_schema": {"schema": schema, "strict": is_strict}});
    for route in ROUTES {
        for stream in [false, true] {
            let response = post(&server, route, json!({"response_format": format(false), "stream": stream}));
            assert_eq!(response.headers["x-ternion-unenforced"], "pattern", "{route}");
        }
        assert_eq!(post(&server, route, json!({"response_format": format(true)})).status, 400);
        assert!(!post(&server, route, json!({})).headers.contains_key("x-ternion-unenforced"));
    }
}

#[test]
fn thinking_can_be_left_out_of_a_response() {
    let server = Server::start();
    for (is_included, expected) in [(true, json!("Hm")), (false, Value::Null)] {
        server.script("<think>Hm</think>Yes");
        let answer = answer(&server, CHAT, json!({"include_reasoning": is_included, "max_tokens": 50}));
        let message = &answer["choices"][0]["message"];
        assert_eq!((&message["reasoning_content"], &message["content"]), (&expected, &json!("Yes")));
    }
}

#[test]
fn routes_work_with_no_version_or_with_two() {
    let server = Server::start();
    for route in [CHAT, COMPLETIONS, MESSAGES] {
        let expected = text(&server, route, json!({}));
        for other in [route.trim_start_matches("/v1"), &format!("/v1{route}")] {
            assert_eq!(text(&server, other, json!({"store": true})), expected);
        }
    }
    assert_eq!(["/models", "/v1/health", "/v1/tokenizer_info"].map(|path| server.get(path).status), [200; 3]);
    assert_eq!(server.post("/messages", &json!({})).json()["type"], "error");
}

#[test]
fn a_text_that_was_cut_inside_an_emoji_is_served() {
    let server = Server::start();
    let tokens = server.send("POST", "/tokenize", &[], br#"{"prompt": "a\ud83d \ud83e\udd8a"}"#).json();
    assert_eq!(server.ask("/detokenize", &tokens)["prompt"], "<|begin_of_text|>a\u{fffd} 🦊");
}

#[test]
fn the_tokenizers_info_is_its_config() {
    let info = Server::start().get("/tokenizer_info").json();
    let config = json(format!("{STORY}/tokenizer_config.json"));
    for key in ["bos_token", "eos_token", "chat_template"] {
        assert!(info[key].is_string() && info[key] == config[key], "{info}");
    }
}

#[test]
fn a_suffix_is_laid_out_for_a_model_that_can_fill_in_the_middle() {
    // The last three words of the vocabulary become the markers.
    let copy = copy_of(STORY);
    let path = copy.path().join("tokenizer.json");
    let mut tokenizer = json(&path);
    let merges = tokenizer["model"]["merges"].as_array_mut().unwrap();
    merges.truncate(merges.len() - 3);
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    vocabulary.retain(|_, id| id.as_u64() < Some(4093));
    vocabulary.extend(
        ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"].into_iter().zip(4093..).map(|(it, id)| (it.into(), id.into())),
    );
    std::fs::write(path, tokenizer.to_string()).unwrap();
    let server = Server::of_model(copy.path(), 4, 16, Access::default(), Defaults::default());

    let ids = |text| server.service.prompter().tokenizer().encode_rendered(text).unwrap();
    let laid_out = [&[0, 4093], &ids("Once")[..], &[4094], &ids(" a time"), &[4095]].concat();
    let middle =
        answer(&server, COMPLETIONS, json!({"prompt": "Once", "suffix": " a time", "logprobs": 0, "ignore_eos": true}));
    assert_eq!(middle["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().len(), 8);
    assert_eq!(
        middle["choices"],
        answer(&server, COMPLETIONS, json!({"prompt": laid_out, "logprobs": 0, "ignore_eos": true}))["choices"]
    );
    assert_eq!(output_tokens(&server, COMPLETIONS, json!({"suffix": "a", "logit_bias": {"4093": 100}})), 0);
}
