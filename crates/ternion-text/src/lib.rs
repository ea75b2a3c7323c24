//! Text to tokens and back: tokenizers, chat templates, grammars, and the reading of streamed answers.
//!
//! This crate is internal to Ternion, and its API may change in any release.

mod answer;
mod conversation;
mod disguise;
mod error;
mod form;
mod grammar;
pub mod json;
mod sandbox;
mod spelling;
mod stand_in;
mod stop;
mod stream;
mod template;
mod tokenizer;

pub use answer::{AnswerReader, Binding, CallHead, CallReader, Part, Sequel, ThinkingReader};
pub use conversation::{Call, Conversation, CustomInput, Message, Tool};
pub use error::{Error, Result};
pub use form::{Form, Thinking};
pub use grammar::{CallRules, Constraint, Format, Grammars, Rules};
pub use stand_in::STAND_IN_TEMPLATE;
pub use stop::StopStrings;
pub use stream::TextStream;
pub use template::{ChatTemplate, Encoded, ImageTokens};
pub use tokenizer::Tokenizer;
