//! A model's files, opened: a folder of safetensors, or GGUF.

use std::fmt;
use std::path::Path;

use ternion_plan::WeightSource;

use crate::digest::Sources;
use crate::folder::Folder;
use crate::{Error, GenerationDefaults, ModelConfig, Result, TextFiles, gguf};

/// Everything that running a model takes.
pub struct Checkpoint {
    /// The shape of the model.
    pub config: ModelConfig,
    /// How to sample and when to stop, unless a request says otherwise.
    pub generation: GenerationDefaults,
    /// The tokenizer and the chat template.
    pub text: TextFiles,
    /// They stay on disk until a back end reads them.
    pub weights: Box<dyn Weights>,
    pub(crate) sources: Sources,
}

/// A model's weights, from files or drawn at random.
pub trait Weights: WeightSource {
    /// Once a model has been recorded: warns of the tensors that it did not ask for, or refuses them.
    fn check_unused(&self) -> Result<()> {
        Ok(())
    }

    /// Promises that the weights will only be planned for, so that a scale which takes a pass over them is left out.
    fn outline(&mut self) {}
}

impl Checkpoint {
    /// Reads the configuration and the headers of a folder, or of a GGUF file and the rest of its split.
    pub fn open(path: &Path) -> Result<Self> {
        match (path.is_dir(), path.exists()) {
            (true, _) => Folder::open(path),
            (false, true) => gguf::open(path),
            (false, false) => Err(Error::file(path, "no such folder or file exists")),
        }
    }

    /// A SHA-256 of the files that it is read from, whatever their place. This reads all of the weights.
    pub fn digest(&self) -> Result<[u8; 32]> {
        self.sources.digest()
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("config", &self.config).finish_non_exhaustive()
    }
}
