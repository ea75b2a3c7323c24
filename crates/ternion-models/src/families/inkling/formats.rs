//! Inkling's keys and the places of its weights, in safetensors and in GGUF.

use super::attention::RelativeAttention;
use super::{Inkling, Loop};
use crate::config::HeadKeys;
use crate::families::prelude::*;

pub const SAFETENSORS: folder::TensorMap = folder::TensorMap {
    prefixes: &[
        ("model.embed_tokens.", "model.llm.embed."),
        ("lm_head.", "model.llm.unembed."),
        ("model.", "model.llm."),
    ],
    aliases: &[
        (".down.weight", ".down_weight"),
        (".forget.weight", ".forget_weight"),
        (".gain.weight", ".gain_weight"),
        (".weight_proj.weight", ".weight_proj"),
    ],
    fused_experts: Some(["experts.w13_weight", "experts.w2_weight"]),
    interleaves_experts: true,
    atypical_modules: &["wo_ud", ".down", ".forget", ".gain"],
    ..folder::TensorMap::USUAL
};

pub fn defaults() -> Json {
    let attention = json!({"num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 128,
        "swa_num_attention_heads": 24, "swa_num_key_value_heads": 8, "swa_head_dim": 128, "sliding_window_size": 1024,
        "d_rel": 16, "rel_extent": 1024, "log_scaling_n_floor": 8192, "log_scaling_alpha": 0.1,
        "qk_l2_clip_threshold": 22.627_416_997_969_522, "rel_l2_clip_threshold": 8});
    let own = json!({"vocab_size": 201_024, "unpadded_vocab_size": 200_058, "hidden_size": 2304, "num_hidden_layers": 24,
        "max_position_embeddings": 1_048_576, "rms_norm_eps": 1e-6, "conv_kernel_size": 4, "moe_intermediate_size": 1152,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "route_scale": 8, "n_layers_per_attn_res_block": 6,
        "mlp_gate_softcap": 4, "mlp_up_softcap": 25, "final_logit_softcapping": 30, "loop_layer_index_start": 6,
        "loop_layer_index_end": 18, "loop_num_passes": 3, "loop_gate_rank": 64});
    inherit(own, attention)
}

/// The published config's keys, and transformers' own for them.
const OTHER_KEYS: [(&str, &str); 6] = [
    ("sliding_window", "sliding_window_size"),
    ("num_local_experts", "n_routed_experts"),
    ("sconv_kernel_size", "conv_kernel_size"),
    ("model_max_length", "max_position_embeddings"),
    ("intermediate_size", "moe_intermediate_size"),
    ("routed_scaling_factor", "route_scale"),
];
const LOOP_KEYS: [(&str, &str); 4] = [
    ("core_start", "loop_layer_index_start"),
    ("core_end", "loop_layer_index_end"),
    ("num_passes", "loop_num_passes"),
    ("gate_rank", "loop_gate_rank"),
];

type Features = Size<256>;
type Extent = Size<{ 1 << 14 }>;
const MOST_PASSES: usize = 8;
/// Every block reads the sums of them all.
const MOST_STAGES: usize = 32;

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    sliding_window_size: Extent,
    d_rel: Features,
    rel_extent: Extent,
    log_scaling_n_floor: Context,
    log_scaling_alpha: Correction,
    qk_l2_clip_threshold: Multiplier,
    rel_l2_clip_threshold: Multiplier,
    conv_kernel_size: Taps,
    route_scale: Multiplier,
    mlp_gate_softcap: Multiplier,
    mlp_up_softcap: Multiplier,
    final_logit_softcapping: Multiplier,
}

pub fn from_config(published: &Object) -> Result<Box<dyn Network>> {
    let json = &with_usual_keys(published)?;
    let config: Config = json.parse()?;
    let usual = [
        ("scoring_func", json!("sigmoid")),
        ("n_shared_experts", json!(0)),
        ("attn_res_normalize_values", json!(true)),
    ];
    usual.iter().try_for_each(|(key, usual)| config::expect(json, key, usual))?;
    let decoder =
        Decoder { logit_cap: Some(config.final_logit_softcapping.0), ..config::decoder(json, config.rms_norm_eps)? };
    let decoder = unpadded(decoder, json.size("unpadded_vocab_size", decoder.vocab_size)?);

    let heads = |start: &str| {
        let keys = ["num_attention_heads", "num_key_value_heads", "head_dim"].map(|key| format!("{start}{key}"));
        let stated = HeadKeys {
            heads: json.require(&keys[0])?,
            kv_heads: json.field(&keys[1])?,
            head_dim: json.field(&keys[2])?,
        };
        stated.check(json, [&keys[0], &keys[1], &keys[2], "hidden_size"], decoder.hidden_size)
    };
    let attention = |slides: bool| {
        let window = slides.then_some(config.sliding_window_size.0);
        Ok(RelativeAttention {
            heads: heads(if slides { "swa_" } else { "" })?,
            window,
            features: config.d_rel.0,
            extent: window.unwrap_or(config.rel_extent.0),
            longest: [config.qk_l2_clip_threshold.0, config.rel_l2_clip_threshold.0],
        })
    };
    let activation = Activation::CappedSwish { limit: config.mlp_gate_softcap.0, up_limit: config.mlp_up_softcap.0 };
    let experts =
        config::experts_under(json, ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"], activation)?;
    let (stage_layers, looped) = stages(json, &decoder, "n_layers_per_attn_res_block", LOOP_KEYS.map(|(_, key)| key))?;
    Ok(Box::new(Inkling {
        decoder,
        attention: sliding_layers(json, decoder.layers)?.into_iter().map(attention).collect::<Result<_>>()?,
        growth: (config.log_scaling_alpha.0 as f32, config.log_scaling_n_floor.0),
        experts: Experts { output_scale: config.route_scale.0, ..experts },
        stage_layers,
        looped,
        taps: config.conv_kernel_size.0,
        is_gguf: false,
    }))
}

fn with_usual_keys(published: &Object) -> Result<Object> {
    let mut json = published.clone();
    let of_loop = published.object("loop_config")?;
    of_loop.iter().try_for_each(|of_loop| config::expect(of_loop, "is_varloop", &json!(false)))?;
    for (source, keys) in
        [(published, &OTHER_KEYS[..])].into_iter().chain(of_loop.iter().map(|it| (it, &LOOP_KEYS[..])))
    {
        for (value, usual) in keys.iter().filter_map(|(other, usual)| Some((source.get(other)?, usual))) {
            json = json.with(usual, value.clone());
        }
    }
    Ok(json)
}

fn sliding_layers(json: &Object, layers: usize) -> Result<Vec<bool>> {
    let expected = format_args!("`hybrid` or `hybrid_sliding` for each of the {layers} layers");
    let slides = |name: &Json| ["hybrid", "hybrid_sliding"].iter().position(|known| name == known).map(|at| at == 1);
    let listed = json.typed("layer_types", expected, |list| {
        list.as_array().filter(|it| it.len() == layers)?.iter().map(slides).collect()
    })?;
    let numbered =
        json.field::<LayerList>("local_layer_ids")?.map(|list| (0..layers).map(|it| list.0.contains(&it)).collect());
    Ok(listed.or(numbered).unwrap_or_else(|| mixers::periodic(layers, 6)))
}

fn unpadded(decoder: Decoder, vocab_size: usize) -> Decoder {
    Decoder { vocab_size, padding_rows: decoder.vocab_size - vocab_size, ..decoder }
}

/// The layers of a stage, and the loop, whose `keys` are those of its start, its end, its passes and its gates' rank.
fn stages(source: &Object, decoder: &Decoder, stage_key: &str, keys: [&str; 4]) -> Result<(usize, Loop)> {
    let stage_layers = source.size(stage_key, decoder.layers)?;
    if decoder.layers.div_ceil(stage_layers) > MOST_STAGES {
        return Err(
            source.error(stage_key, format_args!("is {stage_layers}, which makes more than {MOST_STAGES} blocks"))
        );
    }
    let boundary = |key: &str, least: usize| match source.size(key, decoder.layers)? {
        layer if layer.is_multiple_of(stage_layers) && layer >= least => Ok(layer),
        layer => {
            Err(source.error(key, format_args!("is {layer}, but must be a multiple of {stage_layers} from {least} on")))
        }
    };
    let start = boundary(keys[0], stage_layers)?;
    let layers = start..boundary(keys[1], start + stage_layers)?;
    Ok((
        stage_layers,
        Loop { layers, passes: source.size(keys[2], MOST_PASSES)?, rank: source.size(keys[3], HiddenSize::MAX)? },
    ))
}

/// Safetensors have these outside the layers, so no layer's name is in use.
impl Inkling {
    /// So many `rows` for a layer after the first.
    pub(super) fn attention_queries(&self, net: &Net<'_>, layer: usize, rows: usize) -> Recorded<Vec<f32>> {
        let name = match self.is_gguf {
            true => format!("model.layers.{layer}.attention_query"),
            false => format!("model.attn_res.attn_queries.{}", layer - 1),
        };
        let width = self.decoder.hidden_size;
        if rows == 1 { net.numbers(&name, width) } else { net.grid(&name, rows, width) }
    }

    pub(super) fn experts_query(&self, net: &Net<'_>, layer: usize) -> Recorded<Vec<f32>> {
        let name = match self.is_gguf {
            true => format!("model.layers.{layer}.experts_query"),
            false => format!("model.attn_res.mlp_queries.{layer}"),
        };
        net.numbers(&name, self.decoder.hidden_size)
    }

    /// For each layer of the loop: those for the queries, the keys, the values and the experts.
    pub(super) fn message_queries(&self, net: &Net<'_>) -> Recorded<Vec<Vec<f32>>> {
        let (layers, width) = (self.looped.layers.clone(), self.decoder.hidden_size);
        if self.is_gguf {
            return layers.map(|layer| net.grid(&format!("model.layers.{layer}.message_queries"), 4, width)).collect();
        }
        let grid = |name| net.grid(&format!("model.middle_cycle_cross_pass_{name}"), 2 * layers.len(), width);
        let [outer, inner] = [grid("queries")?, grid("kv_queries")?];
        let pairs = outer.chunks(2 * width).zip(inner.chunks(2 * width));
        Ok(pairs.map(|(outer, inner)| [&outer[..width], inner, &outer[width..]].concat()).collect())
    }
}

pub const GGUF_KEYS: &[&str] = &[
    "activation.situ_beta",
    "activation.situ_linear_beta",
    "attention.key_length_swa",
    "attention.log_scale_alpha",
    "attention.log_scale_floor",
    "attention.qk_clip",
    "attention.relative_clip",
    "attention.relative_extent",
    "attention.relative_length",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "attention.value_length_swa",
    "attn_res.block_size",
    "expert_gating_func",
    "expert_weights_norm",
    "expert_weights_scale",
    "final_logit_softcapping",
    "loop.count",
    "loop.end",
    "loop.gate_rank",
    "loop.start",
    "shortconv.l_cache",
    "vocab_size_unpadded",
];

const GGUF_NAMES: gguf::Names = &[
    ("attention_query", "attn_res_query.weight"),
    ("experts_query", "ffn_res_query.weight"),
    ("message_queries", "loop_msg_query.weight"),
    ("attn_norm", "attn_norm"),
    ("q_input_norm", "attn_q_inp_norm"),
    ("k_input_norm", "attn_k_inp_norm"),
    ("v_input_norm", "attn_v_inp_norm"),
    ("attn.wq_du", "attn_q"),
    ("attn.wk_dv", "attn_k"),
    ("attn.wv_dv", "attn_v"),
    ("attn.wr_du", "attn_rel"),
    ("attn.wo_ud", "attn_output"),
    ("attn.gate_attn", "attn_gate"),
    ("attn.attn_sink_proj", "attn_sink_proj"),
    ("attn.q_l2_clip.scale", "attn_q_clip.weight"),
    ("attn.rel_l2_clip.scale", "attn_rel_clip.weight"),
    ("attn.rel_logits_proj.proj", "attn_rel_bias.weight"),
    ("attn.k_sconv", "attn_k_conv"),
    ("attn.v_sconv", "attn_v_conv"),
    ("attn.k_sconv.weight_proj", "attn_k_conv_proj"),
    ("attn.v_sconv.weight_proj", "attn_v_conv_proj"),
    ("attn_sconv", "attn_post_conv"),
    ("mlp_sconv", "ffn_post_conv"),
    ("mlp_norm", "ffn_norm"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router_bias", "exp_probs_b.bias"),
    ("controllers.attn.down", "loop_q_ctrl_down"),
    ("controllers.attn.forget", "loop_q_ctrl_forget"),
    ("controllers.attn.gain", "loop_q_ctrl_gain"),
    ("controllers.k.down", "loop_k_ctrl_down"),
    ("controllers.k.forget", "loop_k_ctrl_forget"),
    ("controllers.k.gain", "loop_k_ctrl_gain"),
    ("controllers.v.down", "loop_v_ctrl_down"),
    ("controllers.v.forget", "loop_v_ctrl_forget"),
    ("controllers.v.gain", "loop_v_ctrl_gain"),
    ("controllers.mlp.down", "loop_ffn_ctrl_down"),
    ("controllers.mlp.forget", "loop_ffn_ctrl_forget"),
    ("controllers.mlp.gain", "loop_ffn_ctrl_gain"),
];

const GGUF_OUTER_NAMES: gguf::Names =
    &[("model.embed_norm", "token_embd_norm"), ("model.attn_res.output_query", "output_res_query.weight")];

pub fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let decoder = Decoder { logit_cap: file.number("final_logit_softcapping")?, ..file.decoder()? };
    let decoder = unpadded(decoder, file.entries.size(&file.key("vocab_size_unpadded"), decoder.vocab_size)?);
    let number = |suffix| file.require::<Multiplier>(suffix).map(|number| number.0);
    config::expect(file.entries, &file.key("expert_gating_func"), &json!(2))?;
    config::expect(file.entries, &file.key("expert_weights_norm"), &json!(true))?;
    let attention = |window: Option<usize>| {
        let has_own_length = window.is_some() && file.entries.mentions(&file.key("attention.key_length_swa"));
        let extent = if window.is_some() { "attention.sliding_window" } else { "attention.relative_extent" };
        Ok(RelativeAttention {
            heads: file.heads(
                &decoder,
                file.get("attention.head_count_kv")?,
                if has_own_length { "_swa" } else { "" },
            )?,
            window,
            features: file.require::<Features>("attention.relative_length")?.0,
            extent: file.require::<Extent>(extent)?.0,
            longest: [number("attention.qk_clip")?, number("attention.relative_clip")?],
        })
    };
    let activation = Activation::CappedSwish {
        limit: number("activation.situ_beta")?,
        up_limit: number("activation.situ_linear_beta")?,
    };
    let keys = ["start", "end", "count", "gate_rank"].map(|key| file.key(&format!("loop.{key}")));
    let growth = file.get::<Correction>("attention.log_scale_alpha")?.map_or(0.0, |growth| growth.0 as f32);
    let (stage_layers, looped) =
        stages(file.entries, &decoder, &file.key("attn_res.block_size"), keys.each_ref().map(String::as_str))?;
    let network = Inkling {
        decoder,
        attention: file.windows(&decoder, 6)?.into_iter().map(attention).collect::<Result<_>>()?,
        experts: Experts { activation, ..file.experts(&decoder)? },
        growth: (growth, file.require::<Context>("attention.log_scale_floor")?.0),
        stage_layers,
        looped,
        taps: file.require::<Taps>("shortconv.l_cache")?.0,
        is_gguf: true,
    };
    Ok((Box::new(network), file.tensor_map(&decoder).with_names("", GGUF_NAMES).with_outer_names(GGUF_OUTER_NAMES)))
}
