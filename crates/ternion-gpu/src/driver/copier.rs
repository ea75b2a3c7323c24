//! Small copies by a kernel. Handing one to the copy engine and back would idle the GPU for longer than it takes.

use ternion_plan::Result;

use super::{Context, Function, Geometry, Module, Parameters};

const THREADS: usize = 256;
/// Beyond this the copy engine is quicker.
const MOST_BYTES: usize = 64 << 10;

/// The kernel of `copy.cu`, for a GPU that reaches pinned memory by the host's pointers.
pub struct Copier {
    function: Function,
    _module: Module,
}

impl Copier {
    pub fn new(module: Module) -> Result<Self> {
        Ok(Self { function: module.function("copy_words", 0, false)?, _module: module })
    }

    /// Whether it takes a copy of `length` bytes at this device pointer.
    pub(super) fn suits(&self, pointer: u64, length: usize) -> bool {
        (1..=MOST_BYTES).contains(&length) && (pointer | length as u64).is_multiple_of(size_of::<u32>() as u64)
    }

    /// # Safety
    /// The copy must suit it, and both ranges must stay allocated until it is done.
    pub(super) unsafe fn copy(&self, context: &Context, to: u64, from: u64, length: usize) -> Result<()> {
        let words = length / size_of::<u32>();
        let grid = [words.div_ceil(THREADS) as u32, 1];
        let geometry = Geometry { grid, threads: THREADS as u32, ..Geometry::default() };
        let bytes = [to, from, words as u64].map(u64::to_le_bytes);
        // SAFETY: these are the kernel's three parameters, and `self` keeps its module.
        unsafe {
            context.launch(self.function, &geometry, Parameters { bytes: bytes.as_flattened(), starts: &[0, 8, 16] })
        }
    }
}
