//! What kernel selection knows about a GPU.

/// A GPU model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The compute capability, such as 90.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most shared memory that a block may have.
    pub shared_bytes: usize,
}

impl Target {
    /// Whether it has the instructions of `tensor_core.cuh`.
    pub fn has_tensor_cores(&self) -> bool {
        self.capability >= 80
    }

    /// Whether a kernel may start before the one ahead of it has finished.
    pub fn has_dependent_launch(&self) -> bool {
        self.capability >= 90
    }

    pub fn architecture(&self) -> String {
        format!("sm_{}", self.capability)
    }
}
