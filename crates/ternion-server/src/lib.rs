//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! An [`Api`] answers OpenAI's and Anthropic's requests from a service, and [`serve`] puts it on a socket. Each protocol
//! reads its body into the service's one request. This crate knows no kernel.

mod anthropic;
mod api;
mod blocks;
mod error;
mod http;
mod log;
mod metrics;
mod openai;
mod read;
mod responses;

pub use api::{Api, Defaults};
pub use error::ApiError;
pub use http::{Access, BLOCKING_THREADS, Endpoint, Hosts, MAX_BODY_BYTES, serve};
pub use log::Record;
pub use openai::{Answer, Route};
pub use read::{parse_json, without_mark};

type Result<T, E = ApiError> = std::result::Result<T, E>;
