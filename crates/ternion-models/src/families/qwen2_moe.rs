//! Qwen2-MoE: Qwen2 with a mixture of experts, beside a shared one that each token takes a share of.
//!
//! Any layer may have a dense block instead. The later Qwens with experts keep this [`Mlp`].

use ternion_plan::SharedExpert;

use super::prelude::*;
use super::{llama, qwen2};

pub const FAMILY: Family = Family {
    safetensors: SAFETENSORS,
    gguf: Some(GgufForm::new(&["qwen2moe"], from_gguf)),
    ..Family::new(&["qwen2_moe"], defaults, from_config)
};

pub const SAFETENSORS: folder::TensorMap =
    folder::TensorMap { atypical_modules: &[".shared_expert_gate"], ..folder::TensorMap::USUAL };

fn defaults() -> Json {
    let own = json!({"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
        "num_attention_heads": 16, "num_key_value_heads": 16, "qkv_bias": true, "num_experts": 60,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632});
    inherit(own, qwen2::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    qkv_bias: Flag,
    hidden_act: HiddenAct,
}

/// Only read if there are experts.
#[derive(Deserialize)]
struct ExpertsConfig {
    norm_topk_prob: Flag,
    /// One layer in this many has the experts.
    decoder_sparse_step: Option<Layers>,
    /// These have none even so.
    mlp_only_layers: Option<LayerList>,
}

#[derive(Debug)]
struct Qwen2Moe {
    decoder: Decoder,
    attention: Attention,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    blocks: Vec<Mlp>,
}

/// What follows a layer's mixer.
#[derive(Clone, Copy, Debug)]
pub enum Mlp {
    Dense(FeedForward),
    Sparse { experts: Experts, shared: Option<FeedForward> },
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let slides = |layer| Ok(qwen2::is_early(json, layer)? && layer.is_multiple_of(2));
    let windows = mixers::windows(json, decoder.layers, qwen2::window(json)?, slides)?;
    let attention = Attention { qkv_bias: config.qkv_bias.0, ..config::attention(json, &mut decoder, Rotary::Whole)? };
    let blocks = blocks(json, decoder.layers, config.hidden_act.0, shared_expert(json, config.hidden_act.0)?)?;
    Ok(Box::new(Qwen2Moe { decoder, attention, windows, blocks }))
}

pub fn shared_expert(json: &Object, activation: Activation) -> Result<Option<FeedForward>> {
    let width = json.field::<WidthOrZero>("shared_expert_intermediate_size")?;
    Ok(width.filter(|width| width.0 > 0).map(|width| FeedForward::new(width.0, activation)))
}

/// Each layer's block.
pub fn blocks(json: &Object, layers: usize, activation: Activation, shared: Option<FeedForward>) -> Result<Vec<Mlp>> {
    let dense = || Ok(Mlp::Dense(FeedForward::new(json.require::<Width>("intermediate_size")?.0, activation)));
    let Some(experts) = config::optional_experts(json, "moe_intermediate_size", activation)? else {
        return Ok(vec![dense()?; layers]);
    };
    let config: ExpertsConfig = json.parse()?;
    let sparse = Mlp::Sparse { experts: Experts { renormalize: config.norm_topk_prob.0, ..experts }, shared };
    let step = config.decoder_sparse_step.map_or(1, |step| step.0);
    let listed = config.mlp_only_layers.map_or(Vec::new(), |listed| listed.0);
    let is_sparse = |layer: usize| (layer + 1).is_multiple_of(step) && !listed.contains(&layer);
    (0..layers).map(|layer| if is_sparse(layer) { Ok(sparse) } else { dense() }).collect()
}

impl Network for Qwen2Moe {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, windows, blocks } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for (layer, (&window, block)) in windows.iter().zip(blocks).enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let h = attention.forward(net, "self_attn", h, rope, window)?;
            x = net.plan.add(x, h);

            x = block.residual(net, decoder, layer, x)?;
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let Self { attention, windows, blocks, .. } = self;
        mlx.lacks("sliding window", windows.iter().any(Option::is_some));
        mlx.lacks_rope_scaling(attention);
        mlx.attention(attention, Rotary::Whole)?;
        mlx.lacks_head_size(attention);
        mlx.lacks("attention without biases", !attention.qkv_bias);
        mlx.lacks("tied head", mlx.model.tied_head);
        mlx.lacks("layers without experts", blocks.iter().any(|block| block.experts().is_none()));
        mlx.lacks("experts without a shared one", blocks.iter().any(Mlp::lacks_shared_expert));
        mlx.lacks("rescaling of the experts' shares", blocks.iter().filter_map(Mlp::experts).any(|it| it.renormalize));
        export_blocks(mlx, blocks);
        Ok(())
    }
}

impl Mlp {
    /// `x + block(rms_norm(x))`, which ends `layer`.
    pub fn residual(&self, net: &mut Net<'_>, decoder: &Decoder, layer: usize, x: Value) -> Recorded {
        let x = if self.experts().is_none() { decoder.needed_rows(net, layer, x) } else { x };
        let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
        let h = self.forward(net, h)?;
        Ok(net.plan.add(x, h))
    }

    /// The block alone.
    pub fn forward(&self, net: &mut Net<'_>, h: Value) -> Recorded {
        match self {
            Self::Dense(mlp) => mlp.forward(net, "mlp", h),
            Self::Sparse { experts, shared: None } => {
                let logits = experts.route(net, "mlp.gate", h)?;
                experts.mix(net, "mlp", h, logits, None)
            }
            Self::Sparse { experts, shared: Some(shared) } => {
                let router = net.load_router("mlp.gate", h, experts.count)?;
                let shared_router = net.load_router("mlp.shared_expert_gate", h, 1)?;
                let [logits, shared_logit] = net.project(h, [router, shared_router]);
                let product = shared.forward(net, "mlp.shared_expert", h)?;
                experts.mix(net, "mlp", h, logits, Some(SharedExpert { product, gate: Some(shared_logit) }))
            }
        }
    }

    pub fn lacks_shared_expert(&self) -> bool {
        matches!(self, Self::Sparse { shared: None, .. })
    }

    fn experts(&self) -> Option<&Experts> {
        match self {
            Self::Dense(_) => None,
            Self::Sparse { experts, .. } => Some(experts),
        }
    }
}

/// A dense model has a count of experts among its defaults, and mlx-lm would believe it. So a zero is stated too.
pub fn export_blocks(mlx: &mut Export<'_>, blocks: &[Mlp]) {
    let experts = blocks.iter().find_map(Mlp::experts);
    let dense = Vec::from_iter((0..blocks.len()).filter(|&layer| blocks[layer].experts().is_none()));
    let renormalize = experts.is_some_and(|experts| experts.renormalize);
    mlx.expert_count(experts.map_or(0, |experts| experts.count));
    mlx.set(json!({"decoder_sparse_step": 1, "mlp_only_layers": dense, "norm_topk_prob": renormalize}));
}

/// Those that Ollama adds for the later Qwens. The second says that the heads are in llama.cpp's order.
pub const GGUF_KEYS: &[&str] = &["expert_weights_norm", "ssm.v_head_reordered"];

pub const GGUF_NAMES: gguf::Names =
    &[("mlp.gate", "ffn_gate_inp"), ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"), ("mlp.shared_expert", "ffn")];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let attention = Attention { qkv_bias: true, ..file.attention(&mut decoder, Rotary::Whole)? };
    let tensors = llama::tensors(file, &decoder, &attention).with_names("", GGUF_NAMES);
    let windows = vec![None; decoder.layers];
    let blocks = blocks_from_gguf(file, &decoder, false)?;
    Ok((Box::new(Qwen2Moe { decoder, attention, windows, blocks }), tensors))
}

/// The tensors say which block each layer has. No key says whether the experts' shares are renormalized.
pub fn blocks_from_gguf(file: &Metadata<'_>, decoder: &Decoder, renormalize: bool) -> Result<Vec<Mlp>> {
    let block = |layer| {
        if file.has(layer, "ffn_down.weight") || !file.has_experts()? {
            return file.feed_forward(decoder).map(Mlp::Dense);
        }
        let renormalize = file.get::<Flag>("expert_weights_norm")?.map_or(renormalize, |stated| stated.0);
        let experts = Experts { renormalize, ..file.experts(decoder)? };
        let shared = file.inner_width(decoder.layers, "ffn_down_shexp")?;
        Ok(Mlp::Sparse { experts, shared: shared.map(|width| FeedForward::new(width.0, experts.activation)) })
    };
    (0..decoder.layers).map(block).collect()
}
