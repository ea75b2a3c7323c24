//! Thinking that is closed when its tokens are spent.

use serde_json::json;
use ternion_text::{Constraint, Form, Format, Grammars, Rules, Thinking};

use super::{TAGS, VOCABULARY, allowed, check, compile, json_format, wander};
use crate::fixture::{EOT, byte_level, byte_level_description, bytes, open};

/// The token `<think>`.
const OPENER: u32 = 258;

fn rules(thinking: Thinking, tokens: usize, format: Option<&Format>) -> Rules<'_> {
    Rules { thinking, thinking_budget: Some(tokens), format, calls: None }
}

/// Takes `tokens` with no mask, and gives those that are then forced, until there is none again.
fn forced_after(mut constraint: Constraint, tokens: &[u32]) -> Vec<u32> {
    let mut mask = [0; VOCABULARY.div_ceil(32)];
    for &token in tokens {
        assert!(!constraint.allow(&mut mask).unwrap());
        constraint.advance(token).unwrap();
    }
    let mut forced = Vec::new();
    while constraint.allow(&mut mask).unwrap() {
        let [token] = allowed(&mut constraint)[..] else { panic!("there is a choice") };
        constraint.advance(token).unwrap();
        forced.push(token);
    }
    forced
}

#[test]
fn only_spent_thinking_is_masked() {
    for (thinking, budget, tokens, expected) in [
        (Thinking::Open(TAGS), 3, bytes("abc"), "</think>"),
        (Thinking::Open(TAGS), 0, bytes(""), "</think>"),
        (Thinking::Open(TAGS), 3, bytes("a</"), "think>"),
        (Thinking::Open(TAGS), 9, bytes("</think>and a long answer"), ""),
        (Thinking::Possible(TAGS), 2, [bytes("\n"), vec![OPENER], bytes("ab")].concat(), "</think>"),
        (Thinking::Possible(TAGS), 2, bytes("No <think> here"), ""),
        (Thinking::Unexpected, 1, bytes("[THINK]a"), "[/THINK]"),
    ] {
        let forced = forced_after(compile(&rules(thinking, budget, None)).unwrap(), &tokens);
        assert_eq!(byte_level().decode(&forced).unwrap(), expected);
    }
}

#[test]
fn a_tag_that_is_one_token_is_written_as_that() {
    let mut description = byte_level_description();
    let mut closer = description["added_tokens"][0].clone();
    closer["id"] = 262.into();
    closer["content"] = "</think>".into();
    description["added_tokens"].as_array_mut().unwrap().push(closer);
    let grammars = Grammars::new(&open(description.to_string()).unwrap(), Form::Hermes, VOCABULARY, &[EOT]).unwrap();
    assert_eq!(forced_after(grammars.compile(&rules(Thinking::Open(TAGS), 1, None)).unwrap(), &bytes("a")), [262]);
}

#[test]
fn a_format_follows_thinking_that_was_closed_after_a_whole_character() {
    let format = json_format(&json!({"const": 1}), true);
    let fresh = compile(&rules(Thinking::Possible(TAGS), 2, Some(&format))).unwrap();
    check(&fresh, &["1"], &["<think>abc</think>1"]);
    let mut constraint = fresh;
    let mut seed = 1;
    [bytes("<think>a"), vec![0xe2]].concat().into_iter().for_each(|token| constraint.advance(token).unwrap());
    // The two bytes that the character lacks come first.
    let rest = wander(&constraint, &mut seed);
    let (character, answer) = rest.split_once("</think>").unwrap();
    assert_eq!((character, answer.trim()), ("\u{fffd}\u{fffd}", "1"));
}
