//! All of a server's models: from the name in a request to one that is loaded.

mod catalog;
mod keep_alive;
mod residence;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::http::StatusCode;
use ternion_engine::Activity;
use ternion_formats::pipeline::Task;
use ternion_service::EncoderService;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

pub use self::catalog::{Catalog, Entry, Running};
pub use self::keep_alive::KeepAlive;
pub use self::residence::{Lease, Prepared};
use self::residence::{Loader, Residence};
use crate::metrics::Metrics;
use crate::responses::Store;
use crate::{Api, ApiError, Defaults, Record, Result};

/// The catalog is not refreshed more often than this.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The most names that an error lists.
const LISTED_NAMES: usize = 100;

/// What a request says of its model.
#[derive(Default)]
pub struct Wish {
    pub name: Option<String>,
    pub keep_alive: Option<KeepAlive>,
}

#[derive(Clone)]
enum Served {
    Generator(Api),
    Encoder(EncoderService),
}

impl Served {
    fn task(&self) -> Option<Task> {
        match self {
            Self::Generator(_) => None,
            Self::Encoder(service) => Some(service.task()),
        }
    }

    fn context(&self) -> usize {
        match self {
            Self::Generator(api) => api.service.shape().context,
            Self::Encoder(service) => service.shape().context,
        }
    }

    fn activity(&self) -> Activity {
        match self {
            Self::Generator(api) => api.service.activity(),
            Self::Encoder(service) => service.activity(),
        }
    }

    fn health(&self) -> ternion_service::Result<()> {
        match self {
            Self::Generator(api) => api.service.health(),
            Self::Encoder(service) => service.health(),
        }
    }
}

/// A model, as its files were when it was loaded.
#[derive(Clone)]
struct Version {
    served: Served,
    modified: Option<SystemTime>,
}

fn modified(entries: &[Entry], name: &str) -> Option<SystemTime> {
    entries.iter().find(|entry| entry.name == name).map(|entry| entry.modified)
}

/// A model that embeds or reranks, which stays loaded while this is kept.
pub struct Encoder {
    pub service: EncoderService,
    pub name: String,
    _lease: Lease,
}

/// What is known of a model while it is loaded.
pub struct Status {
    pub name: String,
    /// On each device.
    pub bytes: Vec<u64>,
    pub context: usize,
    /// Unless it stays for ever.
    pub time_left: Option<Duration>,
}

/// The models of a catalog, which are loaded as they are asked for.
pub struct Models {
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) metrics: Arc<Metrics>,
    /// One for all, so that a conversation may go on with another model.
    pub(crate) store: Arc<Store>,
    residence: Residence<Version>,
    refreshed: Mutex<Instant>,
}

struct CatalogLoader {
    catalog: Arc<dyn Catalog>,
    metrics: Arc<Metrics>,
    store: Arc<Store>,
    defaults: Defaults,
}

impl Loader for CatalogLoader {
    type Model = Version;

    fn prepare(&self, name: &str) -> Result<Prepared<Version>, String> {
        self.catalog.refresh();
        let modified = modified(&self.catalog.entries(), name);
        let Prepared { bytes, load } = self.catalog.prepare(name)?;
        let (name, metrics, store, defaults) =
            (name.to_owned(), self.metrics.clone(), self.store.clone(), self.defaults.clone());
        let load = move || {
            let running = load()?;
            let latencies = metrics.loaded(&name);
            let served = match running {
                Running::Generator(service) => {
                    Served::Generator(Api { latencies, store, ..Api::new(service, name, defaults) })
                }
                Running::Encoder(service) => Served::Encoder(service),
            };
            Ok(Version { served, modified })
        };
        Ok(Prepared { bytes, load: Box::new(load) })
    }

    fn unload(&self, name: &str, Version { served: model, .. }: Version) {
        self.metrics.unloaded(name, &model.activity());
        match model {
            Served::Generator(api) => api.service.shut_down(),
            Served::Encoder(service) => service.shut_down(),
        }
        tracing::info!(target: "ternion::requests", "unloaded {}", name.escape_debug());
    }
}

impl Models {
    /// Nothing is loaded yet. A model stays for `keep_alive` after its last request, unless one names another time.
    pub fn new(catalog: Arc<dyn Catalog>, defaults: Defaults, keep_alive: KeepAlive) -> io::Result<Arc<Self>> {
        let (metrics, store) = (Arc::<Metrics>::default(), Arc::<Store>::default());
        let loader =
            CatalogLoader { catalog: catalog.clone(), metrics: metrics.clone(), store: store.clone(), defaults };
        let residence = Residence::start(loader, catalog.budgets(), keep_alive)?;
        Ok(Arc::new(Self { catalog, metrics, store, residence, refreshed: Mutex::new(Instant::now()) }))
    }

    /// Loads the model of an entry ahead of its requests, or says why it cannot.
    pub async fn preload(&self, name: &str) -> Result<(), String> {
        self.residence.lease(name, None).await.map(drop)
    }

    /// The name of the one model, if there is no other. It may have adapters.
    pub(crate) fn only_name(&self) -> Option<String> {
        let entries = self.catalog.entries();
        let mut models = entries.iter().filter(|entry| entry.base.is_none());
        models.next().filter(|_| models.next().is_none()).map(|only| only.name.clone())
    }

    /// As they are now.
    pub(crate) async fn entries(&self) -> Arc<[Entry]> {
        let mut refreshed = self.refreshed.lock().await;
        if refreshed.elapsed() >= REFRESH_INTERVAL {
            let catalog = self.catalog.clone();
            *refreshed = Instant::now();
            // After a panic, the last entries stand.
            let _ = spawn_blocking(move || catalog.refresh()).await;
        }
        let entries = self.catalog.entries();
        self.dismiss_outdated(&entries);
        entries
    }

    /// Those that have been replaced or removed since they were loaded.
    fn dismiss_outdated(&self, entries: &[Entry]) {
        self.residence.dismiss(|name, version| version.modified != modified(entries, name));
    }

    /// With one entry, any name means that. With no name, the only model that `suits` does.
    pub(crate) async fn entry(&self, name: Option<&str>, suits: impl Fn(&Entry) -> bool) -> Result<Entry> {
        let name = name.filter(|name| !name.is_empty());
        if let Some(entry) = name.and_then(|name| catalog::find(&self.catalog.entries(), name).cloned()) {
            return Ok(entry);
        }
        let entries = self.entries().await;
        let mut suitable = entries.iter().filter(|entry| entry.base.is_none() && suits(entry));
        let found = match (name, &*entries) {
            (_, [only]) => Some(only),
            (Some(name), _) => catalog::find(&entries, name),
            (None, _) => suitable.next().filter(|_| suitable.next().is_none()),
        };
        found.cloned().ok_or_else(|| {
            let problem =
                name.map_or("the request must name a model".into(), |name| format!("model `{name:.200}` not found"));
            let offer = match entries.len() {
                0 => "has none; `ternion pull owner/name` fetches one".into(),
                _ => format!("has {}", names(entries.iter())),
            };
            let status = if name.is_some() { StatusCode::NOT_FOUND } else { StatusCode::BAD_REQUEST };
            let error = ApiError::new(status, "model_not_found", format!("{problem}; this server {offer}"));
            error.with_param("model").with_summary("there is no such model")
        })
    }

    /// Loads the model that `wish` names, if it is one for `task`.
    async fn lease(&self, wish: &Wish, task: Option<Task>, record: &Record) -> Result<(Entry, Served, Lease)> {
        let entry = self.entry(wish.name.as_deref(), |entry| entry.may_do(task)).await?;
        if let Some(summary) = entry.summary.as_ref().filter(|summary| summary.task != task) {
            return Err(self.wrong_task(&entry.name, summary.task, task));
        }
        let (served, lease) = self.lease_entry(entry.loaded_as(), wish, record).await?;
        if served.task() != task {
            return Err(self.wrong_task(&entry.name, served.task(), task));
        }
        Ok((entry, served, lease))
    }

    async fn lease_entry(&self, name: &str, wish: &Wish, record: &Record) -> Result<(Served, Lease)> {
        let has_others = self.only_name().is_none();
        // Alone, a model that has met a fault fails the health check instead, for whatever restarts the server.
        if has_others {
            self.residence.dismiss(|own, version| own == name && version.served.health().is_err());
        }
        self.dismiss_outdated(&self.catalog.entries());
        let leased = self.residence.lease(name, wish.keep_alive).await;
        record.found_model(has_others.then_some(name));
        leased.map(|(version, lease)| (version.served, lease)).map_err(|why| {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "model_error", format!("cannot load {name}: {why}"))
        })
    }

    fn wrong_task(&self, name: &str, own: Option<Task>, wanted: Option<Task>) -> ApiError {
        let entries = self.catalog.entries();
        let others = names(entries.iter().filter(|entry| entry.summary.is_some() && entry.may_do(wanted)));
        let remedy = if others.is_empty() { "this server has none".into() } else { format!("use {others}") };
        let [own, wanted] = [own, wanted].map(Task::describe);
        ApiError::field("model", format!("{name} {own}, and this route needs a model that {wanted}; {remedy}"))
            .with_code("wrong_model_type")
    }

    pub(crate) async fn generator(&self, wish: &Wish, record: &Record) -> Result<Arc<Api>> {
        match self.lease(wish, None, record).await? {
            (Entry { name, base, .. }, Served::Generator(api), lease) => {
                let adapter = base.map(|_| name.as_str().into());
                Ok(Arc::new(Api { name, adapter, lease: Arc::new(Some(lease).into()), ..api }))
            }
            (_, Served::Encoder(_), _) => unreachable!("an encoder has a task"),
        }
    }

    pub(crate) async fn encoder(&self, wish: &Wish, task: Task, record: &Record) -> Result<Encoder> {
        match self.lease(wish, Some(task), record).await? {
            (Entry { name, .. }, Served::Encoder(service), _lease) => Ok(Encoder { service, name, _lease }),
            (_, Served::Generator(_), _) => unreachable!("a generator has no task"),
        }
    }

    /// Loads a model of any kind, or unloads it if it is not to be kept. Gives its name.
    pub(crate) async fn load_or_unload(&self, wish: &Wish, record: &Record) -> Result<String> {
        let entry = self.entry(wish.name.as_deref(), |_| true).await?;
        let name = entry.loaded_as();
        match wish.keep_alive == Some(KeepAlive::NOT_AT_ALL) {
            true => self.residence.dismiss(|own, _| own == name),
            false => drop(self.lease_entry(name, wish, record).await?),
        }
        Ok(entry.name)
    }

    pub(crate) fn loaded(&self) -> Vec<Status> {
        self.residence.residents(|name, it| Status {
            name: name.into(),
            bytes: it.bytes.clone(),
            context: it.model.served.context(),
            time_left: it.time_left(),
        })
    }

    /// The longest sequence of a model: as it is loaded, or else as its files say.
    pub(crate) fn context(&self, entry: &Entry) -> Option<usize> {
        let loaded = self.loaded().into_iter().find(|status| status.name == entry.loaded_as());
        loaded.map(|status| status.context).or(entry.summary.as_ref().map(|summary| summary.context))
    }

    /// The fault of a model that has no other beside it.
    pub(crate) fn health(&self) -> Result<()> {
        let states = self.residence.residents(|_, it| it.model.served.health());
        Ok(states.into_iter().filter(|_| self.only_name().is_some()).collect::<Result<(), _>>()?)
    }

    pub(crate) fn is_idle(&self) -> bool {
        let activities = self.residence.residents(|_, it| it.model.served.activity());
        self.residence.waiting() == 0 && activities.iter().all(|it| it.running + it.waiting == 0)
    }

    pub(crate) fn report(&self) -> String {
        self.metrics.report(|| {
            self.residence.residents(|name, it| (name.to_owned(), it.model.served.activity(), it.bytes.iter().sum()))
        })
    }
}

fn names<'a>(mut entries: impl Iterator<Item = &'a Entry>) -> String {
    let listed = Vec::from_iter(entries.by_ref().take(LISTED_NAMES).map(|entry| entry.name.as_str())).join(", ");
    match entries.count() {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}
