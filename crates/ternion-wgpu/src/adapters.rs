//! Finding the GPUs that Metal or Vulkan offers.

use std::sync::LazyLock;

use ternion_plan::{BackendKind, DeviceInfo, Error, Result};
use wgpu::{Adapter, Backends, DeviceType, Instance, InstanceDescriptor, InstanceFlags};

use crate::memory_size;
use crate::turns::in_turn;

/// One for the process, and never destroyed: NVIDIA's driver crashes if instances come and go on several threads. A
/// build has either Metal or Vulkan.
static INSTANCE: LazyLock<Instance> = LazyLock::new(|| {
    let backends = Backends::METAL | Backends::VULKAN;
    let flags = InstanceFlags::empty().with_env();
    Instance::new(InstanceDescriptor { backends, flags, ..InstanceDescriptor::new_without_display_handle() })
});

/// The back-end kinds that this crate serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// Apple's.
    Metal,
    /// Everyone else's.
    Vulkan,
}

impl Api {
    pub(crate) fn kind(self) -> BackendKind {
        match self {
            Self::Metal => BackendKind::Metal,
            Self::Vulkan => BackendKind::Vulkan,
        }
    }

    /// In the order of their ordinals: discrete GPUs first, and software last.
    fn adapters(self) -> Result<Vec<Adapter>> {
        let (backends, reason) = match self {
            Self::Metal if cfg!(target_vendor = "apple") => (Backends::METAL, "Metal reports no GPU"),
            Self::Metal => (Backends::METAL, "Metal exists only on Apple's systems"),
            Self::Vulkan if cfg!(target_vendor = "apple") => (Backends::VULKAN, "on Apple's systems, use metal"),
            Self::Vulkan => (Backends::VULKAN, "found no GPU with a Vulkan driver; install the GPU's driver"),
        };
        let mut adapters = Vec::new();
        if Instance::enabled_backend_features().contains(backends) {
            adapters = in_turn(|| pollster::block_on(INSTANCE.enumerate_adapters(backends)));
        }
        if adapters.is_empty() {
            return Err(Error::Unavailable { backend: self.kind(), reason: reason.into() });
        }
        adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        });
        Ok(adapters)
    }

    pub(crate) fn adapter(self, ordinal: usize) -> Result<(Adapter, DeviceInfo)> {
        let adapters = self.adapters()?;
        let kind = self.kind();
        let missing =
            || Error::Invalid(format!("there is no {kind}:{ordinal}; `ternion devices` lists those there are"));
        let adapter = adapters.into_iter().nth(ordinal).ok_or_else(missing)?;
        let info = self.describe(ordinal, &adapter);
        Ok((adapter, info))
    }

    fn describe(self, ordinal: usize, adapter: &Adapter) -> DeviceInfo {
        let memory_bytes = memory_size::total(adapter);
        DeviceInfo { kind: self.kind(), ordinal, name: adapter.get_info().name, memory_bytes }
    }
}

/// Every device of `api`, software renderers included.
pub fn devices(api: Api) -> Result<Vec<DeviceInfo>> {
    Ok(api.adapters()?.iter().enumerate().map(|(ordinal, adapter)| api.describe(ordinal, adapter)).collect())
}

/// Fails unless the first device of `api` is a real GPU. A software renderer is far slower than the CPU back end.
pub fn has_hardware(api: Api) -> Result<()> {
    let first = api.adapters()?[0].get_info();
    if first.device_type == DeviceType::Cpu {
        let reason = format!("{} is a software renderer, which is used only when it is named", first.name);
        return Err(Error::Unavailable { backend: api.kind(), reason });
    }
    Ok(())
}
