//! Back-end kinds, devices, and how users name them.

use std::fmt;
use std::str::FromStr;

use ternion_plan as plan;

use crate::{Error, Result, routing};

/// A family of devices with one driver interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// The host processor.
    Cpu,
    /// NVIDIA GPUs.
    Cuda,
    /// AMD GPUs, through HIP.
    Rocm,
    /// Apple GPUs.
    Metal,
    /// Any GPU with a Vulkan driver.
    Vulkan,
}

impl BackendKind {
    /// Every kind, in the order that [`DeviceChoice::Auto`] tries them.
    pub const ALL: &[Self] = &[Self::Cuda, Self::Rocm, Self::Metal, Self::Vulkan, Self::Cpu];

    /// The usable devices of this kind, or why there are none.
    pub fn devices(self) -> Result<Vec<Device>> {
        Ok(routing::list(self).map_err(Error::plan)?.into_iter().map(Device).collect())
    }

    pub(crate) fn internal(self) -> plan::BackendKind {
        match self {
            Self::Cpu => plan::BackendKind::Cpu,
            Self::Cuda => plan::BackendKind::Cuda,
            Self::Rocm => plan::BackendKind::Rocm,
            Self::Metal => plan::BackendKind::Metal,
            Self::Vulkan => plan::BackendKind::Vulkan,
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.internal().name())
    }
}

/// A processor or a GPU. It displays as it is named on the command line: `cpu`, or such as `cuda:0`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device(pub(crate) plan::DeviceInfo);

impl Device {
    pub(crate) fn of(backend: &dyn plan::Backend) -> Self {
        Self(backend.info().clone())
    }

    /// Its back end.
    pub fn kind(&self) -> BackendKind {
        match self.0.kind {
            plan::BackendKind::Cpu => BackendKind::Cpu,
            plan::BackendKind::Cuda => BackendKind::Cuda,
            plan::BackendKind::Rocm => BackendKind::Rocm,
            plan::BackendKind::Metal => BackendKind::Metal,
            plan::BackendKind::Vulkan => BackendKind::Vulkan,
        }
    }

    /// Its index among that back end's devices.
    pub fn index(&self) -> usize {
        self.0.ordinal
    }

    /// Its product name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// All of its memory.
    pub fn memory_bytes(&self) -> u64 {
        self.0.memory_bytes
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Which device to use. It parses from `auto`, or from a kind with an optional index, such as `cuda` or `cuda:1`.
///
/// ```
/// use ternion::{BackendKind, DeviceChoice, ErrorKind};
///
/// assert_eq!("cuda:1".parse::<DeviceChoice>()?, DeviceChoice::Named(BackendKind::Cuda, 1));
/// assert_eq!("abacus".parse::<DeviceChoice>().unwrap_err().kind(), ErrorKind::InvalidInput);
///
/// let processors = BackendKind::Cpu.devices()?;
/// assert_eq!(DeviceChoice::from(&processors[0]), "cpu".parse::<DeviceChoice>()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first usable GPU, or else the processor.
    #[default]
    Auto,
    /// This kind's device with this index. It is an error if that cannot be used.
    Named(BackendKind, usize),
}

impl From<BackendKind> for DeviceChoice {
    fn from(kind: BackendKind) -> Self {
        Self::Named(kind, 0)
    }
}

impl From<&Device> for DeviceChoice {
    fn from(device: &Device) -> Self {
        Self::Named(device.kind(), device.index())
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lowered = text.trim().to_ascii_lowercase();
        if lowered == "auto" {
            return Ok(Self::Auto);
        }
        let (name, index) = lowered.split_once(':').unwrap_or((&lowered, "0"));
        let kind = BackendKind::ALL.iter().find(|kind| kind.internal().name() == name);
        kind.zip(index.parse().ok()).map(|(&kind, index)| Self::Named(kind, index)).ok_or_else(|| {
            Error::invalid(format!(
                "`{text}` is not a device; use auto, cpu, cuda, rocm, metal or vulkan, or such as cuda:1"
            ))
        })
    }
}
