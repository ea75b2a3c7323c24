//! Adapters that are given as a model, or lie beside one. A model is never run as if one were not there.

use std::path::Path;

use super::{CONFIG, WEIGHTS};
use crate::json::Object;
use crate::{Error, Result, file};

/// The remedy for an adapter that is mixed up with its base.
pub(crate) const MERGE: &str = "merge it into its base model, with PEFT's `merge_and_unload` or with `mlx_lm.fuse`";

/// Refuses a folder that is an adapter, or has one that transformers would apply to its weights.
pub fn check(folder: &Path) -> Result<()> {
    let has = |name: &str| file::is_listed(&folder.join(name));
    let has_base = has(file::WEIGHTS) || has(file::WEIGHTS_INDEX);
    let has_config = has(CONFIG);
    let has_weights = WEIGHTS.into_iter().any(has);
    if has_base && has_config && has_weights {
        let remedy = "move the adapter's files out of the folder";
        return Err(beside_base(&folder.display().to_string(), remedy));
    }
    if !has_base && (has_config || has_weights) {
        return Err(alone(&folder.display().to_string(), &folder.join(CONFIG)));
    }
    // A merge often leaves one of the two behind, and nothing can apply that.
    warn_if_in(folder);
    Ok(())
}

/// For a folder whose model runs all the same.
pub fn warn_if_in(folder: &Path) {
    let mut paths = [CONFIG].into_iter().chain(WEIGHTS).map(|name| folder.join(name));
    if let Some(path) = paths.find(|path| file::is_listed(path)) {
        tracing::warn!("{} belongs to an adapter, which is not applied", path.display());
    }
}

/// The refusal of an adapter that comes without its base model, which `config` may name.
pub fn alone(name: &str, config: &Path) -> Error {
    let config = Object::read(config).ok();
    // The first key is PEFT's, and the second mlx-lm's.
    let base = ["base_model_name_or_path", "model"].into_iter().find_map(|key| config.as_ref()?.get(key)?.as_str());
    let base = base.filter(|base| !base.is_empty()).map(|base| format!(" for {base:.200}")).unwrap_or_default();
    Error::Adapter(format!("{name} is a LoRA adapter{base}; give its base as the model, and this with --adapter"))
}

/// The refusal of an adapter beside its base weights. `remedy` says how to run those alone.
pub fn beside_base(name: &str, remedy: &str) -> Error {
    Error::Adapter(format!(
        "{name} has a LoRA adapter ({CONFIG}) beside its weights, so it is unclear which is meant; {remedy}, and give \
         the adapter with --adapter if it is wanted"
    ))
}
