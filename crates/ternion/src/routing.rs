//! The one place where a back-end kind becomes a back end.

use ternion_cpu::{CpuBackend, Threads};
use ternion_gpu::GpuBackend;
use ternion_gpu_common::{Compiling, DiskCache, SelfChecking};
use ternion_plan::{Backend, DeviceInfo, Error, Result};
use ternion_wgpu::{Api, WgpuBackend};

use crate::{BackendKind, Device, DeviceChoice};

/// Picks the CPU kernels' instruction set, in place of the best that the processor has.
const CPU_ISA_VARIABLE: &str = "TERNION_CPU_ISA";

pub fn list(kind: BackendKind) -> Result<Vec<DeviceInfo>> {
    match kind {
        BackendKind::Cpu => Ok(vec![ternion_cpu::device_info()]),
        BackendKind::Cuda => ternion_gpu::cuda_devices(),
        BackendKind::Rocm => ternion_gpu::rocm_devices(),
        BackendKind::Metal => ternion_wgpu::devices(Api::Metal),
        BackendKind::Vulkan => ternion_wgpu::devices(Api::Vulkan),
    }
}

/// Whether a back end whose drivers and hardware are mostly untried checks its kernels first, and avoids those that fail.
/// With no check, a kernel that does not compile is an error, on any GPU, and does not give way to a plainer one.
#[derive(Clone, Copy, PartialEq)]
pub enum SelfCheck {
    Run,
    Skip,
}

/// Opens the chosen device.
pub fn resolve(choice: DeviceChoice, threads: &Threads, check: SelfCheck) -> crate::Result<Box<dyn Backend>> {
    let (mut passed_over, open) = (Vec::new(), |kind, index| open(kind, index, threads, check));
    let backend = match choice {
        DeviceChoice::Named(kind, index) => open(kind, index),
        DeviceChoice::Auto => {
            let mut gpu_kinds = BackendKind::ALL.iter().filter(|&&kind| kind != BackendKind::Cpu);
            let open_gpu = |kind| has_hardware(kind).and_then(|()| open(kind, 0));
            let gpu = gpu_kinds.find_map(|&kind| open_gpu(kind).map_err(|why| passed_over.push(why)).ok());
            gpu.map_or_else(|| open(BackendKind::Cpu, 0), Ok)
        }
    };
    for why in passed_over {
        // `Unavailable` means that there is no such GPU, which deserves no warning.
        if matches!(why, Error::Unavailable { .. }) {
            tracing::info!("{why}");
        } else if backend.as_ref().is_ok_and(|backend| backend.info().kind == BackendKind::Vulkan.internal()) {
            // It is most likely the same GPU.
            tracing::warn!("running on vulkan, since a faster back end cannot be used: {why}");
        } else {
            tracing::warn!("passing over a GPU: {why}");
        }
    }
    backend.map_err(crate::Error::plan)
}

fn open(kind: BackendKind, index: usize, threads: &Threads, check: SelfCheck) -> Result<Box<dyn Backend>> {
    match kind {
        BackendKind::Cpu if index != 0 => Err(Error::Invalid(format!("there is no cpu:{index}; use --device cpu"))),
        BackendKind::Cpu => {
            let isa = std::env::var(CPU_ISA_VARIABLE).ok().filter(|name| !name.is_empty()).map(|name| name.parse());
            let isa = isa.transpose().map_err(|why| Error::Invalid(format!("{CPU_ISA_VARIABLE}: {why}")))?;
            Ok(announced(CpuBackend::on(threads, isa)?))
        }
        BackendKind::Cuda => Ok(on_gpu(GpuBackend::cuda(index)?, check)),
        BackendKind::Rocm => checked(GpuBackend::rocm(index)?, check),
        BackendKind::Metal => checked(WgpuBackend::open(Api::Metal, index)?, check),
        BackendKind::Vulkan => checked(WgpuBackend::open(Api::Vulkan, index)?, check),
    }
}

/// Fails if the first device of `kind` is only software, which the CPU back end outruns.
fn has_hardware(kind: BackendKind) -> Result<()> {
    match kind {
        BackendKind::Cpu | BackendKind::Cuda | BackendKind::Rocm => Ok(()),
        BackendKind::Metal => ternion_wgpu::has_hardware(Api::Metal),
        BackendKind::Vulkan => ternion_wgpu::has_hardware(Api::Vulkan),
    }
}

fn checked(backend: impl SelfChecking + 'static, check: SelfCheck) -> Result<Box<dyn Backend>> {
    let mut backend = on_gpu(backend, check);
    if check == SelfCheck::Run {
        backend.self_check(&DiskCache::standard())?;
    }
    Ok(backend)
}

fn on_gpu<B: Backend + Compiling>(mut backend: B, check: SelfCheck) -> Box<B> {
    backend.compile_failures().are_errors = check == SelfCheck::Skip;
    announced(backend)
}

/// Logs the device, ahead of anything that its back end has to say.
fn announced<B: Backend>(backend: B) -> Box<B> {
    let device = Device::of(&backend);
    tracing::info!("back end {}, device {device} ({})", device.kind(), device.name());
    Box::new(backend)
}
