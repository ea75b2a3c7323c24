//! An adapter by its hub name.

use std::path::{Path, PathBuf};

use ternion_formats::{adapter, file};

use crate::cache::{self, Cache};
use crate::client::Client;
use crate::fetch::is_gguf;
use crate::name::Name;
use crate::snapshot::Snapshot;
use crate::{Checks, Error, Progress, Purpose, Result, Settings};

/// Gives its folder, or its GGUF file. A cached copy does if the hub cannot be asked.
pub fn fetch(name: Name, checks: Checks, settings: &Settings, progress: &mut dyn Progress) -> Result<PathBuf> {
    let cache = Cache::new(&settings.cache, name.model);
    let cached = cache.commit(name.revision_or_main()).and_then(|commit| within(&cache.snapshot(&commit), name));
    if settings.offline || cached.is_some() && name.pinned().is_some() {
        let reason = format!("HF_HUB_OFFLINE is set, but {} has no copy of it", settings.cache.display());
        return cached.ok_or_else(|| Error::NotFound { model: name.to_string(), reason });
    }
    let connection = settings.connection.as_ref().map_err(|why| Error::Environment(why.clone()))?;
    let client = Client::new(connection, name, cached.is_some());
    let mut update = || {
        let snapshot =
            Snapshot { client: &client, cache: &cache, purpose: Purpose::Adapt, checks, commit: client.commit()? };
        let mut files = if name.quant.is_none() { snapshot.files_of_adapter()? } else { Vec::new() };
        if files.is_empty() {
            files.push(choose(name, client.list()?.files)?);
        }
        snapshot.fill_with(&files, progress)?;
        cache.set_commit(name.revision_or_main(), &snapshot.commit)?;
        let folder = cache.snapshot(&snapshot.commit);
        Ok(if let [gguf] = &files[..] { folder.join(gguf) } else { folder })
    };
    match (update(), cached) {
        (Err(error), Some(path)) if !matches!(error, Error::Name(_)) => {
            tracing::warn!("using the cached copy of {name}, which could not be checked or updated");
            tracing::debug!("{error}");
            Ok(path)
        }
        (result, _) => result,
    }
}

fn within(snapshot: &Path, name: Name) -> Option<PathBuf> {
    let has = |file: &str| snapshot.join(file).is_file();
    if name.quant.is_none() && has(adapter::CONFIG) && adapter::WEIGHTS.into_iter().any(has) {
        return Some(snapshot.into());
    }
    choose(name, cache::sizes(snapshot, usize::MAX)).ok().map(|file| snapshot.join(file))
}

/// The one GGUF file, or the one whose name ends in what follows the colon.
fn choose(name: Name, files: Vec<(String, u64)>) -> Result<String> {
    let end = format!("{}.gguf", name.quant.unwrap_or_default().to_lowercase());
    let all =
        Vec::from_iter(files.into_iter().map(|(path, _)| path).filter(|it| is_gguf(it) && file::stays_inside(it)));
    // `F16` must not mean `BF16`.
    let is_meant = |path: &&String| {
        let rest = path.to_lowercase().strip_suffix(&end).map(str::to_owned);
        rest.is_some_and(|rest| name.quant.is_none() || !rest.ends_with(char::is_alphanumeric))
    };
    match Vec::from_iter(all.iter().filter(is_meant))[..] {
        [only] => Ok(only.clone()),
        _ if all.is_empty() => Err(Error::Name(format!(
            "{name} is no adapter: it has no {} with weights, and no GGUF file",
            adapter::CONFIG
        ))),
        _ => Err(Error::Name(format!("{name} has the GGUF files {all:?}; give the end of one's name after a colon"))),
    }
}
