//! The kinds of back end. No code infers one kind from the absence of another.

use std::fmt;

/// A family of devices with one driver interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// The name used on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
            Self::Metal => "metal",
            Self::Vulkan => "vulkan",
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
