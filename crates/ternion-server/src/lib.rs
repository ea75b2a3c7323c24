//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! An [`Api`] answers OpenAI's, Anthropic's and Ollama's requests from a service. Each protocol reads its body into the
//! service's one request. [`Models`] loads those of a [`Catalog`] as they are asked for, and [`serve`] puts them on a
//! socket. This crate knows no kernel.

mod anthropic;
mod api;
mod blocks;
mod encoding;
mod error;
mod http;
mod log;
mod metrics;
mod models;
mod ollama;
mod openai;
mod read;
mod responses;

pub use api::{Api, Defaults};
pub use error::ApiError;
pub use http::{Access, BLOCKING_THREADS, Endpoint, Hosts, MAX_BODY_BYTES, serve};
pub use log::Record;
pub use models::{Catalog, Entry, KeepAlive, Models, Prepared, Running};
pub use openai::{Answer, Route};
pub use read::{parse_json, without_mark};

type Result<T, E = ApiError> = std::result::Result<T, E>;
