//! The models that a server offers, and what their names mean.

use std::sync::Arc;
use std::time::SystemTime;

use ternion_formats::pipeline::Task;
use ternion_models::Summary;
use ternion_service::{EncoderService, Service};

use super::Prepared;

/// A model that may be asked for, loaded or not.
#[derive(Clone, Debug)]
pub struct Entry {
    /// What requests and responses call it.
    pub name: String,
    /// Other names that requests may give.
    pub aliases: Vec<String>,
    /// Set if it is an adapter: the name of the entry that is loaded for it.
    pub base: Option<String>,
    /// Absent if its files could not be read. Its requests then say why.
    pub summary: Option<Summary>,
    /// `gguf` or `safetensors`.
    pub format: &'static str,
    /// When its files were written.
    pub modified: SystemTime,
}

/// A model that is loaded.
#[derive(Clone)]
pub enum Running {
    /// It generates.
    Generator(Service),
    /// It embeds or reranks.
    Encoder(EncoderService),
}

/// Where a server's models come from. Nothing that a request says reaches it but the name of one of its entries.
pub trait Catalog: Send + Sync {
    /// As of the last refresh.
    fn entries(&self) -> Arc<[Entry]>;

    /// Looks for models that have come or gone. It may read the disk.
    fn refresh(&self) {}

    /// The bytes that the loaded models may take together, on each device.
    fn budgets(&self) -> Vec<u64>;

    /// Whether the device at this place in that list is a GPU.
    fn is_gpu(&self, device: usize) -> bool;

    /// Sizes the model of an entry. It downloads nothing.
    fn prepare(&self, name: &str) -> Result<Prepared<Running>, String>;
}

impl Entry {
    /// The name that its model is loaded under.
    pub(crate) fn loaded_as(&self) -> &str {
        self.base.as_ref().unwrap_or(&self.name)
    }

    /// Whether it may be a model for `task`.
    pub(super) fn may_do(&self, task: Option<Task>) -> bool {
        self.summary.as_ref().is_none_or(|summary| summary.task == task)
    }
}

/// The entry with this name. Failing that, it is the one whose name differs only by case or `:latest`, or adds a tag.
pub fn find<'a>(entries: &'a [Entry], name: &str) -> Option<&'a Entry> {
    let stem = |name: &str| name.to_lowercase().trim_end_matches(":latest").to_owned();
    let wanted = stem(name);
    let is_alike = |own: &String| stem(own) == wanted;
    let only = |matches: &dyn Fn(&Entry) -> bool| {
        let mut found = entries.iter().filter(|entry| matches(entry));
        found.next().filter(|_| found.next().is_none())
    };
    only(&|entry| entry.name == name)
        .or_else(|| only(&|entry| is_alike(&entry.name) || entry.aliases.iter().any(is_alike)))
        .or_else(|| only(&|entry| entry.name.rsplit_once(':').is_some_and(|(own, _)| own.eq_ignore_ascii_case(name))))
}
