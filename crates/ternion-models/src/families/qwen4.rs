//! Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's mixers and blocks, on several residual streams that have no other norms.
//!
//! Attention sees only the groups of positions that an indexer chooses, and some layers add embeddings of n-grams. The delta
//! rule's gate may be a sigmoid, as it always is in GGUF.

use ternion_plan::{AttentionSpec, NgramHash, Select};

use super::prelude::*;
use super::qwen2_moe::{self, Mlp};
use super::{qwen3_5, qwen3_next};
use crate::config::{NgramHeads, NgramSize};
use crate::heads::Head;
use crate::heads::mtp_streams::MtpStreams;
use crate::layers::{GatedDelta, Indexer, Ngrams, Streams};

pub const FLASH_NEXT: Family = Family {
    safetensors: SAFETENSORS,
    gguf: Some(GgufForm { keys: GGUF_KEYS, ..GgufForm::new(&["qwen4exp"], from_gguf) }),
    ..Family::new(&["qwen4_exp", "qwen4_exp_text"], flash_next_defaults, sparse_from_config)
};

pub const WITH_EXPERTS: Family = Family {
    safetensors: SAFETENSORS,
    ..Family::new(&["qwen4_moe", "qwen4_moe_text"], sparse_defaults, sparse_from_config)
};

pub const FAMILY: Family =
    Family { safetensors: SAFETENSORS, ..Family::new(&["qwen4", "qwen4_text"], dense_defaults, dense_from_config) };

const SAFETENSORS: folder::TensorMap = folder::TensorMap {
    centred_norms: Some(folder::CentredNorms { is_one: is_centred_norm, are_in: has_centred_norms }),
    atypical_modules: &[
        "input_mix_weight_down",
        "input_mix_weight_up",
        "block_inject_weight",
        "key_proj",
        "value_proj",
    ],
    ..qwen3_next::SAFETENSORS
};

fn is_centred_norm(name: &str) -> bool {
    qwen3_next::is_centred_norm(name) || name.contains(".ple.norm_")
}

/// Some converters for MLX add the one, and nothing but the numbers shows it. They average about 0.2 without it.
fn has_centred_norms(tensors: &folder::Tensors) -> bool {
    !qwen3_next::is_converted_by_mlx(tensors)
        || tensors.mean_of("hyper_connection.hc_norm.weight").is_none_or(|mean| mean < 0.65)
}

fn flash_next_defaults() -> Json {
    let own = json!({"num_experts": 512, "num_experts_per_tok": 10, "partial_rotary_factor": 1.0, "hc_count": 4,
        "hc_lowrank": 320, "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000, "make_ngram_vocab_size_divisible_by": 128, "seed": 1234});
    inherit(own, qwen3_5::sparse_defaults())
}

fn sparse_defaults() -> Json {
    let own =
        json!({"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4});
    inherit(own, flash_next_defaults())
}

fn dense_defaults() -> Json {
    inherit(json!({"intermediate_size": 12_288, "indexer_n_heads": 16}), sparse_defaults())
}

type StreamCount = Size<16, 2>;
type GroupSize = Size<16>;

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    hc_count: StreamCount,
    hc_lowrank: HiddenSize,
}

#[derive(Debug)]
struct Qwen4 {
    decoder: Decoder,
    streams: Streams,
    mixers: Mixers<GatedDelta>,
    /// Set if some layer attends.
    indexer: Option<Indexer>,
    /// Each layer's.
    ngrams: Vec<Option<Ngrams>>,
    blocks: Vec<Mlp>,
}

fn dense_from_config(json: &Object) -> Result<Box<dyn Network>> {
    let mlp = FeedForward::new(json.require::<Width>("intermediate_size")?.0, config::activation(json)?);
    from_config(&json.clone().with("ple_layer_ids", json!([])), Mlp::Dense(mlp))
}

fn sparse_from_config(json: &Object) -> Result<Box<dyn Network>> {
    let activation = config::activation(json)?;
    let experts = config::experts(json, "moe_intermediate_size", activation)?;
    let experts = Experts { renormalize: json.is_set("norm_topk_prob")?, ..experts };
    from_config(json, Mlp::Sparse { experts, shared: qwen2_moe::shared_expert(json, activation)? })
}

fn from_config(json: &Object, block: Mlp) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let gate = match json.string("output_gate_type")? {
        None | Some("silu") => Activation::Silu,
        Some("sigmoid") => Activation::Sigmoid,
        Some(other) => {
            return Err(
                json.error("output_gate_type", format_args!("is `{other:.100}`, but must be `sigmoid` or `silu`"))
            );
        }
    };
    let mixers = qwen3_next::mixers_with(json, &mut decoder, &["indexed_attention", "qwen_sparse_attention"], gate)?;
    config::expect(json, "indexer_kv_heads", &json!(1))?;
    let keys = ["indexer_n_heads", "indexer_head_dim", "indexer_budget"].map(String::from);
    let indexer = |attention| indexer(json, &keys, json.require("indexer_compress_ratio")?, attention, decoder.eps);
    Ok(Box::new(Qwen4 {
        streams: streams(&decoder, config.hc_count, config.hc_lowrank),
        indexer: mixers.attention().map(indexer).transpose()?,
        ngrams: config::ngrams(json, &decoder)?,
        blocks: vec![block; decoder.layers],
        decoder,
        mixers,
    }))
}

fn streams(decoder: &Decoder, Size(count): StreamCount, Size(rank): HiddenSize) -> Streams {
    Streams { count, width: decoder.hidden_size, rank, eps: decoder.eps }
}

/// `keys` are those of its heads, of their width, and of the positions that it keeps.
fn indexer(
    source: &Object,
    keys: &[String; 3],
    Size(group): GroupSize,
    attention: &Attention,
    eps: f32,
) -> Result<Indexer> {
    let head_dim = source.require::<HeadDim>(&keys[1])?.0;
    let heads = source.size(&keys[0], Select::MAX_QUERY_WIDTH / head_dim)?;
    let budget = source.size(&keys[2], 1 << 16)?;
    if let Some(rope) = attention.rope.as_ref().filter(|rope| rope.width > head_dim) {
        return Err(source.error(&keys[1], format_args!("is {head_dim}, but RoPE turns {} elements", rope.width)));
    }
    if !budget.is_multiple_of(group) {
        return Err(source.error(&keys[2], format_args!("is {budget}, which does not divide into groups of {group}")));
    }
    Ok(Indexer { heads, head_dim, group, kept: budget / group, eps, is_joined: true })
}

impl Network for Qwen4 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, streams, mixers, indexer, ngrams, blocks } = self;
        let (table, x) = decoder.embed(net)?;
        let rope = mixers.attention().and_then(|attention| attention.rotations(net));
        let indexing = indexer.zip(rope).map(|(indexer, rope)| (indexer, indexer.rotations(net, rope)));
        let mut x = net.plan.repeat(x, streams.count);
        for (layer, (mixer, block)) in mixers.iter().zip(blocks).enumerate() {
            net.enter_layer(layer, x);
            if let Some(ngrams) = &ngrams[layer] {
                let h = ngrams.forward(net, "ple", streams, x)?;
                x = net.plan.add(x, h);
            }
            x = streams.through(net, "attn_hyper_connection", x, |net, h| match mixer {
                Mixer::Attention(attention) => sparse_attention(net, attention, indexing.expect("it has RoPE"), h),
                Mixer::Recurrence(delta) => {
                    delta.forward(net, "linear_attn", h, qwen3_5::delta_inputs(net, delta.shape, h)?)
                }
            })?;
            x = streams.through(net, "mlp_hyper_connection", x, |net, h| block.forward(net, h))?;
        }
        net.leave_layers();
        net.trace.last_streams = Some(x);
        let x = net.outputs(x);
        let (_, x) = streams.reader(net, "model.hyper_connection_mixer", false)?.read(net, x);
        decoder.logits(net, table, x)
    }

    fn own_head(&self) -> Option<Box<dyn Head>> {
        let attention = self.mixers.attention()?.clone();
        Some(Box::new(MtpStreams { streams: self.streams, attention, block: *self.blocks.last()? }))
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.nest();
        mlx.keeps_draft_head = true;
        mlx.has_pytorch_convolutions = true;
        mlx.centred_norms = Some(is_centred_norm);
        mlx.lacks("hyper-connections", true);
        Ok(())
    }
}

fn sparse_attention(
    net: &mut Net<'_>,
    attention: &Attention,
    (indexer, rotations): (Indexer, [Value; 2]),
    x: Value,
) -> Recorded {
    let [q, k, v, gate] = qwen3_next::attention_inputs(net, attention, x)?;
    let [index_q, index_k] = indexer.projections(net, "self_attn.indexer", x)?;
    let [q, k, v, gate, index_q, index_k] = net.project(x, [q, k, v, gate, index_q, index_k]);
    let selection = Some(indexer.select(net, "self_attn.indexer", [index_q, index_k], rotations)?);
    // The indexer is causal, in a model that embeds texts too.
    let spec =
        AttentionSpec { selection, horizons: None, ..attention.spec(net, "self_attn", Some(rotations[0]), None)? };
    let (h, _) = net.plan.attention([q, k, v], spec);
    qwen3_next::gated_output(net, attention, gate, h)
}

const GGUF_KEYS: &[&str] = &[
    "expert_weights_norm",
    "hyper_connection.count",
    "hyper_connection.low_rank",
    "attention.indexer.head_count",
    "attention.indexer.key_length",
    "attention.indexer.top_k",
    "attention.compress_ratios",
    "embedding_length_per_layer_input",
    "ple.layers",
    "ple.ngram_size",
    "ple.heads_per_ngram",
    "ple.conv_kernel",
    "ple.layer_multipliers",
    "ple.head_offsets",
    "ple.head_vocab_sizes",
    "ple.eos_token_id",
    "ple.image_token_id",
];

const GGUF_NAMES: gguf::Names = &[
    ("attn_hyper_connection.hc_norm", "hc_attn_norm"),
    ("attn_hyper_connection.input_mix_weight_down", "hc_attn_down"),
    ("attn_hyper_connection.input_mix_weight_up", "hc_attn_up"),
    ("attn_hyper_connection.block_inject_weight", "hc_attn_inject"),
    ("mlp_hyper_connection.hc_norm", "hc_ffn_norm"),
    ("mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"),
    ("mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"),
    ("mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"),
    ("self_attn.indexer.q_proj", "indexer.q_proj"),
    ("self_attn.indexer.k_proj", "indexer.k_proj"),
    ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
    ("ple.key_proj", "ple_key"),
    ("ple.value_proj", "ple_value"),
    ("ple.norm_key", "ple_norm_key"),
    ("ple.norm_query", "ple_norm_query"),
    ("ple.norm_conv", "ple_norm_conv"),
    ("ple.conv1d", "ple_conv1d"),
];

const GGUF_TABLE: &str = "per_layer_token_embd";
const GGUF_OUTER_NAMES: gguf::Names = &[
    ("model.hyper_connection_mixer.hc_norm", "output_hc_norm"),
    ("model.hyper_connection_mixer.input_mix_weight_down", "output_hc_down"),
    ("model.hyper_connection_mixer.input_mix_weight_up", "output_hc_up"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let (mixers, tensors) = qwen3_5::mixers_from_gguf(file, &mut decoder, Activation::Sigmoid)?;
    let mut tensors = tensors.with_names("", GGUF_NAMES).with_outer_names(GGUF_OUTER_NAMES);
    let keys = ["head_count", "key_length", "top_k"].map(|key| file.key(&format!("attention.indexer.{key}")));
    let indexer = |attention| -> Result<Indexer> {
        let indexer = indexer(file.entries, &keys, file.require("attention.compress_ratios")?, attention, decoder.eps)?;
        Ok(Indexer { is_joined: false, ..indexer })
    };
    let mut ngrams = vec![None; decoder.layers];
    if let Some(layer) = ngram_layer(file, &decoder)? {
        ngrams[layer] = Some(ngrams_from_gguf(file)?);
        tensors.outer.push((format!("model.layers.{layer}.ple.ple_embedding.ngram_embedding"), GGUF_TABLE));
    }
    let network = Qwen4 {
        streams: streams(&decoder, file.require("hyper_connection.count")?, file.require("hyper_connection.low_rank")?),
        indexer: mixers.attention().map(indexer).transpose()?,
        blocks: qwen2_moe::blocks_from_gguf(file, &decoder, true)?,
        decoder,
        mixers,
        ngrams,
    };
    Ok((Box::new(network), tensors))
}

/// A file has room for the hash of only one.
fn ngram_layer(file: &Metadata<'_>, decoder: &Decoder) -> Result<Option<usize>> {
    let key = file.key("ple.layers");
    match file.entries.field::<LayerList>(&key)?.map_or(Vec::new(), |list| list.0)[..] {
        [] => Ok(None),
        [layer] if layer < decoder.layers => Ok(Some(layer)),
        _ => Err(file.entries.error(&key, format_args!("must list one of the {} layers", decoder.layers))),
    }
}

fn ngrams_from_gguf(file: &Metadata<'_>) -> Result<Ngrams> {
    let size = file.require::<NgramSize>("ple.ngram_size")?.0;
    let count = (size - 1) * file.require::<NgramHeads>("ple.heads_per_ngram")?.0;
    let rows = file.rows(GGUF_TABLE).unwrap_or(0);
    let numbers = |suffix: &str, count: usize| {
        let (key, expected) = (file.key(suffix), format_args!("a list of {count} whole numbers"));
        let convert = |list: &Json| list.as_array().filter(|it| it.len() == count)?.iter().map(Json::as_u64).collect();
        file.entries.typed::<Vec<u64>>(&key, expected, convert)?.ok_or_else(|| file.entries.missing(&key))
    };
    let [firsts, counts] = [numbers("ple.head_offsets", count)?, numbers("ple.head_vocab_sizes", count)?];
    let heads = Vec::from_iter(firsts.into_iter().zip(counts).map(<[u64; 2]>::from));
    if heads.iter().any(|&[first, count]| count == 0 || first.saturating_add(count) > rows as u64) {
        let problem = format_args!("has a head that does not lie within the {rows} rows of `{GGUF_TABLE}`");
        return Err(file.entries.error(&file.key("ple.head_vocab_sizes"), problem));
    }
    let boundary = file.entries.require::<Size<{ VocabSize::MAX }, 0>>(&file.key("ple.eos_token_id"))?.0 as u32;
    Ok(Ngrams {
        hash: NgramHash { multipliers: numbers("ple.layer_multipliers", size)?, heads, boundary },
        rows,
        cols: file
            .columns_of(GGUF_TABLE)?
            .ok_or_else(|| file.entries.missing(&file.key("embedding_length_per_layer_input")))?
            .0,
        taps: file.require::<Taps>("ple.conv_kernel")?.0,
    })
}
