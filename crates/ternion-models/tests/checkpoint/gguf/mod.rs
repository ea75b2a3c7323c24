//! GGUF files: what their types hold, and what is refused.

mod bitnet;
mod file;
mod keys;
mod refusals;
mod side_files;
mod types;
