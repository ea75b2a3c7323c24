//! Text to tokens and back: tokenizers, chat templates and streamed output.
//!
//! This crate is internal to Ternion, and its API may change in any release.

mod disguise;
mod error;
mod spelling;
mod stand_in;
mod stop;
mod stream;
mod template;
mod tokenizer;

pub use error::{Error, Result};
pub use stand_in::STAND_IN_TEMPLATE;
pub use stop::StopStrings;
pub use stream::TextStream;
pub use template::{ChatTemplate, Message};
pub use tokenizer::Tokenizer;
