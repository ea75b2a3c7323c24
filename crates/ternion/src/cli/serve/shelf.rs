//! Loads a server's models, all on the same devices, with one budget for each and one set of threads.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ternion_cpu::Threads;
use ternion_engine::{HEADROOM_BYTES, megabytes};
use ternion_plan::Backend;
use ternion_server::{Catalog, Defaults, Entry, Prepared, Running};
use ternion_service::{Prompter, Service};

use super::offers::{self, Offer, Source};
use crate::cli::options::{LoadOptions, check_defaults, with};
use crate::cli::{Failure, Outcome, terminal};
use crate::download::{CHECKS, DRAFT_CHECKS};
use crate::load::Share;
use crate::load::adapters::GivenAdapter;
use crate::load::spread::Planned;
use crate::routing::{self, SelfCheck};
use crate::{BackendKind, Device, DeviceChoice, Error, ModelBuilder};

/// A model that generates leaves room for so many encoders: an embedder and a reranker.
const ENCODERS_BESIDE: usize = 2;

/// The command line's options for every model.
pub struct Settings {
    pub load: LoadOptions,
    pub template: Option<String>,
    pub max_batch: Option<usize>,
    pub max_queue: usize,
    pub defaults: Defaults,
}

pub struct Shelf {
    settings: Settings,
    device: Device,
    threads: Threads,
    /// Absent if one model was named, which then has the devices to itself.
    budget: Option<u64>,
    /// The devices that may take a part of a model, with their budgets.
    others: Vec<(DeviceChoice, u64)>,
    /// Whether it offers whatever has been downloaded.
    follows_cache: bool,
    /// Where the draft model's files are.
    draft: Option<String>,
    /// Those of the one model that generates, or else of the only one.
    adapters: Vec<GivenAdapter>,
    /// With their entries.
    offers: Mutex<(Vec<Offer>, Arc<[Entry]>)>,
    /// The back end that was opened to find the device, for the first model to take.
    spare: Mutex<Option<Box<dyn Backend>>>,
    /// What each encoder takes, by its name.
    encoder_bytes: Mutex<HashMap<String, u64>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shelf {
    /// Opens the device, and downloads what is `named`. Each has its name, what was given, and its source if that is known.
    pub fn open(settings: Settings, named: Vec<(String, String, Option<Source>)>) -> Outcome<Self> {
        let mut builder = settings.load.builder("");
        let backend = builder.open_device()?;
        let (draft, max_memory, threads) = (builder.draft_model.clone(), builder.max_memory, builder.threads.clone());
        for adapter in builder.adapters.iter_mut().filter(|adapter| !Path::new(&adapter.place).exists()) {
            if let Some((name, place)) = adapter.place.split_once('=') {
                *adapter = GivenAdapter { name: Some(name.into()), place: place.into() };
            }
        }
        if let Some(name) = builder.adapter_names().iter().find(|&name| named.iter().any(|(own, ..)| own == name)) {
            return Err(Failure::Usage(format!("`{name}` names both a model and an adapter")));
        }
        builder.locate_adapters()?;
        let mut locate = |checks, name: &str| {
            let path = builder.locate_with(checks, name, &*backend)?;
            std::path::absolute(&path).map_err(|why| Failure::Failed(format!("{}: {why}", path.display())))
        };
        let mut offers = Vec::new();
        let count = named.len();
        for (name, given, source) in named {
            let source = match source.map_or_else(|| locate(CHECKS, &given).map(Source::Files), Ok) {
                Ok(source) => source,
                Err(failure) if count == 1 => return Err(failure),
                Err(failure) => Source::Missing(failure.into_message()),
            };
            offers.push(Offer::new(&name, &given, source));
        }
        let draft =
            draft.map(|name| locate(DRAFT_CHECKS, &name)).transpose()?.map(|path| path.to_string_lossy().into());
        let budget = budget_of(&*backend, max_memory)?;
        let of_other = |(index, choice): (usize, DeviceChoice)| {
            if count == 1 {
                return Ok((choice, u64::MAX));
            }
            let backend = routing::resolve(choice, &threads, SelfCheck::Run)?;
            Ok((choice, budget_of(&*backend, builder.other_budgets.get(index).copied())?))
        };
        let others = builder
            .candidates(&Device::of(&*backend))?
            .into_iter()
            .enumerate()
            .map(of_other)
            .collect::<Outcome<_>>()?;
        let shelf = Self {
            settings,
            device: Device::of(&*backend),
            threads,
            budget: (count != 1).then_some(budget),
            others,
            follows_cache: count == 0,
            draft,
            adapters: builder.adapters,
            offers: Mutex::default(),
            spare: Mutex::new(Some(backend)),
            encoder_bytes: Mutex::default(),
        };
        shelf.offer(offers);
        shelf.refresh();
        shelf.check().map(|()| shelf)
    }

    /// Refuses options that cannot be meant for all of several models, and tells of those that will fail.
    fn check(&self) -> Outcome {
        let offers = self.offers();
        if self.budget.is_none() {
            return Ok(());
        }
        let is_for_one = !self.follows_cache && offers.iter().filter(|offer| offer.generates()).count() <= 1;
        if is_for_one && !self.adapters.is_empty() && !offers.iter().any(Offer::generates) {
            return Err(Failure::Usage(
                "among several models, --adapter is for the one that generates, and none does".into(),
            ));
        }
        let has_mmproj = self.settings.load.builder("").mmproj.is_some();
        if !is_for_one
            && (self.draft.is_some() || self.settings.template.is_some() || has_mmproj || !self.adapters.is_empty())
        {
            let problem = "--adapter, --draft-model, --mmproj and --chat-template need -m, with no more than one model that generates";
            return Err(Failure::Usage(problem.into()));
        }
        for offer in offers.iter().filter(|offer| offer.entry.summary.is_none() && !self.follows_cache) {
            let why = self.prepare(&offer.entry.name).err().unwrap_or_default();
            if offers.iter().all(|offer| offer.entry.summary.is_none()) {
                return Err(Failure::Failed(why));
            }
            tracing::warn!("requests for {} will fail: {why}", offer.entry.name);
        }
        Ok(())
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    fn offers(&self) -> Vec<Offer> {
        locked(&self.offers).0.clone()
    }

    fn offer(&self, offers: Vec<Offer>) {
        // The caches also have models of kinds that Ternion does not run.
        let shown = offers.iter().filter(|offer| offer.entry.summary.is_some() || !self.follows_cache);
        let ModelBuilder { vision, mmproj, .. } = self.settings.load.builder("");
        let with_adapters = |offer: &Offer| {
            let mut entry = offer.entry.clone();
            entry.summary.iter_mut().for_each(|it| it.sees = (it.sees || mmproj.is_some()) && vision != Some(false));
            let base = Some(offer.entry.name.clone());
            let names = self.adapters.iter().filter_map(|adapter| adapter.name.clone()).filter(|_| offer.generates());
            let adapted = names.map(|name| Entry { name, aliases: Vec::new(), base: base.clone(), ..entry.clone() });
            Vec::from_iter([entry.clone()].into_iter().chain(adapted))
        };
        let entries = shown.flat_map(with_adapters).collect();
        *locked(&self.offers) = (offers, entries);
    }

    fn builder(&self, offer: &Offer) -> ModelBuilder {
        let Settings { load, template, max_batch, max_queue, .. } = &self.settings;
        let builder = load.builder(&offer.given).max_queue(*max_queue);
        let mut builder = with(builder, *max_batch, ModelBuilder::max_batch);
        builder.device = (&self.device).into();
        builder.threads = self.threads.clone();
        builder.draft_model = self.draft.clone();
        builder.adapters = if offer.generates() || self.budget.is_none() { self.adapters.clone() } else { Vec::new() };
        builder.chat_template = template.clone();
        builder.path = if let Source::Files(path) = &offer.source { Some(path.clone()) } else { None };
        builder.share = self.budget.map(|budget| Share { budget, for_encoders: 0, generators: 0 });
        if self.budget.is_some() {
            builder.other_free = self.others.iter().map(|(_, budget)| budget + HEADROOM_BYTES).collect();
            // Among several, `--ctx-size` is a limit for those that generate.
            let own = offer.entry.summary.as_ref().filter(|_| offer.generates()).map(|summary| summary.context);
            builder.context = builder.context.zip(own).map(|(limit, own)| limit.min(own));
        }
        builder
    }

    /// What the largest encoders take. One that cannot be loaded takes nothing.
    fn bytes_of_encoders(&self, offers: &[Offer], backend: &dyn Backend) -> u64 {
        let summaries = offers.iter().filter_map(|offer| Some((offer, offer.entry.summary.as_ref()?)));
        let mut encoders = Vec::from_iter(summaries.filter(|(_, summary)| summary.task.is_some()));
        encoders.sort_by_key(|(_, summary)| std::cmp::Reverse(summary.bytes));
        let size = |offer| {
            let mut builder = self.builder(offer);
            let checkpoint = builder.open_main(backend).ok()?;
            let pipeline = checkpoint.pipeline.as_ref()?;
            let blueprint =
                builder.encoder_blueprint(&checkpoint.config, pipeline, &*checkpoint.weights, &|_| Some(0), backend);
            Some(blueprint.ok()?.memory.total())
        };
        let mut known = locked(&self.encoder_bytes);
        let largest = encoders.into_iter().take(ENCODERS_BESIDE);
        largest
            .map(|(offer, _)| *known.entry(offer.entry.name.clone()).or_insert_with(|| size(offer).unwrap_or(0)))
            .sum()
    }

    fn plan(&self, name: &str) -> Outcome<Prepared<Running>> {
        let offers = self.offers();
        let offer = offers.iter().find(|offer| offer.entry.name == name);
        let offer = offer.ok_or_else(|| Failure::Failed("it has been removed".into()))?;
        let mut builder = self.builder(offer);
        let spare = locked(&self.spare).take();
        let backend = spare.map_or_else(|| builder.open_device(), Ok)?;
        let workload = builder.shared_workload();
        let heading = format!("{name} on {}", self.device);
        let (planned, prompter) = match &offer.source {
            Source::Missing(why) => return Err(Failure::Failed(why.clone())),
            Source::Random(config, weights) => {
                let prompter = Prompter::stand_in(config.vocab_size, builder.chat_template.as_deref())?;
                (
                    builder.plan(config, weights, (None, None), &*backend, workload)?,
                    prompter.with_adapters(builder.adapter_names()),
                )
            }
            Source::Files(_) => {
                let checkpoint = builder.open_main(&*backend)?;
                if let Some(pipeline) = &checkpoint.pipeline {
                    let planned = builder.plan_encoder(&checkpoint, pipeline, &*backend)?;
                    let (bytes, context) = (planned.blueprint.memory.total(), planned.blueprint.context);
                    let note = format!("{heading}: texts of up to {context} tokens, and {}", megabytes(bytes));
                    return Ok(announced(vec![bytes], note, move || Ok(Running::Encoder(planned.start(backend)?))));
                }
                if let Some(share) = &mut builder.share {
                    share.for_encoders = self.bytes_of_encoders(&offers, &*backend);
                    share.generators = offers.iter().filter(|offer| offer.generates()).count();
                }
                builder.plan_generator(checkpoint, &*backend, workload)?
            }
        };
        Ok(self.generator(&heading, backend, planned, prompter))
    }

    fn generator(
        &self,
        heading: &str,
        backend: Box<dyn Backend>,
        planned: Planned,
        prompter: Prompter,
    ) -> Prepared<Running> {
        let blueprint = &planned.blueprint;
        let bytes = planned.bytes();
        let (context, batch) = (blueprint.context, blueprint.max_batch());
        let note =
            format!("{heading}: a context of {context}, a batch of {batch}, and {}", megabytes(bytes.iter().sum()));
        let (defaults, max_queue) = (self.settings.defaults.clone(), self.settings.max_queue);
        announced(bytes, note, move || {
            let service = Service::start(planned.load(backend)?, prompter, max_queue)?;
            check_defaults(&defaults, &service).map(|()| Running::Generator(service))
        })
    }
}

fn budget_of(backend: &dyn Backend, max_memory: Option<u64>) -> Outcome<u64> {
    let free = backend.available_memory().map_err(Error::plan)?;
    Ok((free - HEADROOM_BYTES.min(free / 8)).min(max_memory.unwrap_or(u64::MAX)))
}

/// `note` is printed once the model has been loaded.
fn announced(bytes: Vec<u64>, note: String, load: impl FnOnce() -> Outcome<Running> + 'static) -> Prepared<Running> {
    let load = move || load().inspect(|_| terminal::note(format_args!("{note}"))).map_err(Failure::into_message);
    Prepared { bytes, load: Box::new(load) }
}

impl Catalog for Shelf {
    fn entries(&self) -> Arc<[Entry]> {
        locked(&self.offers).1.clone()
    }

    fn refresh(&self) {
        if self.follows_cache {
            self.offer(offers::downloaded(&self.offers()));
        }
    }

    fn budgets(&self) -> Vec<u64> {
        [self.budget.unwrap_or(u64::MAX)].into_iter().chain(self.others.iter().map(|&(_, budget)| budget)).collect()
    }

    fn is_gpu(&self, device: usize) -> bool {
        let choice = device.checked_sub(1).map_or((&self.device).into(), |other| self.others[other].0);
        choice != BackendKind::Cpu.into()
    }

    fn prepare(&self, name: &str) -> Result<Prepared<Running>, String> {
        self.plan(name).map_err(Failure::into_message)
    }
}
