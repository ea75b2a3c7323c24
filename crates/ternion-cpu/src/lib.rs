//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! The CPU back end. Kernels are written once over vectors of 16 lanes, compiled for each [`Isa`], and run on one
//! pool of persistent threads. This crate knows no model.

mod backend;
mod disjoint;
mod frame;
mod isa;
mod kernels;
mod lead;
mod placement;
mod pool;
mod region;
mod rota;
mod share;
mod simd;
mod weights;
mod workspace;

const _: () = assert!(cfg!(target_endian = "little"), "the weight packing assumes little-endian words");

pub use backend::{CpuBackend, device_info};
pub use isa::Isa;
pub use rota::Threads;
