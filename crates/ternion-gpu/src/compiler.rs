//! From sources to machine code: through the disk cache, on all cores.

use ternion_plan::Result;

use crate::cache::{DiskCache, Key};
use crate::cuda::Nvrtc;
use crate::parallel::in_parallel;
use crate::source::Source;
use crate::target::Target;

pub struct Compiler {
    nvrtc: Nvrtc,
    options: Vec<String>,
    cache: DiskCache,
}

impl Compiler {
    pub fn new(nvrtc: Nvrtc, target: Target, cache: DiskCache) -> Result<Self> {
        nvrtc.require_support(target)?;
        Ok(Self { nvrtc, options: options(target), cache })
    }

    /// Passes each source and its machine code to `take`, in no particular order.
    pub fn compile_all(&self, sources: Vec<&Source>, take: impl FnMut((&Source, Vec<u8>)) -> Result<()>) -> Result<()> {
        in_parallel(sources, |source| Ok((source, self.compile(source)?)), take)
    }

    fn compile(&self, source: &Source) -> Result<Vec<u8>> {
        let text = source.text();
        self.cache.get_or_compile(Key::new(&text, &self.options, self.nvrtc.version()), || {
            tracing::debug!("compiling {}", source.name());
            self.nvrtc.compile(source.name(), &text, &self.options)
        })
    }
}

pub fn options(target: Target) -> Vec<String> {
    vec![
        format!("--gpu-architecture={}", target.architecture()),
        "--std=c++17".into(),
        "--device-as-default-execution-space".into(),
    ]
}
