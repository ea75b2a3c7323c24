//! One turn of a conversation.

use crate::{Image, ToolCall};

/// Something that was said. It is always taken as text, even where it spells a special token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message(pub(crate) ternion_text::Message);

impl Message {
    /// Instructions for the model.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new("system", text.into())
    }

    /// What the user said.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new("user", text.into())
    }

    /// What the model answered.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new("assistant", text.into())
    }

    /// What a tool gave for the call with this id.
    pub fn tool_result(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self(ternion_text::Message::result(call_id, text))
    }

    /// With an image after all that it has so far.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        self.0.images.push((image.0, String::new()));
        self
    }

    /// With more text after all that it has so far, such as after an image.
    #[must_use]
    pub fn with_text(mut self, text: &str) -> Self {
        *self.0.last_text() += text;
        self
    }

    /// With the calls that the model made in this turn.
    #[must_use]
    pub fn with_tool_calls(mut self, calls: &[ToolCall]) -> Self {
        self.0.calls = calls.iter().map(ToolCall::to_internal).collect();
        self
    }

    /// With what the model thought before this turn. Its template decides whether it sees that again.
    #[must_use]
    pub fn with_reasoning(mut self, text: impl Into<String>) -> Self {
        self.0.reasoning = text.into();
        self
    }

    fn new(role: &str, content: String) -> Self {
        Self(ternion_text::Message::new(role, content))
    }
}
