//! What can go wrong between a model's name and its weights.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A result whose failure is a checkpoint's or the hub's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to find, download, read or write a checkpoint. The message is complete without its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The name is not a folder's or a file's, and the hub did not supply it either.
    #[error("no file or folder `{model}` exists, and {reason}")]
    NotFound {
        /// The name as it was given.
        model: String,
        /// What the hub, or its cache, had to say.
        reason: String,
    },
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
    /// The hub has the model, but one of its files did not arrive.
    #[error("cannot download {file} of {model}: {reason}")]
    Download {
        /// The hub name.
        model: String,
        /// The file, within the model.
        file: String,
        /// What the network or the hub did.
        reason: String,
    },
    /// The model's owner has not given this user access.
    #[error("{0}")]
    Gated(String),
    /// A hub name is malformed, or picks none or several of the models that there are.
    #[error("{0}")]
    Name(String),
    /// The model is an adapter, or comes with one.
    #[error("{0}")]
    Adapter(String),
    /// The weights were not downloaded, since they could not be loaded.
    #[error("{0}")]
    TooLarge(String),
    /// The weights could not be gathered or quantized.
    #[error(transparent)]
    Weights(#[from] ternion_plan::Error),
    /// An environment variable is missing or cannot be used.
    #[error("{0}")]
    Environment(String),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }

    pub(crate) fn damaged(path: &Path, problem: impl Display) -> Self {
        Self::Damaged { path: path.into(), problem: problem.to_string() }
    }

    /// For `map_err`.
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    /// Likewise, for writing to the hub's cache.
    pub(crate) fn in_cache(path: &Path) -> impl FnOnce(io::Error) -> Self {
        use io::ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        move |cause| match [PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull].contains(&cause.kind()) {
            true => Self::file(path, format_args!("{cause}; set HF_HUB_CACHE to a writable folder that has room")),
            false => Self::io(path)(cause),
        }
    }
}

impl From<Error> for ternion_plan::Error {
    fn from(error: Error) -> Self {
        Self::Weights(error.to_string())
    }
}
