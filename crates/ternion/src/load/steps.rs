//! The steps from a model's name to a running engine. Commands that plan or time a model take them one by one.

use std::collections::BTreeSet;

use ternion_engine::{Blueprint, Engine, Limits, Speculation, Workload, megabytes};
use ternion_formats::{Quantizer, Weights};
use ternion_hub::Purpose;
use ternion_models::{Checkpoint, ModelConfig};
use ternion_plan::{Backend, Builder, NoFuse, Plan};
use ternion_service::Prompter;
use ternion_text::ChatTemplate;

use super::vocabulary::{check_shared, open_prompter};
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
        let mut checkpoint = self.open_checkpoint(&self.name.clone(), &*backend)?;
        self.chat_template.iter().for_each(|source| checkpoint.text.replace_templates(source));
        let prompter = open_prompter(&checkpoint)?;
        let draft = self.open_draft(&checkpoint, &prompter, &*backend)?;
        let blueprint =
            self.blueprint(&checkpoint.config, &*checkpoint.weights, draft.as_ref(), &*backend, workload)?;
        Ok((Engine::load(backend, blueprint).map_err(Error::engine)?, prompter))
    }

    pub(crate) fn open_device(&self) -> Result<Box<dyn Backend>> {
        routing::resolve(self.device, self.threads, SelfCheck::Run)
    }

    /// The model's files, and those of any draft model, for a caller that has no text.
    #[cfg(feature = "cli")]
    pub(crate) fn open_checkpoints(&mut self, backend: &dyn Backend) -> Result<(Checkpoint, Option<Checkpoint>)> {
        let main = self.open_checkpoint(&self.name.clone(), backend)?;
        let draft = match self.draft_model {
            Some(_) => self.open_draft(&main, &open_prompter(&main)?, backend)?,
            None => None,
        };
        Ok((main, draft))
    }

    fn open_draft(
        &mut self,
        main: &Checkpoint,
        prompter: &Prompter,
        backend: &dyn Backend,
    ) -> Result<Option<Checkpoint>> {
        let Some(name) = self.draft_model.clone() else { return Ok(None) };
        let draft = self.open_checkpoint(&name, backend)?;
        check_shared(main, prompter.tokenizer(), &draft).map(|()| Some(draft))
    }

    fn open_checkpoint(&mut self, name: &str, backend: &dyn Backend) -> Result<Checkpoint> {
        let memory = backend.available_memory().map_err(Error::plan)?.min(self.max_memory.unwrap_or(u64::MAX));
        let purpose = Purpose::Run { memory, quantize: self.quantization.map(Quantization::bits) };
        let path = ternion_hub::locate(purpose, CHECKS, name, &mut self.reporter).map_err(|error| {
            let is_too_large = matches!(error, ternion_hub::Error::TooLarge(_));
            Error::new(if is_too_large { ErrorKind::OutOfMemory } else { ErrorKind::Model }, error)
        })?;
        tracing::info!("model files in {}", path.display());
        Checkpoint::open(&path).map_err(Error::model)
    }

    pub(crate) fn blueprint(
        &self,
        config: &ModelConfig,
        weights: &dyn Weights,
        draft: Option<&Checkpoint>,
        backend: &dyn Backend,
        workload: Workload,
    ) -> Result<Blueprint> {
        let limits = Limits {
            model_context: config.context,
            context: self.context,
            workload,
            step_tokens: backend.step_tokens(),
            max_memory: self.max_memory,
            no_fuse: self.unfused_ops()?,
        };
        let plan = self.record(Builder::default(), config, weights)?;
        let draft_model = draft.map(|it| self.record(Builder::beside(&plan), &it.config, &*it.weights)).transpose()?;
        let speculation =
            Speculation { prompt_lookup: self.prompt_lookup, draft_model, draft_tokens: self.draft_tokens };
        let blueprint = Blueprint::speculating(plan, speculation, backend, limits).map_err(Error::engine)?;
        tracing::info!("{} of memory, with a context of {}", megabytes(blueprint.memory.total()), blueprint.context);
        let steps = blueprint.programs.iter().flat_map(|program| &program.steps);
        for op in steps.filter_map(|step| step.fallback_of).collect::<BTreeSet<_>>() {
            tracing::info!("{op} takes its fallback");
        }
        Ok(blueprint)
    }

    fn unfused_ops(&self) -> Result<NoFuse> {
        let more = match std::env::var_os("TERNION_FUSED_MOE").unwrap_or_default().to_string_lossy().trim() {
            "0" => "moe",
            "1" | "" => "",
            other => return Err(Error::invalid(format!("TERNION_FUSED_MOE must be 0 or 1, but is `{other}`"))),
        };
        format!("{},{more}", self.no_fuse).parse().map_err(Error::invalid)
    }

    fn record(&self, builder: Builder, config: &ModelConfig, weights: &dyn Weights) -> Result<Plan> {
        let builder = builder.with_cache_type(self.kv_cache.cache_type());
        let plan = match self.quantization.map(|format| Quantizer::new(weights, format.bits())) {
            Some(quantizer) => ternion_models::record_on(builder, config, &quantizer).inspect(|_| quantizer.report()),
            None => ternion_models::record_on(builder, config, weights),
        };
        let plan = plan.map_err(Error::plan)?;
        weights.check_unused().map(|()| plan).map_err(Error::model)
    }
}
