//! The one error type.

use std::fmt;

/// A result whose failure is Ternion's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its text names the cause and, where there is one, the remedy.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// The command line names its options for these.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) remedies: &'static [ternion_engine::Setting],
    /// Devices that would hold a model which does not fit, as the command line names them.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) devices: Option<String>,
    /// Whether the command line's options do not go together.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) is_misuse: bool,
}

/// Where the cause of an [`Error`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// In an argument, an option or the prompt.
    InvalidInput,
    /// In the model: its files cannot be had, are damaged, or are of a kind that Ternion does not run.
    Model,
    /// In the device: it is unavailable, cannot run the model, or failed.
    Device,
    /// The model does not fit in memory.
    OutOfMemory,
    /// The queue of a model that many callers share is full. The request may be made again later.
    Busy,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), remedies: &[], devices: None, is_misuse: false }
    }

    pub(crate) fn with_devices(self, devices: Option<String>) -> Self {
        Self { devices, ..self }
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn misuse(message: impl ToString) -> Self {
        Self { is_misuse: true, ..Self::invalid(message) }
    }

    pub(crate) fn model(message: impl ToString) -> Self {
        Self::new(ErrorKind::Model, message)
    }

    // These are not `From`, which would put the internal crates' types into the public interface.
    pub(crate) fn plan(error: ternion_plan::Error) -> Self {
        use ternion_plan::Error::{Device, Invalid, OutOfMemory, Unavailable, Unsupported, Weights};
        let kind = match error {
            Weights(_) => ErrorKind::Model,
            Invalid(_) => ErrorKind::InvalidInput,
            Unsupported { .. } | Unavailable { .. } | Device(_) => ErrorKind::Device,
            OutOfMemory(_) => ErrorKind::OutOfMemory,
        };
        Self::new(kind, error)
    }

    pub(crate) fn engine(error: ternion_engine::Error) -> Self {
        use ternion_engine::Error::{DoesNotFit, NotFinite, Plan, Request, TooLong};
        let remedies = error.remedies();
        let error = match error {
            Request { .. } | TooLong { .. } => Self::invalid(error),
            DoesNotFit { .. } => Self::new(ErrorKind::OutOfMemory, error),
            NotFinite => Self::model(error),
            Plan(error) => Self::plan(error),
        };
        Self { remedies, ..error }
    }

    pub(crate) fn service(error: ternion_service::Error) -> Self {
        use ternion_service::Error::{Busy, Engine, InputTooLong, Oversized, Stopped, Text, TooManyImageBytes};
        match error {
            Engine(error) => Self::engine(error),
            Oversized { .. } | InputTooLong { .. } => Self::invalid(error),
            Text(_) => Self::model(error),
            Busy(_) | TooManyImageBytes(_) => Self::new(ErrorKind::Busy, error),
            Stopped(_) => Self::new(ErrorKind::Device, error),
        }
    }

    /// Where the cause lies.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
