//! Bringing the files that a model needs into the cache. Weights come last, after all that could show them useless.

use std::path::{Path, PathBuf};

use ternion_formats::gguf::{Header, SideFile};
use ternion_formats::json::Object;
use ternion_formats::{adapter, file, pipeline, shards};

use crate::cache::Cache;
use crate::client::{Client, Description, RemoteFile};
use crate::edit::Edit;
use crate::integrity::{self, State};
use crate::inventory::needs_tokenizer;
use crate::{Checks, Progress, Purpose, Result, cache, download, outline};

pub const ABSENT: &str = "the model has no such file";

/// One commit of a model, on the hub and in the cache.
pub struct Snapshot<'a> {
    pub client: &'a Client<'a>,
    pub cache: &'a Cache,
    pub purpose: Purpose,
    pub checks: Checks,
    pub commit: String,
}

/// Where a file that exists is to be had.
enum Origin {
    Cache(PathBuf),
    Hub(RemoteFile),
}

impl Snapshot<'_> {
    /// A file without which this is no safetensors checkpoint. Many GGUF releases have a config.json too.
    pub fn lack_of_safetensors(&self) -> Result<Option<&'static str>> {
        if !self.exists(file::CONFIG)? {
            return Ok(Some(file::CONFIG));
        }
        Ok((!self.exists(file::WEIGHTS)? && !self.exists(file::WEIGHTS_INDEX)?).then_some(file::WEIGHTS))
    }

    /// Refuses a commit that has no weights of its own, if it is an adapter.
    pub fn refuse_lone_adapter(&self, progress: &mut dyn Progress) -> Result<()> {
        let Some(config) = self.find(adapter::CONFIG)? else { return Ok(()) };
        self.obtain(&config, progress)?;
        Err(adapter::alone(&self.client.name.to_string(), &self.path(adapter::CONFIG)).into())
    }

    /// An adapter's config is kept, so that a copy which is loaded without the hub shows that there is one.
    fn refuse_added_adapter(&self, progress: &mut dyn Progress) -> Result<()> {
        let Some(config) = self.find_optional(adapter::CONFIG)? else { return Ok(()) };
        self.obtain(&config, progress)?;
        for name in adapter::WEIGHTS {
            if self.path(name).is_file() || self.find_optional(name)?.is_some() {
                let name = self.client.name;
                let remedy = format!("use `hf download {} --exclude 'adapter*' --local-dir DIR`", name.model);
                return Err(adapter::beside_base(&name.to_string(), &remedy).into());
            }
        }
        Ok(())
    }

    /// An adapter's settings and its safetensors, or nothing unless it has both.
    pub fn files_of_adapter(&self) -> Result<Vec<String>> {
        for weights in adapter::WEIGHTS.into_iter().filter(|name| name.ends_with(".safetensors")) {
            if self.exists(adapter::CONFIG)? && self.exists(weights)? {
                return Ok(vec![adapter::CONFIG.into(), weights.into()]);
            }
        }
        Ok(Vec::new())
    }

    /// Brings an adapter's files. A GGUF file that is none is refused by its header.
    pub fn fill_with(&self, names: &[String], progress: &mut dyn Progress) -> Result<()> {
        let files = self.require_all(names)?;
        let check = || match &files[..] {
            [gguf] if SideFile::of_part(&self.header(gguf)?) != Some(SideFile::Adapter) => {
                Err(self.client.error(&names[0], "this GGUF file is no adapter"))
            }
            _ => Ok(()),
        };
        self.obtain_weights(&files, check, progress)
    }

    /// Gives the folder.
    pub fn fill_with_safetensors(&self, progress: &mut dyn Progress) -> Result<PathBuf> {
        let folder = self.cache.snapshot(&self.commit);
        self.obtain(&self.require(file::CONFIG)?, progress)?;
        self.purpose.check_config(self.checks, &folder.join(file::CONFIG))?;
        self.refuse_added_adapter(progress)?;
        if needs_tokenizer(&folder) {
            self.obtain_tokenizer(progress)?;
        }
        self.obtain_any(file::OPTIONAL.into_iter().chain([pipeline::MODULES]), progress)?;
        if Object::read(&folder.join(file::CONFIG))?.mentions("vision_config") {
            self.obtain_any(file::PROCESSORS, progress)?;
        }
        if self.path(pipeline::MODULES).is_file() {
            self.obtain_any(pipeline::SETTINGS, progress)?;
            self.obtain_any(pipeline::files_of_modules(&folder)?, progress)?;
        }
        let weights = match self.find_optional(file::WEIGHTS)? {
            Some(single) => vec![single],
            None => {
                self.obtain(&self.require(file::WEIGHTS_INDEX)?, progress)?;
                self.require_all(shards::names_in(&folder.join(file::WEIGHTS_INDEX))?)?
            }
        };
        let check = || {
            let bytes = weights.iter().map(Origin::len).fold(0, u64::saturating_add);
            self.purpose.check_safetensors(
                self.checks,
                &self.client.name.to_string(),
                &folder.join(file::CONFIG),
                bytes,
            )
        };
        self.obtain_weights(&weights, check, progress).map(|()| folder)
    }

    /// Kimi has tiktoken's file in place of the usual one, and its special tokens only in the tokenizer's config.
    fn obtain_tokenizer(&self, progress: &mut dyn Progress) -> Result<()> {
        let files = match self.find_optional(file::TOKENIZER)? {
            Some(usual) => vec![usual],
            None if self.exists(file::TIKTOKEN)? => self.require_all([file::TIKTOKEN, file::TOKENIZER_CONFIG])?,
            None => vec![self.require(file::TOKENIZER)?],
        };
        files.iter().try_for_each(|source| self.obtain(source, progress))
    }

    /// Those of `names` that the model has.
    fn obtain_any(&self, names: impl IntoIterator<Item: AsRef<str>>, progress: &mut dyn Progress) -> Result<()> {
        for name in names {
            self.find_optional(name.as_ref())?.iter().try_for_each(|source| self.obtain(source, progress))?;
        }
        Ok(())
    }

    /// Gives the first of the parts.
    pub fn fill_with_gguf(&self, names: &[String], progress: &mut dyn Progress) -> Result<PathBuf> {
        let parts = self.require_all(names)?;
        let check = || {
            let headers = parts.iter().map(|part| self.header(part)).collect::<Result<Vec<_>>>()?;
            headers.first().map_or(Ok(()), self.checks.gguf)?;
            self.purpose.check_gguf(&self.client.name.to_string(), &headers)
        };
        self.obtain_weights(&parts, check, progress).map(|()| self.path(&names[0]))
    }

    /// Brings the draft head `name`, unless the file `model` has one within it, or it would not run.
    pub fn fill_with_draft_head(&self, name: &str, model: &Path, progress: &mut dyn Progress) -> Result<()> {
        let head = [self.require(name)?];
        if let [Origin::Hub(_)] = head {
            let metadata = self.header(&Origin::Cache(model.into()))?.metadata;
            let has_layers =
                |key: &str| key.ends_with(".nextn_predict_layers") && metadata.get(key).is_some_and(|it| it != 0);
            if metadata.keys().any(has_layers) || !(self.checks.runs_head)(&self.header(&head[0])?) {
                return Ok(());
            }
        }
        self.obtain_weights(&head, || Ok(()), progress)
    }

    /// Brings the mmproj file `name`, unless its tower would not run.
    pub fn fill_with_mmproj(&self, name: &str, progress: &mut dyn Progress) -> Result<()> {
        let file = [self.require(name)?];
        if matches!(file, [Origin::Hub(_)])
            && let Err(why) = (self.checks.mmproj)(&self.header(&file[0])?)
        {
            tracing::info!("the vision tower is not fetched: {why}");
            return Ok(());
        }
        self.obtain_weights(&file, || Ok(()), progress)
    }

    fn header(&self, part: &Origin) -> Result<Header> {
        Ok(match part {
            Origin::Cache(path) => file::open(path).and_then(|(file, len)| Header::read(path, file, len)),
            Origin::Hub(remote) => {
                let (_, start) = self.client.read(remote, 0)?;
                Header::read(&Path::new(self.client.name.model).join(&remote.name), start, remote.len)
            }
        }?)
    }

    /// With nothing to download there is no `check`, since loading makes an exact one.
    fn obtain_weights(
        &self,
        all: &[Origin],
        check: impl Fn() -> Result<()>,
        progress: &mut dyn Progress,
    ) -> Result<()> {
        if self.purpose == Purpose::Outline {
            return all.iter().try_for_each(|source| match source {
                Origin::Cache(_) => Ok(()),
                Origin::Hub(remote) => outline::write(self.client, remote, &self.path(&remote.name)),
            });
        }
        let to_come = |source: &Origin| match source {
            Origin::Cache(_) => 0,
            Origin::Hub(remote) => download::bytes_to_come(remote, &self.cache.blob(&remote.etag)),
        };
        let to_come = all.iter().map(to_come).fold(0, u64::saturating_add);
        if to_come > 0 {
            check()?;
            let remedy = "free some with `ternion rm`, or set HF_HUB_CACHE to a folder on another disk";
            file::expect_space(self.cache.folder(), to_come, remedy)?;
        }
        all.iter().try_for_each(|source| self.obtain(source, progress))
    }

    fn obtain(&self, source: &Origin, progress: &mut dyn Progress) -> Result<()> {
        let Origin::Hub(remote) = source else { return Ok(()) };
        let _lock = self.cache.lock(&remote.etag)?;
        let path = self.path(&remote.name);
        let blob = self.cache.blob(&remote.etag);
        let is_linked = cache::etag_of(&path).is_some_and(|etag| etag == remote.etag);
        // Another process may have done the work while this one waited. Without links, the snapshot has the file.
        if !is_linked && download::holds(&path, remote, true) {
            return Ok(());
        }
        let replaced = Edit::read(if path.is_file() { &path } else { &blob }, &path);
        if !download::holds(&blob, remote, is_linked || self.purpose == Purpose::Pull) {
            download::download(self.client, remote, &blob, progress)?;
        }
        replaced.map_or(Ok(()), |edit| edit.keep_unless_part_of(&blob))?;
        if is_linked && path.is_file() { Ok(()) } else { self.cache.link(&self.commit, &remote.name, &remote.etag) }
    }

    /// `pull` holds a cached file against the hub's in full. A run asks only about one that is plainly broken.
    fn recheck(&self, name: &str) -> Result<Origin> {
        let path = self.path(name);
        if self.purpose != Purpose::Pull && integrity::inspect(&path) != State::Broken {
            return Ok(Origin::Cache(path));
        }
        tracing::info!("checking {}", path.display());
        match self.client.describe(&self.commit, name)? {
            Description::Present(remote) if !download::holds(&path, &remote, true) => {
                tracing::warn!("the cached {name} is damaged or was changed, so it is fetched again");
                Ok(Origin::Hub(remote))
            }
            Description::Present(_) | Description::Absent { .. } => Ok(Origin::Cache(path)),
        }
    }

    fn look_for(&self, name: &str, remembers_absence: bool) -> Result<Option<Origin>> {
        if self.path(name).is_file() {
            return self.recheck(name).map(Some);
        }
        if self.cache.is_known_absent(&self.commit, name) {
            return Ok(None);
        }
        match self.client.describe(&self.commit, name)? {
            Description::Present(remote) => Ok(Some(Origin::Hub(remote))),
            Description::Absent { is_certain } => {
                if is_certain && remembers_absence {
                    // This only saves the next start a request, so a read-only cache is no reason to fail.
                    let _ = self.cache.record_absent(&self.commit, name);
                }
                Ok(None)
            }
        }
    }

    fn exists(&self, name: &str) -> Result<bool> {
        Ok(self.path(name).is_file() || self.find(name)?.is_some())
    }

    fn find(&self, name: &str) -> Result<Option<Origin>> {
        self.look_for(name, false)
    }

    fn find_optional(&self, name: &str) -> Result<Option<Origin>> {
        self.look_for(name, true)
    }

    fn require(&self, name: &str) -> Result<Origin> {
        self.find(name)?.ok_or_else(|| self.client.error(name, ABSENT))
    }

    fn require_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Origin>> {
        names.into_iter().map(|name| self.require(name.as_ref())).collect()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.cache.snapshot(&self.commit).join(name)
    }
}

impl Origin {
    fn len(&self) -> u64 {
        match self {
            Self::Cache(path) => file::len(path),
            Self::Hub(remote) => remote.len,
        }
    }
}
