//! The models that a server offers: those that were named, or all that have been downloaded.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ternion_models::{ModelConfig, RandomWeights, Summary};
use ternion_server::Entry;

use crate::download::CHECKS;

#[derive(Clone)]
pub struct Offer {
    pub entry: Entry,
    /// What its user or its owner calls it.
    pub given: String,
    pub source: Source,
}

#[derive(Clone)]
pub enum Source {
    /// An absolute path, which can never be taken for a hub name.
    Files(PathBuf),
    Random(ModelConfig, RandomWeights),
    /// Why it could not be found.
    Missing(String),
}

impl Offer {
    pub fn new(name: &str, given: &str, source: Source) -> Self {
        let (summary, path) = match &source {
            Source::Files(path) => {
                let has_mmproj = path.is_file() && ternion_hub::find_mmproj(path).is_some();
                (Summary::read(path).ok().map(|it| Summary { sees: it.sees || has_mmproj, ..it }), Some(&**path))
            }
            Source::Random(config, _) => {
                let (family, context, width) = (config.model_type(), config.context, config.hidden_size());
                (Some(Summary { family, context, width, ..Summary::default() }), None)
            }
            Source::Missing(_) => (None, None),
        };
        let format = if path.is_some_and(Path::is_file) { "gguf" } else { "safetensors" };
        let modified = path.and_then(modified).unwrap_or_else(SystemTime::now);
        Self {
            entry: Entry { name: name.into(), aliases: Vec::new(), base: None, summary, format, modified },
            given: given.into(),
            source,
        }
    }

    /// Whether it may be a model that generates.
    pub fn generates(&self) -> bool {
        self.entry.summary.as_ref().is_some_and(|summary| summary.task.is_none())
    }

    fn is_still_at(&self, path: &Path) -> bool {
        matches!(&self.source, Source::Files(own) if own == path) && modified(path) == Some(self.entry.modified)
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).ok()
}

/// What the hub's cache, Ollama and LM Studio have. The files of the `known` ones are not read again.
pub fn downloaded(known: &[Offer]) -> Vec<Offer> {
    let cached = ternion_hub::list_cache(CHECKS).inspect_err(|why| tracing::warn!("{why}")).unwrap_or_default().1;
    let cached =
        cached.into_iter().filter(|it| !it.is_damaged).filter_map(|it| Some((it.name, Vec::new(), it.place?.1)));
    let foreign = ternion_hub::list_foreign().into_iter().map(|it| (it.name, it.aliases, it.path));
    let mut offers: Vec<Offer> = Vec::new();
    for (name, aliases, path) in cached.chain(foreign) {
        let Ok(path) = std::path::absolute(path) else { continue };
        if offers.iter().all(|earlier| earlier.entry.name != name) {
            let same = known.iter().find(|offer| offer.entry.name == name && offer.is_still_at(&path));
            let mut offer = same.cloned().unwrap_or_else(|| Offer::new(&name, &name, Source::Files(path)));
            offer.entry.aliases = aliases;
            offers.push(offer);
        }
    }
    offers
}
