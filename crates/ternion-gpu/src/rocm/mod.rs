//! AMD's runtime and compiler, HIP and hipRTC, both loaded at run time.

mod device;
mod hip;

use std::sync::Arc;

use ternion_plan::{DeviceInfo, Result};

use self::device::HipDevice;
#[cfg(test)]
pub use self::device::processor_number;
pub use self::hip::Hip;
use crate::compiler::Toolchain;
use crate::driver::Context;

/// The AMD GPUs.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let hip = Hip::get()?;
    hip.init()?;
    hip.api.devices()
}

pub fn open(ordinal: usize) -> Result<(Arc<Context>, Toolchain)> {
    let hip = Hip::get()?;
    hip.init()?;
    let (number, mut info) = hip.api.describe(ordinal)?;
    let device = HipDevice::new(hip, number)?;
    let (name, target) = device.target()?;
    let toolchain = hip.toolchain(&name, target.family)?;
    // Where the system's table of product names lacks the GPU.
    if info.name.is_empty() {
        info.name = name;
    }
    Ok((Context::new(device, info, target, format!("HIP {}", hip.version))?, toolchain))
}
