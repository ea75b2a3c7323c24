//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! The Metal and Vulkan back ends, through wgpu. `select` turns an op into launches of the shaders in `shaders/`, with
//! no device at hand; `program` binds them to one.

mod adapters;
mod backend;
mod device;
mod features;
mod launch;
mod memory_size;
mod pipelines;
mod program;
mod queue;
mod select;
mod shader;
#[cfg(test)]
mod tests;
mod turns;
mod watchdog;
mod weights;

pub use adapters::{Api, devices, has_hardware};
pub use backend::WgpuBackend;
