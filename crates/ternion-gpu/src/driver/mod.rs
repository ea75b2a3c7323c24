//! What CUDA's driver and HIP have in common: memory, a stream, events, modules and graphs.

mod api;
mod context;
mod copier;
mod objects;
mod tensor_map;

pub(crate) use api::call;
pub use api::{Api, Handle};
pub use context::{Context, Geometry, Parameters, VendorDriver, any_gpu_hung};
pub use copier::Copier;
pub use objects::{DeviceMemory, Event, Function, Graph, Module, PinnedMemory};
pub use tensor_map::{Boxes, TensorMap};
