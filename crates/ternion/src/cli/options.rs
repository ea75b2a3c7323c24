//! Options that several commands share.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use serde_json::Value;
use ternion_engine::{Limits, Setting, Speculation};
use ternion_formats::Weights;
use ternion_formats::pipeline::Pipeline;
use ternion_models::{Bits, Checkpoint, DraftHead, ModelConfig, RandomFormat, RandomWeights};
use ternion_plan::{Backend, NoFuse};
use ternion_server::Defaults;
use ternion_service::{Prompt, Request, Service};
use ternion_text::ChatTemplate;

use super::sampling::SamplingOptions;
use super::{Failure, Outcome, terminal};
use crate::load::Drafter;
use crate::load::tower::Tower;
use crate::{DeviceChoice, Error, KvCache, Model, ModelBuilder, Quantization};

pub const DEVICE_VARIABLE: &str = "TERNION_DEVICE";

/// The option that makes a setting.
pub fn option_for(setting: Setting) -> &'static str {
    match setting {
        Setting::Context => "--ctx-size",
        Setting::Batch => "--max-batch",
        Setting::Memory => "--max-memory",
        Setting::Quantization => "--quantize",
        Setting::CacheType => "--kv-cache",
    }
}

/// Parses a count from 1 to `most`.
pub fn count_up_to(most: u32) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(most))
}

/// A number of tokens, or no limit. The alias keeps clap from taking the `Option` for an absent argument.
pub type TokenLimit = Option<usize>;

/// Values with commas between. The alias keeps clap from taking the `Vec` for an argument that is repeated.
pub type List<T> = Vec<T>;

/// As in llama.cpp and in the server's `max_tokens`, -1 is no limit.
pub fn token_limit(text: &str) -> Result<TokenLimit, String> {
    match text.parse::<u32>() {
        Ok(count @ 1..) => Ok(Some(count as usize)),
        _ if text == "-1" => Ok(None),
        _ => Err(format!("give a count from 1 to {}, or -1 for no limit", u32::MAX)),
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device options")]
pub struct DeviceOptions {
    /// auto, cpu, cuda, rocm, metal or vulkan, with an optional index as in cuda:1; or several to spread a model over, as in cuda,cpu
    #[arg(long, env = DEVICE_VARIABLE, default_value = "auto", value_parser = devices)]
    pub device: List<DeviceChoice>,
    /// CPU threads [default: one for each core]
    #[arg(short, long, value_name = "N", value_parser = thread_count)]
    pub threads: Option<usize>,
}

/// The options of the commands that generate.
#[derive(clap::Args)]
pub struct LoadOptions {
    #[command(flatten)]
    speculation: SpeculationOptions,
    #[command(flatten)]
    images: ImageOptions,
    #[command(flatten)]
    pub model: ModelOptions,
}

impl LoadOptions {
    pub fn builder(&self, model: &str) -> ModelBuilder {
        let SpeculationOptions { prompt_lookup, no_draft_head, ref draft_model, draft_tokens } = self.speculation;
        let mut builder = self.model.builder(model).prompt_lookup(prompt_lookup).draft_head(!no_draft_head);
        builder.draft_tokens = draft_tokens;
        let builder = with(builder, self.images.vision, ModelBuilder::vision);
        let builder = with(builder, self.images.mmproj.clone(), ModelBuilder::mmproj);
        let builder = with(builder, self.images.max_image_tokens, ModelBuilder::max_image_tokens);
        with(builder, draft_model.clone(), ModelBuilder::draft_model)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Images")]
struct ImageOptions {
    /// Make room for the vision tower even if that shrinks the context, or read only text [default: where text needs no room]
    #[arg(long, value_name = "WHEN", value_parser = always_or_never())]
    vision: Option<bool>,
    /// The file that has a GGUF model's vision tower [default: the one beside the model]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Scale larger images down to about this many tokens [default: as the model's image processor does]
    #[arg(long, value_name = "N", value_parser = count_up_to(u32::MAX))]
    max_image_tokens: Option<usize>,
}

fn always_or_never() -> impl TypedValueParser<Value = bool> {
    PossibleValuesParser::new(["always", "never"]).map(|it| it == "always")
}

#[derive(clap::Args)]
#[command(next_help_heading = "Speculative decoding (the output stays the same, up to rounding)")]
struct SpeculationOptions {
    /// Guess the next tokens from where the last ones came before, which speeds up answers that copy
    #[arg(long)]
    prompt_lookup: bool,
    /// Do not guess the next tokens with the model's own draft head
    #[arg(long)]
    no_draft_head: bool,
    /// Guess the next tokens with a much smaller model that has the same vocabulary, or with a draft head
    #[arg(long, value_name = "MODEL")]
    draft_model: Option<String>,
    /// Guess this many tokens at a time, and never back off [default: as many as are likely to pay]
    #[arg(long, value_name = "N", value_parser = count_up_to(Speculation::MAX_TOKENS as u32))]
    draft_tokens: Option<usize>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Loading")]
pub struct ModelOptions {
    /// Use the fallback for these fused ops, such as moe,attention, or for all
    #[arg(long, value_name = "LIST", value_parser = fused_ops)]
    no_fuse: Vec<String>,
    /// Quantize float weights while loading
    #[arg(long, value_name = "FORMAT")]
    pub quantize: Option<Width>,
    /// Apply a LoRA adapter: a folder, a GGUF file or a hub name; may be given more than once, and to serve as NAME=PATH
    #[arg(long, value_name = "PATH")]
    adapter: Vec<String>,
    /// The KV cache's type. 8bit takes about half the memory, and is faster over long contexts
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    pub kv_cache: CacheOption,
    /// Context limit per sequence, in tokens [default: the model's, shrunk to fit memory]
    #[arg(short, long, visible_alias = "max-model-len", alias = "max_model_len", value_name = "N", value_parser = context_size)]
    pub ctx_size: Option<usize>,
    /// Memory budget, such as 8GB or 512MiB, or one for each device, as in 6GB,32GB [default: what the device has free, or a part of it for many requests]
    #[arg(long, value_name = "SIZE", value_parser = byte_counts)]
    max_memory: Option<List<u64>>,
    /// Keep the routed experts of this many layers on the CPU, or of all [default: as few as let the rest fit the GPU]
    #[arg(long, value_name = "N|all", value_parser = layer_count)]
    cpu_experts: Option<usize>,
    /// Have the GPU fetch the CPU's weights for every step of a prompt, or for none [default: for those where it pays]
    #[arg(long, value_name = "WHEN", value_parser = always_or_never())]
    stream_weights: Option<bool>,
    #[command(flatten)]
    target: DeviceOptions,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Width {
    #[value(name = "4bit")]
    Four,
    #[value(name = "6bit")]
    Six,
    #[value(name = "8bit")]
    Eight,
}

impl Width {
    pub fn name(self) -> &'static str {
        match self {
            Self::Four => "4bit",
            Self::Six => "6bit",
            Self::Eight => "8bit",
        }
    }
}

impl From<Width> for Quantization {
    fn from(width: Width) -> Self {
        match width {
            Width::Four => Self::FourBit,
            Width::Six => Self::SixBit,
            Width::Eight => Self::EightBit,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum CacheOption {
    F16,
    #[value(name = "8bit")]
    EightBit,
}

impl From<CacheOption> for KvCache {
    fn from(option: CacheOption) -> Self {
        match option {
            CacheOption::F16 => Self::F16,
            CacheOption::EightBit => Self::EightBit,
        }
    }
}

impl ModelOptions {
    pub fn builder(&self, model: &str) -> ModelBuilder {
        let builder = Model::builder(model).devices(self.target.device.clone()).no_fuse(self.no_fuse.join(","));
        let builder = with(builder.kv_cache(self.kv_cache.into()), self.target.threads, ModelBuilder::threads);
        let builder = with(builder, self.quantize.map(Into::into), ModelBuilder::quantize);
        let builder = self.adapter.iter().fold(builder, ModelBuilder::adapter);
        let builder = with(builder, self.ctx_size, ModelBuilder::context_size);
        let builder = with(builder, self.cpu_experts, ModelBuilder::cpu_experts);
        let builder = with(builder, self.stream_weights, ModelBuilder::stream_weights);
        with(builder, self.max_memory.clone(), ModelBuilder::max_memories)
            .on_download(terminal::download_bars())
            .on_load(terminal::load_bar())
    }
}

/// The option of the commands that prompt.
#[derive(clap::Args)]
pub struct TemplateOption {
    /// A Jinja chat template to use instead of the checkpoint's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

impl TemplateOption {
    /// The template is compiled here too, so that an error can name its file.
    pub fn read(&self) -> Outcome<Option<String>> {
        let Some(path) = &self.chat_template else { return Ok(None) };
        let source = terminal::read_text(path)?;
        let refusal = |why: &dyn Display| Failure::Failed(format!("{}: {why}", path.display()));
        if source.parse::<Value>().is_ok_and(|json| json.is_object()) {
            return Err(refusal(&"this is JSON; give a file with only the text of its `chat_template`"));
        }
        ChatTemplate::new(&source, &Default::default()).map_err(|error| refusal(&error))?;
        if !source.contains("messages") {
            return Err(refusal(&"the template never reads `messages`, so the model would see no prompt"));
        }
        Ok(Some(source))
    }

    pub fn apply(&self, builder: ModelBuilder) -> Outcome<ModelBuilder> {
        Ok(with(builder, self.read()?, ModelBuilder::chat_template))
    }
}

/// The options of the commands that take many requests.
#[derive(clap::Args)]
pub struct RequestOptions {
    /// The most sequences that run together [default: what memory allows, up to 256 on a GPU and 32 on the CPU]
    #[arg(long, value_name = "N", value_parser = count_up_to(Limits::MAX_SEQUENCES as u32))]
    pub max_batch: Option<usize>,
    /// The most tokens to generate for a request that sets no limit; -1 is no limit
    #[arg(short = 'n', long, value_name = "N", value_parser = token_limit, default_value = "-1", allow_negative_numbers = true)]
    max_tokens: TokenLimit,
    #[command(
        flatten,
        next_help_heading = "Sampling, where a request does not say (defaults come from the checkpoint)"
    )]
    sampling: SamplingOptions,
}

impl RequestOptions {
    pub fn defaults(&self) -> Outcome<Defaults> {
        Ok(Defaults { sampling: self.sampling.read()?, max_tokens: self.max_tokens })
    }
}

/// Refuses defaults that would fail every request, such as a bias for a token that the model lacks.
pub fn check_defaults(defaults: &Defaults, service: &Service) -> Outcome {
    let probe = Request { sampling: defaults.sampling.clone(), ..Request::new(Prompt::Tokens(vec![0])) };
    Ok(service.admit(&[probe], 1).map(drop)?)
}

/// Calls a builder's setter if the option was given.
pub fn with<B, T>(builder: B, option: Option<T>, set: impl FnOnce(B, T) -> B) -> B {
    match option {
        Some(value) => set(builder, value),
        None => builder,
    }
}

/// A checkpoint, or random weights in a model's shape.
#[derive(clap::Args)]
pub struct WeightOptions {
    /// A folder, a GGUF file, or a hub name such as owner/name or owner/name:Q4_K_M
    #[arg(short, long, required_unless_present = "random", conflicts_with_all = ["random", "weights", "head"])]
    model: Option<String>,
    #[command(flatten)]
    random: RandomOptions,
}

#[derive(clap::Args)]
pub struct RandomOptions {
    #[arg(id = "random", long, value_name = "SHAPE", conflicts_with = "draft_model")]
    #[arg(help = format!("Use random weights in this shape: {}, or the path of a config.json", ModelConfig::PRESETS.join(", ")))]
    pub shape: Option<String>,
    /// The format of the random projections [default: ternary for BitNet, else bf16]
    #[arg(long, value_name = "FORMAT", requires = "random")]
    weights: Option<Format>,
    /// The format of the random embedding and head [default: bf16]
    #[arg(long, value_name = "FORMAT", requires = "random")]
    head: Option<Format>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Ternary,
    #[value(name = "4bit")]
    FourBit,
    #[value(name = "8bit")]
    EightBit,
    Fp8,
    Bf16,
}

impl From<Format> for RandomFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Ternary => Self::Ternary,
            Format::FourBit => Self::Affine(Bits::Four),
            Format::EightBit => Self::Affine(Bits::Eight),
            Format::Fp8 => Self::Fp8,
            Format::Bf16 => Self::Bf16,
        }
    }
}

/// What [`WeightOptions`] names, and any draft model.
pub struct Opened {
    pub config: ModelConfig,
    pub weights: Box<dyn Weights>,
    pub pipeline: Option<Pipeline>,
    pub draft: Option<Drafter>,
    pub tower: Option<Tower>,
}

impl WeightOptions {
    pub fn builder(&self, load: &LoadOptions) -> ModelBuilder {
        load.builder(self.name())
    }

    pub fn is_random(&self) -> bool {
        self.random.shape.is_some()
    }

    /// The model's name or shape, as it was given.
    pub fn name(&self) -> &str {
        self.model.as_deref().or(self.random.shape.as_deref()).unwrap_or_default()
    }

    pub fn open(&self, builder: &mut ModelBuilder, backend: &dyn Backend) -> Outcome<Opened> {
        if let Some((config, weights)) = self.random.read()? {
            // Random weights guess nothing right, so they have a head only for one who asks what its steps cost.
            let draft = DraftHead::within(&config, &weights)
                .filter(|_| builder.draft_tokens.is_some() && !builder.prompt_lookup);
            return Ok(Opened {
                config,
                weights: Box::new(weights),
                pipeline: None,
                draft: draft.map(Drafter::Head),
                tower: None,
            });
        }
        let mut checkpoint = builder.open_main(backend)?;
        let draft = builder.open_drafter(&checkpoint, None, backend)?;
        let tower = builder.open_tower(&mut checkpoint, None)?.ok();
        let Checkpoint { config, weights, pipeline, .. } = checkpoint;
        Ok(Opened { config, weights, pipeline, draft, tower })
    }
}

impl RandomOptions {
    pub fn read(&self) -> Outcome<Option<(ModelConfig, RandomWeights)>> {
        let Some(shape) = &self.shape else { return Ok(None) };
        let config = match ModelConfig::preset(shape) {
            Some(config) => config,
            None if Path::new(shape).exists() => ModelConfig::read_shape(Path::new(shape)).map_err(Error::model)?,
            None => {
                let shapes = ModelConfig::PRESETS.join(", ");
                return Err(Failure::Usage(format!("`{shape}` is neither a file nor one of the shapes {shapes}")));
            }
        };
        let body = self.weights.unwrap_or(if config.is_ternary() { Format::Ternary } else { Format::Bf16 });
        Ok(Some((config, RandomWeights::new(body.into(), self.head.unwrap_or(Format::Bf16).into()))))
    }
}

/// A variable that is empty counts as unset.
pub fn devices(list: &str) -> Result<List<DeviceChoice>, String> {
    let is_from_variable = std::env::var_os(DEVICE_VARIABLE).is_some_and(|value| value == list);
    let source = if is_from_variable { format!("{DEVICE_VARIABLE}: ") } else { String::new() };
    let names = if list.is_empty() { "auto" } else { list }.split(',');
    names.map(|name| name.parse().map_err(|why| format!("{source}{why}"))).collect()
}

/// As in vLLM, `k` is 1,000 and `K` is 1,024. To llama.cpp, 0 is the model's own context.
fn context_size(text: &str) -> Result<usize, String> {
    let (digits, unit) = [("k", 1000), ("K", 1024), ("", 1)]
        .into_iter()
        .find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)))
        .unwrap_or_default();
    let size = digits.parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
    let size = size.filter(|&size| size > 0).map(|size| size as usize);
    size.ok_or_else(|| format!("give a count from 1 to {}, or leave it out for the model's own context", u32::MAX))
}

/// To llama.cpp, -1 and 0 are all cores.
fn thread_count(text: &str) -> Result<usize, &'static str> {
    let count = text.parse().ok().filter(|count| (1..=1024).contains(count));
    count.ok_or("give a count from 1 to 1024, or leave it out for a thread on each core")
}

fn layer_count(text: &str) -> Result<usize, &'static str> {
    if text == "all" { Ok(usize::MAX) } else { text.parse().map_err(|_| "give a number of layers, or all") }
}

fn byte_counts(list: &str) -> Result<List<u64>, String> {
    list.split(',').map(str::trim).map(byte_count).collect()
}

fn fused_ops(list: &str) -> Result<String, String> {
    list.parse::<NoFuse>().map(|_| list.to_owned())
}

pub fn byte_count(text: &str) -> Result<u64, String> {
    // A small number alone was hardly meant as bytes.
    let size = text.parse::<bytesize::ByteSize>().ok().filter(|_| !text.parse::<f64>().is_ok_and(|bare| bare < 1e4));
    size.map(|size| size.as_u64()).ok_or_else(|| "give a size such as 8GB or 512MiB".into())
}
