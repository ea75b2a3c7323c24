//! Templates render as in transformers. `tools/render_templates.py` writes what is expected.

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;
use ternion_text::{ChatTemplate, Error, Message};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data");

/// transformers' sandbox refuses these, so what is expected is plain Jinja's.
#[test]
fn a_namespaces_list_can_be_appended_to_and_popped() {
    let render = |body: &str| {
        let source = format!("{{% set ns = namespace(ids=['a']) %}}{body}");
        ChatTemplate::new(&source, &BTreeMap::new())?.render(&vec![Message::new("user", "b")].into(), true)
    };
    let queue = "{% for m in messages %} {%- set _ = ns.ids.append((m.content ~ ')') * 2) -%} {{ _ }}{% endfor %}\n\
                 {% set _ = ns.ids.append('c') %}\n{% set first = ns.ids.pop(0) %}{% set last = ns.ids.pop() %}\
                 {{ first }} {{ last }} {{ ns.ids | join }} set _ = ns.ids.pop()";
    assert_eq!(render(queue).unwrap(), "Nonea c b)b) set _ = ns.ids.pop()");
    for other in ["{% set _ = ns.ids.append(1) or (2) %}", "{% set _ = ns.ids.pop(1) %}", "{{ messages.pop() }}"] {
        assert!(matches!(render(other), Err(Error::Template(_))), "{other}");
    }
}

#[test]
fn templates_render_as_in_transformers_however_they_were_saved() {
    let tokens = BTreeMap::from([("bos_token".into(), "<s>".into()), ("eos_token".into(), "</s>".into())]);
    for line in include_str!("../data/rendered.jsonl").lines() {
        let case: Value = line.parse().unwrap();
        let source = match case["file"].as_str() {
            Some(name) => fs::read_to_string(format!("{DATA}/templates/{name}")).unwrap().replace("\r\n", "\n"),
            None => case["source"].as_str().unwrap().into(),
        };
        let turns: Vec<(String, String)> = serde_json::from_value(case["turns"].clone()).unwrap();
        let messages: Vec<_> = turns.into_iter().map(|(role, content)| Message::new(&role, content)).collect();
        let conversation = messages.into();
        for source in [format!("\u{feff}{}", source.replace('\n', "\r\n")), source.replace('\n', "\r"), source] {
            match ChatTemplate::new(&source, &tokens).and_then(|template| template.render(&conversation, true)) {
                Ok(text) => assert_eq!(text, case["text"], "{source}"),
                Err(Error::Conversation(refusal)) => assert_eq!(refusal, case["refusal"], "{source}"),
                Err(error) => panic!("{source}: {error}"),
            }
        }
    }
}
