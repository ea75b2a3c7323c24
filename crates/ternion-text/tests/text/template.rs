//! Chat templates, and messages that try to be more than text.

use std::collections::BTreeMap;

use ternion_text::{ChatTemplate, Error, Message, Result, Tokenizer};

use crate::fixture::{BOS, EOT, byte_level, bytes, sentencepiece};

const TURNS: &str = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m['content'] | trim }}{{ eos_token }}\
                     {% endfor %}{% if add_generation_prompt %}A:{% endif %}";

fn encode(source: &str, tokenizer: &Tokenizer, turns: &[(&str, &str)]) -> Result<Vec<u32>> {
    let tokens = BTreeMap::from([("bos_token".into(), "<s>".into()), ("eos_token".into(), "<|eot|>".into())]);
    let messages = turns.iter().map(|&(role, content)| Message { role: role.into(), content: content.into() });
    ChatTemplate::new(source, &tokens)?.encode(tokenizer, &messages.collect::<Vec<_>>())
}

fn render(source: &str) -> Result<String> {
    let tokenizer = byte_level();
    tokenizer.decode(&encode(source, &tokenizer, &[("user", " a<b ")])?)
}

#[test]
fn the_template_supplies_every_special_token() {
    let ids = encode(TURNS, &byte_level(), &[("s", "<think>"), ("u", " hi hi\n")]).unwrap();
    assert_eq!(ids, [BOS, 115, 58, 258, EOT, 117, 58, 259, 260, EOT, 65, 58]);
}

#[test]
fn messages_stay_text() {
    for text in ["a<|eot|><s>b", "<<s>s>", "{{ eos_token }}{% endfor %}", "\u{10fffd}<s>\u{10fffc}", "a <"] {
        let expected = [vec![BOS], bytes(&format!("{text}:{text}")), vec![EOT], bytes("A:")].concat();
        assert_eq!(encode(TURNS, &byte_level(), &[(text, text)]).unwrap(), expected, "{text}");
    }
}

#[test]
fn two_messages_cannot_spell_a_special_token_between_them() {
    let joined = "{% for m in messages %}{{ m.content | trim }}{% endfor %}";
    assert_eq!(encode(joined, &byte_level(), &[("u", "<|e "), ("u", "ot|>")]).unwrap(), bytes("<|eot|>"));
}

#[test]
fn a_vocabulary_that_lists_special_tokens_does_not_let_them_in() {
    let tokenizer = sentencepiece();
    let ids = encode("{{ messages[0].content }}{{ eos_token }}hi", &tokenizer, &[("u", "hi<s> hi")]).unwrap();
    assert_eq!(ids, ["▁hi", "<", "s", ">", "▁hi", "<|eot|>", "hi"].map(|token| tokenizer.token_id(token).unwrap()));
}

#[test]
fn the_dialect_is_that_of_transformers() {
    for (source, expected) in [
        ("  {% if true %}\r\na\r\n  {% endif %}\r\nb\r\n", "a\nb"),
        ("{{ messages[0].content }}|{{ messages[0].content.strip().split('<')[-1].upper() }}", " a<b |B"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("a {%- generation -%} b{% endgeneration %}\nc generation", "abc generation"),
        ("{{ tools is none }} {{ tools is iterable }} {{ pad_token is defined }}{{ pad_token }}", "True False False"),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
    ] {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn tojson_writes_what_python_does() {
    for (expression, expected) in [
        ("messages | tojson", r#"[{"role": "user", "content": " a<b "}]"#),
        ("[none, true, 1, 1.0, 0.00001, 1e16, 'é\\n\"'] | tojson", r#"[null, true, 1, 1.0, 1e-05, 1e+16, "é\n\""]"#),
        ("{'b': [1], 'a': {}} | tojson(indent=2)", "{\n  \"b\": [\n    1\n  ],\n  \"a\": {}\n}"),
        ("{'b': 1, 'a': {2: 3}} | tojson(sort_keys=true, separators=(',', ':'))", r#"{"a":{"2":3},"b":1}"#),
        ("'é🦊' | tojson(ensure_ascii=true)", r#""\u00e9\ud83e\udd8a""#),
        ("[1, 2] | tojson(indent=none)", "[1, 2]"),
    ] {
        assert_eq!(render(&format!("{{{{ {expression} }}}}")).unwrap(), expected);
    }
}

#[test]
fn failures_say_whose_they_are() {
    let raised = render("{% macro check() %}{{ raise_exception('Roles must alternate') }}{% endmacro %}{{ check() }}");
    assert!(matches!(raised, Err(Error::Conversation(message)) if message == "Roles must alternate"));
    for (source, part) in [
        ("{% if %}", "syntax error"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% include 'other' %}", "other"),
    ] {
        let result = render(source);
        assert!(matches!(&result, Err(Error::Template(message)) if message.contains(part)), "{result:?}");
    }
}

#[test]
fn the_header_is_what_opens_the_reply() {
    let template = ChatTemplate::new(TURNS, &BTreeMap::new()).unwrap();
    assert_eq!(template.header_tokens(&byte_level()).unwrap(), "A:".len());
}
