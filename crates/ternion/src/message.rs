//! One turn of a conversation.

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

    fn new(role: &str, content: String) -> Self {
        Self(ternion_text::Message { role: role.into(), content })
    }
}
