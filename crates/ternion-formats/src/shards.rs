//! Which files of a folder hold its weights.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::folder::read_header;
use crate::json::Object;
use crate::tensor::Tensor;
use crate::{Error, Result, file};

/// As in transformers, a single file wins over an index.
pub(crate) fn paths(folder: &Path) -> Result<Vec<PathBuf>> {
    let single = folder.join(file::WEIGHTS);
    let index = folder.join(file::WEIGHTS_INDEX);
    if file::is_listed(&single) {
        return Ok(vec![single]);
    }
    if !file::is_listed(&index) {
        let neither = format!("there is no {} or {}", file::WEIGHTS, file::WEIGHTS_INDEX);
        return Err(other_weights(folder).unwrap_or_else(|| Error::file(folder, neither)));
    }
    Ok(names_in(&index)?.iter().map(|shard| folder.join(shard)).collect())
}

/// The tensors of every shard, by name.
pub(crate) fn read_headers(folder: &Path) -> Result<HashMap<String, Arc<Tensor>>> {
    let mut tensors = HashMap::new();
    for shard in paths(folder)? {
        for (name, tensor) in read_header(&shard)? {
            if let Some(earlier) = tensors.insert(name, tensor.clone())
                && !earlier.equals(&tensor)?
            {
                return Err(tensor.error("is also in another shard, with different contents"));
            }
        }
    }
    Ok(tensors)
}

/// The shards that an index names, each a relative path that stays inside the folder.
pub fn names_in(index: &Path) -> Result<BTreeSet<String>> {
    let index = Object::read(index)?;
    let map = index.object("weight_map")?.ok_or_else(|| index.missing("weight_map"))?;
    let shard = |tensor| {
        let name = map.typed(tensor, "the name of a file inside the model's folder", |value| {
            value.as_str().filter(|name| file::stays_inside(name)).map(str::to_owned)
        })?;
        name.ok_or_else(|| map.missing(tensor))
    };
    map.keys().map(shard).collect()
}

/// Explains a folder whose weights are not where, or in the format that, they should be.
pub(crate) fn other_weights(folder: &Path) -> Option<Error> {
    let paths: BTreeSet<_> = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path()).collect();
    let first = |extension: &str| paths.iter().find(|path| path.extension().is_some_and(|found| found == extension));
    if let Some(path) = first("safetensors") {
        let problem =
            format!("a lone weights file must be named {}; shards need {}", file::WEIGHTS, file::WEIGHTS_INDEX);
        let misplaced = !paths.iter().any(|path| path.ends_with(file::WEIGHTS) || path.ends_with(file::WEIGHTS_INDEX));
        return misplaced.then(|| Error::file(path, problem));
    }
    if let Some(path) = first("gguf") {
        return Some(Error::file(path, "this is GGUF; give the file itself, not its folder"));
    }
    let pickle = ["bin", "pth", "pt"].into_iter().find_map(first)?;
    Some(Error::file(pickle, "PyTorch weights are not supported; convert them to safetensors with `save_pretrained`"))
}
