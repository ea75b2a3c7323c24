//! NVIDIA's driver and compiler, both loaded at run time.

mod device;
mod nvrtc;

use std::sync::Arc;

use ternion_gpu_common::setting;
use ternion_plan::{DeviceInfo, Error, Result};

use self::device::{CudaDevice, Driver};
pub use self::nvrtc::Nvrtc;
use crate::compiler::Toolchain;
use crate::driver::Context;
use crate::target::Family;

/// Makes a GPU run the kernels of an older generation, so that one GPU can test them all.
const KERNELS_VARIABLE: &str = "TERNION_CUDA_KERNELS";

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
    let (capability, mut target) = device.target()?;
    if let Some(older) = older_capability(capability)? {
        target.family = Family::Nvidia { capability: older };
    }
    // NVRTC 13 has dropped Volta, which its driver still runs.
    let newest = if capability < 75 { version.min(12_999) } else { version };
    let toolchain = Nvrtc::find(newest)?.toolchain(capability)?;
    let version = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    Ok((Context::new(device, info, target, version)?, toolchain))
}

fn older_capability(own: u32) -> Result<Option<u32>> {
    let Some(text) = setting(KERNELS_VARIABLE) else { return Ok(None) };
    let asked = text.to_str().and_then(|text| text.strip_prefix("sm_")?.parse().ok());
    asked.filter(|asked| (70..=own).contains(asked)).map(Some).ok_or_else(|| {
        Error::Invalid(format!("{KERNELS_VARIABLE} must be from sm_70 to sm_{own}, but is `{}`", text.display()))
    })
}
