//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! A [`Blueprint`] fits a plan to a back end and a memory budget. An [`Engine`] loads it, and runs the steps that
//! the scheduler forms. This crate knows no particular back end.

mod blueprint;
mod engine;
mod executor;
mod penalties;
mod scheduler;
mod score;
mod step;
mod traffic;

pub use blueprint::{Blueprint, Limits, Memory, Routine, megabytes};
pub use engine::Engine;
pub use executor::Timing;
pub use penalties::Penalties;
pub use scheduler::{Event, Finish, Request, SequenceId};
pub use score::Scores;

/// A result whose failure is the engine's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to load a model or to serve a request.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request or a limit cannot be met as asked.
    #[error("{0}")]
    Request(String),
    /// The model's output has no meaning.
    #[error("the model gave logits that are not finite; its weights may be damaged")]
    NotFinite,
    /// The plan or the device failed.
    #[error(transparent)]
    Plan(#[from] ternion_plan::Error),
}
