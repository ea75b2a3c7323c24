//! Another chat template than the checkpoint's, and the prompt's one BOS.

use std::fs;
use std::io::{BufRead, BufReader};

use serde_json::{Value, json};
use tempfile::TempDir;
use ternion::{ErrorKind, Request};

use crate::commands::{command, ternion};
use crate::support::{STORY, builder, copy_of, ids, json};

/// As Windows saves it.
const TEMPLATE: &str = "\u{feff}{% for m in messages %}\r\nThe {{ m.content }}\r\n{% endfor %}\r\nran\r\n";
const RENDERED: &str = "The fox\nran";

/// The model, with a template of its own that cannot be read, and the path of a file that holds `template`.
fn broken_model_and(template: &str) -> (TempDir, String) {
    let model = copy_of(STORY);
    fs::write(model.path().join("chat_template.jinja"), b"\xff\xfe").unwrap();
    let file = model.path().join("mine.jinja");
    fs::write(&file, template).unwrap();
    (model, file.to_str().unwrap().into())
}

fn generate(model: &str, args: &[&str]) -> Value {
    let ran = ternion(&[&["generate", "-m", model, "-n", "4", "--json"], args].concat(), b"");
    serde_json::from_str(&ran.stdout).expect(&ran.stderr)
}

#[test]
fn generate_chat_and_batch_take_the_template_in_place_of_a_broken_one() {
    let (folder, file) = broken_model_and(TEMPLATE);
    let model = folder.path().to_str().unwrap();
    let without = ternion(&["generate", "-m", model, "-p", "fox"], b"");
    assert!(without.status == 1 && without.stderr.contains("chat_template.jinja: this is not UTF-8"));

    let expected = generate(model, &["--raw", "-p", RENDERED]);
    assert_eq!(generate(model, &["--chat-template", &file, "-p", "fox"]), expected);

    let options = ["-m", model, "-n", "4", "--chat-template", &file];
    let chat = ternion(&[&["chat"], &options[..]].concat(), b"fox\n");
    assert_eq!(chat.stdout.trim(), expected["text"].as_str().unwrap().trim(), "{}", chat.stderr);

    let [input, output] = ["in", "out"].map(|name| format!("{model}/{name}.jsonl"));
    fs::write(&input, json!({"id": 1, "messages": [{"role": "user", "content": "fox"}]}).to_string()).unwrap();
    ternion(&[&["batch", &input, "-o", &output], &options[..]].concat(), b"");
    assert_eq!(json(&output)["response"]["body"]["choices"][0]["message"]["content"], expected["text"]);
}

#[test]
fn serve_takes_the_template_even_with_random_weights() {
    let (_folder, file) = broken_model_and(TEMPLATE);
    let shape = format!("{STORY}/config.json");
    let story = generate(STORY, &["--raw", "-p", RENDERED]);
    for (weights, expected) in [
        (["-m", STORY], ids(&story["prompt_tokens"])),
        (["--random", &shape], RENDERED.bytes().map(u32::from).collect()),
    ] {
        let options = ["serve", "--port", "0", "--ctx-size", "64", "--chat-template", &file];
        let mut server = command(&[&options[..], &weights].concat()).spawn().unwrap();
        let mut notes = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
        let address = notes.find_map(|line| Some(line.strip_prefix("listening on ")?.to_owned()));
        let body = json!({"messages": [{"role": "user", "content": "fox"}]}).to_string();
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let request = |address| agent.post(format!("{address}/tokenize")).content_type("application/json").send(body);
        let answer = address.map(|address| request(address)?.body_mut().read_to_string());
        server.kill().and_then(|()| server.wait()).unwrap();
        assert_eq!(ids(&answer.unwrap().unwrap().parse::<Value>().unwrap()["tokens"]), expected);
    }
}

#[test]
fn a_bad_template_file_is_named_before_the_model_is_looked_for() {
    for (template, cause) in [
        ("a\n{% if %}", "line 2"),
        ("\r\n", "empty"),
        ("{% include 'a' %}", "other files"),
        ("Hello", "never reads"),
        (r#"{"chat_template": "{{ messages }}"}"#, "this is JSON"),
    ] {
        let (_folder, file) = broken_model_and(template);
        let ran = ternion(&["generate", "-m", "absent", "-p", "a", "--chat-template", &file], b"");
        assert!(ran.status == 1 && ran.stderr.contains(&file) && ran.stderr.contains(cause), "{}", ran.stderr);
    }
    assert_eq!(ternion(&["generate", "-m", STORY, "-p", "a", "--raw", "--chat-template", "a"], b"").status, 2);
}

#[test]
fn the_builder_gives_a_base_model_a_template_and_refuses_a_malformed_one() {
    let base = copy_of(STORY);
    fs::remove_file(base.path().join("tokenizer_config.json")).unwrap();
    let mut model = builder(&base).chat_template(TEMPLATE).load().unwrap();
    let mut prompt = |request| model.generate(&request).unwrap().prompt_tokens().to_vec();
    let expected = prompt(Request::raw(RENDERED));
    assert_eq!(prompt(Request::chat("fox")), expected);
    assert_eq!(prompt(Request::raw(format!("<|begin_of_text|>{RENDERED}"))), expected);
    assert_eq!(builder(&base).chat_template("{{").load().err().unwrap().kind(), ErrorKind::InvalidInput);
}
