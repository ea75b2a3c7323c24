//! LM Studio's folder, which has `PUBLISHER/REPOSITORY` for each download: GGUF files, or a model in MLX's format.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use ternion_formats::file;
use ternion_formats::json::Object;

use super::{Foreign, Owner};
use crate::{cache, quants};

pub fn list(home: &Path) -> Vec<Foreign> {
    let Some(folder) = models_folder(home) else { return Vec::new() };
    let repository_of = |(path, _): &(String, u64)| {
        let (second_slash, _) = path.match_indices('/').nth(1)?;
        Some(path[..second_slash].to_owned())
    };
    let repositories = BTreeSet::from_iter(cache::sizes(&folder, 4).iter().filter_map(repository_of));
    let mut found =
        Vec::from_iter(repositories.iter().flat_map(|repository| models_of(&folder.join(repository), repository)));

    // Each keeps the names that no other has, and goes by the first of those.
    let mut uses = HashMap::new();
    found.iter().flat_map(|model| &model.aliases).for_each(|name| *uses.entry(name.to_lowercase()).or_insert(0) += 1);
    found.retain_mut(|model| {
        model.aliases.retain(|name| uses[&name.to_lowercase()] == 1);
        let first = (!model.aliases.is_empty()).then(|| model.aliases.remove(0));
        first.map(|name| model.name = name).is_some()
    });
    found
}

fn models_folder(home: &Path) -> Option<PathBuf> {
    let pointed = file::read_text(&home.join(".lmstudio-home-pointer")).ok().map(|path| path.trim().into());
    let own_home = pointed
        .into_iter()
        .chain([".lmstudio", ".cache/lm-studio"].map(|it| home.join(it)))
        .find(|it: &PathBuf| it.is_dir())?;
    let settings = Object::read(&own_home.join("settings.json")).ok();
    let moved = settings.and_then(|settings| Some(PathBuf::from(settings.get("downloadsFolder")?.as_str()?)));
    Some(moved.filter(|folder| folder.is_dir()).unwrap_or_else(|| own_home.join("models")))
}

/// Each has all the names that could mean it as its aliases, from the shortest.
fn models_of(folder: &Path, repository: &str) -> Vec<Foreign> {
    let lowered = repository.rsplit('/').next().unwrap_or_default().to_lowercase();
    let key = lowered.trim_end_matches("-gguf");
    let model = |aliases, path, bytes| Foreign {
        name: String::new(),
        aliases,
        owner: Owner::LmStudio,
        path,
        bytes,
        modelfile: Default::default(),
    };
    let of_gguf = |choice: quants::Choice| {
        let with_quant = format!("{key}@{}", choice.tag.to_lowercase());
        let as_embedders = [key, &with_quant].map(|name| format!("text-embedding-{name}"));
        let as_on_hub =
            [repository.into(), format!("{repository}:{}", choice.tag), format!("{repository}/{}", choice.files[0])];
        let names = [key.into(), with_quant].into_iter().chain(as_on_hub).chain(as_embedders);
        model(names.collect(), folder.join(&choice.files[0]), choice.bytes)
    };
    let mut models = Vec::from_iter(quants::cached_choices(folder).into_iter().filter(|it| it.is_whole).map(of_gguf));
    let weights = cache::sizes(folder, 1).into_iter().filter(|(name, _)| name.ends_with(".safetensors"));
    let bytes: u64 = weights.map(|(_, bytes)| bytes).sum();
    if bytes > 0 && folder.join(file::CONFIG).is_file() {
        models.push(model(vec![key.into(), repository.into()], folder.into(), bytes));
    }
    models
}
