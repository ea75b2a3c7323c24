//! Models that other programs have downloaded. Their files are only ever read.

mod lm_studio;
mod ollama;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use ternion_formats::GenerationDefaults;

use crate::Result;

/// A program that keeps models.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// It names them such as `llama3.2:1b`.
    Ollama,
    /// It names them such as `llama-3.2-1b-instruct@q4_k_m`.
    LmStudio,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ollama => "Ollama",
            Self::LmStudio => "LM Studio",
        })
    }
}

/// One of their models.
#[derive(Clone, Debug)]
pub struct Foreign {
    /// What its owner calls it.
    pub name: String,
    /// Other names that mean it.
    pub aliases: Vec<String>,
    /// Whose it is.
    pub owner: Owner,
    /// Its folder or first GGUF file.
    pub path: PathBuf,
    /// The size of its weights.
    pub bytes: u64,
    modelfile: ollama::Modelfile,
}

impl Foreign {
    /// Both programs ignore the case of a name.
    pub fn answers_to(&self, name: &str) -> bool {
        [&self.name].into_iter().chain(&self.aliases).any(|own| own.eq_ignore_ascii_case(name))
    }

    /// The adapters that its owner runs it with.
    pub fn adapters(&self) -> &[PathBuf] {
        &self.modelfile.adapters
    }

    pub(crate) fn mmproj(self) -> Option<PathBuf> {
        self.modelfile.mmproj
    }

    /// Puts its owner's system prompt and settings for it ahead of the checkpoint's.
    pub fn apply_to(&self, defaults: &mut GenerationDefaults) -> Result<()> {
        Ok(self.modelfile.apply_to(defaults)?)
    }
}

/// A store that cannot be read has no models.
pub fn list(variable: impl Fn(&str) -> Option<OsString>, home: Option<PathBuf>) -> Vec<Foreign> {
    // A model is known again by its path, which a server makes absolute.
    let named_store = variable("OLLAMA_MODELS").and_then(|path| std::path::absolute(path).ok());
    let home = home.and_then(|home| std::path::absolute(home).ok());
    let mut all = ollama::list(named_store, home.as_deref());
    all.extend(home.iter().flat_map(|home| lm_studio::list(home)));
    all
}
