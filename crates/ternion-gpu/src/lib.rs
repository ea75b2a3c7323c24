//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! The GPU back end. `select` turns an op into launches of the kernels in `kernels/`, with no device at hand. They are
//! compiled when a model loads, kept in a disk cache, and replayed as graphs.

mod backend;
mod cache;
mod compiler;
mod cuda;
mod launch;
mod packing;
mod parallel;
mod program;
mod select;
mod source;
mod target;
mod transfer;

pub use backend::GpuBackend;
pub use cuda::devices as cuda_devices;
