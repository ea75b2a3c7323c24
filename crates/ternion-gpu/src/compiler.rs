//! From sources to machine code: through the disk cache, on all cores.

use std::sync::Arc;

use ternion_gpu_common::{DiskCache, Key, in_parallel};
use ternion_plan::Result;

use crate::rtc::Rtc;
use crate::source::{File, Source};

/// A compiler, set up for a target that it knows.
pub struct Toolchain {
    pub rtc: Arc<Rtc>,
    pub options: Vec<String>,
    /// The header that hides this vendor's language and instructions.
    pub platform: File,
    /// Such as `sm_90`, or `gfx1151 wave32`.
    pub target: String,
    /// Its name and version.
    pub compiler: String,
}

pub struct Compiler {
    pub toolchain: Toolchain,
    pub cache: DiskCache,
}

impl Compiler {
    /// Passes each source to `take`, in no particular order, with its machine code or the reason that it has none.
    pub fn compile_all(
        &self,
        sources: Vec<&Source>,
        take: impl FnMut((&Source, Result<Vec<u8>>)) -> Result<()>,
    ) -> Result<()> {
        in_parallel(sources, |source| Ok((source, self.compile(source))), take)
    }

    pub fn compile(&self, source: &Source) -> Result<Vec<u8>> {
        let text = source.text(self.toolchain.platform);
        self.cache.get_or_make(Key::new(&text, &self.toolchain.options, &self.toolchain.compiler), || {
            tracing::debug!("compiling {}", source.name());
            self.toolchain.rtc.compile(source.name(), &text, &self.toolchain.options)
        })
    }
}
