//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! A [`Blueprint`] fits a plan to a back end and a memory budget. An [`Engine`] loads it, and runs the steps that
//! the scheduler forms. This crate knows no particular back end.

mod blueprint;
mod budget;
mod cache;
mod engine;
mod executor;
mod guide;
mod penalties;
mod pipeline;
mod request;
mod scheduler;
mod score;
mod speculation;
mod step;
mod traffic;

pub use blueprint::{Blueprint, Duty, Limits, Routine};
pub use budget::{Memory, megabytes};
pub use engine::Engine;
pub use executor::Timing;
pub use guide::Guide;
pub use penalties::Penalties;
pub use request::{Event, Finish, Logprobs, Request, SequenceId};
pub use scheduler::Activity;
pub use score::Scores;
pub use speculation::{Model, Speculation};

/// A result whose failure is the engine's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to load a model or to serve a request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A request or a limit cannot be met as asked.
    #[error("{message}")]
    Request {
        /// The setting at fault, such as `prompt` or `logit_bias`.
        setting: &'static str,
        /// What is wrong with it.
        message: String,
    },
    /// A prompt leaves no room for output. Clients look for these words and counts before they shorten a conversation.
    #[error(
        "the prompt is too long: {prompt} tokens > {} maximum. This model's maximum context length is {context} \
         tokens, with the answer; shorten the prompt, or raise --ctx-size if the model allows",
        .context - 1
    )]
    TooLong {
        /// Its tokens.
        prompt: usize,
        /// The longest sequence.
        context: usize,
    },
    /// The model's output has no meaning.
    #[error("the model gave logits that are not finite; its weights may be damaged")]
    NotFinite,
    /// The plan or the device failed.
    #[error(transparent)]
    Plan(#[from] ternion_plan::Error),
}

impl Error {
    /// Blames a setting.
    pub fn request(setting: &'static str, message: impl Into<String>) -> Self {
        Self::Request { setting, message: message.into() }
    }
}
