//! From a model's name to a folder, by way of the Hugging Face hub if need be.

mod cache;
mod client;
mod download;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use cache::Cache;
use client::Client;
use settings::Settings;

use crate::{Error, ModelConfig, Result, file, shards};

/// Follows downloads, one file at a time. Counts are bytes from the start of the file.
pub trait Progress {
    /// `file` is about to be downloaded. `done` is more than zero if an earlier attempt left part of it.
    fn start(&mut self, file: &str, total: u64, done: u64);
    /// The first `done` bytes have arrived. The count goes back only if the server cannot resume.
    fn advance(&mut self, done: u64);
    /// The download has ended, whether or not it succeeded.
    fn finish(&mut self);
}

/// The folder of `model`, which is a folder already or else a hub name, `owner/name`.
///
/// A hub model is downloaded into the cache that Python's `huggingface_hub` uses. Once it is there, this makes one
/// request, to look for a newer revision, and does without the answer if none comes.
pub fn locate(model: &str, progress: &mut dyn Progress) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        Ok(path.into())
    } else if path.exists() {
        Err(file::not_a_folder(path))
    } else if is_hub_name(model) {
        fetch(model, &Settings::from_environment()?, progress)
    } else {
        Err(Error::NotFound { model: model.into(), reason: "it is not a hub name of the form `owner/name`".into() })
    }
}

/// The hub's own rules, which also make the name safe in a path and in a URL.
fn is_hub_name(model: &str) -> bool {
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_') && part.bytes().all(is_unreserved)
    };
    !model.contains("..")
        && !model.contains("--")
        && model.split_once('/').is_some_and(|(owner, name)| valid(owner) && valid(name))
}

/// Whether `byte` means only itself, both in a path and in a URL.
fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)
}

fn fetch(model: &str, settings: &Settings, progress: &mut dyn Progress) -> Result<PathBuf> {
    let cache = Cache::new(&settings.cache, model);
    let cached = cache.main_commit().map(|commit| cache.snapshot(&commit)).and_then(|folder| {
        match gather(model, &folder, |name| Ok(folder.join(name).is_file())) {
            Ok(()) => Some(Ok(folder)),
            Err(Error::Download { .. }) => None,
            Err(unusable) => Some(Err(unusable)),
        }
    });
    if settings.offline {
        let reason = format!("HF_HUB_OFFLINE is set, but {} has no complete copy of it", settings.cache.display());
        return cached.unwrap_or_else(|| Err(Error::NotFound { model: model.into(), reason }));
    }
    let cached = cached.and_then(Result::ok);
    let client = Client::new(settings, model);
    match (update(model, &client, &cache, cached.is_some(), progress), cached) {
        (Err(error), Some(folder)) => {
            tracing::warn!("using the cached copy of {model}, which could not be checked or updated");
            tracing::debug!("{error}");
            Ok(folder)
        }
        (result, _) => result,
    }
}

/// Brings the cache up to the hub's main branch.
fn update(model: &str, client: &Client, cache: &Cache, hurry: bool, progress: &mut dyn Progress) -> Result<PathBuf> {
    let commit = client.main_commit(hurry)?;
    let folder = cache.snapshot(&commit);
    gather(model, &folder, |name| {
        if folder.join(name).is_file() {
            return Ok(true);
        }
        if cache.is_known_absent(&commit, name) {
            return Ok(false);
        }
        let Some(remote) = client.describe(&commit, name)? else {
            cache.record_absent(&commit, name)?;
            return Ok(false);
        };
        let _lock = cache.lock(&remote.etag)?;
        // Another process may have done the work while this one waited.
        if !folder.join(name).is_file() {
            download::download(client, &remote, &cache.blob(&remote.etag), progress)?;
            cache.link(&commit, name, &remote.etag)?;
        }
        Ok(true)
    })?;
    // Last, so that an interrupted update leaves the previous revision in use.
    cache.set_main_commit(&commit)?;
    Ok(folder)
}

/// Asks `obtain` for each file that a checkpoint needs in `folder`, and it answers whether the file exists. The weights
/// come last, after everything that could show them to be useless.
fn gather(model: &str, folder: &Path, mut obtain: impl FnMut(&str) -> Result<bool>) -> Result<()> {
    const ABSENT: &str = "the model has no such file";
    let require = |file: &str, found: bool, reason: &str| {
        found.then_some(()).ok_or_else(|| Error::Download {
            model: model.into(),
            file: file.into(),
            reason: reason.into(),
        })
    };
    require(file::CONFIG, obtain(file::CONFIG)?, "the model has no such file (GGUF models are not supported yet)")?;
    ModelConfig::read(&folder.join(file::CONFIG))?;
    require(file::TOKENIZER, obtain(file::TOKENIZER)?, ABSENT)?;
    for name in file::OPTIONAL {
        obtain(name)?;
    }
    if !obtain(file::WEIGHTS)? {
        let reason = "the model has no safetensors weights, and .bin and GGUF weights are not supported";
        require(file::WEIGHTS, obtain(file::WEIGHTS_INDEX)?, reason)?;
        for shard in shards::names_in(&folder.join(file::WEIGHTS_INDEX))? {
            require(&shard, obtain(&shard)?, ABSENT)?;
        }
    }
    Ok(())
}
