//! Grammars take what each form's models write, and whatever they let through is read as what it was meant for.

use serde_json::{Value, json};
use ternion_text::{Binding, CallRules, Constraint, Form, Format, Rules, Sequel, Thinking, Tool};

use super::{Answer, reader, thinking_of, thought, weather_call};
use crate::answer::{Random, tools};
use crate::fixture::{EOT, bytes};
use crate::grammar::{allowed, check, compile, json_format, of_calls, takes};

fn strict(parameters: Value) -> [Tool; 1] {
    let [weather, _] = tools();
    [Tool { parameters, is_strict: true, ..weather }]
}

/// A random answer. It is made of `words` wherever they are allowed, since bytes alone would never spell a marker.
fn wander(constraint: &Constraint, words: &[&str], random: &mut Random) -> String {
    let mut constraint = constraint.clone();
    let mut text = Vec::new();
    loop {
        let word = bytes(words[random.below(words.len())]);
        let mut choices = allowed(&mut constraint);
        let mut count = 0;
        for &token in &word {
            if !choices.contains(&token) {
                break;
            }
            constraint.advance(token).unwrap();
            text.push(token as u8);
            choices = allowed(&mut constraint);
            count += 1;
        }
        if count > 0 {
            continue;
        }
        // DeepSeek's markers leave no choice but bytes beyond ASCII.
        if choices.iter().any(|&token| token < 0x80) {
            choices.retain(|&token| token < 0x80 || token == EOT);
        }
        match choices[random.below(choices.len())] {
            EOT => return String::from_utf8(text).unwrap(),
            token => {
                constraint.advance(token).unwrap();
                text.push(token as u8);
            }
        }
    }
}

#[test]
fn a_call_is_enforced_as_its_model_writes_it() {
    let properties = json!({"city": {"type": "string", "pattern": "^O"}, "days": {"type": "integer"}});
    let tools = strict(json!({"properties": properties, "required": ["city", "days"]}));
    for form in Form::ALL {
        let [good, bad] = ["Oslo <b>", "Lima"].map(|city| weather_call(form, city));
        let [thoughtful, wordy] = [format!("{}{good}", thought(form)), good.replace('3', "x")];
        for is_forced in [true, false] {
            let constraint = of_calls(&tools, form, is_forced, thinking_of(form));
            check(&constraint, &[&good, &thoughtful], &[&bad, &wordy]);
        }
    }
}

#[test]
fn whatever_a_forced_call_lets_through_is_read_as_fitting_arguments() {
    let short = json!({"type": "string", "maxLength": 24});
    let properties = json!({
        "text": short,
        "a key": {"enum": ["1", "true", "x\"\\y"]},
        "mixed": {"anyOf": [short, {"enum": [7, null, [false]]}]},
        "inner": {"type": "object", "properties": {"on": {"type": "boolean"}, "s": {"const": ""}},
                  "required": ["on", "s"]},
        "set": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": true, "minItems": 2},
    });
    let tools = strict(json!({"properties": properties, "required": ["text", "a key", "mixed", "inner", "set"]}));
    let words = [
        "<|\"|>",
        "</arg_value>",
        "\n</parameter>\n",
        "</atem:parameter>",
        "</tool_call>",
        "</function>",
        "</parameter>",
        "</invoke>",
        "<|end_message|>",
        "<|tool_call_end|>",
        "<|end|>",
        "<|eom|>",
        "<channel|>",
        "\"",
        "\\",
        "'",
        "\n",
        " ",
        "12",
        "true",
        "None",
        "[",
        "{",
        ")",
        "}",
    ];
    let mut random = Random(4);
    for form in Form::ALL {
        let constraint = of_calls(&tools, form, true, Thinking::Unexpected);
        for _ in 0..3 {
            let text = wander(&constraint, &words, &mut random);
            let reader = ternion_text::AnswerReader::new(form, Thinking::Unexpected, true, &tools, Binding::Calls);
            let answer = Answer::of(&reader, &random.pieces(&text), Sequel::End).to_json();
            assert!(answer[0] == "" && answer[1] == "" && answer[2][0].is_array(), "{text}: {answer}");
            for call in answer[2].as_array().unwrap() {
                let it = &call[1];
                let is_short = |value: &Value| value.as_str().is_some_and(|text| text.chars().count() <= 24);
                let fits = is_short(&it["text"])
                    && properties["a key"]["enum"].as_array().unwrap().contains(&it["a key"])
                    && (is_short(&it["mixed"]) || [json!(7), json!(null), json!([false])].contains(&it["mixed"]))
                    && (it["inner"]["on"].is_boolean() && it["inner"]["s"] == "")
                    && [json!(["a", "b"]), json!(["b", "a"])].contains(&it["set"]);
                assert!(fits && it.as_object().unwrap().len() == 5, "{text}: {it}");
            }
        }
    }
}

#[test]
fn a_raw_string_is_held_to_all_that_a_quoted_one_is() {
    let tools = strict(json!({"properties": {
        "long": {"type": "string", "minLength": 200, "maxLength": 100_000},
        "time": {"type": "string", "format": "date-time"},
        "link": {"type": ["string", "null"], "format": "uri", "maxLength": 2_000},
        "word": {"type": "string", "pattern": "^[a-z]+$", "not": {"const": "no"}},
    }}));
    for form in [Form::Gemma, Form::Xml] {
        assert!(of_calls(&tools, form, true, Thinking::Unexpected).unenforced().is_empty());
    }
}

/// The lexer would run out of fuel if it tried every length to learn that a string cannot go on past its end.
#[test]
fn a_raw_string_with_a_far_bound_can_end() {
    let city = json!({"type": ["string", "array"], "maxLength": 100_000});
    let tools = strict(json!({"properties": {"city": city, "days": {}}}));
    for form in [Form::Gemma, Form::Xml, Form::Glm, Form::Muse, Form::MiniMax] {
        assert!(takes(&of_calls(&tools, form, true, thinking_of(form)), &weather_call(form, "Oslo")), "{form:?}");
    }
}

#[test]
fn a_tool_that_is_not_strict_stays_free_beside_one_that_is() {
    let [weather, now] = tools();
    let tools = [weather, Tool { is_strict: true, ..now }];
    for form in Form::ALL {
        assert!(takes(&of_calls(&tools, form, false, thinking_of(form)), &weather_call(form, "[{ 1")), "{form:?}");
    }
}

#[test]
fn gemmas_keys_are_sorted_and_pythons_literals_are_its_own() {
    let tools = strict(json!({"properties": {"z": {"type": "boolean"}, "a": {"type": "null"}}}));
    let gemma = |members: &str| format!("<|tool_call>call:weather{{{members}}}<tool_call|>");
    let constraint = of_calls(&tools, Form::Gemma, true, Thinking::Unexpected);
    check(&constraint, &[&gemma("a:null,z:true"), &gemma("")], &[&gemma("z:true,a:null"), &gemma("\"a\":null")]);
    let lfm = |members: &str| format!("<|tool_call_start|>[weather({members})]<|tool_call_end|>");
    let constraint = of_calls(&tools, Form::Lfm, true, Thinking::Unexpected);
    check(&constraint, &[&lfm("z=False, a=None"), &lfm("")], &[&lfm("z=None"), &lfm("z: True")]);
    let xml = "<tool_call>\n<function=weather>\n<parameter=z>\nTrue\n</parameter>\n</function>\n</tool_call>";
    assert!(takes(&of_calls(&tools, Form::Xml, true, Thinking::Unexpected), xml));
}

#[test]
fn prose_cannot_slip_a_call_past_a_strict_tools_schema() {
    let tools = strict(json!({"properties": {"days": {"const": 1}}}));
    const GAP: &str = "<|end|><|start|>assistant";
    let call = |days| format!(r#"<|channel|>commentary to=functions.weather<|message|>{{"days": {days}}}"#);
    let after_preamble = |days| format!("<|channel|>commentary<|message|>So.{GAP}{}", call(days));
    check(
        &of_calls(&tools, Form::Harmony, false, thinking_of(Form::Harmony)),
        &["<|channel|>final<|message|>A <| B", &after_preamble(1)],
        &["A", &after_preamble(2), &format!("<|channel|>final<|message|>{}", call(2)), thought(Form::Harmony)],
    );
    let begun = of_calls(&tools, Form::Harmony, false, Thinking::Unexpected);
    check(&begun, &["So.", &format!("So.{GAP}{}", call(1))], &[&call(2)]);
    let in_prose = weather_call(Form::Muse, "").replace("to=weather", "to=user");
    check(&of_calls(&tools, Form::Muse, false, thinking_of(Form::Muse)), &[" to=user<|message|>A"], &[&in_prose]);
    check(
        &of_calls(&tools, Form::GlmTurns, false, Thinking::Unexpected),
        &["weather\nis fine", "\nSo.<|assistant|>weather\n{\"days\": 1}"],
        &["\nweather {\"days\": 2}", "functions.weather\n{\"days\": 2}", "So.<|assistant|>weather\n{\"days\": 2}"],
    );
}

#[test]
fn a_format_binds_the_last_message() {
    let format = json_format(&json!({"const": [1]}), true);
    for (form, header) in [
        (Form::Harmony, "<|channel|>final<|message|>"),
        (Form::Muse, " to=user<|message|>"),
        (Form::Gemma, ""),
        (Form::Inkling, "<|content_text|>"),
    ] {
        let tools = tools();
        let calls = CallRules { tools: tools.iter().collect(), form, is_forced: false, most: 1 };
        for calls in [None, Some(calls)] {
            let has_tools = calls.is_some();
            let constraint =
                compile(&Rules { thinking: thinking_of(form), thinking_budget: None, format: Some(&format), calls })
                    .unwrap();
            let text = format!("{}{header}[1]", thought(form));
            check(&constraint, &[&text, &format!("{header}[1]")], &[&text.replace("[1]", "[2]"), thought(form)]);
            assert_eq!(takes(&constraint, &weather_call(form, "Oslo")), has_tools);
            let answer = Answer::each_way(&reader(form, &tools, Binding::CallsOrJson), &text);
            assert_eq!(answer.to_json(), json!(["Hm.", "[1]", []]));
        }
    }
}

#[test]
fn several_calls_are_enforced_as_their_models_join_them() {
    let tools = tools();
    for (form, joint, between) in [
        (Form::DeepSeek, "<｜tool▁calls▁end｜><｜tool▁calls▁begin｜>", ""),
        (Form::DeepSeekFenced, "<｜tool▁calls▁end｜><｜tool▁calls▁begin｜>", "\n"),
        (Form::Kimi, "<|tool_calls_section_end|><|tool_calls_section_begin|>", ""),
        (Form::MiniMax, "</minimax:tool_call><minimax:tool_call>\n", ""),
        (Form::Inkling, "|>weather<", "|><|message_model|>weather<"),
    ] {
        let apart = weather_call(form, "Oslo").repeat(2);
        let text = apart.replace(joint, between);
        let calls = Some(CallRules { tools: tools.iter().collect(), form, is_forced: true, most: 2 });
        let rules = Rules { thinking: thinking_of(form), thinking_budget: None, format: None, calls };
        check(&compile(&rules).unwrap(), &[&text], &[&apart]);
        let call = json!(["weather", {"city": "Oslo", "days": 3}]);
        for binding in [Binding::Calls, Binding::CallsOrJson] {
            assert_eq!(
                Answer::each_way(&reader(form, &tools, binding), &text).to_json(),
                json!(["", "", [call, call]])
            );
        }
    }
    let unnumbered = weather_call(Form::Kimi, "Oslo").replace(":12", ":");
    assert!(!takes(&of_calls(&tools, Form::Kimi, true, Thinking::Unexpected), &unnumbered));
}

#[test]
fn inkling_sorts_its_keys_and_closes_its_last_message() {
    let thinking = thinking_of(Form::Inkling);
    let tools = strict(json!({"properties": {"days": {}, "city": {}}, "required": ["days", "city"]}));
    let call = weather_call(Form::Inkling, "Oslo");
    let after_prose = format!("<|content_text|>So.<|end_message|><|message_model|>{call}");
    check(
        &of_calls(&tools, Form::Inkling, false, thinking),
        &[&call, &after_prose, "<|content_text|>So.<|end_message|>"],
        &[&after_prose.replace("days", "hours"), "<|content_text|>So.<|end_message|>More"],
    );
    let json = r#"["<|end_message|>"]"#;
    let format = json_format(&json!({"items": {"type": "string"}}), true);
    let constraint = compile(&Rules { thinking, thinking_budget: None, format: Some(&format), calls: None }).unwrap();
    let text = format!("<|content_text|>{json}<|end_message|>");
    check(&constraint, &[&text], &[&format!("{text}<|message_model|>")]);
    assert_eq!(Answer::each_way(&reader(Form::Inkling, &[], Binding::CallsOrJson), &text).reading.text, json);
}

#[test]
fn a_custom_tools_input_is_held_to_its_grammar_as_raw_text() {
    let custom = |grammar: &str| [Tool::custom("patch".into(), String::new(), Some(Format::Lark(grammar.into())))];
    let tools = custom("start: \"Begin\\n\" line+ \"End\"\nline: \"+\" /.*/ \"\\n\"");
    for (form, before, after) in [
        (Form::Gemma, "<|tool_call>call:patch{input:<|\"|>", "<|\"|>}<tool_call|>"),
        (Form::Glm, "<tool_call>patch<arg_key>input</arg_key><arg_value>", "</arg_value></tool_call>"),
        (Form::Xml, "<tool_call>\n<function=patch>\n<parameter=input>\n", "\n</parameter>\n</function>\n</tool_call>"),
    ] {
        let input = "Begin\n+</a> \"\\\nEnd";
        let ended_early = format!("Begin\n+{}\nEnd", after.replace('\n', ""));
        let [good, bad, ended_early] = [input, "Begin\nEnd", &ended_early].map(|it| format!("{before}{it}{after}"));
        check(&of_calls(&tools, form, true, Thinking::Unexpected), &[&good], &[&bad, &ended_early]);
        assert_eq!(
            Answer::each_way(&reader(form, &tools, Binding::Calls), &good).to_json()[2],
            json!([["patch", input]])
        );
        let recursive = of_calls(&custom("start: \"(\" start? \")\""), form, true, Thinking::Unexpected);
        assert_eq!(recursive.unenforced(), ["grammar"]);
    }
}

#[test]
fn spent_thinking_is_closed_and_cannot_be_chosen_again() {
    for (form, answer) in [
        (Form::Harmony, "<|channel|>final<|message|>"),
        (Form::Muse, " to=user<|message|>"),
        (Form::Gemma, ""),
        (Form::Inkling, "<|content_text|>"),
    ] {
        let budget = |tokens| {
            compile(&Rules { thinking: thinking_of(form), thinking_budget: Some(tokens), format: None, calls: None })
                .unwrap()
        };
        let thought = thought(form).replace("\nHm.\n", "Hm.");
        let text = format!("{thought}{answer}A long answer");
        check(&budget(3), &[&text], &[&text.replace("Hm.", "Hmmm.")]);
        if form != Form::Gemma {
            check(&budget(3), &[], &[&format!("{thought}{}", text.replace("Hm.", ""))]);
            check(&budget(0), &[&format!("{answer}A")], &[&text.replace("Hm.", "")]);
        }
    }
}
