//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! A [`Blueprint`] fits a plan to one device or several, and their memory. An [`Engine`] loads it, and runs the steps that
//! the scheduler forms. A plan that does not end in logits runs on an [`Encoder`]. This crate knows no particular back
//! end, and no command line.

mod blueprint;
mod budget;
mod cache;
mod encoder;
mod engine;
mod executor;
mod guide;
mod images;
mod penalties;
mod pipeline;
mod program;
mod request;
mod scheduler;
mod score;
mod speculation;
mod spread;
mod step;
mod traffic;

pub use blueprint::{Blueprint, Limits, TowerNeeds, Workload};
pub use budget::{HEADROOM_BYTES, Memory, USEFUL_CONTEXT, megabytes};
pub use encoder::{Encoder, EncoderBlueprint, EncoderInput};
pub use engine::Engine;
pub use executor::Timing;
pub use guide::Guide;
pub use images::{Features, ImageFailure, ImageRun};
pub use penalties::Penalties;
pub use program::{LoweredStage, Segment};
pub use request::{Event, FinishReason, Logprobs, Request, SequenceId};
pub use scheduler::Activity;
pub use score::Scores;
pub use speculation::{Model, Speculation};
pub use spread::{DeviceBudget, Portion, Spill, Streaming};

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
         tokens, with the answer; shorten the prompt, or raise the context size if the model allows",
        .context - 1
    )]
    TooLong {
        /// Its tokens.
        prompt: usize,
        /// The longest sequence.
        context: usize,
    },
    /// The model does not fit its device, or its budget.
    #[error("{message}")]
    DoesNotFit {
        /// What it needs, and what would help.
        message: String,
        /// The settings that would.
        remedies: &'static [Setting],
    },
    /// The model's output has no meaning.
    #[error("the model gave logits that are not finite; its weights may be damaged")]
    NotFinite,
    /// The plan or the device failed.
    #[error(transparent)]
    Plan(#[from] ternion_plan::Error),
}

/// Something that whoever loads a model chooses. Each front end has its own name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    /// [`Limits::context`].
    Context,
    /// The sequences of [`Limits::workload`].
    Batch,
    /// [`Limits::max_memory`].
    Memory,
    /// The precision of the weights.
    Quantization,
    /// The type of the KV cache.
    CacheType,
}

impl Error {
    /// The settings that could avoid it.
    pub fn remedies(&self) -> &'static [Setting] {
        match self {
            Self::DoesNotFit { remedies, .. } => remedies,
            Self::TooLong { .. } => &[Setting::Context],
            Self::Request { .. } | Self::NotFinite | Self::Plan(_) => &[],
        }
    }

    /// Blames a setting.
    pub fn request(setting: &'static str, message: impl Into<String>) -> Self {
        Self::Request { setting, message: message.into() }
    }
}
