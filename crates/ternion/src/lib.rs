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
//! A [`Model`] does one thing at a time. A [`SharedModel`] batches the requests of many threads or tasks. An
//! [`Embedder`] turns texts into vectors, and a [`Reranker`] scores documents against a query.
//!
//! Notices and diagnostics are [`tracing`] events; the library itself prints nothing.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod device;
mod download;
mod encoders;
mod error;
mod generation;
mod image;
mod load;
mod message;
mod model;
pub mod ops;
mod reply;
mod request;
mod routing;
mod score;
mod shared;
mod tool;

pub use device::{BackendKind, Device, DeviceChoice};
pub use download::Download;
pub use encoders::{Embedder, EncodeOptions, Reranker};
pub use error::{Error, ErrorKind, Result};
pub use generation::{FinishReason, Generation};
pub use image::Image;
pub use load::{KvCache, ModelBuilder, Quantization};
pub use message::Message;
pub use model::Model;
pub use reply::Reply;
pub use request::Request;
pub use score::Score;
pub use shared::SharedModel;
pub use tool::{Tool, ToolCall, ToolChoice};
