//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! The CUDA and ROCm back ends. `select` turns an op into launches of the kernels in `kernels/`, with no device at
//! hand. They are compiled when a model loads, kept in a disk cache, and replayed as graphs. `driver` is what the two
//! vendors' drivers share, and `cuda` and `rocm` are the rest.

mod backend;
mod bindings;
mod borrower;
mod compiler;
mod cuda;
mod driver;
mod launch;
mod program;
mod recordings;
mod rocm;
mod rtc;
mod select;
mod signature;
mod source;
mod target;
#[cfg(test)]
mod tests;
mod transfer;

pub use backend::GpuBackend;
pub use cuda::devices as cuda_devices;
pub use driver::any_gpu_hung;
pub use rocm::devices as rocm_devices;
