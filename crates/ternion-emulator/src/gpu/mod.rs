//! Runs a dispatch: finds its kernel, sets up waves, and interprets them.

pub mod counts;
mod disassembler;
pub mod dispatch;
pub mod kernel;
pub mod lds;
pub mod memory;
mod order;
pub mod program;
mod symbols;
pub mod wave;
