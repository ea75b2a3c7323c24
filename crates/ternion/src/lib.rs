//! Ternion runs language models on the processor or on a GPU, which it finds when it runs.
//!
//! ```
//! use ternion::{Model, Request};
//!
//! # std::env::set_current_dir("../..")?;
//! let mut model = Model::load("models/story-bitnet")?;
//! let mut story = String::new();
//! for piece in model.generate(&Request::chat("Tell me a story about a brave fox.").max_tokens(20))? {
//!     story += &piece?;
//! }
//! assert!(story.starts_with("Once upon a time"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Notices and diagnostics are [`tracing`] events; the library itself prints nothing.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod device;
mod download;
mod error;
mod generation;
mod load;
mod model;
pub mod ops;
mod request;
mod routing;
mod score;

pub use device::{BackendKind, Device, DeviceChoice};
pub use download::Download;
pub use error::{Error, ErrorKind, Result};
pub use generation::{FinishReason, Generation};
pub use load::{ModelBuilder, Quantization};
pub use model::Model;
pub use request::Request;
pub use score::Score;
