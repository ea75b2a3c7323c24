//! Whole models through the library and the command line. These run on the CPU, or on `TERNION_TEST_DEVICE`.

mod adapters;
mod architectures;
#[cfg(feature = "cli")]
mod bad_input;
#[cfg(feature = "cli")]
mod batch;
mod batching;
#[cfg(feature = "cli")]
mod cache;
#[cfg(feature = "cli")]
mod chat;
#[cfg(feature = "cli")]
mod commands;
#[cfg(feature = "cli")]
mod convert;
#[cfg(feature = "cli")]
mod draft_heads;
mod embedding;
mod encoder;
#[cfg(feature = "cli")]
mod foreign;
mod guides;
#[cfg(feature = "cli")]
mod habits;
mod images;
mod interpreter;
mod kv_cache;
mod library;
mod limited;
#[cfg(feature = "cli")]
mod loading;
mod long_rope;
mod ngrams;
mod ops;
mod random;
mod reference;
mod routing;
mod sampling;
#[cfg(feature = "cli")]
mod schemas;
mod seeing;
#[cfg(feature = "cli")]
mod server;
mod shared;
mod sizes;
#[cfg(feature = "cli")]
mod speculation;
#[cfg(feature = "cli")]
mod spread;
mod support;
#[cfg(feature = "cli")]
mod templates;
mod towers;
