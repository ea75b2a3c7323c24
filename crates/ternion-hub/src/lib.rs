//! From a model's name to its files, by way of the Hugging Face hub if need be.
//!
//! This crate knows no model family. It asks its caller's [`Checks`] whether a config or a header is worth the weights.
//!
//! It is internal to Ternion, and its API may change in any release.

mod adapters;
mod address;
mod cache;
mod checksum;
mod client;
mod download;
mod edit;
mod error;
mod fetch;
mod foreign;
mod integrity;
mod inventory;
mod name;
mod outline;
mod purpose;
mod quants;
mod removal;
mod settings;
mod snapshot;
mod suggestions;
#[cfg(test)]
mod tests;
mod transport;

use std::path::{Path, PathBuf};

use ternion_formats::gguf::SideFile;
use ternion_formats::{adapter, file};

pub use error::{Error, Result};
pub use foreign::{Foreign, Owner};
pub use inventory::Cached;
use name::Name;
pub use purpose::{Checks, Purpose};
use settings::Settings;

const FORM: &str = "a hub name of the form `owner/name`, with an optional `@revision` and `:QUANT`";

/// Follows downloads, one file at a time. Counts are bytes from the start of the file.
pub trait Progress {
    /// `file` is about to be downloaded. `done` is more than zero if an earlier attempt left part of it.
    fn start(&mut self, file: &str, total: u64, done: u64);
    /// The first `done` bytes have arrived. The count goes back only if the server cannot resume.
    fn advance(&mut self, done: u64);
    /// The download has ended, whether or not it succeeded.
    fn finish(&mut self);
}

/// The folder or the first GGUF file of `model`, which is a path already, or else a hub name or address, or a
/// name that Ollama or LM Studio has for one of its downloads.
///
/// A hub model is downloaded into the cache that Python's `huggingface_hub` uses. Once it is there, this only looks
/// for a newer revision, and does without the answer if none comes. No weights are downloaded that plainly cannot
/// serve `purpose`.
pub fn locate(purpose: Purpose, checks: Checks, model: &str, progress: &mut dyn Progress) -> Result<PathBuf> {
    let path = Path::new(model);
    let name = address::as_name(model);
    let located = if purpose == Purpose::Pull {
        fetch::fetch(hub_name(&name, checks)?, purpose, checks, &Settings::from_environment()?, progress)
    } else if path.is_dir() {
        within_folder(path)
    } else if path.exists() {
        Ok(path.into())
    } else if let Some(foreign) = find_foreign(model) {
        if Name::parse(model).is_some() {
            tracing::warn!("using {}'s copy of {model}; `ternion pull {model}` fetches the hub's", foreign.owner);
        }
        Ok(foreign.path)
    } else if let Some(name) = Name::parse(&name) {
        fetch::fetch(name, purpose, checks, &Settings::from_environment()?, progress)
    } else {
        Err(Error::NotFound {
            model: model.into(),
            reason: format!("it is not {FORM}, nor a name that `ternion list` shows"),
        })
    };
    match located {
        Err(Error::NotFound { model, reason }) => {
            Err(Error::NotFound { model, reason: reason + &suggest(&name, checks) })
        }
        other => other,
    }
}

/// The end of an error message, with the other downloaded models that `model` may have been meant for.
fn suggest(model: &str, checks: Checks) -> String {
    let repository = |name| Name::parse(name).map(|name| name.model);
    let cached = list_cache(checks).unwrap_or_default().1;
    // The error then lists what the cache has of that repository.
    if cached.iter().any(|it| repository(&it.name) == repository(model)) {
        return String::new();
    }
    let others = cached.iter().filter(|it| it.place.is_some());
    suggestions::offer(model, others.map(|it| it.name.clone()).chain(list_foreign().into_iter().map(|it| it.name)))
}

/// The draft head that was published with the GGUF file `model`: beside it, or where its release keeps those.
pub fn find_draft_head(model: &Path) -> Option<PathBuf> {
    let model = std::path::absolute(model).ok()?;
    let mut folders = quants::head_folders(model.parent()?).into_iter();
    let name = model.file_name()?.to_string_lossy();
    folders.find_map(|folder| Some(folder.join(quants::draft_head(cache::sizes(&folder, 1), &name)?)))
}

/// The mmproj file that was published with the GGUF file `model`, or that Ollama keeps for it.
pub fn find_mmproj(model: &Path) -> Option<PathBuf> {
    let model = std::path::absolute(model).ok()?;
    let name = model.file_name()?.to_string_lossy();
    if name.starts_with("sha256-") {
        return list_foreign().into_iter().filter(|foreign| foreign.path == model).find_map(Foreign::mmproj);
    }
    let mut folders = quants::release_folders(model.parent()?);
    folders.find_map(|folder| Some(folder.join(quants::mmproj(cache::sizes(folder, 1), &name)?)))
}

/// The folder or the file of `adapter`, which is a path already, or else a hub name.
pub fn locate_adapter(checks: Checks, adapter: &str, progress: &mut dyn Progress) -> Result<PathBuf> {
    if Path::new(adapter).exists() {
        return Ok(adapter.into());
    }
    let unknown = || Error::NotFound { model: adapter.into(), reason: format!("it is not {FORM}") };
    let name = address::as_name(adapter);
    adapters::fetch(Name::parse(&name).ok_or_else(unknown)?, checks, &Settings::from_environment()?, progress)
}

/// For a hub name that would have to be downloaded: a copy in `room` whose weights are only their shapes.
pub fn outline(checks: Checks, model: &str, room: &Path, progress: &mut dyn Progress) -> Result<Option<PathBuf>> {
    let name = address::as_name(model);
    let Some(name) = Name::parse(&name).filter(|_| !Path::new(model).exists() && find_foreign(model).is_none()) else {
        return Ok(None);
    };
    let settings = Settings::from_environment()?;
    if settings.offline || inventory::find(&cache::Cache::new(&settings.cache, name.model), name).is_some() {
        return Ok(None);
    }
    fetch::fetch(name, Purpose::Outline, checks, &Settings { cache: room.into(), ..settings }, progress).map(Some)
}

/// The cache's folder, and the models in it by name.
pub fn list_cache(checks: Checks) -> Result<(PathBuf, Vec<Cached>)> {
    let root = Settings::from_environment()?.cache;
    inventory::list(&root, checks).map(|models| (root, models))
}

/// What Ollama and LM Studio have downloaded.
pub fn list_foreign() -> Vec<Foreign> {
    foreign::list(|name| std::env::var_os(name), std::env::home_dir())
}

/// The one of those that `model` stands for. A path, and a model in the hub's cache, go first.
pub fn find_foreign(model: &str) -> Option<Foreign> {
    let is_cached = |name: Name| {
        let settings = Settings::from_environment();
        settings.is_ok_and(|it| inventory::find(&cache::Cache::new(&it.cache, name.model), name).is_some())
    };
    if Path::new(model).exists() || Name::parse(&address::as_name(model)).is_some_and(is_cached) {
        return None;
    }
    list_foreign().into_iter().find(|foreign| foreign.answers_to(model))
}

/// Deletes a model from the cache, or only the revision or quantization that is named. Gives the bytes freed.
pub fn remove_from_cache(checks: Checks, model: &str) -> Result<u64> {
    if let Some(Foreign { owner, .. }) = find_foreign(model) {
        return Err(Error::Name(format!(
            "{model} belongs to {owner}, whose files Ternion never changes; remove it there"
        )));
    }
    let name = address::as_name(model);
    match removal::remove(&Settings::from_environment()?.cache, hub_name(&name, checks)?, checks) {
        Err(Error::Name(refusal)) => Err(Error::Name(refusal + &suggest(&name, checks))),
        other => other,
    }
}

fn hub_name(model: &str, checks: Checks) -> Result<Name<'_>> {
    Name::parse(model).ok_or_else(|| Error::Name(format!("`{model}` is not {FORM}{}", suggest(model, checks))))
}

/// A folder that is no safetensors checkpoint stands for its GGUF model.
fn within_folder(folder: &Path) -> Result<PathBuf> {
    let has = |name| file::is_listed(&folder.join(name));
    if has(file::CONFIG) && (has(file::WEIGHTS) || has(file::WEIGHTS_INDEX)) {
        return Ok(folder.into());
    }
    let files = cache::sizes(folder, 1);
    let has_gguf = files.iter().any(|(name, _)| fetch::is_gguf(name));
    let mut choices = quants::candidates(files);
    // Loading says what a lone file is.
    if choices.len() > 1 {
        choices.retain(|choice| {
            let path = folder.join(&choice.files[0]);
            let side = SideFile::at(&path);
            if side == Some(SideFile::Adapter) {
                tracing::warn!("{} is an adapter, and is not applied", path.display());
            }
            side.is_none()
        });
    }
    match &choices[..] {
        [] if has_gguf && !has(adapter::CONFIG) => {
            Err(Error::file(folder, "the GGUF files in this folder go with a model, and none of them is one"))
        }
        [] => Ok(folder.into()),
        [only] => {
            adapter::warn_if_in(folder);
            Ok(folder.join(&only.files[0]))
        }
        several => {
            let menu = quants::menu(several, |choice| folder.join(&choice.files[0]).display().to_string());
            Err(Error::file(folder, format_args!("this folder has several GGUF models; give one of them:{menu}")))
        }
    }
}
