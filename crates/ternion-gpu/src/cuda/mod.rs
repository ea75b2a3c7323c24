//! NVIDIA's driver and compiler, both loaded at run time.

mod device;
mod nvrtc;

use std::sync::Arc;

use ternion_plan::{DeviceInfo, Result};

use self::device::{CudaDevice, Driver};
pub use self::nvrtc::Nvrtc;
use crate::compiler::Toolchain;
use crate::driver::Context;

/// The NVIDIA GPUs, if kernels can be compiled for them.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let api = &Driver::get()?.api;
    Nvrtc::find(api.version()?)?;
    api.devices()
}

pub fn open(ordinal: usize) -> Result<(Arc<Context>, Toolchain)> {
    let driver = Driver::get()?;
    let (number, info) = driver.api.describe(ordinal)?;
    let version = driver.api.version()?;
    let device = CudaDevice::retain(driver, number)?;
    let (capability, target) = device.target()?;
    let toolchain = Nvrtc::find(version)?.toolchain(capability)?;
    let version = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    Ok((Context::new(device, info, target, version)?, toolchain))
}
