//! Deleting from the cache: links first, and then the blobs that no link is left to.

use std::path::Path;
use std::{fs, io};

use crate::cache::{self, Cache};
use crate::name::Name;
use crate::{Checks, Error, Result, inventory, quants};

/// Gives the bytes freed.
pub fn remove(root: &Path, name: Name, checks: Checks) -> Result<u64> {
    let cache = &Cache::new(root, name.model);
    let is_all = name.revision.is_none() && name.quant.is_none();
    let commits = name.revision.map_or_else(|| cache.commits(), |revision| Vec::from_iter(cache.commit(revision)));
    let mut doomed = Vec::new();
    for folder in commits.iter().map(|commit| cache.snapshot(commit)) {
        let names = match name.quant {
            None => cache::sizes(&folder, usize::MAX).into_iter().map(|(name, _)| name).collect(),
            Some(quant) => {
                let choices = quants::cached_choices(&folder);
                let Some(choice) = quants::pick_cached(&folder, &choices, Some(quant)) else { continue };
                // Its draft head and its vision tower go with it, unless another quantization uses them.
                let files = cache::sizes(&folder, usize::MAX);
                let sides_of = |it: &quants::Choice| {
                    [quants::draft_head(files.clone(), &it.files[0]), quants::mmproj(files.clone(), &it.files[0])]
                        .into_iter()
                        .flatten()
                };
                let is_alone = |side: &String| choices.iter().flat_map(sides_of).filter(|it| it == side).count() == 1;
                choice.files.iter().cloned().chain(sides_of(&choice).filter(is_alone)).collect::<Vec<_>>()
            }
        };
        doomed.extend(names.iter().map(|name| folder.join(name)));
    }
    if doomed.is_empty() && !(cache.folder().try_exists().map_err(Error::io(root))? && is_all) {
        return Err(Error::Name(format!(
            "the cache in {} has no {name}{}",
            root.display(),
            inventory::offer(cache, checks)
        )));
    }
    if let (Some(revision), None) = (name.revision, name.quant)
        && is_one_of_several_names(cache, revision)
    {
        return delete(&cache.reference(revision)).map(|_| 0);
    }

    let mut blobs: Vec<String> = doomed.iter().filter_map(|path| cache::etag_of(path)).collect();
    if is_all {
        blobs = cache.blobs().into_iter().map(|(name, _)| name).collect();
    }
    let mut freed = doomed.iter().map(|path| delete(path)).sum::<Result<u64>>()?;
    if blobs.iter().any(|blob| cache.blob(blob).is_symlink()) {
        tracing::warn!("some files are in a store that huggingface_hub shares among models; `hf cache prune` frees it");
    }
    for blob in &blobs {
        // A download holds this lock from before it looks for a blob until it has linked to it.
        let _lock = cache.lock(blob.strip_suffix(cache::UNFINISHED).unwrap_or(blob))?;
        if !is_linked(cache, blob) {
            freed += delete(&cache.blob(blob))?;
        }
    }
    for commit in commits.iter().filter(|commit| cache::sizes(&cache.snapshot(commit), usize::MAX).is_empty()) {
        cache.traces(commit).iter().try_for_each(|path| delete(path).map(drop))?;
    }
    if is_all || cache.commits().is_empty() && !cache.has_unfinished() {
        delete(cache.folder())?;
    }
    Ok(freed)
}

/// Whether another branch or tag is at the same commit, and so still needs its files.
fn is_one_of_several_names(cache: &Cache, revision: &str) -> bool {
    let refs = cache.refs();
    let Some((_, commit)) = refs.iter().find(|(name, _)| name == revision) else { return false };
    refs.iter().any(|(name, named)| name != revision && named == commit)
}

fn is_linked(cache: &Cache, blob: &str) -> bool {
    cache.commits().iter().map(|commit| cache.snapshot(commit)).any(|folder| {
        let links_to_it = |(name, _): &(String, u64)| cache::etag_of(&folder.join(name)).is_some_and(|it| it == blob);
        cache::sizes(&folder, usize::MAX).iter().any(links_to_it)
    })
}

/// Deletes a file, a link or a folder if it is there, and gives a file's size. No link is followed.
fn delete(path: &Path) -> Result<u64> {
    let deleted = path.symlink_metadata().and_then(|found| match found.is_dir() {
        true => fs::remove_dir_all(path).map(|()| 0),
        false => fs::remove_file(path).map(|()| if found.is_file() { found.len() } else { 0 }),
    });
    match deleted {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        other => other.map_err(Error::io(path)),
    }
}
