//! What a chat template lays out: messages, tools and settings, in no protocol's shape.

use serde_json::{Map, Value, json};
use ternion_image::Image;

use crate::Format;

/// Everything that a reply follows.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    /// Oldest first.
    pub messages: Vec<Message>,
    /// What the model may call.
    pub tools: Vec<Tool>,
    /// Whether the model thinks before it answers. By default its template decides.
    pub thinking: Option<bool>,
    /// More variables for the template.
    pub variables: Map<String, Value>,
    /// The reply's beginning, which the model goes on from.
    pub beginning: String,
    /// Leaves out the template's header for the reply, as `add_generation_prompt=False` does in transformers.
    pub omits_generation_prompt: bool,
}

/// One turn of a conversation. All of it is always taken as plain text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// Usually `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What was said, or what a tool gave, up to the first image.
    pub content: String,
    /// Each image, and the text that follows it.
    pub images: Vec<(Image, String)>,
    /// What the assistant thought first.
    pub reasoning: String,
    /// The tools that the assistant then called.
    pub calls: Vec<Call>,
    /// The id of the call that a tool's message answers.
    pub call_id: String,
}

/// A function that the model may ask its caller to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    /// What calls name it by.
    pub name: String,
    /// What it does, for the model to read.
    pub description: String,
    /// The JSON Schema of its arguments.
    pub parameters: Value,
    /// Whether even a call that was not forced must fit that schema.
    pub is_strict: bool,
    /// Set for a custom tool, which takes one text. The model sees it as a function of one string, named `input`.
    pub custom: Option<CustomInput>,
}

/// What a custom tool's text may be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CustomInput {
    /// With none, any text.
    pub format: Option<Format>,
}

/// One use of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// Ties its result to it.
    pub id: String,
    /// The tool's.
    pub name: String,
    /// An object.
    pub arguments: Value,
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}

impl Conversation {
    /// Visits every piece of text that its author chose, the keys of objects too.
    pub(crate) fn for_each_text(&mut self, visit: &mut impl FnMut(&mut String)) {
        for Message { role, content, images, reasoning, calls, call_id } in &mut self.messages {
            images.iter_mut().for_each(|(_, text)| visit(text));
            [role, content, reasoning, call_id].into_iter().for_each(&mut *visit);
            for Call { id, name, arguments } in calls {
                [id, name].into_iter().for_each(&mut *visit);
                for_each_string(arguments, visit);
            }
        }
        for Tool { name, description, parameters, is_strict: _, custom: _ } in &mut self.tools {
            [name, description].into_iter().for_each(&mut *visit);
            for_each_string(parameters, visit);
        }
        for_each_entry(&mut self.variables, visit);
        visit(&mut self.beginning);
    }

    /// Those of all of its messages, in order.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(|message| &message.images).map(|(image, _)| image)
    }

    /// The JSON that it holds: schemas, arguments and variables.
    pub fn values(&self) -> impl Iterator<Item = &Value> {
        let arguments = self.messages.iter().flat_map(|message| &message.calls).map(|call| &call.arguments);
        self.tools.iter().map(|tool| &tool.parameters).chain(arguments).chain(self.variables.values())
    }
}

fn for_each_string(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| for_each_string(item, visit)),
        Value::Object(entries) => for_each_entry(entries, visit),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn for_each_entry(entries: &mut Map<String, Value>, visit: &mut impl FnMut(&mut String)) {
    for (mut key, mut value) in std::mem::take(entries) {
        visit(&mut key);
        for_each_string(&mut value, visit);
        entries.insert(key, value);
    }
}

impl Message {
    /// One with text alone.
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// What the call `call_id` gave.
    pub fn result(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { call_id: call_id.into(), ..Self::new("tool", content) }
    }

    /// Its content, and the texts after its images.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        [&*self.content].into_iter().chain(self.images.iter().map(|(_, text)| &**text))
    }

    /// The last of those.
    pub fn last_text(&mut self) -> &mut String {
        self.images.last_mut().map_or(&mut self.content, |(_, text)| text)
    }

    /// Puts `images` before all that it has.
    pub fn begin_with_images(&mut self, images: impl IntoIterator<Item = Image>) {
        let mut first = Vec::from_iter(images.into_iter().map(|image| (image, String::new())));
        if let Some((_, text)) = first.last_mut() {
            *text = std::mem::take(&mut self.content);
        }
        self.images.splice(..0, first);
    }

    /// Adds a paragraph at its end.
    pub fn append(&mut self, text: &str) {
        let last = self.last_text();
        if !last.is_empty() && !text.is_empty() {
            *last += "\n\n";
        }
        *last += text;
    }

    /// Likewise, with the texts and the images of `other`.
    pub fn append_all(&mut self, other: &Self) {
        self.append(&other.content);
        self.images.extend_from_slice(&other.images);
    }
}

impl Tool {
    /// The name of a custom tool's one argument.
    pub const INPUT: &str = "input";

    /// One that takes plain text, in `format` if it has one.
    pub fn custom(name: String, description: String, format: Option<Format>) -> Self {
        let properties = json!({Self::INPUT: {"type": "string"}});
        let parameters = json!({"type": "object", "properties": properties, "required": [Self::INPUT]});
        Self { name, description, parameters, is_strict: false, custom: Some(CustomInput { format }) }
    }

    /// As templates expect it.
    pub(crate) fn to_json(&self) -> Value {
        let function = json!({"name": self.name, "description": self.description, "parameters": self.parameters});
        json!({"type": "function", "function": function})
    }
}

impl Call {
    /// Arguments from their JSON `text`, and what it `parsed` to. Templates need an object, so anything else is kept in
    /// one, as `input`.
    pub fn arguments_of(text: &str, parsed: Option<Value>) -> Value {
        match parsed {
            Some(object @ Value::Object(_)) if crate::json::digits(&object).is_none() => object,
            Some(Value::Null) => json!({}),
            None if text.trim().is_empty() => json!({}),
            Some(_) | None => json!({Tool::INPUT: text}),
        }
    }
}
