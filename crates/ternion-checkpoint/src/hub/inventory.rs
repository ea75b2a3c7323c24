//! What the cache holds that can be run.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::cache::{self, Cache};
use super::name::{MAIN, Name};
use super::quants;
use crate::{Error, ModelConfig, Result, file, shards};

/// A model in the cache, or what an unfinished download has left of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cached {
    /// The hub name that loads or removes it.
    pub name: String,
    /// The size of its files, of which revisions may share some.
    pub bytes: u64,
    /// Its commit, and its folder or first GGUF file, unless it is unfinished.
    pub place: Option<(String, PathBuf)>,
}

/// The complete copy of `name`, if there is one.
pub fn find(cache: &Cache, name: Name) -> Result<Option<PathBuf>> {
    let mut commits = Vec::from_iter(cache.commit(name.revision_or_main()));
    // Fetching one quantization moves the branch on, and must not hide those that came before.
    if name.quant.is_some() && name.revision.is_none() {
        let refs = cache.refs();
        commits.extend(cache.commits().into_iter().filter(|commit| refs.iter().all(|(_, named)| named != commit)));
    }
    for folder in commits.iter().map(|commit| cache.snapshot(commit)) {
        if name.quant.is_none() && safetensors(&folder)?.is_some() {
            return Ok(Some(folder));
        }
        let choices = quants::cached_choices(&folder);
        if let Some(choice) = quants::pick(&choices, name.quant).filter(|choice| choice.is_whole) {
            return Ok(Some(folder.join(&choice.files[0])));
        }
    }
    Ok(None)
}

/// The files of the safetensors checkpoint in `folder`, if all are there.
fn safetensors(folder: &Path) -> Result<Option<Vec<String>>> {
    let has = |name: &str| folder.join(name).is_file();
    let mut names = Vec::from([file::CONFIG, file::TOKENIZER].map(String::from));
    if !has(file::WEIGHTS) && has(file::WEIGHTS_INDEX) {
        names.extend(shards::names_in(&folder.join(file::WEIGHTS_INDEX))?);
        names.push(file::WEIGHTS_INDEX.into());
    } else {
        names.push(file::WEIGHTS.into());
    }
    names.extend(file::OPTIONAL.into_iter().filter(|name| has(name)).map(String::from));
    Ok(names.iter().all(|name| has(name)).then_some(names))
}

/// Leaves out what Python keeps there for other kinds of model.
pub fn list(root: &Path) -> Result<Vec<Cached>> {
    let entries = match fs::read_dir(root) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.map_err(Error::io(root))?,
    };
    let models = entries.flatten().filter_map(|entry| cache::model_of(entry.file_name().to_str()?));
    let mut all: Vec<_> = models.flat_map(|model| contents(&Cache::new(root, &model))).collect();
    all.sort_by_cached_key(|cached| cached.name.to_lowercase());
    Ok(all)
}

/// The end of an error message, with the names that the cache does have.
pub fn offer(cache: &Cache) -> String {
    let whole = contents(cache).into_iter().filter(|cached| cached.place.is_some());
    let lines: String = whole.map(|cached| format!("\n  {}", cached.name)).collect();
    if lines.is_empty() { lines } else { format!("; it has these:{lines}") }
}

fn contents(cache: &Cache) -> Vec<Cached> {
    let (refs, mut found, mut counted) = (cache.refs(), Vec::new(), HashSet::new());
    for commit in cache.commits() {
        let folder = cache.snapshot(&commit);
        let names = refs.iter().filter(|(_, named)| *named == commit).map(|(name, _)| name);
        let revision = Some(names.min_by_key(|&name| name != MAIN).unwrap_or(&commit).as_str());
        let mut add = |quant: Option<&str>, path: PathBuf, files: &[String]| {
            let name = Name { model: &cache.model, revision: revision.filter(|&it| it != MAIN), quant }.to_string();
            let bytes = files.iter().map(|name| file::len(&folder.join(name))).sum();
            counted.extend(files.iter().filter_map(|name| cache::etag_of(&folder.join(name))));
            found.push(Cached { name, bytes, place: Some((commit.clone(), path)) });
        };
        if let Ok(Some(files)) = safetensors(&folder)
            && ModelConfig::read(&folder.join(file::CONFIG)).is_ok()
        {
            add(None, folder.clone(), &files);
        }
        for choice in quants::cached_choices(&folder).iter().filter(|choice| choice.is_whole) {
            add(Some(&choice.tag), folder.join(&choice.files[0]), &choice.files);
        }
    }
    if cache.has_unfinished() {
        let bytes = cache.blobs().iter().filter(|(etag, _)| !counted.contains(etag)).map(|(_, bytes)| bytes).sum();
        found.push(Cached { name: cache.model.clone(), bytes, place: None });
    }
    found
}
