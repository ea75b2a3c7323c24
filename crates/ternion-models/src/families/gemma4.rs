//! Gemma 4's language model: Gemma 3 with plain norms, unscaled scores, a norm on the values, and a factor on each
//! layer's whole result.
//!
//! Layers with no window have wider heads, of which only the first pairs turn, and may take their values from their keys'
//! projection. The E series gives each layer an embedding of its own, and its last layers read the caches of earlier
//! ones. The mixture runs its experts beside the dense block. Vision and audio towers are not loaded.

use ternion_plan::{AttentionSpec, Cache, Router};

use super::prelude::*;
use super::{gemma2, gemma3, llama, qwen3};

pub const FAMILY: Family = Family {
    stop_token: Some(1),
    safetensors: folder::TensorMap {
        aliases: MLX_EXPERTS,
        // Layers that read another's cache may have these all the same.
        buffers: &[".k_proj.weight", ".v_proj.weight", ".k_norm.weight"],
        atypical_modules: &[".router.proj", ".per_layer_projection", ".embed_tokens_per_layer"],
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm { keys: GGUF_KEYS, ..GgufForm::new(&["gemma4"], from_gguf) }),
    ..Family::new(&["gemma4_text", "gemma4"], defaults, from_config)
};

/// The model whose text part has neither experts nor embeddings for each layer.
pub const UNIFIED: Family = Family {
    model_types: &["gemma4_unified_text", "gemma4_unified"],
    defaults: || {
        let own = json!({"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0});
        inherit(own, defaults())
    },
    gguf: None,
    ..FAMILY
};

const MLX_EXPERTS: &[(&str, &str)] = &[(".switch_mlp.", ".experts.switch_glu.")];
/// Of so many layers, the last attends to the whole context.
const USUAL_PERIOD: usize = 6;

fn defaults() -> Json {
    let ropes = json!({"sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}});
    let own = json!({"vocab_size": 262_144, "num_hidden_layers": 30, "max_position_embeddings": 131_072,
        "sliding_window": 512, "final_logit_softcapping": null, "global_head_dim": 512, "rope_parameters": ropes,
        "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0});
    inherit(own, gemma2::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    attention_k_eq_v: Flag,
    sliding_window: Context,
    intermediate_size: Width,
    use_double_wide_mlp: Flag,
    hidden_activation: HiddenAct,
    final_logit_softcapping: Option<Multiplier>,
    hidden_size_per_layer_input: Option<Size<{ HeadDim::MAX }, 0>>,
    num_kv_shared_layers: Size<{ Layers::MAX }, 0>,
    enable_moe_block: Flag,
}

#[derive(Debug)]
pub struct Gemma4 {
    pub decoder: Decoder,
    /// That of the layers with no window, and that of the others.
    attention: [Attention; 2],
    layers: Vec<Layer>,
    /// The first layer that reads an earlier one's cache, or the count of layers.
    first_borrower: usize,
    experts: Option<Experts>,
    /// The width of each layer's own embedding, or zero.
    input_width: usize,
}

#[derive(Debug)]
struct Layer {
    window: Option<usize>,
    /// Whether its values come from the projection of its keys.
    keys_are_values: bool,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    Ok(Box::new(read_config(json)?))
}

pub fn read_config(json: &Object) -> Result<Gemma4> {
    let config: Config = json.parse()?;
    if json.string("use_bidirectional_attention")? == Some("all") {
        return Err(json.error("use_bidirectional_attention", "is `all`, which is not supported"));
    }
    let decoder = config::decoder_with_unlike_layers(json, config.rms_norm_eps)?;
    let mut decoder = gemma2::with_scaled_embeddings(decoder, config.final_logit_softcapping.map(|cap| cap.0));
    let slides = |layer: usize| Ok(!(layer + 1).is_multiple_of(USUAL_PERIOD));
    let mut windows = mixers::windows(json, decoder.layers, Some(config.sliding_window.0), slides)?;
    windows[decoder.layers - 1] = None;

    let global = attention(&global_keys(json, &windows, config.attention_k_eq_v.0)?, &mut decoder, "full_attention")?;
    let local = attention(json, &mut decoder, "sliding_attention")?;

    let first_borrower = first_borrower(json, ("num_kv_shared_layers", config.num_kv_shared_layers.0), &windows)?;
    let activation = config.hidden_activation.0;
    let layer = |(index, &window): (usize, &Option<usize>)| {
        let doubling = if config.use_double_wide_mlp.0 && index >= first_borrower { 2 } else { 1 };
        let mlp = FeedForward::new(doubling * config.intermediate_size.0, activation);
        Layer { window, keys_are_values: config.attention_k_eq_v.0 && window.is_none(), mlp }
    };
    let experts = || config::experts_under(json, ["num_experts", "top_k_experts", "moe_intermediate_size"], activation);
    let input_width = config.hidden_size_per_layer_input.map_or(0, |width| width.0);
    if input_width > 0 {
        config::expect(json, "vocab_size_per_layer_input", &decoder.vocab_size.into())?;
    }
    Ok(Gemma4 {
        decoder,
        attention: [global, local].map(|attention| attention.with_bias(config.attention_bias.0)),
        layers: windows.iter().enumerate().map(layer).collect(),
        first_borrower,
        experts: config.enable_moe_block.0.then(experts).transpose()?,
        input_width,
    })
}

/// That of one type of layer, without biases.
pub fn attention(json: &Object, decoder: &mut Decoder, layer_type: &str) -> Result<Attention> {
    let heads = config::attention(json, decoder, Rotary::None)?;
    let rope = config::rope_of_layer_type(json, layer_type, "rope_theta", heads.head_dim, decoder.context)?;
    Ok(Attention { scale: 1.0, rope: Some(rope), ..heads }.with_head_norms(decoder.eps))
}

/// The config as the layers with no window see it. Transformers has listed their keys by layer since version 5.
pub fn global_keys(json: &Object, windows: &[Option<usize>], keys_are_values: bool) -> Result<Object> {
    let Some(by_layer) = json.object("per_layer_config")? else {
        let json = json.clone().with("head_dim", json.require::<HeadDim>("global_head_dim")?.0.into());
        let heads = json.field::<Heads>("num_global_key_value_heads")?.filter(|_| keys_are_values);
        return Ok(heads.into_iter().fold(json, |json, heads| json.with("num_key_value_heads", heads.0.into())));
    };
    let of_layer = |layer| by_layer.keys().find(|key| key.parse() == Ok(layer)).and_then(|key| by_layer.get(key));
    let empty = json!({});
    let global = of_layer(windows.len() - 1).unwrap_or(&empty);
    let is_usual = |(layer, window): (usize, &Option<usize>)| {
        of_layer(layer).unwrap_or(&empty) == window.map_or(global, |_| &empty)
    };
    let is_supported = |key: &String| ["head_dim", "num_key_value_heads"].contains(&key.as_str());
    match global.as_object() {
        Some(keys) if keys.keys().all(is_supported) && windows.iter().enumerate().all(is_usual) => {
            Ok(keys.iter().fold(json.clone(), |json, (key, value)| json.with(key, value.clone())))
        }
        _ => Err(json.error(
            "per_layer_config",
            "may set only `head_dim` and `num_key_value_heads`, alike in all layers of full attention",
        )),
    }
}

/// `count` comes with its key in `source`. Each layer that borrows needs an earlier one of its kind.
fn first_borrower(source: &Object, (key, count): (&str, usize), windows: &[Option<usize>]) -> Result<usize> {
    let (lenders, borrowers) = windows.split_at(windows.len().saturating_sub(count));
    if !borrowers.iter().all(|window| lenders.contains(window)) {
        return Err(
            source.error(key, format_args!("is {count}, which leaves a layer with no earlier cache of its kind"))
        );
    }
    Ok(lenders.len())
}

impl Network for Gemma4 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let (table, x) = self.decoder.embed(net)?;
        let x = self.run_layers(net, x, self.first_borrower, [None; 2])?;
        self.decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let [global, _] = &self.attention;
        let last = &self.layers[self.layers.len() - 1];
        mlx.renames = MLX_EXPERTS;
        mlx.activation = Activation::GeluTanh;
        mlx.lacks("activation", last.mlp.activation != Activation::GeluTanh);
        mlx.lacks("attention biases", global.qkv_bias);
        mlx.layer_types(self.layers.iter().map(|layer| layer.window));
        mlx.set(json!({"global_head_dim": global.head_dim, "num_global_key_value_heads": global.kv_heads,
            "use_double_wide_mlp": last.mlp.width != self.layers[0].mlp.width}));
        mlx.model_type = "gemma4_text";
        Ok(())
    }
}

impl Gemma4 {
    /// From the embeddings `x` to the last layer's result. The layers from `first_borrower` on read the last of `caches` of
    /// their kind, which earlier ones replace.
    pub fn run_layers(
        &self,
        net: &mut Net<'_>,
        mut x: Value,
        first_borrower: usize,
        mut caches: [Option<Cache>; 2],
    ) -> Recorded {
        let Decoder { hidden_size, eps, .. } = self.decoder;
        let inputs = (self.input_width > 0).then(|| self.inputs_of_layers(net, x)).transpose()?;
        let ropes = self.attention.each_ref().map(|attention| attention.rotations(net));
        for (index, layer) in self.layers.iter().enumerate() {
            net.enter_layer(index, x);
            let kind = usize::from(layer.window.is_some());
            let h = net.rms_norm("input_layernorm", x, eps)?;
            let h = match caches[kind].filter(|_| index >= first_borrower) {
                Some(cache) => borrow(net, &self.attention[kind], layer, h, ropes[kind], cache)?,
                None => {
                    let (h, cache) = attend(net, &self.attention[kind], layer, h, ropes[kind])?;
                    caches[kind] = Some(cache);
                    h
                }
            };
            let h = self.attention[kind].output(net, "self_attn", h)?;
            x = net.add_normed(x, "post_attention_layernorm", h, eps)?;

            if inputs.is_none() && self.experts.is_none() {
                x = self.decoder.needed_rows(net, index, x);
            }
            let mut h = self.feed_forward(net, &layer.mlp, x)?;
            let mut last_norm = "post_feedforward_layernorm";
            if let Some(inputs) = inputs {
                x = net.add_normed(x, last_norm, h, eps)?;
                let own = net.plan.slice(inputs, 1, index * self.input_width..(index + 1) * self.input_width);
                h = net.linear("per_layer_input_gate", x, self.input_width, false)?;
                h = net.plan.gate(layer.mlp.activation, h, own);
                h = net.linear("per_layer_projection", h, hidden_size, false)?;
                last_norm = "post_per_layer_input_norm";
            }
            let norm = net.norm(last_norm, hidden_size, eps)?;
            let scale = net.vector("layer_scalar", 1)?;
            x = net.plan.norm_add(h, norm, x, Some(scale));
        }
        net.trace.caches = caches;
        Ok(x)
    }

    /// Whether each of its layers could read the one of `caches` that is of its kind.
    pub fn can_borrow(&self, caches: [Option<Cache>; 2]) -> bool {
        self.layers.iter().map(|layer| usize::from(layer.window.is_some())).all(|kind| {
            let Attention { heads, head_dim, .. } = self.attention[kind];
            caches[kind].is_some_and(|it| it.common_head_dim() == Some(head_dim) && heads.is_multiple_of(it.heads))
        })
    }

    /// Every layer's own embedding of each token, side by side.
    fn inputs_of_layers(&self, net: &mut Net<'_>, embeddings: Value) -> Recorded {
        let Decoder { vocab_size, hidden_size, layers, eps, .. } = self.decoder;
        let width = layers * self.input_width;
        let projection = net.load("model.per_layer_model_projection", embeddings, width, false)?;
        let projected = net.project_scaled(embeddings, projection, (hidden_size as f32).sqrt().recip());
        let norm = net.norm("model.per_layer_projection_norm", self.input_width, eps)?;
        let projected = net.plan.rms_norm(projected, norm);
        let table = net.embedding("model.embed_tokens_per_layer", vocab_size, width)?;
        let looked_up = net.plan.embed(table.scaled((self.input_width as f32).sqrt()));
        let sum = net.plan.add(projected, looked_up);
        Ok(net.plan.scale(sum, std::f32::consts::FRAC_1_SQRT_2))
    }

    /// The dense block, and any experts. All read the residual stream `x`, each through a norm of its own.
    fn feed_forward(&self, net: &mut Net<'_>, mlp: &FeedForward, x: Value) -> Recorded {
        let Decoder { hidden_size, eps, .. } = self.decoder;
        let h = net.rms_norm("pre_feedforward_layernorm", x, eps)?;
        let dense = mlp.forward(net, "mlp", h)?;
        let Some(experts) = &self.experts else { return Ok(dense) };
        let dense = net.rms_norm("post_feedforward_layernorm_1", dense, eps)?;

        let gains =
            net.numbers("router.scale", hidden_size)?.into_iter().map(|gain| gain / (hidden_size as f32).sqrt());
        let norm = net.plan.norm(gains.collect(), eps);
        let h = net.plan.rms_norm(x, norm);
        let logits = experts.route(net, "router.proj", h)?;
        let factors = Some(net.vector("router.per_expert_scale", experts.count)?);
        let h = net.rms_norm("pre_feedforward_layernorm_2", x, eps)?;
        let h = experts.mix_by(net, "", h, Router { factors, ..experts.softmax(logits) }, None)?;
        net.add_normed(dense, "post_feedforward_layernorm_2", h, eps)
    }
}

/// Attention over a cache of the layer's own.
fn attend(
    net: &mut Net<'_>,
    attention: &Attention,
    layer: &Layer,
    x: Value,
    rope: Option<Value>,
) -> Recorded<(Value, Cache)> {
    let qkv = if layer.keys_are_values {
        let q = attention.load_query(net, "self_attn", x)?;
        let k = net.load("self_attn.k_proj", x, attention.kv_heads * attention.head_dim, attention.qkv_bias)?;
        let [q, k] = net.project(x, [q, k]);
        [q, k, k]
    } else {
        attention.query_key_value(net, "self_attn", x)?
    };
    let spec = attention.spec(net, "self_attn", rope, layer.window)?;
    let value_norm = attention.head_norm_eps.map(|eps| net.bare_norm(attention.head_dim, eps));
    Ok(net.plan.attention(qkv, AttentionSpec { value_norm, ..spec }))
}

/// Attention over an earlier layer's cache, which takes only queries.
fn borrow(
    net: &mut Net<'_>,
    attention: &Attention,
    layer: &Layer,
    x: Value,
    rotations: Option<Value>,
    cache: Cache,
) -> Recorded {
    let [q] = net.project(x, [attention.load_query(net, "self_attn", x)?]);
    let norm = attention.head_norm_eps.map(|eps| net.norm("self_attn.q_norm", attention.head_dim, eps)).transpose()?;
    let horizons = net.horizons_in(layer.window);
    let plain = AttentionSpec { horizons, ..AttentionSpec::new(attention.head_dim, attention.scale) };
    let spec = AttentionSpec { window: layer.window, norms: norm.map(|norm| [norm; 2]), rotations, ..plain };
    Ok(net.plan.borrowed_attention(q, cache, spec))
}

pub const GGUF_KEYS: &[&str] = &[
    "attention.key_length_swa",
    "attention.shared_kv_layers",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "attention.value_length_swa",
    "embedding_length_per_layer_input",
    "final_logit_softcapping",
    "rope.dimension_count_swa",
    "rope.freq_base_swa",
];

const GGUF_NAMES: gguf::Names = &[
    ("layer_scalar", "layer_output_scale.weight"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("router.per_expert_scale", "ffn_gate_inp.per_expert_scale"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    read_gguf(file).map(|(network, tensors)| (Box::new(network) as _, tensors))
}

pub fn read_gguf(file: &Metadata<'_>) -> Result<(Gemma4, gguf::TensorMap)> {
    let decoder = gemma2::with_scaled_embeddings(file.decoder()?, file.number("final_logit_softcapping")?);
    let windows = file.windows(&decoder, USUAL_PERIOD)?;
    let heads_of = |slides: bool, ending| {
        let layer = windows.iter().position(|window| window.is_some() == slides).unwrap_or(0);
        let heads = file.heads(&decoder, file.of_layer("attention.head_count_kv", layer)?, ending)?;
        Ok::<_, ternion_formats::Error>(Attention { scale: 1.0, ..heads }.with_head_norms(decoder.eps))
    };
    let mut global = heads_of(false, "")?;
    global.rope = Some(file.rope(global.head_dim, Rotary::Whole, decoder.context)?);
    let mut local = heads_of(true, "_swa")?;
    config::expect(file.entries, &file.key("rope.dimension_count_swa"), &local.head_dim.into())?;
    local.rope = Some(gemma3::local_rope_from_gguf(file, local.head_dim)?);

    let key = "attention.shared_kv_layers";
    let first_borrower =
        first_borrower(file.entries, (&file.key(key), file.get::<Layers>(key)?.map_or(0, |it| it.0)), &windows)?;
    let activation = file.activation_or(Activation::GeluTanh)?;
    let layer = |(index, &window): (usize, &Option<usize>)| {
        let width = file.columns(index, "ffn_down")?.map_or_else(|| file.require("feed_forward_length"), Ok)?;
        let keys_are_values = window.is_none() && !file.has(index, "attn_v.weight");
        Ok(Layer { window, keys_are_values, mlp: FeedForward::new(width.0, activation) })
    };
    let experts = file.has_experts()?.then(|| file.experts(&decoder)).transpose()?;

    let mut tensors = (file.tensor_map(&decoder).with_names("", llama::GGUF_NAMES).with_names("", qwen3::GGUF_NAMES))
        .with_names("", gemma2::GGUF_NAMES)
        .with_names("", GGUF_NAMES);
    tensors.outer.extend([
        ("model.embed_tokens_per_layer".into(), "per_layer_token_embd"),
        ("model.per_layer_model_projection".into(), "per_layer_model_proj"),
        ("model.per_layer_projection_norm".into(), "per_layer_proj_norm"),
    ]);
    let of_borrower = |layer| ["attn_k", "attn_v"].map(|start| format!("blk.{layer}.{start}"));
    tensors.spare.extend((first_borrower..decoder.layers).flat_map(of_borrower));
    let network = Gemma4 {
        decoder,
        attention: [global, local],
        layers: windows.iter().enumerate().map(layer).collect::<Result<_>>()?,
        first_borrower,
        experts: experts.map(|experts| Experts { activation, ..experts }),
        input_width: file.get::<HeadDim>("embedding_length_per_layer_input")?.map_or(0, |width| width.0),
    };
    Ok((network, tensors))
}
