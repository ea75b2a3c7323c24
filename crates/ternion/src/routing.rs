//! The one place where a back-end kind becomes a back end.

use ternion_cpu::CpuBackend;
use ternion_gpu::GpuBackend;
use ternion_gpu_common::{DiskCache, SelfChecking};
use ternion_plan::{Backend, DeviceInfo, Error, Result};

use crate::{BackendKind, Device, DeviceChoice};

/// Picks the CPU kernels' instruction set, in place of the best that the processor has.
const CPU_ISA_VARIABLE: &str = "TERNION_CPU_ISA";

pub fn list(kind: BackendKind) -> Result<Vec<DeviceInfo>> {
    match kind {
        BackendKind::Cpu => Ok(vec![ternion_cpu::device_info()]),
        BackendKind::Cuda => ternion_gpu::cuda_devices(),
        BackendKind::Rocm => ternion_gpu::rocm_devices(),
        BackendKind::Metal | BackendKind::Vulkan => Err(not_built(kind)),
    }
}

/// Whether a back end that has never met real hardware checks its kernels first, and avoids those that fail.
#[derive(Clone, Copy, PartialEq)]
pub enum SelfCheck {
    Run,
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only commands want every kernel, or none"))]
    Skip,
}

/// Opens the chosen device.
pub fn resolve(choice: DeviceChoice, threads: Option<usize>, check: SelfCheck) -> crate::Result<Box<dyn Backend>> {
    let (mut passed_over, open) = (Vec::new(), |kind, index| open(kind, index, threads, check));
    let backend = match choice {
        DeviceChoice::Named(kind, index) => open(kind, index),
        DeviceChoice::Auto => {
            let mut gpu_kinds = BackendKind::ALL.iter().filter(|&&kind| kind != BackendKind::Cpu);
            let gpu = gpu_kinds.find_map(|&kind| open(kind, 0).map_err(|why| passed_over.push(why)).ok());
            gpu.map_or_else(|| open(BackendKind::Cpu, 0), Ok)
        }
    };
    for why in passed_over {
        // `Unavailable` means that there is no such GPU, which deserves no warning.
        if matches!(why, Error::Unavailable { .. }) {
            tracing::info!("{why}");
        } else {
            tracing::warn!("passing over a GPU: {why}");
        }
    }
    backend.map_err(crate::Error::plan)
}

fn open(kind: BackendKind, index: usize, threads: Option<usize>, check: SelfCheck) -> Result<Box<dyn Backend>> {
    match kind {
        BackendKind::Cpu if index != 0 => Err(Error::Invalid(format!("there is no cpu:{index}; use --device cpu"))),
        BackendKind::Cpu => {
            let isa = std::env::var(CPU_ISA_VARIABLE).ok().filter(|name| !name.is_empty()).map(|name| name.parse());
            let isa = isa.transpose().map_err(|why| Error::Invalid(format!("{CPU_ISA_VARIABLE}: {why}")))?;
            Ok(announced(CpuBackend::new(threads, isa)?))
        }
        BackendKind::Cuda => Ok(announced(GpuBackend::cuda(index)?)),
        BackendKind::Rocm => {
            let mut backend = announced(GpuBackend::rocm(index)?);
            if check == SelfCheck::Run {
                backend.self_check(&DiskCache::standard())?;
            }
            Ok(backend)
        }
        BackendKind::Metal | BackendKind::Vulkan => Err(not_built(kind)),
    }
}

/// Logs the device, ahead of anything that its back end has to say.
fn announced<B: Backend>(backend: B) -> Box<B> {
    let device = Device(backend.info().clone());
    tracing::info!("back end {}, device {device} ({})", device.kind(), device.name());
    Box::new(backend)
}

fn not_built(kind: BackendKind) -> Error {
    Error::Unavailable {
        backend: kind.internal(),
        reason: "this back end is not built yet; use cpu, cuda or rocm".into(),
    }
}
