//! The `config.json` of a converted model.
//!
//! mlx-lm has other defaults than transformers, requires keys that it leaves out, and mostly reads the spellings of
//! its version 4. So the result states everything, in both spellings.

use serde_json::{Value, json};
use ternion_plan::{Activation, Layout};

use super::writer::Item;
use crate::json::Object;
use crate::{Architecture, Bits, Mixer, ModelConfig, Result, Rope, RopeScaling, Yarn, config};

/// What most rows divide into.
const USUAL_GROUP: usize = 64;
/// JSON has no infinity that every version reads, but this rounds to one.
const BEYOND_F32: f64 = 1e39;

/// Whether mlx-lm knows the architecture only as the language part of a model that also sees.
pub fn is_nested(architecture: Architecture) -> bool {
    matches!(architecture, Architecture::Qwen35 | Architecture::Qwen35Moe)
}

/// The `quantization` block, which lists the modules that are packed otherwise than its top says, or not at all.
pub fn quantization(bits: Bits, items: &[Item]) -> Value {
    let packing = |group: usize, bits: usize| json!({"group_size": group, "bits": bits, "mode": "affine"});
    let usual = packing(USUAL_GROUP, bits as usize);
    let mut block = usual.clone();
    for Item { matrix, tensors } in items {
        let Some(module) = tensors[0].name.strip_suffix(".weight") else { continue };
        if let Layout::Affine(affine) = matrix.layout {
            if packing(affine.group, affine.bits) != usual {
                block[module] = packing(affine.group, affine.bits);
            }
        } else if tensors[0].shape.len() > 1 && !module.ends_with(".conv1d") {
            block[module] = json!(false);
        }
    }
    block
}

/// `file` says what `model` was read from.
pub fn for_mlx(file: &Object, model: &ModelConfig, quantization: Value) -> Result<Value> {
    let source = model.architecture.complete(config::text_part(file)?);
    let mut text = entries(&source);
    extend(&mut text, json!({"tie_word_embeddings": model.tied_head}));
    extend(&mut text, attention(&source, model)?);
    extend(&mut text, experts(&source, model));
    extend(&mut text, layers(model));

    let mut whole = text;
    if is_nested(model.architecture) {
        let name = if model.architecture == Architecture::Qwen35 { "qwen3_5" } else { "qwen3_5_moe" };
        whole["model_type"] = json!(format!("{name}_text"));
        let stop = whole["eos_token_id"].clone();
        whole = json!({"model_type": name, "tie_word_embeddings": model.tied_head, "text_config": whole});
        extend(&mut whole, json!({"architectures": file.get("architectures"), "eos_token_id": stop}));
    } else if model.architecture == Architecture::Mistral {
        whole["model_type"] = json!("mistral");
    } else {
        whole["model_type"] = json!(file.string("model_type")?);
    }
    extend(&mut whole, json!({"quantization": quantization, "quantization_config": quantization}));
    Ok(whole)
}

/// Without `auto_map`, which names files that are not copied.
fn entries(json: &Object) -> Value {
    json.keys().filter(|&key| key != "auto_map").map(|key| (key, json!(json.get(key)))).collect()
}

fn extend(object: &mut Value, more: Value) {
    more.as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
}

fn attention(source: &Object, model: &ModelConfig) -> Result<Value> {
    let attention = &model.attention;
    let mut keys = json!({"attention_bias": source.is_set("attention_bias")?, "mlp_bias": model.mlp_bias});
    if attention.heads > 0 {
        extend(&mut keys, json!({"num_key_value_heads": attention.kv_heads, "head_dim": attention.head_dim}));
    }
    let Some(Rope { width, theta, scaling }) = attention.rope else { return Ok(keys) };
    let stated = source.object("rope_scaling")?.filter(|scaling| scaling.keys().next().is_some());
    let mut rope = stated.or(source.object("rope_parameters")?).map_or(json!({}), |stated| entries(&stated));
    let (kind, implied) = match scaling {
        RopeScaling::None => ("default", json!({})),
        RopeScaling::Linear { .. } => ("linear", json!({})),
        RopeScaling::Llama3 { original_context, .. } => {
            ("llama3", json!({"original_max_position_embeddings": original_context}))
        }
        RopeScaling::Yarn(settings) => ("yarn", yarn(settings)),
    };
    let mut base = json!({"rope_theta": theta});
    if model.architecture.has_delta_rule() {
        base["partial_rotary_factor"] = json!(width as f64 / attention.head_dim as f64);
    }
    [json!({"rope_type": kind, "type": kind}), implied, base.clone()].into_iter().for_each(|it| extend(&mut rope, it));
    let scaling = (scaling != RopeScaling::None).then_some(&rope);
    extend(&mut keys, base);
    extend(&mut keys, json!({"rope_scaling": scaling, "rope_parameters": rope}));
    Ok(keys)
}

/// mlx-lm ignores `attention_factor`, and takes the ratio of the two `mscale` growths even if one key is absent.
fn yarn(Yarn { factor, beta_fast, beta_slow, attention_factor, original_context, .. }: Yarn) -> Value {
    let weight = |growth: f64| if factor > 1.0 { (growth - 1.0).max(0.0) / (0.1 * factor.ln()) } else { 0.0 };
    json!({"factor": factor, "original_max_position_embeddings": original_context, "beta_fast": beta_fast,
        "beta_slow": beta_slow, "attention_factor": attention_factor, "mscale": weight(attention_factor),
        "mscale_all_dim": weight(attention_factor.recip())})
}

fn experts(source: &Object, model: &ModelConfig) -> Value {
    let count = model.experts.count;
    // A dense model may have a count among its defaults, and mlx-lm would believe it.
    if count == 0 && !source.mentions("num_experts") {
        return json!({});
    }
    let mut keys = json!({"num_experts": count, "num_local_experts": count});
    if source.mentions("moe_intermediate_size") {
        let dense: Vec<_> = (0..model.layers.len()).filter(|&layer| !model.layers[layer].sparse).collect();
        let normalized = model.experts.normalized;
        extend(&mut keys, json!({"decoder_sparse_step": 1, "mlp_only_layers": dense, "norm_topk_prob": normalized}));
    }
    keys
}

/// The keys of the architectures whose layers differ, or have Mamba2.
fn layers(model: &ModelConfig) -> Value {
    let mamba = &model.recurrence;
    let step_limits = mamba.step_limits.map(|limit| f64::from(limit).min(BEYOND_F32));
    let types = |full, other| -> Vec<&str> {
        model.layers.iter().map(|layer| if layer.mixer == Mixer::Attention { full } else { other }).collect()
    };
    if model.architecture == Architecture::Mamba2 {
        json!({"intermediate_size": mamba.shape.heads * mamba.shape.value_dim, "use_bias": mamba.bias,
            "time_step_limit": step_limits, "time_step_rank": "auto"})
    } else if model.architecture == Architecture::GraniteMoeHybrid {
        let positions = if model.attention.rope.is_some() { "rope" } else { "nope" };
        let mut keys = json!({"layer_types": types("attention", "mamba"), "position_embedding_type": positions});
        if mamba.taps > 0 {
            extend(&mut keys, json!({"mamba_d_head": mamba.shape.value_dim, "mamba_proj_bias": mamba.bias}));
            keys["time_step_limit"] = json!(step_limits);
        }
        keys
    } else if model.architecture == Architecture::Mistral {
        // mlx-lm takes the list only if some layer has no window.
        let types = Some(types("full_attention", "sliding_attention"));
        json!({"layer_types": types.filter(|types| types.contains(&"full_attention"))})
    } else if let Some(interval) = attention_interval(model).filter(|_| model.architecture.has_delta_rule()) {
        json!({"full_attention_interval": interval})
    } else {
        json!({})
    }
}

/// The period with which layers attend, if there is one.
fn attention_interval(model: &ModelConfig) -> Option<usize> {
    let attends = || model.layers.iter().map(|layer| layer.mixer == Mixer::Attention);
    let interval = attends().position(|attends| attends)? + 1;
    (1usize..).zip(attends()).all(|(number, attends)| attends == number.is_multiple_of(interval)).then_some(interval)
}

/// What mlx-lm 0.32 would refuse in this model, or leave out of its arithmetic.
pub fn lacking_in_mlx(model: &ModelConfig) -> impl Iterator<Item = &'static str> {
    use Architecture::*;
    let ModelConfig { architecture, attention, layers, recurrence, .. } = model;
    let is = |any: &[Architecture]| any.contains(architecture);
    let has_windows = layers.iter().any(|layer| matches!(layer.mixer, Mixer::Window(_)));
    let attends_fully = layers.iter().any(|layer| layer.mixer == Mixer::Attention);
    let is_scaled = attention.rope.is_some_and(|rope| rope.scaling != RopeScaling::None);
    let yarn = attention.rope.and_then(|rope| if let RopeScaling::Yarn(it) = rope.scaling { Some(it) } else { None });
    let has_own_width = attention.heads > 0 && attention.heads * attention.head_dim != model.hidden_size;
    let lacks_shared = model.experts.count > 0 && model.experts.shared_width == 0;
    let has_dense = layers.iter().any(|layer| !layer.sparse);
    let features = [
        ("sliding window", has_windows && !(is(&[Mistral]) && attends_fully)),
        ("RoPE scaling", is_scaled && is(&[GraniteMoeHybrid, Mixtral, Qwen2Moe, Qwen3Moe])),
        ("YaRN with `truncate` off", yarn.is_some_and(|yarn| !yarn.truncate)),
        ("`attention_factor`", yarn.is_some_and(|yarn| yarn.factor <= 1.0 && yarn.attention_factor != 1.0)),
        ("head size", has_own_width && (architecture.is_granite() || is(&[Mixtral, Qwen2, Qwen2Moe]))),
        ("attention biases", is(&[Qwen3, Qwen3Moe]) && attention.bias),
        ("attention without biases", is(&[Qwen2Moe]) && !attention.bias),
        ("tied head", is(&[Qwen2Moe]) && model.tied_head),
        ("layers without experts", is(&[Qwen2Moe]) && has_dense),
        ("experts without a shared one", lacks_shared && is(&[GraniteMoeHybrid, Qwen2Moe, Qwen3Next, Qwen35Moe])),
        ("rescaling of the experts' shares", is(&[Qwen2Moe]) && model.experts.normalized),
        ("order of layers", architecture.has_delta_rule() && attention_interval(model).is_none()),
        ("norm by groups in Mamba2", is(&[GraniteMoeHybrid, Mamba2]) && recurrence.shape.key_heads > 1),
        ("activation", model.activation != Activation::Silu),
    ];
    features.into_iter().filter_map(|(feature, lacks)| lacks.then_some(feature))
}
