//! What kernel selection knows about a GPU.

use ternion_plan::BackendKind;

/// Whose driver and compiler a GPU needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
}

impl Vendor {
    pub fn pick<T>(self, nvidia: T, amd: T) -> T {
        match self {
            Self::Nvidia => nvidia,
            Self::Amd => amd,
        }
    }

    pub fn kind(self) -> BackendKind {
        self.pick(BackendKind::Cuda, BackendKind::Rocm)
    }
}

/// The AMD processors that have the instructions of `matrix_core.cuh`. A generation is no guide: gfx90a, gfx1170 and gfx1250
/// have others, and the compiler aborts the process at an instruction that its target lacks.
const WMMA_PROCESSORS: [u32; 10] = [0x1100, 0x1101, 0x1102, 0x1103, 0x1150, 0x1151, 0x1152, 0x1153, 0x1200, 0x1201];
const MFMA_PROCESSORS: [u32; 2] = [0x942, 0x950];
/// NVIDIA's minor versions keep the instructions of their major one. Nothing is assumed of a later one than this.
const NEWEST_CAPABILITY: u32 = 129;

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `capability` is such as 90.
    Nvidia { capability: u32 },
    /// `processor` is such as 0x1151 for gfx1151, and `wave` is the lanes that kernels are compiled for.
    Amd { processor: u32, wave: u32 },
}

/// Matrix instructions that there are kernels for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixUnits {
    /// Those of `tensor_core.cuh`.
    TensorCores,
    /// Those, and the ones of `warpgroup.cuh`.
    Warpgroups,
    /// Those of `matrix_core.cuh`: WMMA or MFMA.
    MatrixCores,
}

impl MatrixUnits {
    /// Those whose kernels stand in for the kernels of these.
    pub fn plainer(self) -> Option<Self> {
        match self {
            Self::Warpgroups => Some(Self::TensorCores),
            Self::TensorCores | Self::MatrixCores => None,
        }
    }
}

/// A GPU model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub family: Family,
    pub multiprocessors: usize,
    /// The most shared memory that a block may have.
    pub shared_bytes: usize,
}

impl Target {
    pub fn matrix_units(&self) -> Option<MatrixUnits> {
        match self.family {
            // Later generations have dropped these instructions.
            Family::Nvidia { capability: 90 } => Some(MatrixUnits::Warpgroups),
            Family::Nvidia { capability } => {
                (80..=NEWEST_CAPABILITY).contains(&capability).then_some(MatrixUnits::TensorCores)
            }
            Family::Amd { processor, wave } => {
                let processors: &[u32] = if wave == 32 { &WMMA_PROCESSORS } else { &MFMA_PROCESSORS };
                processors.contains(&processor).then_some(MatrixUnits::MatrixCores)
            }
        }
    }

    /// The lanes that run in lockstep.
    pub fn wave(&self) -> usize {
        match self.family {
            Family::Nvidia { .. } => 32,
            Family::Amd { wave, .. } => wave as usize,
        }
    }

    /// Whether its tensor cores multiply E4M3 numbers.
    pub fn has_fp8(&self) -> bool {
        matches!(self.family, Family::Nvidia { capability: 89..=NEWEST_CAPABILITY })
    }

    /// Whether blocks can be launched in groups that read each other's shared memory.
    pub fn has_clusters(&self) -> bool {
        self.has_dependent_launch()
    }

    /// Whether a kernel may start before the one ahead of it has finished.
    pub fn has_dependent_launch(&self) -> bool {
        match self.family {
            Family::Nvidia { capability } => (90..=NEWEST_CAPABILITY).contains(&capability),
            Family::Amd { .. } => false,
        }
    }
}
