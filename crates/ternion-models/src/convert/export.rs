//! What a converted model says of itself: its `config.json`, and the names of its tensors.
//!
//! mlx-lm has other defaults than transformers, requires keys that it leaves out, and mostly reads the spellings of
//! its version 4. So the result states everything, in both spellings.

use serde_json::{Value, json};
use ternion_formats::folder::{self, FusedFeedForward, NESTED_BY_MLX, Prefixes};
use ternion_formats::json::Object;
use ternion_formats::write::Item;
use ternion_formats::{Bits, Result};
use ternion_plan::{Activation, Layout};

use crate::ModelConfig;
use crate::config::values::HiddenAct;
use crate::config::{self, Rotary};
use crate::layers::{Attention, Rope, RopeScaling, Yarn};

/// What most rows divide into.
const USUAL_GROUP: usize = 64;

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
        } else if tensors[0].shape.len() > 1 && !module.ends_with(".conv1d") && !module.ends_with(".conv") {
            block[module] = json!(false);
        }
    }
    block
}

/// A model as mlx-lm will get it, which its family fills in.
pub struct Export<'a> {
    pub model: &'a ModelConfig,
    /// The name that mlx-lm knows it by.
    pub model_type: &'static str,
    /// Picks out the norms that are written as their weights less one.
    pub centred_norms: Option<fn(&str) -> bool>,
    /// The only nonlinearity that mlx-lm has in this family.
    pub activation: Activation,
    /// Whether convolutions keep PyTorch's order of axes.
    pub has_pytorch_convolutions: bool,
    /// Whether a feed-forward block that the family stores with its gate and up in one matrix stays so.
    pub keeps_fused: bool,
    /// Whether mlx-lm passes over the tensors of the family's draft head, so that they can stay.
    pub keeps_draft_head: bool,
    /// Parts of names, and what mlx-lm has in their place.
    pub renames: &'static [(&'static str, &'static str)],
    /// The language model's keys in the source, with the family's defaults.
    source: Object,
    keys: Value,
    is_nested: bool,
    keeps_tower: bool,
    lacking: Vec<&'static str>,
}

impl<'a> Export<'a> {
    /// `file` is what `model` was read from.
    pub(super) fn new(file: &Object, model: &'a ModelConfig, keeps_tower: bool) -> Result<Self> {
        let source = model.family.complete(file)?;
        let attention_bias = source.is_set("attention_bias")?;
        let activation = source.field::<HiddenAct>("hidden_act")?;
        let mut export = Self {
            model,
            model_type: model.family.model_types[0],
            centred_norms: None,
            activation: Activation::Silu,
            has_pytorch_convolutions: false,
            keeps_fused: false,
            keeps_draft_head: false,
            renames: &[],
            keys: entries(&source),
            source,
            is_nested: keeps_tower,
            keeps_tower,
            lacking: Vec::new(),
        };
        export
            .set(json!({"tie_word_embeddings": model.tied_head, "attention_bias": attention_bias, "mlp_bias": false}));
        model.network.export(&mut export)?;
        let differs = activation.is_some_and(|activation| activation.0 != export.activation);
        export.lacks("activation", differs);
        Ok(export)
    }

    /// Adds keys to the language model's config, or changes them.
    pub fn set(&mut self, keys: Value) {
        extend(&mut self.keys, keys);
    }

    /// Notes a feature that mlx-lm 0.32 refuses or ignores in this family, if the model has it.
    pub fn lacks(&mut self, feature: &'static str, model_has_it: bool) {
        self.lacking.extend(model_has_it.then_some(feature));
    }

    /// For a family that mlx-lm knows only as the language part of a model that also sees.
    pub fn nest(&mut self) {
        self.is_nested = true;
    }

    /// States how many experts there are, in both spellings.
    pub fn expert_count(&mut self, count: usize) {
        self.set(json!({"num_experts": count, "num_local_experts": count}));
    }

    /// Notes that mlx-lm takes the heads of this family to fill the hidden size.
    pub fn lacks_head_size(&mut self, attention: &Attention) {
        self.lacks("head size", attention.heads * attention.head_dim != attention.hidden_size);
    }

    /// Notes that mlx-lm has only plain RoPE in this family.
    pub fn lacks_rope_scaling(&mut self, attention: &Attention) {
        self.lacks("RoPE scaling", attention.rope.as_ref().is_some_and(|rope| rope.scaling != RopeScaling::None));
    }

    /// Lists the layers by their windows.
    pub fn layer_types(&mut self, windows: impl IntoIterator<Item = Option<usize>>) {
        let kinds = windows.into_iter().map(|window| window.map_or("full_attention", |_| "sliding_attention"));
        self.set(json!({"layer_types": Vec::from_iter(kinds)}));
    }

    /// States the heads and the RoPE in full.
    pub fn attention(&mut self, attention: &Attention, rotary: Rotary) -> Result<()> {
        self.set(json!({"num_key_value_heads": attention.kv_heads, "head_dim": attention.head_dim}));
        let Some(rope) = &attention.rope else { return Ok(()) };
        self.rope(rope, (rotary == Rotary::Partial).then_some(attention.head_dim))
    }

    /// States a RoPE in full, and what part it turns of a head of `partial_of` elements.
    pub fn rope(&mut self, &Rope { width, theta, ref scaling, .. }: &Rope, partial_of: Option<usize>) -> Result<()> {
        let mut rope = config::rope_parameters(&self.source)?.map_or(json!({}), |stated| entries(&stated));
        let (kind, implied) = match *scaling {
            RopeScaling::None => ("default", json!({})),
            RopeScaling::Linear { .. } => ("linear", json!({})),
            RopeScaling::Long { original_context, .. } => {
                self.lacks("short factors of LongRoPE", true);
                ("longrope", json!({"original_max_position_embeddings": original_context}))
            }
            RopeScaling::Llama3 { original_context, .. } => {
                ("llama3", json!({"original_max_position_embeddings": original_context}))
            }
            RopeScaling::Yarn(settings) => {
                self.lacks("YaRN with `truncate` off", !settings.truncate);
                self.lacks("`attention_factor`", settings.factor <= 1.0 && settings.attention_factor != 1.0);
                ("yarn", yarn(settings))
            }
        };
        let mut base = json!({"rope_theta": theta});
        if let Some(head_dim) = partial_of {
            base["partial_rotary_factor"] = json!(width as f64 / head_dim as f64);
        }
        for keys in [json!({"rope_type": kind, "type": kind}), implied, base.clone()] {
            extend(&mut rope, keys);
        }
        self.set(base);
        self.set(json!({"rope_scaling": (*scaling != RopeScaling::None).then_some(&rope), "rope_parameters": rope}));
        Ok(())
    }

    /// States the RoPE of latent attention, whose scale also follows from the source's two `mscale` keys.
    pub fn latent_rope(&mut self, rope: &Rope) -> Result<()> {
        self.rope(rope, None)?;
        let Some(stated) = config::rope_parameters(&self.source)? else { return Ok(()) };
        let RopeScaling::Yarn(settings) = rope.scaling else { return Ok(()) };
        let of_all = stated.number("mscale_all_dim", 0.0..=f64::MAX)?.unwrap_or(0.0);
        let growth = settings.attention_factor * Yarn::growth(settings.factor, of_all);
        let weights = json!({"mscale": weight_of(growth, settings.factor), "mscale_all_dim": of_all});
        for key in ["rope_scaling", "rope_parameters"] {
            extend(&mut self.keys[key], weights.clone());
        }
        Ok(())
    }

    /// States the RoPE of the layers with no window as transformers 4 does, in a family that has one for each type of layer.
    pub fn full_attention_rope(&mut self, rope: &Rope) -> Result<()> {
        let by_type =
            self.source.object("rope_parameters")?.map(|all| all.object("full_attention")).transpose()?.flatten();
        let stated = self.source.object("rope_scaling")?.or(by_type).filter(|_| rope.scaling != RopeScaling::None);
        self.set(json!({"rope_theta": rope.theta, "rope_scaling": stated.as_ref().map(entries)}));
        Ok(())
    }

    /// What mlx-lm calls a tensor or a module.
    pub(super) fn spell(&self, name: &str) -> String {
        let name = format!("{}.", folder::spell(self.prefixes(), name));
        let renamed = self.renames.iter().fold(name, |name, (usual, own)| name.replace(usual, own));
        renamed.trim_end_matches('.').into()
    }

    fn prefixes(&self) -> Prefixes {
        let map = &self.model.family.safetensors;
        match map.mlx_prefixes {
            _ if self.is_nested => NESTED_BY_MLX,
            [] => map.prefixes,
            own => own,
        }
    }

    /// How the family stores `block`, if it has its gate and up in one matrix.
    pub(super) fn fused(&self, block: &str) -> Option<FusedFeedForward> {
        self.model.family.safetensors.fused_feed_forward.filter(|fused| block.ends_with(fused.block))
    }

    /// Gives the whole `config.json`, and warns of what mlx-lm lacks.
    pub(super) fn finish(self, file: &Object, quantization: Value) -> Value {
        for feature in self.lacking {
            tracing::warn!("mlx-lm lacks this model's {feature}, so only Ternion will run the result as intended");
        }
        let name = self.model_type;
        let mut whole = self.keys;
        if self.keeps_tower {
            // The tower's keys stay as they are. Some of mlx-lm's classes take the vocabulary's size from beside them.
            let own = json!({"tie_word_embeddings": self.model.tied_head, "vocab_size": self.model.vocab_size, "text_config": whole});
            whole = entries(file);
            extend(&mut whole, own);
        } else if self.is_nested {
            whole["model_type"] = json!(format!("{name}_text"));
            let stop = whole["eos_token_id"].clone();
            whole = json!({"model_type": name, "tie_word_embeddings": self.model.tied_head, "text_config": whole});
            extend(&mut whole, json!({"architectures": file.get("architectures"), "eos_token_id": stop}));
        } else {
            whole["model_type"] = name.into();
        }
        extend(&mut whole, json!({"quantization": quantization, "quantization_config": quantization}));
        whole
    }
}

/// Without `auto_map`, which names files that are not copied.
fn entries(json: &Object) -> Value {
    json.keys().filter(|&key| key != "auto_map").map(|key| (key, json!(json.get(key)))).collect()
}

fn extend(object: &mut Value, more: Value) {
    more.as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
}

/// The inverse of [`Yarn::growth`].
fn weight_of(growth: f64, factor: f64) -> f64 {
    if factor > 1.0 { (growth - 1.0).max(0.0) / (0.1 * factor.ln()) } else { 0.0 }
}

/// mlx-lm ignores `attention_factor`, and takes the ratio of the two `mscale` growths even if one key is absent.
fn yarn(Yarn { factor, beta_fast, beta_slow, attention_factor, original_context, .. }: Yarn) -> Value {
    let weight = |growth| weight_of(growth, factor);
    json!({"factor": factor, "original_max_position_embeddings": original_context, "beta_fast": beta_fast,
        "beta_slow": beta_slow, "attention_factor": attention_factor, "mscale": weight(attention_factor),
        "mscale_all_dim": weight(attention_factor.recip())})
}
