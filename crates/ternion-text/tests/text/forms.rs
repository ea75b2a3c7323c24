//! Each family's own form of thinking and calls: how it is read, enforced and laid out.

mod enforcing;
mod prompts;
mod reading;

use serde_json::{Value, json};
use ternion_text::{AnswerReader, Binding, Form, Sequel, Thinking, Tool};

use crate::answer::{Reading, cuttings};

/// What a client makes of an answer.
#[derive(Debug, PartialEq)]
struct Answer {
    reasoning: String,
    reading: Reading,
}

impl Answer {
    fn of(reader: &AnswerReader, pieces: &[&str], last: Sequel) -> Self {
        let mut reader = reader.clone();
        let pieces = pieces.iter().map(|&piece| (piece, Sequel::More)).chain([("", last)]);
        let (reasoning, parts): (String, Vec<_>) = pieces.map(|(piece, sequel)| reader.push(piece, sequel)).unzip();
        Self { reasoning, reading: Reading::of_parts(parts.concat()) }
    }

    /// Checks that it does not matter where `text` is cut into pieces.
    fn each_way(reader: &AnswerReader, text: &str) -> Self {
        let whole = Self::of(reader, &[text], Sequel::End);
        cuttings(text).for_each(|pieces| assert_eq!(Self::of(reader, &pieces, Sequel::End), whole, "{pieces:?}"));
        whole
    }

    /// The thinking, the prose, and each call's name and arguments. Every call must be whole.
    fn to_json(&self) -> Value {
        assert!(self.reading.calls.iter().all(|call| call.is_whole), "{self:?}");
        let arguments = |text: &str| text.parse::<Value>().unwrap_or_else(|_| text.into());
        let calls: Value =
            self.reading.calls.iter().map(|call| json!([call.name, arguments(&call.arguments)])).collect();
        json!([self.reasoning, self.reading.text, calls])
    }
}

/// As a template of `form` leaves it by default.
fn thinking_of(form: Form) -> Thinking {
    if [Form::Harmony, Form::Muse, Form::Inkling].contains(&form) {
        Thinking::InHeader(form)
    } else if form == Form::Gemma {
        Thinking::Possible(["<|channel>thought", "<channel|>"])
    } else {
        Thinking::Possible(["<think>", "</think>"])
    }
}

fn reader(form: Form, tools: &[Tool], binding: Binding) -> AnswerReader {
    AnswerReader::new(form, thinking_of(form), true, tools, binding)
}

/// A call of `weather` with `city` and three days, as a model of `form` writes it. `city` is as the form spells it.
fn weather_call(form: Form, city: &str) -> String {
    let json = format!(r#"{{"city": "{city}", "days": 3}}"#);
    let object = format!(r#"{{"name": "weather", "arguments": {json}}}"#);
    match form {
        Form::Hermes => format!("<tool_call>\n{object}\n</tool_call>"),
        Form::Xml => format!(
            "<tool_call>\n<function=weather>\n<parameter=city>\n{city}\n</parameter>\n\
             <parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
        ),
        Form::Llama => format!(r#"{{"name": "weather", "parameters": {json}}}"#),
        Form::MistralList => format!("[TOOL_CALLS][{object}]"),
        Form::Mistral => format!("[TOOL_CALLS]weather[ARGS]{json}"),
        Form::Granite => format!("<|tool_call|>[{object}]"),
        Form::Gemma => format!(r#"<|tool_call>call:weather{{city:<|"|>{city}<|"|>,days:3}}<tool_call|>"#),
        Form::Harmony => format!("<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{json}"),
        Form::Muse => format!(
            " to=weather<|message|><atem:function_calls>\n<atem:invoke name=\"weather\">\n\
             <atem:parameter name=\"city\">{city}</atem:parameter>\n<atem:parameter name=\"days\">3</atem:parameter>\n\
             </atem:invoke>\n</atem:function_calls>"
        ),
        Form::Glm => format!(
            "<tool_call>weather<arg_key>city</arg_key><arg_value>{city}</arg_value>\
             <arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"
        ),
        Form::GlmLines => format!(
            "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{city}</arg_value>\n\
             <arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"
        ),
        Form::GlmTurns => format!("weather\n{json}"),
        Form::Lfm => format!(r#"<|tool_call_start|>[weather(city="{city}", days=3)]<|tool_call_end|>"#),
        Form::Olmo => format!(r#"<function_calls>weather(city="{city}", days=3)</function_calls>"#),
        Form::Phi => format!("<|tool_call|>[{object}]<|/tool_call|>"),
        Form::Nemotron => format!("<TOOLCALL>[{object}]</TOOLCALL>"),
        Form::DeepSeek => {
            format!(
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{json}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            )
        }
        Form::DeepSeekFenced => format!(
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{json}\n```\
             <｜tool▁call▁end｜><｜tool▁calls▁end｜>"
        ),
        Form::Kimi => format!(
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:12<|tool_call_argument_begin|>{json}\
             <|tool_call_end|><|tool_calls_section_end|>"
        ),
        Form::MiniMax => format!(
            "<minimax:tool_call>\n<invoke name=\"weather\">\n<parameter name=\"city\">{city}</parameter>\n\
             <parameter name=\"days\">3</parameter>\n</invoke>\n</minimax:tool_call>"
        ),
        Form::Inkling => {
            let object = format!(r#"{{"name":"weather","args":{{"city":"{city}","days":3}}}}"#);
            format!("weather<|content_invoke_tool_json|>{object}<|end_message|>")
        }
    }
}

/// The thought "Hm." as a model of `form` writes it, up to where a call would begin.
fn thought(form: Form) -> &'static str {
    let own = [
        (Form::Gemma, "<|channel>thought\nHm.\n<channel|>"),
        (Form::Harmony, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"),
        (Form::Muse, " to=self<|message|>Hm.<|eom|><|start|>assistant"),
        (Form::Inkling, "<|content_thinking|>Hm.<|end_message|><|message_model|>"),
    ];
    own.into_iter().find(|(owner, _)| *owner == form).map_or("<think>Hm.</think>", |(_, thought)| thought)
}
