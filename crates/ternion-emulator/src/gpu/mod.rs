//! Runs a dispatch: finds its kernel, sets up waves, and interprets them.

mod disassembler;
pub mod dispatch;
pub mod kernel;
pub mod memory;
pub mod program;
mod symbols;
pub mod wave;
