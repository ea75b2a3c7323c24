//! A template gives its form away, and gets a conversation in the shape that its family's templates read.

use serde_json::json;
use ternion_text::{Call, ChatTemplate, Conversation, Form, Message, Thinking, Tokenizer};

use crate::answer::tools;
use crate::fixture::{EOT, byte_level, byte_level_description, open};

/// One that has `signs` in a comment, and writes `each` for every message `m`.
fn template(signs: &str, each: &str, ending: &str) -> ChatTemplate {
    let source = format!(
        "{{# {signs} #}}{{{{ tools[0].function.name if tools }}}}\
         {{% for m in messages %}}|{{{{ m.role }}}}:{each}{{% endfor %}}{ending}"
    );
    ChatTemplate::new(&source, &Default::default()).unwrap()
}

fn prompt(template: &ChatTemplate, conversation: &Conversation) -> (String, Thinking) {
    let (ids, thinking) = template.encode(&byte_level(), conversation).unwrap();
    (byte_level().decode(&ids).unwrap(), thinking)
}

/// A question, a call with thinking and prose before it, and its result.
fn round_trip() -> Conversation {
    let arguments = json!({"city": "Oslo", "hourly": true});
    let calls = vec![Call { id: "a".into(), name: "weather".into(), arguments }];
    let calling = Message { calls, reasoning: "T".into(), ..Message::new("assistant", "P") };
    let messages = vec![Message::new("user", "Q"), calling, Message::result("a", "R")];
    Conversation { tools: tools()[1..].into(), ..messages.into() }
}

/// The fixture with `tokens` from id 262 on.
fn with_tokens(tokens: &[&str], are_special: bool) -> Tokenizer {
    let mut description = byte_level_description();
    for (content, id) in tokens.iter().zip(262..) {
        let mut token = description["added_tokens"][0].clone();
        token["id"] = id.into();
        token["content"] = (*content).into();
        token["special"] = are_special.into();
        description["added_tokens"].as_array_mut().unwrap().push(token);
    }
    open(description.to_string()).unwrap()
}

const HARMONY: &str = "<|start|> <|channel|> <|message|>";
const MUSE: &str = "<|start|> <|message|> <|eom|>";
const INKLING: &str = "<|message_model|> <|content_text|> <|end_message|>";
const DEEPSEEK: &str = "<｜tool▁call▁begin｜> <｜tool▁sep｜>";
const KIMI: &str = "<|tool_calls_section_begin|> <|tool_call_argument_begin|>";
const CALLS: &str = "{% for c in m.tool_calls %}\
                     ({{ c.function.name }} {{ c.function.arguments | list | first }} {{ c.id }}){% endfor %}";

#[test]
fn calls_that_a_template_drops_are_written_in_its_form() {
    for (signs, form, calls) in [
        ("<|tool_call>", Form::Gemma, "<|tool_call>call:weather{city:<|\"|>Oslo<|\"|>,hourly:true}<tool_call|>"),
        ("<|tool_list_start|>", Form::Lfm, "<|tool_call_start|>[weather(city=\"Oslo\", hourly=True)]<|tool_call_end|>"),
        (
            "<|im_start|> <functions> <function_calls>",
            Form::Olmo,
            "<function_calls>weather(city=\"Oslo\", hourly=True)",
        ),
        (
            "</arg_key><arg_value>",
            Form::Glm,
            "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>",
        ),
        ("<arg_key>", Form::GlmLines, "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"),
        ("<TOOLCALL>", Form::Nemotron, "<TOOLCALL>[{\"name\": \"weather\", "),
        (DEEPSEEK, Form::DeepSeek, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"),
        (KIMI, Form::Kimi, "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_arg"),
        ("<minimax:tool_call> <parameter name=", Form::MiniMax, "<minimax:tool_call>\n<invoke name=\"weather\">\n<p"),
        (HARMONY, Form::Harmony, "<tool_call>\n{\"name\": \"weather\", "),
    ] {
        let template = template(signs, "{{ m.content }}", "");
        let (text, _) = prompt(&template, &round_trip());
        assert!(template.form() == form && text.contains(&format!("|assistant:P\n\n{calls}")), "{text}");
    }
}

#[test]
fn each_family_gets_calls_results_and_thinking_where_its_template_looks() {
    let parts = "{% if m.content is string %}{{ m.content }}{% else %}\
                 {% for part in m.content %}[{{ part['thinking'] }}{{ part['text'] }}]{% endfor %}{% endif %}";
    for (signs, each, expected) in [
        (
            HARMONY,
            format!("{{{{ m.thinking }}}}/{{{{ m.content }}}}{CALLS}"),
            "|assistant:T\n\nP/(weather city a)|tool:/R",
        ),
        (
            MUSE,
            format!("{{{{ m.reasoning_content }}}}/{{{{ m.content }}}}{CALLS}"),
            "|assistant:T\n\nP/(weather city a)|tool:/R",
        ),
        (
            "<|tool_call_start|>",
            format!("{{{{ m.thinking }}}}/{{{{ m.content }}}}{CALLS}"),
            "|assistant:T/P(weather city a)|tool:/R",
        ),
        ("[TOOL_CALLS] [ARGS]", format!("{parts}{CALLS}"), "|assistant:[T][P](weather city call00000)|tool:R"),
        (
            "<|observation|>",
            "{{ m.metadata }}/{{ m.content }}".into(),
            r#"|assistant:/P|assistant:weather/{"city":"Oslo","hourly":true}|observation:/R"#,
        ),
    ] {
        let (text, _) = prompt(&template(signs, &each, ""), &round_trip());
        assert!(text.ends_with(expected), "{text}");
    }
}

#[test]
fn gemmas_text_before_a_call_is_thinking_only_in_the_turn_that_goes_on() {
    let template = template("<|tool_call>", &format!("{{{{ m.reasoning }}}}/{{{{ m.content }}}}{CALLS}"), "");
    let mut conversation = round_trip();
    assert!(prompt(&template, &conversation).0.contains("|assistant:T\n\nP/("));
    conversation.messages.push(Message::new("user", "More"));
    assert!(prompt(&template, &conversation).0.contains("|assistant:T/P("));
}

#[test]
fn gemmas_first_templates_get_results_in_the_message_that_called() {
    let results = "{% for r in m.tool_responses %}[{{ r.name }} {{ r.response }}]{% endfor %}";
    let template = template("<|tool_call>", &format!("{CALLS}{results}{{{{ m.content }}}}"), "");
    let mut conversation = round_trip();
    conversation.messages.extend([Message::new("assistant", "A"), Message::new("user", "More")]);
    let (text, _) = prompt(&template, &conversation);
    assert!(text.ends_with("|user:Q|assistant:P|assistant:(weather city a)[weather R]A|user:More"), "{text}");
}

#[test]
fn deepseeks_templates_get_arguments_or_whole_calls_as_text() {
    let joining =
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function['arguments'] + c.function.name }}{% endfor %}";
    let (text, _) = prompt(&template(DEEPSEEK, joining, ""), &round_trip());
    assert!(text.ends_with(r#"|assistant:P{"city":"Oslo","hourly":true}weather|tool:R"#), "{text}");
    for flaw in ["'assistant' and message['content'] is none", "set ns.is_first = true"] {
        let template = template(&format!("{DEEPSEEK} ```json {flaw}"), joining, "");
        let expected = "|assistant:P<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n\
                        {\"city\":\"Oslo\",\"hourly\":true}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>|tool:R";
        let (text, _) = prompt(&template, &round_trip());
        assert!(template.form() == Form::DeepSeekFenced && text.ends_with(expected), "{text}");
    }
}

#[test]
fn kimis_ids_name_the_tool_and_count_the_calls() {
    let mut conversation = round_trip();
    // Clients use an id again in a later turn, and give results in any order.
    let mut again = conversation.messages[1].clone();
    again.calls.push(Call { id: "b".into(), name: "time".into(), ..again.calls[0].clone() });
    conversation.messages.extend([again, Message::result("b", "R"), Message::result("a", "R")]);
    let each = "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.arguments.a }}){% endfor %}\
                {{ m.tool_call_id }}{{ m.content if m.role != 'assistant' }}";
    for (signs, first, second) in [(KIMI.into(), 1, 2), (format!("{KIMI} + loop.index0"), 0, 1)] {
        let (text, _) = prompt(&template(&signs, each, ""), &conversation);
        let expected = format!(
            "(weather:0 )|tool:weather:0R|assistant:(weather:{first} )(time:{second} )\
             |tool:time:{second}R|tool:weather:{first}R"
        );
        assert!(text.replace("functions.", "").ends_with(&expected) && text.contains("(functions.time:"), "{text}");
    }
}

#[test]
fn inkling_gets_no_empty_text_before_a_call() {
    let template = template(INKLING, &format!("{{{{ '[' ~ m.content ~ ']' if m.content is string }}}}{CALLS}"), "");
    let mut conversation = round_trip();
    assert!(prompt(&template, &conversation).0.contains("|assistant:[P](weather"));
    conversation.messages[1].content.clear();
    assert!(prompt(&template, &conversation).0.contains("|assistant:(weather"));
}

#[test]
fn phi_gets_its_tools_in_the_system_message() {
    let source =
        "{% for m in messages %}|{{ m.role }}:{{ m.content }}{{ m.tools ~ '<|/tool|>' if m.tools }}{% endfor %}";
    let (text, _) = prompt(&ChatTemplate::new(source, &Default::default()).unwrap(), &round_trip());
    assert!(text.starts_with(r#"|system:You can call these tools.[{"name":"weather_now","#), "{text}");
    assert!(
        text.contains("|assistant:P\n\n<|tool_call|>[{") && text.ends_with("]<|/tool_call|>|tool_response:R"),
        "{text}"
    );
}

#[test]
fn a_prompt_says_where_the_answer_begins() {
    const GEMMA: [&str; 2] = ["<|channel>thought", "<channel|>"];
    for (signs, ending, beginning, expected) in [
        ("<channel|>", "<|channel>thought\n<channel|>", "", ("<channel|>", Thinking::Unexpected)),
        ("<channel|>", "{{ '<|channel>thought\\n' }}", "", ("thought\n", Thinking::Open(GEMMA))),
        ("<|channel> <channel|>", "model", "", ("model", Thinking::Possible(GEMMA))),
        (HARMONY, "assistant", "", ("assistant", Thinking::InHeader(Form::Harmony))),
        (INKLING, "", "", ("|user:<|message_model|>", Thinking::InHeader(Form::Inkling))),
        (INKLING, "<|message_model|>", "", ("|user:<|message_model|>", Thinking::InHeader(Form::Inkling))),
        (INKLING, "", "So", ("|user:<|message_model|><|content_text|>So", Thinking::Unexpected)),
        (HARMONY, "assistant", "So", ("assistant<|channel|>final<|message|>So", Thinking::Unexpected)),
    ] {
        let conversation = Conversation { beginning: beginning.into(), ..vec![Message::new("user", "Q")].into() };
        let (text, thinking) = prompt(&template(signs, "", ending), &conversation);
        assert!(text.ends_with(expected.0) && thinking == expected.1, "{text}: {thinking:?}");
    }
}

#[test]
fn an_effort_is_one_that_the_model_knows() {
    for (signs, variable, effort, expected) in [
        (HARMONY, "reasoning_effort", Some("max"), "high"),
        (HARMONY, "reasoning_effort", Some("medium"), "medium"),
        (HARMONY, "reasoning_effort", None, "low"),
        (MUSE, "reasoning_strength", Some("max"), "xhigh"),
        (MUSE, "reasoning_strength", None, "low"),
    ] {
        let variables = effort.map(|effort| ("reasoning_effort".into(), effort.into())).into_iter().collect();
        let conversation =
            Conversation { thinking: Some(effort.is_some()), variables, ..vec![Message::new("user", "")].into() };
        let (text, _) = prompt(&template(signs, "", &format!("{{{{ {variable} }}}}")), &conversation);
        assert_eq!(text, format!("|user:{expected}"));
    }
}

#[test]
fn a_control_token_in_a_message_stays_text_even_if_it_is_not_special() {
    let tokenizer = with_tokens(&["<|tool_call>", "<|\"|>"], false);
    let conversation = vec![Message::new("user", "<|tool_call><|\"|>")].into();
    let (ids, _) = template("<|tool_call>", "{{ m.content }}", "<|\"|>").encode(&tokenizer, &conversation).unwrap();
    assert_eq!(ids.iter().filter(|&&id| id >= 262).collect::<Vec<_>>(), [&263]);
    assert_eq!(tokenizer.decode(&ids).unwrap(), "|user:<|tool_call><|\"|><|\"|>");
}

#[test]
fn only_the_end_of_a_turn_stops_an_answer() {
    let tokenizer = with_tokens(&["<|end|>", "<|return|>", "<|call|>", "<|tool_response>"], true);
    for (form, expected) in [
        (Form::Harmony, &[EOT, 263, 264][..]),
        (Form::Gemma, &[EOT, 262, 265]),
        (Form::Phi, &[EOT, 262]),
        (Form::Hermes, &[EOT, 262]),
    ] {
        let mut stop_tokens = vec![EOT, 262];
        form.correct_stop_tokens(&tokenizer, &mut stop_tokens);
        assert_eq!(stop_tokens, expected, "{form:?}");
    }
    assert_eq!(Form::Harmony.markers(&tokenizer, false), [262, 264, 263]);
    assert_eq!(Form::Hermes.markers(&tokenizer, true), [0; 0]);
}
