//! DeepSeek V3 and R1, and Kimi K2: Llama with latent attention, and after the first few layers a mixture with a shared expert.
//!
//! The experts are chosen by a sigmoid and a bias, within the best groups. Its relatives keep this [`Mlp`].

use ternion_plan::{ExpertGroups, Router, SharedExpert};

use super::prelude::*;
use super::{glm4, llama};
use crate::heads::Head;
use crate::heads::next_layer::{self, NextLayer};
use crate::layers::LatentAttention;

pub const FAMILY: Family = Family {
    stop_token: Some(1),
    safetensors: SAFETENSORS,
    gguf: Some(GgufForm {
        keys: GGUF_KEYS,
        has_draft_head: true,
        repair: glm4::repair,
        ..GgufForm::new(&["deepseek2"], from_gguf)
    }),
    ..Family::new(&["deepseek_v3", "kimi_k2", "kimi_k25"], defaults, from_config)
};

pub const SAFETENSORS: folder::TensorMap = folder::TensorMap {
    atypical_modules: &[".q_b_proj", ".kv_b_proj", ".embed_q", ".unembed_out", ".eh_proj"],
    ..folder::TensorMap::USUAL
};

pub fn defaults() -> Json {
    json!({"vocab_size": 129_280, "hidden_size": 7168, "intermediate_size": 18_432, "moe_intermediate_size": 2048,
        "num_hidden_layers": 61, "num_attention_heads": 128, "n_shared_experts": 1, "n_routed_experts": 256,
        "routed_scaling_factor": 2.5, "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "qk_nope_head_dim": 128, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "first_k_dense_replace": 3,
        "norm_topk_prob": true, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        "rope_interleave": true})
}

#[derive(Debug)]
pub struct DeepSeek {
    pub decoder: Decoder,
    pub attention: LatentAttention,
    /// Each layer's.
    pub blocks: Vec<Mlp>,
    /// Adds what only this relative tells mlx-lm.
    pub finish_export: fn(&Self, &mut Export<'_>),
}

/// What follows a layer's attention.
#[derive(Clone, Copy, Debug)]
pub enum Mlp {
    Dense(FeedForward),
    Sparse(Mixture),
}

#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    pub experts: Experts,
    /// Whether they are chosen by a sigmoid and a bias, and not by a softmax.
    pub is_sigmoid: bool,
    pub groups: Option<ExpertGroups>,
    pub shared: Option<FeedForward>,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let finish_export = |model: &DeepSeek, mlx: &mut Export<'_>| {
        // mlx-lm passes over this layer alone.
        mlx.keeps_draft_head = model.decoder.layers == 61;
    };
    Ok(Box::new(DeepSeek::read(json, sigmoid_mixture(json)?, finish_export)?))
}

impl DeepSeek {
    /// With this `mixture` in all but the first layers.
    pub fn read(json: &Object, mixture: Mixture, finish_export: fn(&Self, &mut Export<'_>)) -> Result<Self> {
        let mut decoder = config::decoder(json, json.require("rms_norm_eps")?)?;
        let attention = config::latent_attention(json, &mut decoder)?;
        Ok(Self { blocks: blocks(json, decoder.layers, mixture)?, decoder, attention, finish_export })
    }
}

/// The first `first_k_dense_replace` of so many `layers` are dense.
pub fn blocks(json: &Object, layers: usize, mixture: Mixture) -> Result<Vec<Mlp>> {
    config::expect(json, "moe_layer_freq", &json!(1))?;
    let first_sparse = json.field::<Size<{ Layers::MAX }, 0>>("first_k_dense_replace")?.map_or(0, |count| count.0);
    let dense = Mlp::Dense(dense_block(json)?);
    Ok((0..layers).map(|layer| if layer < first_sparse { dense } else { Mlp::Sparse(mixture) }).collect())
}

pub fn dense_block(json: &Object) -> Result<FeedForward> {
    Ok(FeedForward::new(json.require::<Width>("intermediate_size")?.0, config::activation(json)?))
}

/// A mixture with a softmax and no groups.
pub fn softmax_mixture(json: &Object) -> Result<Mixture> {
    let count_key = ["num_local_experts", "num_experts"].into_iter().find(|key| json.get(key).is_some());
    let keys = [count_key.unwrap_or("n_routed_experts"), "num_experts_per_tok", "moe_intermediate_size"];
    let experts = Experts {
        renormalize: json.is_set("norm_topk_prob")?,
        output_scale: json.require::<Multiplier>("routed_scaling_factor")?.0,
        ..config::experts_under(json, keys, config::activation(json)?)?
    };
    let shared = json.integer("n_shared_experts", 0..=Width::MAX / experts.width)?.filter(|&count| count > 0);
    let shared = shared.map(|count| FeedForward::new(count * experts.width, experts.activation));
    Ok(Mixture { experts, is_sigmoid: false, groups: None, shared })
}

pub fn sigmoid_mixture(json: &Object) -> Result<Mixture> {
    config::expect(json, "scoring_func", &json!("sigmoid"))?;
    let plain = softmax_mixture(json)?;
    Ok(Mixture { is_sigmoid: true, groups: groups(json, &plain.experts)?, ..plain })
}

pub fn groups(json: &Object, experts: &Experts) -> Result<Option<ExpertGroups>> {
    let counted = |key| json.field::<ExpertCount>(key).map(|count| (key, count.map_or(1, |count| count.0)));
    config::expert_groups(json, experts, counted("n_group")?, counted("topk_group")?)
}

impl Network for DeepSeek {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, blocks, .. } = self;
        let (table, mut x) = decoder.embed(net)?;
        let step = attention.step(net);
        for (layer, block) in blocks.iter().enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let cache = attention.cache(net, h)?;
            let h = attention.forward(net, h, cache, step)?;
            x = net.plan.add(x, h);

            x = block.residual(net, decoder, layer, x)?;
        }
        decoder.head(net, table, x)
    }

    fn own_head(&self) -> Option<Box<dyn Head>> {
        let attention = next_layer::Attending::Latent(self.attention.clone());
        Some(Box::new(NextLayer { decoder: self.decoder, attention, block: *self.blocks.last()? }))
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.set(json!({"num_key_value_heads": self.attention.shape.heads, "q_lora_rank": self.attention.query_rank}));
        mlx.lacks("tied head", mlx.model.tied_head);
        mlx.lacks("RoPE on halves", !self.attention.is_interleaved && self.attention.growth.is_none());
        mlx.latent_rope(&self.attention.rope)?;
        export_blocks(mlx, &self.blocks);
        (self.finish_export)(self, mlx);
        Ok(())
    }
}

impl Mlp {
    /// `x + block(rms_norm(x))`, which ends `layer`.
    pub fn residual(&self, net: &mut Net<'_>, decoder: &Decoder, layer: usize, x: Value) -> Recorded {
        let mixture = match self {
            Self::Dense(mlp) => return llama::feed_forward(net, decoder, layer, mlp, x),
            Self::Sparse(mixture) => mixture,
        };
        let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
        let router = mixture.router(net, h)?;
        let product = mixture.shared.map(|shared| shared.forward(net, "mlp.shared_experts", h)).transpose()?;
        let shared = product.map(|product| SharedExpert { product, gate: None });
        let h = mixture.experts.mix_by(net, "mlp", h, router, shared)?;
        Ok(net.plan.add(x, h))
    }
}

impl Mixture {
    fn router(&self, net: &mut Net<'_>, x: Value) -> Recorded<Router> {
        let Self { experts, groups, .. } = *self;
        // mlx-lm loads this router only as floats.
        let [logits] = net.project(x, [net.load_float_router("mlp.gate", x, experts.count)?]);
        if !self.is_sigmoid {
            // Such groups count by their best, which the logits order as the softmax does.
            let ranking = groups.map(|groups| net.plan.keep_groups(logits, groups));
            return Ok(Router { ranking, ..experts.softmax(logits) });
        }
        let bias = net.vector("mlp.gate.e_score_correction_bias", experts.count)?;
        Ok(experts.sigmoid(net, logits, Some(bias), groups))
    }
}

pub fn export_blocks(mlx: &mut Export<'_>, blocks: &[Mlp]) {
    let is_dense = |block: &&Mlp| matches!(block, Mlp::Dense(_));
    let leading = blocks.iter().take_while(is_dense).count();
    mlx.lacks("dense layers among the others", blocks.iter().filter(is_dense).count() > leading);
    mlx.set(json!({"first_k_dense_replace": leading}));
    if let Some(Mlp::Sparse(Mixture { experts, shared, .. })) = blocks.get(leading) {
        mlx.set(json!({"n_routed_experts": experts.count, "norm_topk_prob": experts.renormalize}));
        mlx.lacks("experts without a shared one", shared.is_none());
    }
}

/// The first seven are those of the mixture.
pub const GGUF_KEYS: &[&str] = &[
    "expert_gating_func",
    "expert_group_count",
    "expert_group_used_count",
    "expert_shared_count",
    "expert_weights_norm",
    "expert_weights_scale",
    "leading_dense_block_count",
    "attention.key_length_mla",
    "attention.kv_lora_rank",
    "attention.q_lora_rank",
    "attention.temperature_length",
    "attention.temperature_scale",
    "attention.value_length_mla",
];

pub const MIXTURE_GGUF_KEYS: &[&str] = GGUF_KEYS.split_at(7).0;

pub const MIXTURE_GGUF_NAMES: gguf::Names = &[
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts", "ffn"),
];

const ATTENTION_GGUF_NAMES: gguf::Names = &[
    ("q_a_proj", "attn_q_a"),
    ("q_a_layernorm", "attn_q_a_norm"),
    ("q_b_proj", "attn_q_b"),
    ("kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("kv_a_layernorm", "attn_kv_a_norm"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    from_gguf_with(file, None)
}

/// With the `usual_growth` of the queries, if the file states none.
pub fn from_gguf_with(file: &Metadata<'_>, usual_growth: Option<f32>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let mut attention = file.latent_attention(&mut decoder)?;
    if let Some(growth) = file.number("attention.temperature_scale")?.or(usual_growth) {
        let stated = file.get::<Context>("attention.temperature_length")?;
        attention.growth =
            Some((growth, stated.map_or_else(|| file.require("rope.scaling.original_context_length"), Ok)?.0));
    }
    let tensors = (file.tensor_map(&decoder).with_names("", llama::GGUF_NAMES).with_names("", MIXTURE_GGUF_NAMES))
        .with_names("self_attn.", ATTENTION_GGUF_NAMES)
        .with_names("", next_layer::GGUF_NAMES);
    let blocks = blocks_from_gguf(file, &decoder)?;
    Ok((Box::new(DeepSeek { decoder, attention, blocks, finish_export: |_, _| {} }), tensors))
}

/// The tensors say which block each layer has. Some files name no function for the router, and then its bias shows the sigmoid.
pub fn blocks_from_gguf(file: &Metadata<'_>, decoder: &Decoder) -> Result<Vec<Mlp>> {
    const SIGMOID: usize = 2;
    let function = file.get::<Size<SIGMOID>>("expert_gating_func")?;
    let is_sigmoid = function.map_or_else(|| file.has_anywhere("exp_probs_b.bias"), |function| function.0 == SIGMOID);
    let block = |layer| {
        if file.has(layer, "ffn_down.weight") || !file.has_experts()? {
            return file.feed_forward(decoder).map(Mlp::Dense);
        }
        let renormalize = file.get::<Flag>("expert_weights_norm")?.is_some_and(|stated| stated.0);
        let experts = Experts { renormalize, ..file.experts(decoder)? };
        let groups = file.expert_groups(&experts)?.map(|groups| ExpertGroups { sums_best_two: is_sigmoid, ..groups });
        let shared = file.columns(layer, "ffn_down_shexp")?.map(|width| FeedForward::new(width.0, experts.activation));
        Ok(Mlp::Sparse(Mixture { experts, is_sigmoid, groups, shared }))
    };
    (0..decoder.layers).map(block).collect()
}
