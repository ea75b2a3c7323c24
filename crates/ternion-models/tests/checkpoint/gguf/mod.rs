//! GGUF files: what their types hold, and what is refused.

pub mod file;
mod keys;
mod refusals;
mod repairs;
mod rotations;
mod side_files;
mod types;
