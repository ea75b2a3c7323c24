//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! A [`Prompter`] turns a [`Request`] into the engine's tokens, and a [`Transcript`] turns the engine's events back
//! into text. A [`Service`] does both for any number of callers, around an engine on a thread of its own.
//! An [`EncoderService`] does the like for a model that embeds or ranks texts. This crate knows no wire protocol.

mod encoding;
mod guide;
mod limits;
mod prompter;
mod reply;
mod request;
mod sampling;
mod service;
mod thread;
mod transcript;
mod vision;
mod worker;

pub use encoding::{Embeddings, EncoderService, Framer, Input, Scores, Sequence, Wording};
pub use prompter::{EngineLimits, Prompter};
pub use reply::Reply;
pub use request::{Prompt, Request, ToolChoice};
pub use sampling::Sampling;
pub use service::{Admitted, Service};
pub use transcript::{Ending, Piece, Transcript, unique_id};
pub use vision::{Loader, MAX_IMAGES, Vision, Watch};

/// A result whose failure is a request's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request was refused, or did not finish.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The request is at fault, or the model or the device failed it.
    #[error(transparent)]
    Engine(#[from] ternion_engine::Error),
    /// The model's tokenizer or template failed.
    #[error(transparent)]
    Text(ternion_text::Error),
    /// It is too long for it to be worth counting its tokens.
    #[error(
        "the prompt is too long: it has {bytes} bytes, and this model's maximum context length is {context} tokens"
    )]
    Oversized {
        /// The prompt's length.
        bytes: usize,
        /// The longest sequence.
        context: usize,
    },
    /// One of an encoder's inputs is longer than the model takes.
    #[error("input {index} is too long: it has {size}, and this model's maximum context length is {context} tokens")]
    InputTooLong {
        /// Which, from zero.
        index: usize,
        /// Its tokens, or its bytes if those are too many to count, with the unit.
        size: String,
        /// The longest input.
        context: usize,
    },
    /// It may be sent again later.
    #[error("the queue is full: the limit is {0} requests, running and waiting; try again shortly")]
    Busy(usize),
    /// Likewise. The requests that are running and waiting hold too much of this limit.
    #[error("the queue is full: its requests' images may take {} MiB; try again shortly", .0 >> 20)]
    TooManyImageBytes(usize),
    /// The device failed, and the service takes no more requests.
    #[error("the model has stopped, and must be loaded again: {0}")]
    Stopped(String),
}

impl Error {
    /// Blames a setting of the request.
    pub fn request(setting: &'static str, message: impl Into<String>) -> Self {
        ternion_engine::Error::request(setting, message).into()
    }
}

impl From<ternion_text::Error> for Error {
    fn from(error: ternion_text::Error) -> Self {
        match error {
            ternion_text::Error::Conversation(_) => Self::request("messages", error.to_string()),
            ternion_text::Error::Unbroken(_) => Self::request("prompt", error.to_string()),
            ternion_text::Error::Schema(_) => Self::request("schema", error.to_string()),
            ternion_text::Error::File { .. } | ternion_text::Error::Tokenizer(_) | ternion_text::Error::Template(_) => {
                Self::Text(error)
            }
        }
    }
}
