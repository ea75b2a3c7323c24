//! What can go wrong in a model's files.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A result whose failure is a checkpoint's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to read or write a checkpoint. The message is complete without its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or folder is missing, malformed, or of a kind that is not supported.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The key or tensor at fault and, where there is one, the remedy.
        problem: String,
    },
    /// A file of weights is cut short, or does not begin as its format does.
    #[error("{}: {problem}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What shows it.
        problem: String,
    },
    /// The operating system refused to read or write.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The model is an adapter, or comes with one.
    #[error("{0}")]
    Adapter(String),
    /// The weights could not be gathered or quantized.
    #[error(transparent)]
    Weights(#[from] ternion_plan::Error),
}

impl Error {
    /// A [`Self::File`].
    pub fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }

    /// A [`Self::Damaged`].
    pub fn damaged(path: &Path, problem: impl Display) -> Self {
        Self::Damaged { path: path.into(), problem: problem.to_string() }
    }

    /// For `map_err`.
    pub fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}

impl From<Error> for ternion_plan::Error {
    fn from(error: Error) -> Self {
        Self::Weights(error.to_string())
    }
}
