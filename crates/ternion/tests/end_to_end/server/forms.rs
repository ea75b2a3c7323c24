//! Models whose thinking and calls are marked with special tokens, in each protocol.

use std::fs;

use serde_json::{Value, json};
use ternion_server::{Access, Defaults};

use super::agents::{each, joined};
use super::rig::{CHAT, MESSAGES, RESPONSES, Server, fox, with};
use crate::support::{STORY, copy_of};

const THOUGHT: &str = "It rains.";
const PROSE: &str = "I'll look.";
const ARGUMENTS: &str = r#"{"city":"Oslo"}"#;

struct Family {
    tokens: &'static [&'static str],
    /// It spells the tokens that give its form away.
    template: &'static str,
    /// The thought, the prose and the call, and then a stop token that the checkpoint does not list.
    answer: &'static str,
    /// The answer up to the end of its thought.
    thinking: &'static str,
}

const GEMMA: Family = Family {
    tokens: &["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|tool_response>"],
    template: "{# <|channel> <channel|> #}{{ messages[-1].content }}",
    answer: "<|channel>thought\nIt rains.\n<channel|>I'll look.\
             <|tool_call>call:weather{city:<|\"|>Oslo<|\"|>}<tool_call|><|tool_response>",
    thinking: "<|channel>thought\nIt rains.\n<channel|>",
};

const HARMONY: Family = Family {
    tokens: &["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>"],
    template: "{# <|channel|> #}<|start|>user<|message|>{{ messages[-1].content }}<|end|><|start|>assistant",
    answer: "<|channel|>analysis<|message|>It rains.<|end|><|start|>assistant\
             <|channel|>commentary<|message|>I'll look.<|end|><|start|>assistant\
             <|channel|>commentary to=functions.weather <|constrain|>json<|message|>{\"city\":\"Oslo\"}<|call|>",
    thinking: "<|channel|>analysis<|message|>It rains.<|end|><|start|>assistant",
};

const MINISTRAL: Family = Family {
    tokens: &["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"],
    template: "{# [THINK] [TOOL_CALLS] [ARGS] #}{{ messages[-1].content }}",
    answer: "[THINK]It rains.[/THINK]I'll look.[TOOL_CALLS]weather[ARGS]{\"city\": \"Oslo\"}<|eot_id|>",
    thinking: "[THINK]It rains.[/THINK]",
};

/// The story model, with the family's tokens in place of its rarest.
fn serve(family: &Family) -> Server {
    let copy = copy_of(STORY);
    let edit = |name: &str, change: &dyn Fn(&mut Value)| {
        let mut json: Value = fs::read_to_string(copy.path().join(name)).unwrap().parse().unwrap();
        change(&mut json);
        fs::write(copy.path().join(name), json.to_string()).unwrap();
    };
    let first_id = 4096 - family.tokens.len();
    edit("tokenizer.json", &|tokenizer| {
        tokenizer["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64() < Some(first_id as u64));
        for (&token, id) in family.tokens.iter().zip(first_id..) {
            tokenizer["model"]["merges"].as_array_mut().unwrap().pop();
            tokenizer["model"]["vocab"][token] = id.into();
            let added = with(tokenizer["added_tokens"][0].clone(), json!({"id": id, "content": token}));
            tokenizer["added_tokens"].as_array_mut().unwrap().push(added);
        }
    });
    // Converted files list this token, although it ends only a message.
    if let Some(place) = family.tokens.iter().position(|&token| token == "<|end|>") {
        edit("generation_config.json", &|config| config["eos_token_id"] = json!([1, 2, first_id + place]));
    }
    fs::write(copy.path().join("chat_template.jinja"), family.template).unwrap();
    Server::of_model(copy.path(), 4, 16, Access::default(), Defaults::default())
}

fn parameters() -> Value {
    json!({"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]})
}

fn chat(more: Value) -> Value {
    let tools = json!([{"type": "function", "function": {"name": "weather", "parameters": parameters()}}]);
    fox(with(json!({"max_tokens": 300, "tools": tools}), more))
}

#[test]
fn each_protocol_has_the_thinking_the_prose_and_the_call_whole_and_streamed() {
    let expected = [THOUGHT, PROSE, ARGUMENTS];
    for family in [GEMMA, HARMONY, MINISTRAL] {
        let server = serve(&family);
        let says = |path, body: &Value, is_streamed: bool| {
            server.says(&format!("{} and on", family.answer), path, with(body.clone(), json!({"stream": is_streamed})))
        };

        let body = chat(json!({}));
        let choice = says(CHAT, &body, false).json()["choices"][0].take();
        let deltas = each(&says(CHAT, &body, true).chunks(), "/choices/0/delta");
        for messages in [vec![choice["message"].clone()], deltas] {
            let fields = ["/reasoning_content", "/content", "/tool_calls/0/function/arguments"];
            assert_eq!(fields.map(|field| joined(&messages, field)), expected);
        }
        assert_eq!(choice["finish_reason"], "tool_calls");

        let body = fox(json!({"max_tokens": 300, "tools": [{"name": "weather", "input_schema": parameters()}]}));
        let blocks = says(MESSAGES, &body, false).json()["content"].take();
        assert_eq!([&blocks[0]["thinking"], &blocks[1]["text"], &blocks[2]["input"]["city"]], [THOUGHT, PROSE, "Oslo"]);
        let events = says(MESSAGES, &body, true).events();
        assert_eq!(["/delta/thinking", "/delta/text", "/delta/partial_json"].map(|it| joined(&events, it)), expected);

        let body = json!({"input": "Rain?", "tools": [{"type": "function", "name": "weather"}]});
        let items = says(RESPONSES, &body, false).json()["output"].take();
        assert_eq!(
            [&items[0]["content"][0]["text"], &items[1]["content"][0]["text"], &items[2]["arguments"]],
            expected
        );
        assert_eq!(joined(&says(RESPONSES, &body, true).events(), "/delta"), expected.concat());
    }
}

#[test]
fn a_forced_call_and_a_schema_follow_the_thinking() {
    for family in [GEMMA, HARMONY, MINISTRAL] {
        let server = serve(&family);
        let after_thinking = |body: Value| {
            // The script is taken away before its stop token, and the model has to go on by itself.
            server.script(family.thinking);
            server.control(|steps| steps.script.pop_back());
            let message = server.ask(CHAT, &body)["choices"][0]["message"].take();
            assert_eq!(message["reasoning_content"], THOUGHT);
            message
        };
        let message = after_thinking(chat(json!({"tool_choice": "required"})));
        assert!(
            message["content"].is_null() && message["tool_calls"][0]["function"]["arguments"] == ARGUMENTS,
            "{message}"
        );
        let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": [1]}}});
        let message = after_thinking(fox(json!({"response_format": format, "max_tokens": 300})));
        assert_eq!(message["content"].as_str().unwrap().parse::<Value>().unwrap(), json!([1]));
    }
}

#[test]
fn a_budget_ends_the_analysis() {
    let server = serve(&HARMONY);
    server.script("<|channel|>analysis<|message|>");
    server.control(|steps| steps.script.pop_back());
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": 1}}});
    let body = fox(json!({"response_format": format, "max_tokens": 300, "thinking_token_budget": 4, "temperature": 0}));
    let message = server.ask(CHAT, &body)["choices"][0]["message"].take();
    let words = message["reasoning_content"].as_str().unwrap().split_whitespace().count();
    assert!((1..=4).contains(&words) && message["content"] == "1", "{message}");
}
