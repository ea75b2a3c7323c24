//! A conversation as a template sees it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Object, ObjectRepr};
use serde_json::{Value as Json, json};

use crate::{Call, Conversation, Message, Tool};

/// What a message counts for in a conversation's size besides its text.
const MESSAGE_BYTES: usize = 256;

/// The variables once `adapt` has changed them, and their size in bytes. `content` gives that of a message.
pub fn of(
    conversation: &Conversation,
    add_generation_prompt: bool,
    content: &dyn Fn(&Message) -> Json,
    adapt: impl FnOnce(&mut Json),
) -> (Value, usize) {
    let Conversation { messages, tools, thinking, variables, beginning: _, omits_generation_prompt: _ } = conversation;
    let mut all = json!({"documents": null});
    if let Some(thinking) = *thinking {
        // Granite and DeepSeek know the switch by the second name.
        (all["enable_thinking"], all["thinking"]) = (thinking.into(), thinking.into());
    }
    variables.iter().for_each(|(name, value)| all[name] = value.clone());
    let mut names = HashMap::new();
    all["messages"] = messages.iter().map(|it| message(it, content(it), &mut names)).collect();
    all["tools"] = if tools.is_empty() { Json::Null } else { tools.iter().map(Tool::to_json).collect() };
    all["add_generation_prompt"] = add_generation_prompt.into();
    adapt(&mut all);
    let mut size = MESSAGE_BYTES * messages.len();
    (convert(all, &mut size), size)
}

/// Templates ask whether a key is there, so empty ones are left out. `names` has the tool of each call so far.
fn message<'a>(message: &'a Message, content: Json, names: &mut HashMap<&'a str, &'a str>) -> Json {
    let Message { role, content: _, images: _, reasoning, calls, call_id } = message;
    let mut json = json!({"role": role, "content": content});
    if !reasoning.is_empty() {
        (json["reasoning_content"], json["reasoning"]) = (json!(reasoning), json!(reasoning));
    }
    if !calls.is_empty() {
        let call = |Call { id, name, arguments }: &Call| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        json["tool_calls"] = calls.iter().map(call).collect();
        names.extend(calls.iter().map(|call| (&*call.id, &*call.name)));
    }
    if role == "tool" {
        json["tool_call_id"] = json!(call_id);
        json["name"] = json!(names.get(&**call_id).unwrap_or(&""));
    }
    json
}

/// A number that no type of MiniJinja's can hold, as it was written.
#[derive(Debug)]
pub struct LongNumber(pub String);

impl Object for LongNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn convert(json: Json, size: &mut usize) -> Value {
    if let Some(digits) = crate::json::digits(&json) {
        *size += digits.len();
        return digits.parse::<i128>().map_or_else(|_| Value::from_object(LongNumber(digits.into())), Value::from);
    }
    *size += json.as_str().map_or(size_of::<f64>(), str::len);
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.into(),
        Json::Array(items) => items.into_iter().map(|item| convert(item, size)).collect::<Vec<_>>().into(),
        Json::Object(entries) => {
            Value::from_pairs(entries.into_iter().map(|(key, value)| (convert(key.into(), size), convert(value, size))))
        }
    }
}
