//! What CUDA's driver and HIP have in common: memory, streams, events, modules and graphs.

mod api;
mod context;
mod copier;
mod fetcher;
mod objects;
mod tensor_map;

pub(crate) use api::call;
pub use api::{Api, Handle};
pub use context::{Context, Geometry, Parameters, VendorDriver, any_gpu_hung};
pub use copier::Copier;
pub use fetcher::Fetcher;
pub use objects::{DeviceMemory, Event, Function, Graph, Module, PinnedMemory};
pub use tensor_map::{Boxes, TensorMap};
