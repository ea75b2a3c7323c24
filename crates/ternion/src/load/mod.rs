//! The options for loading a model.

pub(crate) mod adapters;
mod drafter;
mod encoder;
mod progress;
mod share;
pub(crate) mod spread;
mod steps;
pub(crate) mod tower;
mod vocabulary;

use std::path::PathBuf;
use std::sync::Arc;

use ternion_cpu::Threads;
use ternion_engine::Workload;
use ternion_formats::pipeline::Task;
use ternion_models::Bits;
use ternion_plan::CacheType;
use ternion_service::Service;

#[cfg(feature = "cli")]
pub(crate) use self::drafter::Drafter;
pub(crate) use self::share::Share;
use crate::download::Reporter;
use crate::{DeviceChoice, Download, Embedder, Model, Reranker, Result, SharedModel};

/// A format that float weights can be given while they load: MLX's affine codes, in groups of 64, or of 32
/// where only that divides a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// Four bits a weight in the largest matrices, and more in those whose errors matter most.
    FourBit,
    /// Six bits a weight, and eight in the head and in routers.
    SixBit,
    /// Eight bits a weight.
    EightBit,
}

impl Quantization {
    pub(crate) fn bits(self) -> Bits {
        match self {
            Self::FourBit => Bits::Four,
            Self::SixBit => Bits::Six,
            Self::EightBit => Bits::Eight,
        }
    }
}

/// How the keys and values of earlier tokens are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvCache {
    /// Half-precision floats.
    #[default]
    F16,
    /// Eight bits a number, with a scale for every 32. It takes 53% of the memory, and changes the answers slightly.
    EightBit,
}

impl KvCache {
    fn cache_type(self) -> CacheType {
        match self {
            Self::F16 => CacheType::F16,
            Self::EightBit => CacheType::Int8,
        }
    }
}

/// Options for loading a [`Model`], a [`SharedModel`], an [`Embedder`] or a [`Reranker`].
///
/// ```
/// use ternion::{BackendKind, Model};
///
/// # std::env::set_current_dir("../..")?;
/// let model = Model::builder("models/story-bitnet").device(BackendKind::Cpu).threads(2).context_size(256).load()?;
/// assert_eq!(model.device().kind(), BackendKind::Cpu);
/// assert_eq!(model.context_size(), 256);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct ModelBuilder {
    name: String,
    /// The first.
    pub(crate) device: DeviceChoice,
    other_devices: Vec<DeviceChoice>,
    /// Whether no device was named, so that others may help the first.
    is_automatic: bool,
    spill: ternion_engine::Spill,
    no_fuse: String,
    quantization: Option<Quantization>,
    pub(crate) adapters: Vec<adapters::GivenAdapter>,
    kv_cache: KvCache,
    pub(crate) context: Option<usize>,
    pub(crate) max_memory: Option<u64>,
    pub(crate) other_budgets: Vec<u64>,
    /// What counts as free on the other devices, where models come and go. By default each is asked.
    pub(crate) other_free: Vec<u64>,
    pub(crate) threads: Threads,
    /// Set where other models share the device.
    pub(crate) share: Option<Share>,
    /// Where the model is, if it has been found already. Nothing is downloaded then.
    pub(crate) path: Option<PathBuf>,
    /// Set if the model is only to be sized: where to keep the outline of one that has not been downloaded.
    pub(crate) outline_room: Option<PathBuf>,
    /// Sizes the model as if its last device had all the memory that it needs.
    pub(crate) assumes_room: bool,
    on_load: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
    max_batch: Option<usize>,
    max_queue: usize,
    pub(crate) prompt_lookup: bool,
    draft_head: bool,
    pub(crate) draft_model: Option<String>,
    pub(crate) draft_tokens: Option<usize>,
    pub(crate) chat_template: Option<String>,
    /// By default the tower gets only the room that text has no use for.
    pub(crate) vision: Option<bool>,
    pub(crate) mmproj: Option<PathBuf>,
    pub(crate) max_image_tokens: Option<usize>,
    reporter: Reporter,
}

impl ModelBuilder {
    pub(crate) fn new(name: String) -> Self {
        Self {
            name,
            device: DeviceChoice::Auto,
            no_fuse: String::new(),
            quantization: None,
            adapters: Vec::new(),
            kv_cache: KvCache::default(),
            context: None,
            max_memory: None,
            other_budgets: Vec::new(),
            other_free: Vec::new(),
            other_devices: Vec::new(),
            is_automatic: true,
            spill: Default::default(),
            threads: Threads::new(None),
            share: None,
            path: None,
            outline_room: None,
            assumes_room: false,
            on_load: None,
            max_batch: None,
            max_queue: Service::DEFAULT_QUEUE,
            prompt_lookup: false,
            draft_head: true,
            draft_model: None,
            draft_tokens: None,
            chat_template: None,
            vision: None,
            mmproj: None,
            max_image_tokens: None,
            reporter: Reporter::default(),
        }
    }

    /// The device to run on. The default is [`DeviceChoice::Auto`], which adds others if a model does not fit the first.
    pub fn device(self, device: impl Into<DeviceChoice>) -> Self {
        self.devices([device])
    }

    /// Spreads the layers of a model that generates over these devices, by their memory. If the last is the CPU, it gets
    /// only what the others cannot hold: routed experts first, and then whole layers.
    pub fn devices(mut self, devices: impl IntoIterator<Item: Into<DeviceChoice>>) -> Self {
        let mut devices = devices.into_iter().map(Into::into);
        self.device = devices.next().unwrap_or_default();
        self.other_devices = devices.collect();
        self.is_automatic = self.device == DeviceChoice::Auto;
        self
    }

    /// Keeps the routed experts of this many layers on the CPU, or of all if there are fewer, whether or not a GPU has room.
    pub fn cpu_experts(mut self, layers: usize) -> Self {
        self.spill.cpu_experts = Some(layers);
        self
    }

    /// Whether a GPU fetches the CPU's weights for every step of 32 tokens or more, or for none. By default it does for
    /// steps that are long enough to pay for that, unless the room for them would slow decode much.
    pub fn stream_weights(mut self, always: bool) -> Self {
        self.spill.streams = Some(always);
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

    /// Applies a LoRA adapter from PEFT, mlx-lm or llama.cpp: a folder, a GGUF file or a hub name. Several add up.
    pub fn adapter(mut self, adapter: impl Into<String>) -> Self {
        self.adapters.push(adapters::GivenAdapter { name: None, place: adapter.into() });
        self
    }

    /// Likewise, but only for the requests that give `name` to [`crate::Request::adapter`]. They share batches with all others.
    pub fn named_adapter(mut self, name: impl Into<String>, adapter: impl Into<String>) -> Self {
        self.adapters.push(adapters::GivenAdapter { name: Some(name.into()), place: adapter.into() });
        self
    }

    /// The type of the KV cache, for any draft model too. The default is [`KvCache::F16`].
    pub fn kv_cache(mut self, kv_cache: KvCache) -> Self {
        self.kv_cache = kv_cache;
        self
    }

    /// The longest sequence in tokens, prompt and output together. The default is the model's, shrunk to fit memory.
    pub fn context_size(mut self, tokens: usize) -> Self {
        self.context = Some(tokens);
        self
    }

    /// The most device memory to use. The default is what is free, of which a [`SharedModel`] takes only a part.
    /// More than the device can spare counts as that much.
    pub fn max_memory(self, bytes: u64) -> Self {
        self.max_memories([bytes])
    }

    /// Likewise, for the first of several [`Self::devices`], the second, and so on.
    pub fn max_memories(mut self, bytes: impl IntoIterator<Item = u64>) -> Self {
        let mut bytes = bytes.into_iter();
        self.max_memory = bytes.next();
        self.other_budgets = bytes.collect();
        self
    }

    /// Tells `listener` how many bytes of a generating model's matrices have been loaded, and how many there are. It is
    /// called from the threads that read them.
    pub fn on_load(mut self, listener: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.on_load = Some(Arc::new(listener));
        self
    }

    /// CPU threads. The default is one for each core that the process may use.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Threads::new(Some(threads));
        self
    }

    /// The most requests that a [`SharedModel`] runs together, from 1 to 1,024. The default is what memory allows, up
    /// to 256 on a GPU, or 32 on the CPU and on an integrated GPU.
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
    /// followed them are tried all in one step. The output is the same, and comes sooner where it copies.
    pub fn prompt_lookup(mut self, is_on: bool) -> Self {
        self.prompt_lookup = is_on;
        self
    }

    /// Whether to speculate with the checkpoint's own draft head, if it has one. By default it does, unless there is a
    /// [`Self::draft_model`], or the head's memory would shrink the context.
    pub fn draft_head(mut self, is_on: bool) -> Self {
        self.draft_head = is_on;
        self
    }

    /// Speculative decoding with a much smaller model or a draft head, named as in [`Model::builder`], which guesses the next
    /// tokens. It runs on the same device and within the same memory budget. Loading fails if it has another vocabulary.
    /// Otherwise it is like [`Self::prompt_lookup`], and the two can be combined.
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

    /// Whether the model takes images. With `true`, its vision tower gets room even if that shrinks the context, and loading fails
    /// if it has none. By default the tower takes the memory that text has no use for. Either way, it is loaded for the first image.
    pub fn vision(mut self, is_on: bool) -> Self {
        self.vision = Some(is_on);
        self
    }

    /// The mmproj file that has a GGUF model's vision tower. By default it is the one beside the model.
    pub fn mmproj(mut self, path: impl Into<PathBuf>) -> Self {
        self.mmproj = Some(path.into());
        self
    }

    /// Scales larger images down to about this many tokens, which is faster. By default the model's image processor decides.
    pub fn max_image_tokens(mut self, tokens: usize) -> Self {
        self.max_image_tokens = Some(tokens.max(1));
        self
    }

    /// Calls `listener` as files arrive from the hub.
    pub fn on_download(mut self, listener: impl FnMut(&Download) + Send + 'static) -> Self {
        self.reporter = Reporter::to(listener);
        self
    }

    /// For a model that will only score, and so needs all of its logits.
    #[cfg(feature = "cli")]
    pub(crate) fn without_shortcut(mut self) -> Self {
        self.no_fuse += ",head";
        self.draft_head(false).vision(false)
    }

    /// Opens the device, fetches the model if need be, and loads it.
    pub fn load(mut self) -> Result<Model> {
        let (engine, prompter) = self.load_checkpoint(Workload::Batch(1))?;
        Ok(Model::new(engine, prompter))
    }

    /// Like [`Self::load`], for many callers at once.
    pub fn load_shared(mut self) -> Result<SharedModel> {
        let (engine, prompter) = self.load_checkpoint(self.shared_workload())?;
        self.share(engine, prompter)
    }

    /// Like [`Self::load`], for a model that embeds texts. The options for generating do not apply.
    pub fn load_embedder(self) -> Result<Embedder> {
        self.load_encoder(Task::Embed).map(|(service, device)| Embedder { service, device })
    }

    /// Likewise, for one that reranks documents.
    pub fn load_reranker(self) -> Result<Reranker> {
        self.load_encoder(Task::Rerank).map(|(service, device)| Reranker { service, device })
    }
}
