//! What can go wrong between a model's name and its files.

use std::fmt::Display;
use std::io;
use std::path::Path;

/// A result whose failure is the hub's or its cache's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to find or download a model. The message is complete without its cause.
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
    /// The weights were not downloaded, since they could not be loaded.
    #[error("{0}")]
    TooLarge(String),
    /// An environment variable is missing or cannot be used.
    #[error("{0}")]
    Environment(String),
    /// A file cannot be read or written, or shows that the model cannot be used.
    #[error(transparent)]
    File(#[from] ternion_formats::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        ternion_formats::Error::file(path, problem).into()
    }

    pub(crate) fn damaged(path: &Path, problem: impl Display) -> Self {
        ternion_formats::Error::damaged(path, problem).into()
    }

    /// For `map_err`.
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| ternion_formats::Error::io(path)(cause).into()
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
