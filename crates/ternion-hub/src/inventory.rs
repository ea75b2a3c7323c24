//! What the cache holds that can be run.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ternion_formats::gguf::SideFile;
use ternion_formats::json::Object;
use ternion_formats::{file, pipeline, shards};

use crate::cache::{self, Cache};
use crate::integrity::{self, State};
use crate::name::{MAIN, Name};
use crate::{Checks, Error, Result, quants};

/// A model in the cache, or what an unfinished download has left of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cached {
    /// The hub name that loads or removes it.
    pub name: String,
    /// The size of its files, of which revisions may share some.
    pub bytes: u64,
    /// Its commit, and its folder or first GGUF file, unless it is unfinished.
    pub place: Option<(String, PathBuf)>,
    /// Whether one of its files is not what was downloaded.
    pub is_damaged: bool,
}

/// A model that has all of its files, whatever state they are in.
pub struct Stored {
    /// Its folder or first GGUF file.
    pub path: PathBuf,
    files: Vec<PathBuf>,
}

impl Stored {
    fn safetensors(folder: &Path) -> Option<Self> {
        let has = |name: &str| file::is_listed(&folder.join(name));
        let mut names = vec![file::CONFIG.to_owned()];
        names.extend(needs_tokenizer(folder).then(|| file::tokenizer_in(folder).to_owned()));
        // Its special tokens are nowhere else.
        let needs_config = names.iter().any(|name| name == file::TIKTOKEN);
        if needs_config && !has(file::TOKENIZER_CONFIG) {
            return None;
        }
        if !has(file::WEIGHTS) && has(file::WEIGHTS_INDEX) {
            let index = folder.join(file::WEIGHTS_INDEX);
            match shards::names_in(&index) {
                Ok(shards) => names.extend(shards),
                Err(_) if integrity::inspect(&index) == State::Intact => return None,
                Err(_) => {}
            }
            names.push(file::WEIGHTS_INDEX.into());
        } else {
            names.push(file::WEIGHTS.into());
        }
        names.extend(file::OPTIONAL.into_iter().filter(|name| has(name)).map(String::from));
        if has(pipeline::MODULES) {
            let of_modules = pipeline::files_of_modules(folder).unwrap_or_default();
            let own = [pipeline::MODULES].into_iter().chain(pipeline::SETTINGS).map(String::from);
            names.extend(own.chain(of_modules).filter(|name| has(name)));
        }
        let files = names.iter().map(|name| folder.join(name)).collect();
        names.iter().all(|name| has(name)).then(|| Self { path: folder.into(), files })
    }

    fn gguf(folder: &Path, choice: &quants::Choice) -> Option<Self> {
        let files: Vec<_> = choice.files.iter().map(|name| folder.join(name)).collect();
        choice.is_whole.then(|| Self { path: files[0].clone(), files })
    }

    /// Each file that is not intact.
    pub fn damage(&self) -> impl Iterator<Item = (&Path, State)> {
        let states = self.files.iter().map(|path| (path.as_path(), integrity::inspect(path)));
        states.filter(|&(_, state)| state != State::Intact)
    }
}

/// A draft head has its model's tokenizer.
pub fn needs_tokenizer(folder: &Path) -> bool {
    !Object::read(&folder.join(file::CONFIG)).is_ok_and(|config| SideFile::of_config(&config).is_some())
}

/// The complete copy of `name`, if there is one.
pub fn find(cache: &Cache, name: Name) -> Option<Stored> {
    let mut commits = Vec::from_iter(cache.commit(name.revision_or_main()));
    // Fetching one quantization moves the branch on, and must not hide those that came before.
    if name.quant.is_some() && name.revision.is_none() {
        let refs = cache.refs();
        commits.extend(cache.commits().into_iter().filter(|commit| refs.iter().all(|(_, named)| named != commit)));
    }
    commits.iter().map(|commit| cache.snapshot(commit)).find_map(|folder| {
        let gguf =
            || Stored::gguf(&folder, &quants::pick_cached(&folder, &quants::cached_choices(&folder), name.quant)?);
        name.quant.is_none().then(|| Stored::safetensors(&folder)).flatten().or_else(gguf)
    })
}

/// Leaves out what Python keeps there for other kinds of model.
pub fn list(root: &Path, checks: Checks) -> Result<Vec<Cached>> {
    let entries = match fs::read_dir(root) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.map_err(Error::io(root))?,
    };
    let models = entries.flatten().filter_map(|entry| cache::model_of(entry.file_name().to_str()?));
    let mut all: Vec<_> = models.flat_map(|model| contents(&Cache::new(root, &model), checks)).collect();
    all.sort_by_cached_key(|cached| cached.name.to_lowercase());
    Ok(all)
}

/// The end of an error message, with the names that the cache does have.
pub fn offer(cache: &Cache, checks: Checks) -> String {
    let whole = contents(cache, checks).into_iter().filter(|cached| cached.place.is_some());
    let lines: String = whole.map(|cached| format!("\n  {}", cached.name)).collect();
    if lines.is_empty() { lines } else { format!("; it has these:{lines}") }
}

fn contents(cache: &Cache, checks: Checks) -> Vec<Cached> {
    let refs = cache.refs();
    let mut found = Vec::new();
    let mut counted = HashSet::new();
    for commit in cache.commits() {
        let folder = cache.snapshot(&commit);
        let names = refs.iter().filter(|(_, named)| *named == commit).map(|(name, _)| name);
        let revision = Some(names.min_by_key(|&name| name != MAIN).unwrap_or(&commit).as_str());
        let mut add = |quant: Option<&str>, stored: Stored| {
            let name = Name { model: &cache.model, revision: revision.filter(|&it| it != MAIN), quant }.to_string();
            let bytes = stored.files.iter().map(|path| file::len(path)).sum();
            let is_damaged = stored.damage().next().is_some();
            counted.extend(stored.files.iter().filter_map(|path| cache::etag_of(path)));
            found.push(Cached { name, bytes, place: Some((commit.clone(), stored.path)), is_damaged });
        };
        let config = folder.join(file::CONFIG);
        let is_runnable = || Object::read(&config).and_then(|config| (checks.config)(&config)).is_ok();
        if let Some(stored) = Stored::safetensors(&folder)
            && (is_runnable() || integrity::inspect(&config) != State::Intact)
        {
            add(None, stored);
        }
        let (files, models) = (cache::sizes(&folder, usize::MAX), quants::cached_choices(&folder));
        // A head that came with a model counts as part of it.
        let of_models =
            Vec::from_iter(models.iter().filter_map(|it| quants::draft_head(files.iter().cloned(), &it.files[0])));
        let heads = quants::heads(files, &models);
        for choice in models.iter().chain(heads.iter().filter(|head| !of_models.contains(&head.files[0]))) {
            let Some(mut stored) = Stored::gguf(&folder, choice) else { continue };
            stored
                .files
                .extend(crate::find_draft_head(&stored.path).into_iter().chain(crate::find_mmproj(&stored.path)));
            add(Some(&choice.tag), stored);
        }
    }
    if cache.has_unfinished() {
        let bytes = cache.blobs().iter().filter(|(etag, _)| !counted.contains(etag)).map(|(_, bytes)| bytes).sum();
        found.push(Cached { name: cache.model.clone(), bytes, place: None, is_damaged: false });
    }
    found
}
