//! GGUF files: what their types hold, and what is refused.

mod file;
mod keys;
mod refusals;
mod repairs;
mod rotations;
mod side_files;
mod types;
