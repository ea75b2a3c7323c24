//! The steps from a model's name to a running engine. Commands that plan or time a model take them one by one.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::PathBuf;

use ternion_engine::{Engine, Limits, TowerNeeds, Workload, megabytes};
use ternion_formats::adapter::Adapted;
use ternion_formats::pipeline::{Pipeline, Task};
use ternion_formats::{Quantizer, Weights};
use ternion_hub::{Checks, Purpose};
use ternion_models::{Checkpoint, ModelConfig};
use ternion_plan::{Backend, Builder, Fusion, NoFuse, Plan, WeightSource};
use ternion_service::Prompter;
use ternion_text::ChatTemplate;

use super::adapters::{self, GivenAdapter};
use super::drafter::Drafter;
use super::spread::Planned;
use super::tower::Tower;
use super::vocabulary::open_prompter;
use crate::download::CHECKS;
use crate::routing::SelfCheck;
use crate::{Error, ErrorKind, ModelBuilder, Quantization, Result, SharedModel, routing};

impl ModelBuilder {
    pub(crate) fn shared_workload(&self) -> Workload {
        Workload::Service { sequences: self.max_batch }
    }

    pub(crate) fn share(&self, engine: Engine, prompter: Prompter) -> Result<SharedModel> {
        SharedModel::new(engine, prompter, self.max_queue)
    }

    pub(crate) fn load_checkpoint(&mut self, workload: Workload) -> Result<(Engine, Prompter)> {
        if let Some(source) = &self.chat_template {
            ChatTemplate::new(source, &Default::default()).map_err(Error::invalid)?;
        }
        let backend = self.open_device()?;
        let checkpoint = self.open_main(&*backend)?;
        let (planned, prompter) = self.plan_generator(checkpoint, &*backend, workload)?;
        Ok((planned.load(backend)?, prompter))
    }

    pub(crate) fn plan_generator(
        &mut self,
        mut checkpoint: Checkpoint,
        backend: &dyn Backend,
        workload: Workload,
    ) -> Result<(Planned, Prompter)> {
        self.expect_generator(checkpoint.pipeline.as_ref())?;
        self.chat_template.iter().for_each(|source| checkpoint.text.replace_templates(source));
        let mut prompter = open_prompter(&checkpoint)?.with_adapters(self.adapter_names());
        let tower = self.open_tower(&mut checkpoint, Some(&prompter))?;
        let draft = self.open_drafter(&checkpoint, Some(&prompter), backend)?;
        let Checkpoint { config, weights, .. } = &checkpoint;
        let planned = self.plan(config, &**weights, (draft.as_ref(), tower.as_ref().ok()), backend, workload)?;
        let vision = match (&tower, &planned.tower) {
            (Ok(own), Some(Ok(planned))) => Ok(self.start_tower(planned, own)?),
            (Err(why), _) | (_, Some(Err(why))) => Err(why.clone()),
            (Ok(_), None) => unreachable!("a tower is placed or left out"),
        };
        prompter.set_vision(vision, config.vocab_size);
        Ok((planned, prompter))
    }

    pub(crate) fn expect_generator(&self, pipeline: Option<&Pipeline>) -> Result<()> {
        pipeline.filter(|it| !it.also_generates()).map_or(Ok(()), |it| Err(self.wrong_task(Some(it.task), None)))
    }

    pub(super) fn wrong_task(&self, own: Option<Task>, wanted: Option<Task>) -> Error {
        let [own, wanted] = [own, wanted].map(Task::describe);
        Error::model(format_args!("{} {own}, and this needs a model that {wanted}", self.name))
    }

    pub(crate) fn open_device(&self) -> Result<Box<dyn Backend>> {
        routing::resolve(self.device, &self.threads, SelfCheck::Run)
    }

    pub(crate) fn open_main(&mut self, backend: &dyn Backend) -> Result<Checkpoint> {
        let path = self.path.clone().map_or_else(|| self.locate(&self.name.clone(), backend), Ok)?;
        let mut checkpoint = Checkpoint::open(&path).map_err(Error::model)?;
        if let Some(foreign) = ternion_hub::find_foreign(&self.name).filter(|foreign| foreign.path == path) {
            foreign.apply_to(&mut checkpoint.generation).map_err(Error::model)?;
            let given = |path: &PathBuf| GivenAdapter { name: None, place: path.to_string_lossy().into() };
            self.adapters.extend(foreign.adapters().iter().map(given));
        }
        self.locate_adapters()?;
        Ok(checkpoint)
    }

    /// Downloads a model if need be.
    pub(crate) fn locate(&mut self, name: &str, backend: &dyn Backend) -> Result<PathBuf> {
        self.locate_with(CHECKS, name, backend)
    }

    pub(crate) fn locate_with(&mut self, checks: Checks, name: &str, backend: &dyn Backend) -> Result<PathBuf> {
        let outline = |room: &PathBuf| ternion_hub::outline(checks, name, room, &mut self.reporter).transpose();
        if let Some(path) = self.outline_room.as_ref().and_then(outline) {
            return path.map_err(Error::model);
        }
        let memory = self.memory_at_hand(backend)?;
        let draft_head = self.draft_head && self.draft_model.is_none();
        let mmproj = self.vision != Some(false) && self.mmproj.is_none() && self.draft_model.as_deref() != Some(name);
        let purpose = Purpose::Run { memory, quantize: self.quantization.map(Quantization::bits), draft_head, mmproj };
        let path = ternion_hub::locate(purpose, checks, name, &mut self.reporter).map_err(|error| {
            let is_too_large = matches!(error, ternion_hub::Error::TooLarge(_));
            Error::new(if is_too_large { ErrorKind::OutOfMemory } else { ErrorKind::Model }, error)
        })?;
        tracing::info!("model files in {}", path.display());
        Ok(path)
    }

    pub(crate) fn plan(
        &self,
        config: &ModelConfig,
        weights: &dyn Weights,
        (drafter, tower): (Option<&Drafter>, Option<&Tower>),
        backend: &dyn Backend,
        workload: Workload,
    ) -> Result<Planned> {
        let limits = self.limits(config, backend, workload)?;
        let planned = self.with_weights(config, weights, &self.adapters, |loaded, check| {
            let plan = |config: &ModelConfig, tower| {
                self.plan_with_drafter((config, weights, loaded), drafter, check, backend, Limits { tower, ..limits })
            };
            match tower {
                Some(tower) => self.plan_with_tower(config, tower, backend, limits, &plan),
                None => plan(config, TowerNeeds::default()),
            }
        })?;
        planned.warnings().for_each(|warning| tracing::warn!("{warning}"));
        let blueprint = &planned.blueprint;
        tracing::info!("{} of memory, with a context of {}", megabytes(blueprint.memory.total()), blueprint.context);
        let steps = blueprint.programs.iter().flat_map(|program| &program.steps);
        for op in steps.filter_map(|step| step.fallback_of).collect::<BTreeSet<_>>() {
            tracing::info!("{op} takes its fallback");
        }
        Ok(planned)
    }

    /// `builder`, with the options that change a plan.
    pub(super) fn plan_builder(&self, builder: Builder) -> Builder {
        builder.with_cache_type(self.kv_cache.cache_type()).with_adapters(self.adapter_names().len())
    }

    pub(super) fn unfused_ops(&self) -> Result<NoFuse> {
        let more = match std::env::var_os("TERNION_FUSED_MOE").unwrap_or_default().to_string_lossy().trim() {
            "0" => "moe",
            "1" | "" => "",
            other => return Err(Error::invalid(format!("TERNION_FUSED_MOE must be 0 or 1, but is `{other}`"))),
        };
        format!("{},{more}", self.no_fuse).parse().map_err(Error::invalid)
    }

    pub(super) fn limits(&self, config: &ModelConfig, backend: &dyn Backend, workload: Workload) -> Result<Limits> {
        Ok(Limits {
            model_context: config.context,
            context: self.context,
            workload,
            step_tokens: backend.step_tokens(),
            max_memory: self.max_memory,
            free_memory: None,
            tower: TowerNeeds::default(),
            no_fuse: self.unfused_ops()?,
        })
    }

    pub(super) fn quantizer<'a>(&self, weights: &'a dyn Weights, tied_head: bool) -> Option<Quantizer<'a>> {
        self.quantization.map(|format| Quantizer::new(weights, format.bits(), tied_head))
    }

    /// `record` is given the weights as they will be loaded.
    pub(super) fn record(
        &self,
        config: &ModelConfig,
        weights: &dyn Weights,
        adapters: &[GivenAdapter],
        record: impl FnOnce(&dyn WeightSource) -> ternion_plan::Result<Plan>,
    ) -> Result<Plan> {
        self.with_weights(config, weights, adapters, |weights, check| {
            let plan = record(weights).map_err(Error::plan)?;
            check().map(|()| plan)
        })
    }

    /// Likewise, for `work` that may record the model several times. After each it calls a check of what was left unused,
    /// which gives its warnings once.
    pub(super) fn with_weights<T>(
        &self,
        config: &ModelConfig,
        weights: &dyn Weights,
        adapters: &[GivenAdapter],
        work: impl FnOnce(&dyn WeightSource, &dyn Fn() -> Result<()>) -> Result<T>,
    ) -> Result<T> {
        let quantizer = self.quantizer(weights, config.tied_head);
        let base: &dyn WeightSource = if let Some(quantizer) = &quantizer { quantizer } else { weights };
        let adapted = Adapted::new(base, adapters::open(adapters, config, weights)?);
        let has_passed = Cell::new(false);
        work(&adapted, &|| {
            if !has_passed.get() {
                adapted.check_unused().and_then(|()| weights.check_unused()).map_err(Error::model)?;
                quantizer.iter().for_each(Quantizer::report);
                has_passed.set(true);
            }
            Ok(())
        })
    }
}

/// Lets `backend` round a product's input to the type of its bf16 weights, as the model's training did.
pub(super) fn rounding(mut backend: Box<dyn Backend>, no_fuse: NoFuse) -> Box<dyn Backend> {
    if !no_fuse.contains(Fusion::Bf16) {
        backend.allow_rounding();
    }
    backend
}
