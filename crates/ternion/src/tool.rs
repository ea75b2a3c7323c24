//! Tools, and the model's calls of them.

use serde_json::Value;
use ternion_service::Piece;
use ternion_text::{Call, Part, json};

use crate::{Error, Result};

/// A function that the model may ask its caller to run.
///
/// ```
/// use ternion::{Message, Model, Request, Tool, ToolChoice};
///
/// # std::env::set_current_dir("../..")?;
/// let mut model = Model::load("models/story-bitnet")?;
/// let parameters = r#"{"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}"#;
/// let weather = Tool::new("weather", "Gives the weather in a city.", parameters)?;
/// let mut messages = vec![Message::user("Is it raining in Oslo?")];
///
/// let request = Request::conversation(messages.clone()).tool(weather.clone()).tool_choice(ToolChoice::Required);
/// let mut answer = model.generate(&request)?;
/// let text = answer.by_ref().collect::<Result<String, _>>()?;
/// messages.push(Message::assistant(text).with_tool_calls(answer.tool_calls()));
/// for call in answer.tool_calls() {
///     assert!(call.name() == "weather" && call.arguments().contains("city"));
///     messages.push(Message::tool_result(call.id(), "Rain."));
/// }
///
/// let request = Request::conversation(messages).tool(weather).max_tokens(20);
/// println!("{}", model.generate(&request)?.collect::<Result<String, _>>()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool(pub(crate) ternion_text::Tool);

impl Tool {
    /// `parameters` is the JSON Schema of its arguments, as JSON.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: &str) -> Result<Self> {
        let name = name.into();
        let description = description.into();
        let parameters = json::parse(parameters).map_err(invalid_schema)?;
        Ok(Self(ternion_text::Tool { name, description, parameters, is_strict: false, custom: None }))
    }

    /// Holds its calls to the schema even when they are not forced.
    #[must_use]
    pub fn strict(self) -> Self {
        Self(ternion_text::Tool { is_strict: true, ..self.0 })
    }
}

/// Whether the model calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// If it likes.
    #[default]
    Auto,
    /// It must, with arguments that fit the tool's schema.
    Required,
    /// Likewise, and it calls the tool of this name, once.
    Named(String),
}

impl ToolChoice {
    pub(crate) fn into_internal(self) -> ternion_service::ToolChoice {
        match self {
            Self::Auto => ternion_service::ToolChoice::Auto,
            Self::Required => ternion_service::ToolChoice::Required,
            Self::Named(name) => ternion_service::ToolChoice::Named(name),
        }
    }
}

/// One use of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    id: String,
    name: String,
    arguments: String,
}

impl ToolCall {
    /// One from a stored conversation. `arguments` is a JSON object.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    /// What [`crate::Message::tool_result`] names it by.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The tool's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A JSON object, with its numbers as the model wrote them. It is sure to fit the tool's schema only if the call
    /// was forced, or the tool is strict.
    pub fn arguments(&self) -> &str {
        &self.arguments
    }

    pub(crate) fn to_internal(&self) -> Call {
        let arguments = Call::arguments_of(&self.arguments, json::parse(&self.arguments).ok());
        Call { id: self.id.clone(), name: self.name.clone(), arguments }
    }
}

/// What an answer has besides its text.
#[derive(Default)]
pub(crate) struct ReasoningAndCalls {
    pub reasoning: String,
    /// The whole ones.
    pub calls: Vec<ToolCall>,
    unfinished: Option<ToolCall>,
}

impl ReasoningAndCalls {
    /// Leaves the piece's text.
    pub fn take_from(&mut self, piece: Piece) -> String {
        self.reasoning += &piece.reasoning;
        for part in piece.parts {
            match (part, &mut self.unfinished) {
                (Part::Call(head), unfinished) => *unfinished = Some(ToolCall::new(head.id, head.name, "")),
                (Part::Arguments(json), Some(call)) => call.arguments += &json,
                (Part::CallEnd, unfinished) => self.calls.extend(unfinished.take()),
                (Part::Text(_) | Part::Arguments(_), _) => {}
            }
        }
        piece.text
    }
}

pub(crate) fn parse_schema(json: &str) -> Result<Value> {
    json.parse().map_err(invalid_schema)
}

fn invalid_schema(cause: serde_json::Error) -> Error {
    Error::invalid(format!("the schema is not valid JSON: {cause}"))
}
