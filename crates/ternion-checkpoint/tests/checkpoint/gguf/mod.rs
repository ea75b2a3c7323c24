//! GGUF files: what their types hold, and what is refused.

mod file;
mod refusals;
mod types;
