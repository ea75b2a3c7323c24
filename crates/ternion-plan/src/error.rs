//! What can go wrong between a plan and a device.

use crate::BackendKind;

/// A result whose failure is a plan's or a device's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to build, load or run a plan.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A weight is absent, malformed or unreadable. The message names the tensor or file.
    #[error("{0}")]
    Weights(String),
    /// The operands of an op do not fit together.
    #[error("{0}")]
    Invalid(String),
    /// The back end has no kernel for a basic op, so no fallback can help.
    #[error("the {backend} back end cannot run `{op}`; try another device")]
    Unsupported {
        /// The op, with its shapes.
        op: String,
        /// The back end that declined it.
        backend: BackendKind,
    },
    /// The back end cannot be used on this machine.
    #[error("{backend} is unavailable: {reason}")]
    Unavailable {
        /// The back end asked for.
        backend: BackendKind,
        /// The cause and, where there is one, the remedy.
        reason: String,
    },
    /// Memory ran out, or would.
    #[error("{0}")]
    OutOfMemory(String),
    /// The device, its driver or its compiler failed.
    #[error("{0}")]
    Device(String),
}
