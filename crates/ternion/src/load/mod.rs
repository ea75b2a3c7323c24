//! Loading a model: the options, and the steps from a name to a running engine.

mod vocabulary;

use ternion_checkpoint::{Bits, Checkpoint, ModelConfig, Purpose, Quantizer, Weights};
use ternion_engine::{Blueprint, Duty, Engine, Limits, Speculation, megabytes};
use ternion_plan::{Backend, Builder, NoFuse, Plan};
use ternion_service::{Prompter, Service};
use ternion_text::ChatTemplate;

use crate::download::Reporter;
use crate::routing::SelfCheck;
use crate::{DeviceChoice, Download, Error, ErrorKind, Model, Result, SharedModel, routing};

/// A format that float weights can be given while they load: MLX's affine codes, in groups of 64, or of 32
/// where only that divides a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// Four bits a weight, and eight in the routers of experts.
    FourBit,
    /// Eight bits a weight.
    EightBit,
}

impl Quantization {
    pub(crate) fn bits(self) -> Bits {
        match self {
            Self::FourBit => Bits::Four,
            Self::EightBit => Bits::Eight,
        }
    }
}

/// Options for loading a [`Model`] or a [`SharedModel`].
#[must_use]
pub struct ModelBuilder {
    name: String,
    device: DeviceChoice,
    no_fuse: String,
    quantization: Option<Quantization>,
    context: Option<usize>,
    max_memory: Option<u64>,
    threads: Option<usize>,
    max_batch: Option<usize>,
    max_queue: usize,
    prompt_lookup: bool,
    draft_model: Option<String>,
    pub(crate) draft_tokens: Option<usize>,
    pub(crate) chat_template: Option<String>,
    reporter: Reporter,
}

impl ModelBuilder {
    pub(crate) fn new(name: String) -> Self {
        Self {
            name,
            device: DeviceChoice::Auto,
            no_fuse: String::new(),
            quantization: None,
            context: None,
            max_memory: None,
            threads: None,
            max_batch: None,
            max_queue: Service::DEFAULT_QUEUE,
            prompt_lookup: false,
            draft_model: None,
            draft_tokens: None,
            chat_template: None,
            reporter: Reporter::default(),
        }
    }

    /// The device to run on. The default is [`DeviceChoice::Auto`].
    pub fn device(mut self, device: impl Into<DeviceChoice>) -> Self {
        self.device = device.into();
        self
    }

    /// Fused ops that must take their fallback: names with commas between, such as `moe,attention`, or `all`.
    /// `TERNION_FUSED_MOE=0` in the environment adds `moe`.
    pub fn no_fuse(mut self, list: impl Into<String>) -> Self {
        self.no_fuse = list.into();
        self
    }

    /// Quantizes float matrices while they are read. Those that are quantized already stay as they are, with a warning.
    pub fn quantize(mut self, format: Quantization) -> Self {
        self.quantization = Some(format);
        self
    }

    /// The longest sequence in tokens, prompt and output together. The default is the model's, shrunk to fit memory.
    pub fn context_size(mut self, tokens: usize) -> Self {
        self.context = Some(tokens);
        self
    }

    /// The most device memory to use. The default is what is free, of which a [`SharedModel`] takes only a part.
    pub fn max_memory(mut self, bytes: u64) -> Self {
        self.max_memory = Some(bytes);
        self
    }

    /// CPU threads. The default is one for each core that the process may use.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// The most requests that a [`SharedModel`] runs together, from 1 to 1,024. The default is what memory allows, up
    /// to 256 on a GPU and 32 on the CPU.
    pub fn max_batch(mut self, requests: usize) -> Self {
        self.max_batch = Some(requests);
        self
    }

    /// How many more requests a [`SharedModel`] takes than its batch holds. The default is 1,024.
    pub fn max_queue(mut self, requests: usize) -> Self {
        self.max_queue = requests;
        self
    }

    /// Speculative decoding by look-up: where the last tokens came before, in the prompt or the output, those that
    /// followed them are tried all in one step. The output is the same, and comes sooner where it copies. A model with
    /// recurrent layers runs without, and warns of that.
    pub fn prompt_lookup(mut self, is_on: bool) -> Self {
        self.prompt_lookup = is_on;
        self
    }

    /// Speculative decoding with a much smaller model, named as in [`Model::builder`], which guesses the next tokens.
    /// It runs on the same device and within the same memory budget. Loading fails if it has another vocabulary or
    /// recurrent layers. Otherwise it is like [`Self::prompt_lookup`], and the two can be combined.
    pub fn draft_model(mut self, name: impl Into<String>) -> Self {
        self.draft_model = Some(name.into());
        self
    }

    /// The text of a Jinja chat template, to use instead of the checkpoint's, which may then be broken or missing.
    /// Loading fails if it does not compile.
    pub fn chat_template(mut self, source: impl Into<String>) -> Self {
        self.chat_template = Some(source.into());
        self
    }

    /// Calls `listener` as files arrive from the hub.
    pub fn on_download(mut self, listener: impl FnMut(&Download) + Send + 'static) -> Self {
        self.reporter = Reporter::to(listener);
        self
    }

    /// Opens the device, fetches the model if need be, and loads it.
    pub fn load(mut self) -> Result<Model> {
        let (engine, prompter) = self.load_checkpoint(Duty::Batch(1))?;
        Ok(Model::new(engine, prompter))
    }

    /// Like [`Self::load`], for many callers at once.
    pub fn load_shared(mut self) -> Result<SharedModel> {
        let (engine, prompter) = self.load_checkpoint(self.shared_duty())?;
        self.share(engine, prompter)
    }

    /// For a model that will only score, and so needs all of its logits.
    #[cfg(feature = "cli")]
    pub(crate) fn without_screen(mut self) -> Self {
        self.no_fuse += ",head";
        self
    }

    pub(crate) fn shared_duty(&self) -> Duty {
        Duty::Service { sequences: self.max_batch }
    }

    pub(crate) fn share(&self, engine: Engine, prompter: Prompter) -> Result<SharedModel> {
        SharedModel::new(engine, prompter, self.max_queue)
    }

    pub(crate) fn load_checkpoint(&mut self, duty: Duty) -> Result<(Engine, Prompter)> {
        if let Some(source) = &self.chat_template {
            ChatTemplate::new(source, &Default::default()).map_err(Error::invalid)?;
        }
        let backend = self.open_device()?;
        let (mut checkpoint, draft) = self.open_checkpoints(&*backend)?;
        self.chat_template.iter().for_each(|source| checkpoint.text.replace_templates(source));
        let prompter = Prompter::open(&checkpoint.text, checkpoint.generation.clone()).map_err(Error::service)?;
        let blueprint = self.blueprint(&checkpoint.config, &*checkpoint.weights, draft.as_ref(), &*backend, duty)?;
        Ok((Engine::load(backend, blueprint).map_err(Error::engine)?, prompter))
    }

    pub(crate) fn open_device(&self) -> Result<Box<dyn Backend>> {
        routing::resolve(self.device, self.threads, SelfCheck::Run)
    }

    /// The model's files, and those of any draft model.
    pub(crate) fn open_checkpoints(&mut self, backend: &dyn Backend) -> Result<(Checkpoint, Option<Checkpoint>)> {
        let main = self.open_checkpoint(&self.name.clone(), backend)?;
        let draft = self.draft_model.clone().map(|name| self.open_checkpoint(&name, backend)).transpose()?;
        draft.iter().try_for_each(|draft| vocabulary::check_shared(&main, draft))?;
        Ok((main, draft))
    }

    fn open_checkpoint(&mut self, name: &str, backend: &dyn Backend) -> Result<Checkpoint> {
        let memory = backend.available_memory().map_err(Error::plan)?.min(self.max_memory.unwrap_or(u64::MAX));
        let purpose = Purpose::Run { memory, quantize: self.quantization.map(Quantization::bits) };
        let path = ternion_checkpoint::locate_for(purpose, name, &mut self.reporter).map_err(|error| {
            let is_too_large = matches!(error, ternion_checkpoint::Error::TooLarge(_));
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
        duty: Duty,
    ) -> Result<Blueprint> {
        let limits = Limits {
            model_context: config.context,
            context: self.context,
            duty,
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
        let steps = blueprint.routines.iter().flat_map(|routine| &routine.steps);
        for op in steps.filter_map(|step| step.fallback_of).collect::<std::collections::BTreeSet<_>>() {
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
        let plan = match self.quantization.map(|format| Quantizer::new(weights, format.bits())) {
            Some(quantizer) => ternion_models::record_on(builder, config, &quantizer).inspect(|_| quantizer.report()),
            None => ternion_models::record_on(builder, config, weights),
        };
        let plan = plan.map_err(Error::plan)?;
        weights.check_unused().map(|()| plan).map_err(Error::model)
    }
}
