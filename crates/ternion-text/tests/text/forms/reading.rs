//! Answers in each form are read the same wherever the pieces are cut, and show none of its markers.

use serde_json::{Value, json};
use ternion_text::{AnswerReader, Binding, Form, Sequel, Thinking, Tool};

use super::{Answer, reader, thought, weather_call};
use crate::answer::{AWKWARD, Random, Reading, tools};

fn read(form: Form, text: &str) -> Value {
    Answer::each_way(&reader(form, &tools(), Binding::Free), text).to_json()
}

/// The arguments of the one call that `text` is.
fn arguments(form: Form, text: &str) -> Value {
    let answer = read(form, text);
    assert!(answer[1] == "" && answer[2].as_array().unwrap().len() == 1, "{text}: {answer}");
    answer[2][0][1].clone()
}

#[test]
fn a_thought_and_a_call_are_read_in_every_form() {
    for form in Form::ALL {
        let text = format!("{}{}", thought(form), weather_call(form, "Tromsø"));
        assert_eq!(read(form, &text), json!(["Hm.", "", [["weather", {"city": "Tromsø", "days": 3}]]]), "{form:?}");
    }
}

#[test]
fn arguments_stream_in_every_form() {
    let city = "word ".repeat(20) + "HERE";
    for form in Form::ALL {
        let text = weather_call(form, &format!("{city} and more"));
        let (_, parts) =
            reader(form, &tools(), Binding::Free).push(text.split(" and more").next().unwrap(), Sequel::More);
        assert_eq!(Reading::of_parts(parts).calls[0].arguments, format!(r#"{{"city":"{city}"#), "{form:?}");
    }
}

#[test]
fn a_call_that_is_cut_off_anywhere_is_never_prose() {
    for form in Form::ALL {
        let text = weather_call(form, "Oslo");
        // With no marker, the first few characters may be the answer itself.
        let shortest = if [Form::Llama, Form::GlmTurns].contains(&form) { "weather\n{".len() } else { 0 };
        for end in (shortest..text.len()).filter(|&end| text.is_char_boundary(end)) {
            let Reading { text: prose, calls } =
                Answer::of(&reader(form, &tools(), Binding::Free), &[&text[..end]], Sequel::Cut).reading;
            let is_beginning = calls.iter().all(|call| r#"{"city":"Oslo","days":3}"#.starts_with(&call.arguments));
            assert!(prose.is_empty() && is_beginning, "{}: {prose}", &text[..end]);
        }
    }
}

#[test]
fn gemmas_strings_are_raw_and_its_keys_are_bare() {
    let call = |members: &str| {
        arguments(Form::Gemma, &format!("<|tool_call>call:weather{{{members}}}<tool_call|>").replace('§', "<|\"|>"))
    };
    let city = "a \"b\", \\n}\n<tool_call|> <|channel>thought <|\"";
    assert_eq!(call(&format!("city:§{city}§")), json!({"city": city}));
    assert_eq!(
        call("@x/y z:{a:[§§,-1.5e3,true,None],§b:c§:{}}, city: \"O'\\n\""),
        json!({"@x/y z": {"a": ["", -1.5e3, true, null], "b:c": {}}, "city": "O'\n"})
    );
    assert_eq!(call("city:42,days:§3§"), json!({"city": "42", "days": 3}));
    assert_eq!(arguments(Form::Gemma, "<|tool_call>call:weather{days:3<tool_call|>"), json!({"days": 3}));
    let two = "Looking.<|tool_call>call:weather_now{}<tool_call|><|tool_call>call:weather<tool_call|>";
    assert_eq!(read(Form::Gemma, two), json!(["", "Looking.", [["weather_now", {}], ["weather", {}]]]));
}

#[test]
fn gemmas_channel_may_open_and_close_anywhere() {
    for (text, expected) in [
        ("<|channel>thought\n<channel|>Yes.", json!(["", "Yes.", []])),
        ("<|channel>thought\nA\n<channel|>B<|channel>thought\nC<channel|>\nD ", json!(["A\n\nC", "B\n\nD ", []])),
        ("Yes.<channel|>", json!(["", "Yes.", []])),
        ("<|channel>thought\nSo <|tool_call>call:weather{}<tool_call|>", json!(["So", "", [["weather", {}]]])),
        (
            "<|channel>thought\n<|tool_call>call:weather{}<tool_call|>?<channel|>No",
            json!(["call:weather{}?", "No", []]),
        ),
        ("<|tool_call>call:other{a:<|\"|>b<|\"|>}<tool_call|>", json!(["", "call:other{a:b}", []])),
        ("Write `<|tool_call>`. 1 <| 2 <", json!(["", "Write `<|tool_call>`. 1 <| 2 <", []])),
    ] {
        assert_eq!(read(Form::Gemma, text), expected, "{text}");
    }
    let open =
        AnswerReader::new(Form::Gemma, Thinking::Open(["<|channel>thought", "<channel|>"]), false, &[], Binding::Free);
    assert_eq!(Answer::each_way(&open, "A\n<channel|>B").to_json(), json!(["A", "B", []]));
}

#[test]
fn harmonys_recipient_may_be_on_either_side_of_the_channel() {
    for header in [
        " to=functions.weather<|channel|>commentary json<|message|>",
        " to=functions.weather<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.weather<|message|>",
        "<|channel|>commentary to=weather<|constrain|>application/json<|message|>",
        "<|channel|>analysis to=functions.weather code<|message|>\n",
        "<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>",
        "<|channel|>commentary to=functions.weather ",
    ] {
        let text = format!(r#"{header}{{"city": "<|end|><|start|>"}}"#);
        assert_eq!(arguments(Form::Harmony, &text), json!({"city": "<|end|><|start|>"}));
    }
}

#[test]
fn harmonys_channels_are_thinking_prose_and_calls() {
    let call = json!([["weather_now", {}]]);
    for (text, expected) in [
        ("§analysis:A\n¶§analysis: B¶§final:C<|return|>", json!(["A\n\nB", "C", []])),
        ("§final <|constrain|>json:{}", json!(["", "{}", []])),
        ("§commentary:A¶§commentary to=functions.weather_now:{}<|call|>", json!(["", "A", call])),
        ("§commentary to=functions.weather_now:", json!(["", "", call])),
        ("§commentary to=functions.weather_now:{}¶§final:A", json!(["", "A", call])),
        ("§commentary to=functions.weather:{\"days\"=", json!(["", "{\"days\"=", []])),
        ("§commentary:A¶§final:B<|end|>", json!(["", "A\n\nB", []])),
        ("§analysis to=python code:1 + 1", json!(["1 + 1", "", []])),
        ("§commentary to=functions.other:{}", json!(["", "{}", []])),
        ("§analysis:A§final:B", json!(["A", "B", []])),
        ("§analysis:A <|end|>B¶", json!(["A B", "", []])),
        ("§final Yes it is.", json!(["", " Yes it is.", []])),
        ("to be sure", json!(["", "to be sure", []])),
    ] {
        let text =
            text.replace('§', "<|channel|>").replace(':', "<|message|>").replace('¶', "<|end|><|start|>assistant");
        assert_eq!(read(Form::Harmony, &text), expected, "{text}");
    }
}

#[test]
fn a_begun_answer_goes_on_in_its_message_and_a_formatted_one_may_spell_markers() {
    let begun = AnswerReader::new(Form::Harmony, Thinking::Unexpected, false, &tools(), Binding::Free);
    let text = " to=x.<|end|><|start|>assistant to=functions.weather<|channel|>commentary<|message|>{}";
    assert_eq!(Answer::each_way(&begun, text).to_json(), json!(["", " to=x.", [["weather", {}]]]));
    let text = r#"<|channel|>final<|message|>["<|end|>"]"#;
    let formatted = Answer::each_way(&reader(Form::Harmony, &[], Binding::CallsOrJson), text);
    assert_eq!(formatted.reading.text, r#"["<|end|>"]"#);
}

#[test]
fn muses_recipients_are_itself_the_user_and_tools() {
    const GAP: &str = "<|eom|><|start|>assistant";
    let call = weather_call(Form::Muse, " a\n<|eom|></b> ");
    let doubled = call.replace("weather", "weather.weather");
    let expected = json!(["weather", {"city": " a\n<|eom|></b> ", "days": 3}]);
    let text = format!(" to=self<|message|>A{GAP} to=commentary<|message|>B{GAP}{call}{GAP}{doubled}");
    assert_eq!(read(Form::Muse, &text), json!(["A", "B", [expected, expected]]));
    for text in [" to=user<|message|>Yes.", "<|message|>Yes.<|eot|>"] {
        assert_eq!(read(Form::Muse, text), json!(["", "Yes.", []]));
    }
    let invoke = "<atem:invoke name=\"weather\">\n</atem:invoke>\n";
    let text = format!(" to=weather<|message|><atem:function_calls>\n{invoke}{invoke}</atem:function_calls>");
    assert_eq!(read(Form::Muse, &text), json!(["", "", [["weather", {}], ["weather", {}]]]));
}

#[test]
fn glms_values_get_the_types_of_their_schemas() {
    let values =
        [("city", "\n42\n"), ("zip", "0150"), ("hourly", "true"), ("units", r#"["a"]"#), ("x", "a</arg_value>b")];
    let values: String =
        values.map(|(key, it)| format!("<arg_key>{key}</arg_key> <arg_value>{it}</arg_value>")).concat();
    assert_eq!(
        arguments(Form::Glm, &format!("<tool_call>weather{values}</tool_call>")),
        json!({"city": "\n42\n", "zip": "0150", "hourly": true, "units": ["a"], "x": "a</arg_value>b"})
    );
    let text = "So:\n<tool_call>weather_now</tool_call>\n<tool_call>weather\n</tool_call>";
    assert_eq!(read(Form::GlmLines, text), json!(["", "So:", [["weather_now", {}], ["weather", {}]]]));
}

#[test]
fn glms_turns_are_calls_only_if_they_begin_with_a_name_and_json() {
    let text = "\nLooking.<|assistant|>weather_now\n{}<|assistant|>weather \n{\"days\": 1}";
    assert_eq!(read(Form::GlmTurns, text), json!(["", "\nLooking.", [["weather_now", {}], ["weather", {"days": 1}]]]));
    for prose in ["weather", "weather\nis fine", "The weather\n{}", "weather\n{} is how"] {
        assert_eq!(read(Form::GlmTurns, prose), json!(["", prose, []]));
    }
}

#[test]
fn deepseeks_calls_are_read_with_and_without_a_fence() {
    let two = json!([["weather", {"city": "```<｜tool▁call▁end｜>"}], ["weather_now", {}]]);
    for (text, expected) in [
        ("So.«(weather§{\"city\": \"```)\"})(weather_now§{})»", json!(["", "So.", two])),
        ("«(function§weather\n```json\n{\"city\": \"```)\"}\n```)\n(function§weather_now)»A", json!(["", "A", two])),
        ("(function§weather_now\n{})", json!(["", "", [["weather_now", {}]]])),
        ("«(other§{})»", json!(["", "other{}", []])),
    ] {
        let tokens = [('«', "calls▁begin"), ('»', "calls▁end"), ('(', "call▁begin"), (')', "call▁end"), ('§', "sep")];
        let spell = |text: String, (sign, token)| text.replace(sign, &format!("<｜tool▁{token}｜>"));
        let text = tokens.into_iter().fold(text.into(), spell);
        for form in [Form::DeepSeek, Form::DeepSeekFenced] {
            assert_eq!(read(form, &text), expected, "{text}");
        }
    }
}

#[test]
fn kimis_ids_name_the_tools() {
    let [weather, now] = tools();
    let tools = [weather, Tool { name: "weather:1".into(), ..now }];
    let call = |id: &str| format!("<|tool_call_begin|>{id}<|tool_call_argument_begin|>{{}}<|tool_call_end|>");
    let read = |text: &str, binding| Answer::each_way(&reader(Form::Kimi, &tools, binding), text).to_json();
    let calls = ["functions.weather:1", " functions.weather:1:20\n", "weather"].map(call).join("\n");
    let expected = json!(["", "So.", [["weather", {}], ["weather:1", {}], ["weather", {}]]]);
    let section = format!("So.<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>");
    assert_eq!(read(&section, Binding::Calls), expected);
    assert_eq!(read(&format!("So.{calls}"), Binding::Free), expected);
    // No grammar has held this one to its schema.
    assert_eq!(read(&call("functions.weather:0"), Binding::Calls), json!(["", "functions.weather:0{}", []]));
    assert_eq!(read(&call("call_7"), Binding::Free), json!(["", "call_7{}", []]));
}

#[test]
fn minimaxs_calls_share_a_tag_and_follow_thinking_that_the_prompt_opened() {
    let open = AnswerReader::new(Form::MiniMax, Thinking::Open(["<think>", "</think>"]), true, &tools(), Binding::Free);
    let text = "Hm.\n</think>\n\nSo.\n<minimax:tool_call>\n<invoke name='weather'>\n\
                <parameter name=\"city\">\n4</parameter>2</parameter>\n<parameter name=units>[\"a\"]</parameter>\n\
                </invoke>\n<invoke name=weather_now>\n</invoke>\n</minimax:tool_call>";
    let calls = json!([["weather", {"city": "\n4</parameter>2", "units": ["a"]}], ["weather_now", {}]]);
    assert_eq!(Answer::each_way(&open, text).to_json(), json!(["Hm.", "So.", calls]));
}

#[test]
fn inklings_messages_are_thinking_prose_and_calls() {
    const NOW: &str = r#"§invoke_tool_json|>{"name":"weather_now","args":{}}"#;
    let now = json!(["weather_now", {}]);
    for (text, expected) in [
        ("§thinking|>A¶§thinking|>B¶§text|>C¶§text|>D<|end_message|>".into(), json!(["A\n\nB", "C\n\nD", []])),
        (format!("§text|>A¶weather_now{NOW}¶weather_now{NOW}¶§text|>B"), json!(["", "A\n\nB", [now, now]])),
        (format!("§thinking|>A¶{NOW}<|end_message|>§model_end_sampling|>"), json!(["A", "", [now]])),
        (format!("other{}", NOW.replace("weather_now", "other")), json!(["", r#"{"name":"other","args":{}}"#, []])),
        ("<|message_model|>Ada§text|>A".into(), json!(["", "A", []])),
        ("python§invoke_tool_text|>1 + 1".into(), json!(["", "1 + 1", []])),
        ("No header".into(), json!(["", "No header", []])),
    ] {
        let text = text.replace('§', "<|content_").replace('¶', "<|end_message|><|message_model|>");
        assert_eq!(read(Form::Inkling, &text), expected, "{text}");
    }
    let text = weather_call(Form::Inkling, "<|end_message|>");
    assert_eq!(arguments(Form::Inkling, &text), json!({"city": "<|end_message|>", "days": 3}));
}

#[test]
fn python_calls_become_json() {
    let first = r#"weather(city='Côte d'Or (21)', x-y = {'a': (1, None), "b": [True]}, days="3",)"#;
    let arguments = json!({"city": "Côte d'Or (21)", "x-y": {"a": [1, null], "b": [true]}, "days": 3});
    let calls = json!([["weather", arguments], ["weather_now", {}]]);
    for (form, text, prose) in [
        (Form::Lfm, format!("<|tool_call_start|>[{first}, weather_now()]<|tool_call_end|>Checking."), "Checking."),
        (Form::Lfm, format!("[{first}, {{\"name\": \"weather_now\", \"arguments\": {{}}}}]"), ""),
        (Form::Olmo, format!("So:\n<function_calls>\n{first}\nweather_now()\n</function_calls>"), "So:"),
    ] {
        assert_eq!(read(form, &text), json!(["", prose, calls]), "{text}");
    }
    let positional = "<|tool_call_start|>[weather('Oslo')]<|tool_call_end|>";
    assert_eq!(read(Form::Lfm, positional), json!(["", "[weather('Oslo')]", []]));
    assert_eq!(read(Form::Lfm, "weather() is a tool"), json!(["", "weather() is a tool", []]));
}

#[test]
fn a_damaged_answer_reads_the_same_in_any_pieces() {
    let mut random = Random(3);
    let markers = ["<|\"|>", "<channel|>", "<|channel|>", "<|end|>", "<|message|>", "<|eom|>", " to=", "(", ")", "="];
    let words = [&AWKWARD[..], &markers].concat();
    let mut counts = [0; 2];
    for round in 0..100 * Form::ALL.len() {
        let form = Form::ALL[round % Form::ALL.len()];
        let call = weather_call(form, &random.text(&words, 4));
        let mut text = format!("{}{call}{}{call}", thought(form), random.text(&words, 2));
        for _ in 0..random.below(5) {
            let start = text.floor_char_boundary(random.below(text.len()));
            let end = text.ceil_char_boundary(start + random.below(4));
            text.replace_range(start..end, &random.text(&words, 3));
        }
        let reader = reader(form, &tools(), Binding::Free);
        let last = if random.below(4) == 0 { Sequel::Cut } else { Sequel::End };
        let whole = Answer::of(&reader, &[&text], last);
        assert_eq!(whole, Answer::of(&reader, &random.pieces(&text), last), "{text}");
        for call in &whole.reading.calls {
            match call.arguments.parse::<Value>() {
                Ok(arguments) => assert!(call.is_whole && arguments.is_object(), "{text}"),
                Err(error) => assert!(!call.is_whole && error.is_eof(), "{text}"),
            }
            counts[usize::from(call.is_whole)] += 1;
        }
    }
    assert!(counts.iter().all(|&count| count > 50), "{counts:?}");
}

/// Each of these would take hours if any text were read again for each of its characters.
#[test]
fn long_answers_are_read_to_their_ends() {
    for (form, text) in [
        (Form::Harmony, "<|end|>".repeat(1_000)),
        (Form::Harmony, format!("<|channel|>{}", " ".repeat(200_000))),
        (Form::Inkling, "<|end_message|>a".repeat(1_000)),
        (Form::Kimi, "<|tool_call_begin|>".repeat(1_000)),
        (Form::Gemma, "<|tool_call>call:weather{days:[<|\"|>".repeat(5_000)),
        (Form::Glm, "<tool_call>weather<arg_key>days</arg_key><arg_value>".repeat(5_000)),
    ] {
        let answer = Answer::of(&reader(form, &tools(), Binding::Free), &[&text, "\nThe end."], Sequel::End);
        assert!(answer.reading.text.ends_with("The end."), "{form:?}");
    }
}
