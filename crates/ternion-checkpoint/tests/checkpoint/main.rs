//! Checkpoints, good and bad, written to temporary folders and read back.

mod config;
mod files;
mod fixture;
mod random;
mod settings;
mod weights;
