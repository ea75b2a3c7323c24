//! The steps from the name of a model that embeds or reranks to its service.

use ternion_engine::{Encoder, EncoderBlueprint, Limits, Workload};
use ternion_formats::Weights;
use ternion_formats::pipeline::{Pipeline, Task};
use ternion_models::{Checkpoint, ModelConfig, record_encoder};
use ternion_plan::{Backend, NoFuse};
use ternion_service::{EncoderService, Framer};

use super::Share;
use super::steps::rounding;
use crate::{Device, Error, ModelBuilder, Result};

/// An encoder that has been sized, and has taken no memory yet.
pub(crate) struct PlannedEncoder {
    pub blueprint: EncoderBlueprint,
    framer: Framer,
    vocabulary: usize,
    max_queue: usize,
    no_fuse: NoFuse,
}

impl PlannedEncoder {
    pub fn start(self, backend: Box<dyn Backend>) -> Result<EncoderService> {
        let backend = rounding(backend, self.no_fuse);
        let encoder = Encoder::load(backend, self.blueprint, self.vocabulary).map_err(Error::engine)?;
        EncoderService::start(encoder, self.framer, self.max_queue).map_err(Error::service)
    }
}

impl ModelBuilder {
    pub(super) fn load_encoder(mut self, task: Task) -> Result<(EncoderService, Device)> {
        let backend = self.open_device()?;
        let device = Device::of(&*backend);
        let checkpoint = self.open_main(&*backend)?;
        match &checkpoint.pipeline {
            Some(pipeline) if pipeline.task == task => {
                Ok((self.plan_encoder(&checkpoint, pipeline, &*backend)?.start(backend)?, device))
            }
            own => Err(self.wrong_task(own.as_ref().map(|pipeline| pipeline.task), Some(task))),
        }
    }

    pub(crate) fn plan_encoder(
        &self,
        checkpoint: &Checkpoint,
        pipeline: &Pipeline,
        backend: &dyn Backend,
    ) -> Result<PlannedEncoder> {
        let Checkpoint { config, weights, text, .. } = checkpoint;
        let framer = Framer::open(text, pipeline.clone()).map_err(Error::service)?;
        let token_id = |spelling: &str| framer.tokenizer().token_id(spelling);
        let blueprint = self.encoder_blueprint(config, pipeline, &**weights, &token_id, backend)?;
        Ok(PlannedEncoder {
            blueprint,
            framer,
            vocabulary: config.vocab_size,
            max_queue: self.max_queue,
            no_fuse: self.unfused_ops()?,
        })
    }

    /// The user may ask for longer texts than the model was meant for, as far as its network has positions.
    pub(crate) fn encoder_blueprint(
        &self,
        config: &ModelConfig,
        pipeline: &Pipeline,
        weights: &dyn Weights,
        token_id: &dyn Fn(&str) -> Option<u32>,
        backend: &dyn Backend,
    ) -> Result<EncoderBlueprint> {
        if !self.adapter_names().is_empty() {
            return Err(Error::invalid(
                "only the requests of a model that generates can choose an adapter by its name",
            ));
        }
        let plan = self
            .record(config, weights, &self.adapters, |weights| record_encoder(config, pipeline, weights, token_id))?;
        let model_context =
            if self.context.is_some() { config.context } else { pipeline.context_within(config.context) };
        let limits = Limits { model_context, ..self.limits(config, backend, Workload::Batch(1))? };
        let limits = self.share.map_or(limits, |share| Share::limited_to(share.budget, limits));
        EncoderBlueprint::new(plan, backend, limits).map_err(Error::engine)
    }
}
