//! The shape of a model, from its `config.json`.

mod presets;
mod quantization;
mod rope;

use std::path::Path;

use ternion_plan::Activation;

pub(crate) use quantization::{LinearClass, Ternary};
pub use rope::{Rope, RopeScaling};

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

/// The graph that the weights belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// `model_type` `llama`.
    Llama,
    /// `model_type` `bitnet`: Llama with a norm before each block's last projection.
    BitNet,
}

/// Everything about a model but its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// The graph.
    pub architecture: Architecture,
    /// Rows of the embedding and the head. The tokenizer may have fewer tokens.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The inner width of a feed-forward block.
    pub intermediate_size: usize,
    /// Decoder layers.
    pub layers: usize,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of one head, which is even. `heads * head_dim` need not be `hidden_size`.
    pub head_dim: usize,
    /// The longest sequence, in tokens (`max_position_embeddings`).
    pub context: usize,
    /// Added to the mean square in every norm.
    pub rms_norm_eps: f32,
    /// The nonlinearity of the feed-forward gate.
    pub activation: Activation,
    /// The position encoding.
    pub rope: Rope,
    /// Whether the embedding is also the head.
    pub tied_head: bool,
    /// Whether all four attention projections have biases.
    pub attention_bias: bool,
    /// Whether all three feed-forward projections have biases.
    pub mlp_bias: bool,
}

impl ModelConfig {
    /// Reads a `config.json`, and refuses one whose architecture or weight format is not supported.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::parse(&Object::read(path)?)?.0)
    }

    /// Also gives the format of the projections, if they are ternary.
    pub(crate) fn parse(json: &Object) -> Result<(Self, Option<Ternary>)> {
        let architecture = architecture(json)?;
        let ternary = Ternary::parse(json)?;
        let default = Self::class_defaults(architecture);
        let size = |key, max, default| json.integer(key, 1..=max).map(|size| size.unwrap_or(default));

        let hidden_size = size("hidden_size", MAX_HIDDEN_SIZE, default.hidden_size)?;
        let heads = size("num_attention_heads", MAX_HEADS, default.heads)?;
        let default_kv_heads = match architecture {
            Architecture::BitNet if !json.mentions("num_key_value_heads") => default.kv_heads,
            Architecture::BitNet | Architecture::Llama => heads,
        };
        let kv_heads = size("num_key_value_heads", MAX_HEADS, default_kv_heads)?;
        if !heads.is_multiple_of(kv_heads) {
            let problem = format_args!("is {heads}, which is not a multiple of `num_key_value_heads` ({kv_heads})");
            return Err(json.error("num_attention_heads", problem));
        }
        let context = size("max_position_embeddings", MAX_CONTEXT, default.context)?;

        let config = Self {
            architecture,
            vocab_size: size("vocab_size", MAX_VOCAB_SIZE, default.vocab_size)?,
            hidden_size,
            intermediate_size: size("intermediate_size", MAX_INTERMEDIATE_SIZE, default.intermediate_size)?,
            layers: size("num_hidden_layers", MAX_LAYERS, default.layers)?,
            heads,
            kv_heads,
            head_dim: head_dim(json, hidden_size, heads)?,
            context,
            rms_norm_eps: json.number("rms_norm_eps", 1e-30..=1.0)?.map_or(default.rms_norm_eps, |eps| eps as f32),
            activation: activation(json)?.unwrap_or(default.activation),
            rope: Rope::parse(json, default.rope.theta, context)?,
            tied_head: json.flag("tie_word_embeddings")?.unwrap_or(default.tied_head),
            attention_bias: json.flag("attention_bias")?.unwrap_or(default.attention_bias),
            mlp_bias: match architecture {
                Architecture::Llama => json.flag("mlp_bias")?.unwrap_or(default.mlp_bias),
                Architecture::BitNet => false,
            },
        };
        Ok((config, ternary))
    }
}

fn architecture(json: &Object) -> Result<Architecture> {
    match json.string("model_type")?.ok_or_else(|| json.missing("model_type"))? {
        "bitnet" => Ok(Architecture::BitNet),
        // These call themselves Llama, but have extra norms and weights that are ternarized as they are used.
        "llama" if json.strings("architectures")?.is_some_and(|names| names.contains(&"BitnetForCausalLM")) => {
            Err(json.error("architectures", "names BitnetForCausalLM (the 1bitLLM models), which is not supported yet"))
        }
        "llama" => Ok(Architecture::Llama),
        other => Err(json.error("model_type", format_args!("is `{other}`; only `bitnet` and `llama` are supported"))),
    }
}

fn head_dim(json: &Object, hidden_size: usize, heads: usize) -> Result<usize> {
    let (head_dim, origin) = match json.integer("head_dim", 2..=MAX_HEAD_DIM)? {
        Some(head_dim) => (head_dim, ""),
        None if hidden_size.is_multiple_of(heads) => (hidden_size / heads, " (`hidden_size` / `num_attention_heads`)"),
        None => {
            let problem = format_args!("is {hidden_size}, which is not a multiple of `num_attention_heads` ({heads})");
            return Err(json.error("hidden_size", problem));
        }
    };
    if !head_dim.is_multiple_of(2) || head_dim > MAX_HEAD_DIM {
        let problem = format_args!("must be even and at most {MAX_HEAD_DIM}, but is {head_dim}{origin}");
        return Err(json.error("head_dim", problem));
    }
    Ok(head_dim)
}

fn activation(json: &Object) -> Result<Option<Activation>> {
    match json.string("hidden_act")? {
        None => Ok(None),
        Some("silu" | "swish") => Ok(Some(Activation::Silu)),
        Some("relu2") => Ok(Some(Activation::Relu2)),
        Some(other) => {
            Err(json.error("hidden_act", format_args!("is `{other}`; only `silu` and `relu2` are supported")))
        }
    }
}
