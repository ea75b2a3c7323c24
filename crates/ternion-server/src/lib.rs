//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! An [`Api`] answers OpenAI's requests from a service, and [`serve`] puts it on a socket. This crate knows no kernel.

mod error;
mod fields;
mod http;
mod metrics;
mod openai;

pub use error::ApiError;
pub use http::{Access, MAX_BODY_BYTES, serve, without_mark};
pub use openai::{Answer, Api, Defaults, Route};

type Result<T, E = ApiError> = std::result::Result<T, E>;
