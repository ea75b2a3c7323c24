//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! What every GPU back end shares: the packing of weights, the disk cache, the memory of an integrated GPU, and the
//! ways in which a kernel that does not compile, or fails its self-check, gives way.

mod cache;
mod compiling;
mod memory;
pub mod packing;
mod parallel;
pub mod repacking;
mod self_check;

pub use cache::{DiskCache, Key};
pub use compiling::{CompileFailures, Compiling};
pub use memory::{CarveOut, Pool};
pub use parallel::in_parallel;
pub use self_check::{Rejections, SelfChecking, joined_name};

/// The value of an environment variable, unless it is empty.
pub fn setting(variable: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(variable).filter(|value| !value.is_empty())
}
