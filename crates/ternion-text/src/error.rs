//! What can go wrong between text and tokens.

use std::path::PathBuf;

/// A result whose failure is a tokenizer's, a template's or a grammar's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to load a tokenizer or a template, or to apply one.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// `tokenizer.json` is missing or malformed.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// The fault and, where there is one, the remedy.
        problem: String,
    },
    /// The tokenizer could not encode or decode its input.
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    /// A text has more than this many bytes in a row that cannot be tokenized apart.
    #[error("the text goes on for over {} MiB with no break between words, which is too long to tokenize", .0 >> 20)]
    Unbroken(usize),
    /// The chat template is malformed, uses something unknown, or went over its limits.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// The chat template refused the messages, for instance because of their roles or order.
    #[error("the chat template refused the conversation: {0}")]
    Conversation(String),
    /// A schema or a grammar cannot be enforced. The message says which, and why.
    #[error("{0}")]
    Schema(String),
}
