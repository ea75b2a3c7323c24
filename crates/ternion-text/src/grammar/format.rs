//! What a text can be held to.

use serde_json::Value;

/// The texts that an answer may be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Format {
    /// JSON that fits a schema.
    Json {
        /// A JSON Schema.
        schema: Value,
        /// A strict schema is enforced whole or refused. Of any other, what can be enforced is.
        is_strict: bool,
    },
    /// Those that a regular expression matches whole.
    Regex(String),
    /// One of these.
    Choice(Vec<String>),
    /// Those of a grammar in Lark, or in llama.cpp's GBNF.
    Lark(String),
}

impl Format {
    /// Its schema, if it is JSON.
    pub fn schema(&self) -> Option<&Value> {
        match self {
            Self::Json { schema, .. } => Some(schema),
            Self::Regex(_) | Self::Choice(_) | Self::Lark(_) => None,
        }
    }
}
