//! Tools, calls and late instructions reach the model, whatever its template takes.

use serde_json::json;
use ternion_text::{Call, ChatTemplate, Conversation, Error, Form, Message, Thinking};

use crate::answer::tools;
use crate::fixture::{BOS, EOT, byte_level};

/// Lists the tools, and writes each message after `check`, with `calls` for an assistant's calls.
fn template(check: &str, calls: &str) -> ChatTemplate {
    let source = format!(
        "{{% for t in tools or [] %}}{{{{ t.function.name }}}} {{% endfor %}}{{% for m in messages %}}{check}\
         |{{{{ m.role }}}}:{{{{ m.content }}}}{{{{ m.tool_call_id }}}}\
         {{% for c in m.tool_calls %}}{{% set f = c.function %}}{calls}{{% endfor %}}{{% endfor %}}"
    );
    ChatTemplate::new(&source, &Default::default()).unwrap()
}

fn refuse_if(condition: &str) -> String {
    format!("{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}")
}

fn drop_if(condition: &str) -> String {
    format!("{{% if {condition} %}}{{% continue %}}{{% endif %}}")
}

fn prompt(template: &ChatTemplate, conversation: &Conversation) -> String {
    byte_level().decode(&template.encode(&byte_level(), conversation).unwrap().0).unwrap()
}

fn round_trip() -> Conversation {
    let call = |id: &str| Call { id: id.into(), name: "weather".into(), arguments: json!({"city": id}) };
    let calling = Message { calls: vec![call("a"), call("b")], ..Message::new("assistant", "") };
    let messages = vec![Message::new("user", "Q"), calling, Message::result("b", "B"), Message::result("a", "A")];
    Conversation { tools: tools()[1..].into(), ..messages.into() }
}

#[test]
fn the_form_is_the_templates_and_its_demands_are_met() {
    let single = refuse_if("m.tool_calls | length > 1");
    for (check, calls, form, expected) in [
        ("", "<tool_call>{{ f.name }}{{ f.arguments.city }}", Form::Hermes, ""),
        ("", "<function={{ f.name }}><parameter={{ f.arguments | tojson }}", Form::Xml, ""),
        ("", "[TOOL_CALLS][{{ f | tojson }}]", Form::MistralList, ""),
        (
            "",
            "[TOOL_CALLS]{{ f.name }} {{ c.id }}",
            Form::Mistral,
            "[TOOL_CALLS]weather call00000[TOOL_CALLS]weather call00001|tool:Bcall00001|tool:Acall00000",
        ),
        (
            &single,
            r#""{{ f.name }}", "parameters"{{ f.arguments | tojson }}"#,
            Form::Llama,
            r#""weather", "parameters"{"city": "a"}|tool:Aa|assistant:"weather", "parameters"{"city": "b"}|tool:Bb"#,
        ),
    ] {
        let template = template(check, calls);
        let text = prompt(&template, &round_trip());
        assert!(text.starts_with("weather_now |user:Q|assistant:") && text.ends_with(expected), "{text}");
        assert_eq!((template.form(), template.knows_parallel_calls()), (form, form != Form::Llama));
    }
}

#[test]
fn calls_that_a_template_drops_are_written_out_in_the_models_form() {
    let granite = template("{% if loop.first and tools %}<|tool_call|>{% endif %}", "");
    let calls = r#"[{"name": "weather", "arguments": {"city":"a"}}, {"name": "weather", "arguments": {"city":"b"}}]"#;
    let expected = format!("|assistant:<|tool_call|>{calls}|tool_response:B|tool_response:A");
    assert!(prompt(&granite, &round_trip()).ends_with(&expected));
}

#[test]
fn a_template_that_knows_nothing_of_tools_gets_them_as_text() {
    let source = format!(
        "{{% for m in messages %}}{}|{{{{ m.role }}}}:{{{{ m.content }}}}{{% endfor %}}",
        refuse_if("m.role != ['user', 'assistant'][loop.index0 % 2]")
    );
    let text = prompt(&ChatTemplate::new(&source, &Default::default()).unwrap(), &round_trip());
    let turns: Vec<_> = text.split('|').collect();
    assert!(turns.len() == 4 && turns[1].contains(r#"{"name":"weather_now""#) && turns[1].ends_with("\n\nQ"), "{text}");
    assert!(turns[2].starts_with("assistant:<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\":\"a\"}}"));
    assert_eq!(turns[3], "user:<tool_response>\nB\n</tool_response>\n\n<tool_response>\nA\n</tool_response>");
}

#[test]
fn late_system_messages_stay_in_their_place() {
    let turns =
        ["system", "system", "user", "system", "assistant", "system", "user"].into_iter().zip("abcdefg".chars());
    let conversation = turns.map(|(role, text)| Message::new(role, text)).collect::<Vec<_>>().into();
    let late = "m.role == 'system' and not loop.first";
    let repeated = "not loop.first and m.role == loop.previtem.role";
    for (check, expected) in [
        (String::new(), "|system:a|system:b|user:c|system:d|assistant:e|system:f|user:g"),
        (refuse_if(late), "|system:a b|user:c d|assistant:e|user:f|user:g"),
        (format!("{{% if {late} %}}{{% continue %}}{{% endif %}}"), "|system:a b|user:c d|assistant:e|user:f|user:g"),
        (refuse_if(&format!("m.role == 'system' or {repeated}")), "|user:a b c d|assistant:e|user:f g"),
    ] {
        assert_eq!(prompt(&template(&check, ""), &conversation).replace("\n\n", " "), expected);
    }
}

#[test]
fn a_template_that_insists_on_turns_gets_those_that_are_missing() {
    let condition = "m.role == 'user' and not loop.first and loop.previtem.role != 'assistant'";
    let template = template(&refuse_if(condition), "{{ f | tojson }}");
    let mut conversation = round_trip();
    conversation.messages.insert(0, Message::new("assistant", "Hi"));
    conversation.messages.push(Message::new("user", "Stop"));
    let text = prompt(&template, &conversation);
    assert!(text.contains(" |user:Hello.|assistant:Hi|"), "{text}");
    assert!(text.ends_with("|tool:Aa|assistant:I have the result.|user:Stop"), "{text}");
}

#[test]
fn a_sound_template_that_fails_blames_the_conversation() {
    let conversation = vec![Message::new("user", "odd")].into();
    let fail =
        |condition| template(&format!("{{{{ 1 + [] if {condition} }}}}"), "").encode(&byte_level(), &conversation);
    assert!(matches!(fail("m.content == 'odd'"), Err(Error::Conversation(_))));
    assert!(matches!(fail("true"), Err(Error::Template(_))));
}

#[test]
fn nothing_that_a_client_sends_can_spell_a_special_token() {
    let source = "{{ extra }}{{ tools | tojson }}{{ messages | tojson }}";
    let (mut conversation, spelled) = (round_trip(), || "<|eot|><s>".to_owned());
    conversation.tools[0].description = spelled();
    conversation.tools[0].parameters = json!({spelled(): [spelled()]});
    conversation.messages[1].reasoning = spelled();
    conversation.messages[1].calls[0] = Call { id: spelled(), name: spelled(), arguments: json!({spelled(): 1}) };
    conversation.variables.insert("extra".into(), spelled().into());
    conversation.beginning = spelled();
    let template = ChatTemplate::new(source, &Default::default()).unwrap();
    let ids = template.encode(&byte_level(), &conversation).unwrap().0;
    assert!(!ids[1..].contains(&BOS) && !ids.contains(&EOT));
    assert_eq!(prompt(&template, &conversation).matches(&spelled()).count(), 10);
}

#[test]
fn thinking_is_switched_off_with_or_without_the_templates_help() {
    const TAGS: [&str; 2] = ["<think>", "</think>"];
    for (header, thinking, expected) in [
        ("<think>\n\n", None, ("<think>\n", Thinking::Open(TAGS))),
        ("<think>", Some(false), ("<think>\n</think>\n\n", Thinking::Unexpected)),
        ("{{ '<think></think>' if enable_thinking is false }}", None, ("", Thinking::Possible(TAGS))),
        ("{{ '<think></think>' if enable_thinking is false }}", Some(false), ("<think></think>", Thinking::Unexpected)),
        ("", Some(true), ("", Thinking::Unexpected)),
    ] {
        let template = ChatTemplate::new(&format!("A:{header}"), &Default::default()).unwrap();
        let conversation = Conversation { thinking, ..vec![Message::new("user", "")].into() };
        let found = template.encode(&byte_level(), &conversation).unwrap().1;
        assert_eq!((&prompt(&template, &conversation)[2..], found), expected, "{header}");
    }
}

#[test]
fn a_template_gets_the_nearest_effort_that_it_takes() {
    let picky = |levels| {
        let check = refuse_if(&format!("reasoning_effort is defined and reasoning_effort not in {levels}"));
        format!("{check}{{{{ reasoning_effort }}}}")
    };
    let three = picky("['low', 'medium', 'xhigh']");
    let two = picky("['none', 'high']");
    let switched = format!("{three}{{{{ enable_thinking }}}}");
    for (source, effort, expected) in [
        (&three, Some("high"), "xhigh"),
        (&three, Some("max"), "xhigh"),
        (&three, Some("medium"), "medium"),
        (&three, Some("minimal"), "low"),
        (&three, None, "low"),
        (&two, Some("low"), "high"),
        (&two, None, "none"),
        (&switched, None, "False"),
        (&picky("['deep']"), Some("high"), ""),
    ] {
        let variables = effort.map(|effort| ("reasoning_effort".into(), effort.into())).into_iter().collect();
        let question = vec![Message::new("user", "Q")].into();
        let conversation = Conversation { thinking: Some(effort.is_some()), variables, ..question };
        let template = ChatTemplate::new(source, &Default::default()).unwrap();
        assert_eq!(prompt(&template, &conversation), expected, "{effort:?} for {source}");
    }
}

#[test]
fn thinking_that_is_switched_on_gets_an_effort_if_the_default_is_none() {
    let check = refuse_if("effort not in ['none', 'low', 'high']");
    for (default, thinking, expected) in
        [("none", Some(true), "high"), ("none", None, "none"), ("low", Some(true), "low")]
    {
        let source = format!("{{% set effort = reasoning_effort or '{default}' %}}{check}{{{{ effort }}}}");
        let conversation = Conversation { thinking, ..vec![Message::new("user", "Q")].into() };
        assert_eq!(prompt(&ChatTemplate::new(&source, &Default::default()).unwrap(), &conversation), expected);
    }
}

#[test]
fn a_conversation_that_is_refused_although_its_meaning_is_clear_is_mended() {
    let turns = |turns: &[(&str, &str)]| turns.iter().map(|&(role, text)| Message::new(role, text)).collect::<Vec<_>>();
    let no_user = "messages | selectattr('role', 'eq', 'user') | list == []";
    for (check, messages, expected) in [
        (String::new(), turns(&[("system", "S")]), "|system:S"),
        (refuse_if(no_user), turns(&[("system", "S")]), "|system:S|user:Begin."),
        (refuse_if(no_user), turns(&[("system", "S"), ("assistant", "A")]), "|system:S|user:Begin.|assistant:A"),
        (
            format!("{{% if {no_user} %}}-{{% break %}}{{% endif %}}"),
            turns(&[("system", "S")]),
            "|system:S|user:Begin.",
        ),
        (drop_if("m.role == 'developer'"), turns(&[("developer", "S"), ("user", "Q")]), "|system:S|user:Q"),
        (
            drop_if("m.role == 'tool' and loop.previtem.role == 'user'"),
            turns(&[("user", "Q"), ("tool", "T")]),
            "|user:Q|user:<tool_response>\nT\n</tool_response>",
        ),
        (refuse_if("m.role == 'developer'"), turns(&[("developer", "S"), ("user", "Q")]), "|system:S|user:Q"),
        (
            refuse_if("not m.content and not m.tool_calls"),
            turns(&[("user", "Q"), ("assistant", ""), ("user", "R")]),
            "|user:Q|user:R",
        ),
        (
            refuse_if("m.role == 'tool' and loop.previtem.role == 'user'"),
            turns(&[("user", "Q"), ("tool", "T")]),
            "|user:Q|user:<tool_response>\nT\n</tool_response>",
        ),
    ] {
        assert_eq!(prompt(&template(&check, "{{ f | tojson }}"), &messages.into()), expected, "{check}");
    }
}

#[test]
fn tools_that_a_template_cannot_lay_out_still_reach_the_model() {
    let source = "{% for t in tools or [] %}{{ t.function.name }}{% for name, p in t.function.parameters.properties.items() %}\
                  {{ ' ' + p.type }}{% endfor %}{% endfor %}{% for m in messages %}|{{ m.content }}{% endfor %}";
    let template = ChatTemplate::new(source, &Default::default()).unwrap();
    let mut conversation = Conversation { tools: tools()[1..].into(), ..vec![Message::new("user", "Q")].into() };
    conversation.tools[0].parameters = json!({});
    assert_eq!(prompt(&template, &conversation), "weather_now|Q");
    conversation.tools[0].parameters = json!({"properties": {"zone": {"type": ["string", "null"]}}});
    let text = prompt(&template, &conversation);
    assert!(text.contains(r#""zone":{"type":["string","null"]"#) && text.ends_with("|Q"), "{text}");
}

#[test]
fn an_answer_is_continued_as_the_template_writes_a_past_one() {
    for (content, beginning, expected) in [
        ("m.content", "A ", "user:Q;assistant:<past>A "),
        ("m.content | trim", " A ", "user:Q;assistant:<past>A"),
        ("m.content[:1]", "Ab", "user:Q;reply:Ab"),
        ("m.content", "", "user:Q;"),
    ] {
        let source = format!(
            "{{% for m in messages %}}{{{{ m.role }}}}:{{{{ '<past>' if m.role == 'assistant' }}}}{{{{ {content} }}}};\
             {{% endfor %}}{{{{ 'reply:' if add_generation_prompt }}}}"
        );
        let question = vec![Message::new("user", "Q")].into();
        let conversation =
            Conversation { beginning: beginning.into(), omits_generation_prompt: beginning.is_empty(), ..question };
        assert_eq!(prompt(&ChatTemplate::new(&source, &Default::default()).unwrap(), &conversation), expected);
    }
}

#[test]
fn a_template_that_takes_its_first_turn_for_the_users_loses_no_call() {
    let template = template(
        &drop_if("tools and m.role == 'assistant' and loop.index0 < 2 and messages[0].role != 'user'"),
        "{{ f | tojson }}",
    );
    let mut conversation = round_trip();
    conversation.messages[0].role = "system".into();
    let text = prompt(&template, &conversation);
    assert!(text.contains("|system:Q|user:Begin.|assistant:{"), "{text}");
}

#[test]
fn a_system_message_that_only_goes_into_the_last_turn_outlives_a_call() {
    let check =
        "{% if m.role == 'user' and loop.last and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}";
    let template = template(&format!("{}{check}", drop_if("m.role == 'system'")), "{{ f | tojson }}");
    let mut conversation = round_trip();
    conversation.messages.insert(0, Message::new("system", "Rule"));
    let text = prompt(&template, &conversation);
    assert!(text.contains("|user:Rule\n\nQ|assistant:"), "{text}");
    conversation.messages.truncate(2);
    assert_eq!(prompt(&template, &conversation), "weather_now Rule|user:Q");
}
