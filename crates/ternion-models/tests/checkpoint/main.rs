//! Checkpoints, good and bad, written to temporary folders and read back.

mod architectures;
mod config;
mod files;
mod fixture;
mod fp8;
mod gguf;
mod integers;
mod latent;
mod microscaled;
mod packed;
mod random;
mod recorded;
mod settings;
mod ternary;
mod weights;
