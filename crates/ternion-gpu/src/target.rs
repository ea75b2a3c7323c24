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

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `capability` is such as 90.
    Nvidia { capability: u32 },
    /// `generation` is such as 11 for gfx1151, and `wave` is the lanes that kernels are compiled for.
    Amd { generation: u32, wave: u32 },
}

/// Matrix instructions that there are kernels for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixUnits {
    /// Those of `tensor_core.cuh`.
    TensorCores,
    /// Those, and the ones of `warpgroup.cuh`.
    Warpgroups,
    /// Those of `wmma.cuh`.
    Wmma,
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
            Family::Nvidia { capability } => (capability >= 80).then_some(MatrixUnits::TensorCores),
            Family::Amd { generation, wave } => {
                (matches!(generation, 11 | 12) && wave == 32).then_some(MatrixUnits::Wmma)
            }
        }
    }

    /// Whether blocks can be launched in groups that read each other's shared memory.
    pub fn has_clusters(&self) -> bool {
        self.has_dependent_launch()
    }

    /// Whether a kernel may start before the one ahead of it has finished.
    pub fn has_dependent_launch(&self) -> bool {
        match self.family {
            Family::Nvidia { capability } => capability >= 90,
            Family::Amd { .. } => false,
        }
    }
}
