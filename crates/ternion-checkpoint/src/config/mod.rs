//! The shape of a model, from its `config.json`.

mod architecture;
mod attention;
mod experts;
mod mixers;
mod mlx;
mod presets;
mod quantization;
mod recurrence;
mod rope;
mod ternary;

use std::ops::RangeInclusive;
use std::path::Path;

use serde_json::json;
use ternion_plan::Activation;

pub use architecture::Architecture;
pub use attention::AttentionConfig;
pub use experts::ExpertsConfig;
pub use mixers::Mixer;
pub(crate) use mlx::{Mlx, Packing};
pub(crate) use quantization::{OTHER_RELEASES, Quantization};
pub use recurrence::RecurrenceConfig;
pub use rope::{Rope, RopeScaling, Yarn};
pub(crate) use ternary::{LinearClass, Ternary};

use crate::Result;
use crate::json::Object;

// Far above any published model, yet the largest product, a full-length f32 KV cache, stays below 2^58 bytes.
const MAX_VOCAB_SIZE: usize = 1 << 22;
const MAX_HIDDEN_SIZE: usize = 1 << 17;
const MAX_INTERMEDIATE_SIZE: usize = 1 << 19;
const MAX_LAYERS: usize = 1 << 10;
const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 10;
const MAX_CONTEXT: usize = 1 << 24;
const EPSILON: RangeInclusive<f64> = 1e-30..=1.0;
const MULTIPLIER: RangeInclusive<f64> = 1e-6..=1e6;

/// Everything about a model but its weights. The shape of a block that no layer has is left at zero.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// The graph.
    pub architecture: Architecture,
    /// Rows of the embedding and the head. The tokenizer may have fewer tokens.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The inner width of the feed-forward block, in a layer without experts.
    pub intermediate_size: usize,
    /// The decoder layers, in order.
    pub layers: Vec<LayerConfig>,
    /// The shape of attention.
    pub attention: AttentionConfig,
    /// What each pair's rotary frequency is further divided by, unless it is empty. GGUF stores Llama 3's scaling so.
    pub rope_divisors: Vec<f32>,
    /// The shape of Mamba2 or the gated delta rule.
    pub recurrence: RecurrenceConfig,
    /// The shape of the mixture of experts.
    pub experts: ExpertsConfig,
    /// The longest sequence, in tokens: `max_position_embeddings`, or what YaRN extends it to.
    pub context: usize,
    /// Added to the mean square in every norm.
    pub rms_norm_eps: f32,
    /// The nonlinearity of the feed-forward gate.
    pub activation: Activation,
    /// Granite's constant factors.
    pub multipliers: Multipliers,
    /// Whether the embedding is also the head.
    pub tied_head: bool,
    /// Whether all three feed-forward projections have biases.
    pub mlp_bias: bool,
}

/// What differs from one layer to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerConfig {
    /// How it sees earlier tokens.
    pub mixer: Mixer,
    /// Whether its feed-forward block is a mixture of experts.
    pub sparse: bool,
}

/// Constant factors, which are 1 outside the Granite family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Multipliers {
    /// Of the embeddings.
    pub embedding: f32,
    /// Of what each block adds to the residual stream.
    pub residual: f32,
    /// Of the logits: the reciprocal of `logits_scaling`.
    pub logits: f32,
}

impl ModelConfig {
    /// Reads a `config.json`, and refuses one whose architecture or weight format is not supported.
    pub fn read(path: &Path) -> Result<Self> {
        let file = Object::read(path)?;
        let config = Self::parse(&file)?;
        Quantization::parse(&file, config.architecture).map(|_| config)
    }

    /// Like [`Self::read`], for weights that come from elsewhere: the format that the file declares does not matter.
    pub fn read_shape(path: &Path) -> Result<Self> {
        Self::parse(&Object::read(path)?)
    }

    pub(crate) fn parse(file: &Object) -> Result<Self> {
        use Architecture::{Granite, GraniteMoeHybrid, Llama, Mamba2};
        let architecture = Architecture::parse(file)?;
        let json = &architecture.complete(text_part(file)?);
        refuse_unsupported(json)?;

        let hidden_size = json.size("hidden_size", MAX_HIDDEN_SIZE)?;
        let context = json.size("max_position_embeddings", MAX_CONTEXT)?;
        let layers = json.size("num_hidden_layers", MAX_LAYERS)?;
        let mixers = mixers::parse(json, architecture, layers)?;
        let experts = ExpertsConfig::parse(json, architecture)?;
        let sparse = experts.placement(json, architecture, layers)?;

        let attends = mixers.iter().any(|&mixer| mixer != Mixer::Recurrence);
        let recurs = mixers.contains(&Mixer::Recurrence);
        let attention = if_used(attends, || AttentionConfig::parse(json, architecture, hidden_size, context))?;
        let dense_key = if architecture == GraniteMoeHybrid { "shared_intermediate_size" } else { "intermediate_size" };
        let has_dense = architecture != Mamba2 && sparse.contains(&false);
        let eps_key = if architecture == Mamba2 { "layer_norm_epsilon" } else { "rms_norm_eps" };

        Ok(Self {
            architecture,
            vocab_size: json.size("vocab_size", MAX_VOCAB_SIZE)?,
            hidden_size,
            intermediate_size: if_used(has_dense, || json.size(dense_key, MAX_INTERMEDIATE_SIZE))?,
            layers: mixers.into_iter().zip(sparse).map(|(mixer, sparse)| LayerConfig { mixer, sparse }).collect(),
            attention,
            rope_divisors: Vec::new(),
            recurrence: if_used(recurs, || RecurrenceConfig::parse(json, architecture, hidden_size))?,
            experts,
            context: context.max(attention.rope.and_then(|rope| rope.extended_context()).unwrap_or(0)),
            rms_norm_eps: json.required_number(eps_key, EPSILON)? as f32,
            activation: activation(json, recurs)?,
            multipliers: multipliers(json, architecture)?,
            tied_head: json.is_set("tie_word_embeddings")? || file.is_set("tie_word_embeddings")?,
            mlp_bias: matches!(architecture, Granite | Llama) && json.is_set("mlp_bias")?,
        })
    }
}

/// The language model's keys. One that also sees images nests them.
pub(crate) fn text_part(file: &Object) -> Result<Object> {
    let Some(text) = file.object("text_config")? else { return Ok(file.clone()) };
    Ok(text.with_defaults(&json!({"eos_token_id": file.get("eos_token_id")})))
}

fn if_used<T: Default>(used: bool, parse: impl FnOnce() -> Result<T>) -> Result<T> {
    if used { parse() } else { Ok(T::default()) }
}

/// Keys that would change the arithmetic, unless they have their usual values.
fn refuse_unsupported(json: &Object) -> Result<()> {
    let usual = [
        ("attn_output_gate", json!(true)),
        ("input_bits", json!(8)),
        ("is_causal", json!(true)),
        ("normalization_function", json!("rmsnorm")),
        ("per_layer_config", json!({})),
        ("rope_traditional", json!(false)),
    ];
    usual.iter().try_for_each(|(key, usual)| {
        let expected = format_args!("{usual} (nothing else is supported)");
        json.typed(key, expected, |value| (value == usual).then_some(())).map(drop)
    })
}

fn activation(json: &Object, recurs: bool) -> Result<Activation> {
    match json.string("hidden_act")? {
        None | Some("silu" | "swish") => Ok(Activation::Silu),
        Some("relu2") if !recurs => Ok(Activation::Relu2),
        Some(other) => {
            let problem = format_args!("is `{other}`; only `silu` is supported, and `relu2` if no layer is recurrent");
            Err(json.error("hidden_act", problem))
        }
    }
}

fn multipliers(json: &Object, architecture: Architecture) -> Result<Multipliers> {
    let factor = |key| match architecture.is_granite() {
        true => json.required_number(key, MULTIPLIER).map(|factor| factor as f32),
        false => Ok(1.0),
    };
    Ok(Multipliers {
        embedding: factor("embedding_multiplier")?,
        residual: factor("residual_multiplier")?,
        logits: factor("logits_scaling")?.recip(),
    })
}
