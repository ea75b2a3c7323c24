//! Nemotron-H and Nemotron 3: each layer is one norm and one block, which is Mamba2, attention with no RoPE, a
//! feed-forward block or a mixture.
//!
//! Feed-forward blocks and experts have no gates. The experts are chosen by a sigmoid and a bias, and may work in a
//! narrower space than the residual stream. Layers that predict further tokens are not loaded.

use ternion_plan::{ExpertGroups, SharedExpert};

use super::prelude::*;
use super::{llama, mamba2};
use crate::layers::Mamba2;

pub const FAMILY: Family = Family {
    stop_token: Some(2),
    safetensors: folder::TensorMap {
        aliases: &[MLX_EXPERTS[0], MLX_EXPERTS[1], ("backbone.", "model."), (".embeddings.", ".embedding.")],
        atypical_modules: &[".fc1", ".fc2", ".fc2_latent_proj"],
        ..mamba2::FAMILY.safetensors
    },
    gguf: Some(GgufForm { keys: GGUF_KEYS, ..GgufForm::new(&["nemotron_h", "nemotron_h_moe"], from_gguf) }),
    ..Family::new(&["nemotron_h"], defaults, from_config)
};

const MLX_EXPERTS: &[(&str, &str)] =
    &[(".switch_mlp.up_proj.", ".switch_mlp.fc1."), (".switch_mlp.down_proj.", ".switch_mlp.fc2.")];

fn defaults() -> Json {
    json!({"vocab_size": 131_072, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 4096, "intermediate_size": 21_504, "mlp_hidden_act": "relu2",
        "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4,
        "use_conv_bias": true, "n_routed_experts": 8, "n_shared_experts": 1, "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688, "num_experts_per_tok": 2, "routed_scaling_factor": 1.0,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "layer_norm_epsilon": 1e-5})
}

#[derive(Debug)]
struct NemotronH {
    decoder: Decoder,
    /// Each layer's.
    blocks: Vec<Block>,
}

#[derive(Clone, Debug)]
enum Block {
    Mamba(Mamba2),
    Attention(Attention),
    Dense(FeedForward),
    Sparse(Mixture),
}

#[derive(Clone, Copy, Debug)]
struct Mixture {
    experts: Experts,
    groups: Option<ExpertGroups>,
    shared: FeedForward,
    /// The width of the experts' inputs and outputs, if they are projected.
    latent_width: Option<usize>,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let pattern = pattern(json)?;
    // The first models have these spellings.
    let older = [
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_conv", "conv_kernel"),
        ("mamba_dt_limit", "time_step_limit"),
        ("mamba_conv_bias", "use_conv_bias"),
    ];
    let mut json = json.clone().with("num_hidden_layers", pattern.len().into());
    for (old, new) in older {
        if let Some(value) = json.get(old).cloned() {
            json = json.with(new, value);
        }
    }
    let json = &json;
    let mut decoder = config::decoder(json, json.require("layer_norm_epsilon")?)?;
    let block = |letter| match letter {
        'M' => mamba(json, decoder.eps).map(Block::Mamba),
        '*' => config::attention(json, &mut decoder, Rotary::None).map(Block::Attention),
        'E' => mixture(json).map(Block::Sparse),
        _ => feed_forward(json, "intermediate_size").map(Block::Dense),
    };
    let blocks = pattern.chars().map(block).collect::<Result<_>>()?;
    Ok(Box::new(NemotronH { decoder, blocks }))
}

/// A letter for each layer, as `hybrid_override_pattern` has them.
fn pattern(json: &Object) -> Result<String> {
    let letter = |name: &Json| match name.as_str()? {
        "linear_attention" | "mamba" => Some('M'),
        "full_attention" | "attention" => Some('*'),
        "moe" => Some('E'),
        "mlp" => Some('-'),
        _ => None,
    };
    let is_valid =
        |pattern: &String| (1..=Layers::MAX).contains(&pattern.len()) && pattern.chars().all(|it| "M*E-".contains(it));
    let key = if json.get("layers_block_type").is_some() { "layers_block_type" } else { "layer_types" };
    let expected = format_args!("a list of up to {} of `mamba`, `attention`, `moe` and `mlp`", Layers::MAX);
    let listed =
        json.typed(key, expected, |list| list.as_array()?.iter().map(letter).collect::<Option<_>>().filter(is_valid))?;
    let expected = format_args!("up to {} of the letters `M*E-`", Layers::MAX);
    let spelled =
        json.typed("hybrid_override_pattern", expected, |it| it.as_str().map(String::from).filter(is_valid))?;
    Ok(listed.or(spelled).unwrap_or_else(|| "ME*-".into()))
}

fn mamba(json: &Object, eps: f32) -> Result<Mamba2> {
    config::expect_silu(json, "mamba_hidden_act")?;
    let heads = ("mamba_num_heads", json.require("mamba_num_heads")?);
    let groups = ("n_groups", json.require("n_groups")?);
    let shape =
        config::check_scan(json, heads, groups, json.require("ssm_state_size")?, json.require("mamba_head_dim")?)?;
    let plain = Mamba2::new(shape, json.require::<Taps>("conv_kernel")?.0, eps);
    let step_limits = json.field::<StepLimits>("time_step_limit")?.map_or(plain.step_limits, |limits| limits.0);
    Ok(Mamba2 { convolution_bias: json.is_set("use_conv_bias")?, bias: json.is_set("use_bias")?, step_limits, ..plain })
}

fn feed_forward(json: &Object, width_key: &str) -> Result<FeedForward> {
    let plain = FeedForward::new(json.require::<Width>(width_key)?.0, json.require::<HiddenAct>("mlp_hidden_act")?.0);
    Ok(FeedForward { bias: json.is_set("mlp_bias")?, ..plain })
}

fn mixture(json: &Object) -> Result<Mixture> {
    let shared = feed_forward(json, "moe_shared_expert_intermediate_size")?;
    let keys = ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"];
    let experts = Experts {
        gated: false,
        renormalize: json.is_set("norm_topk_prob")?,
        output_scale: json.require::<Multiplier>("routed_scaling_factor")?.0,
        ..config::experts_under(json, keys, shared.activation)?
    };
    let counted = |key| json.require::<ExpertCount>(key).map(|count| (key, count.0));
    let groups = config::expert_groups(json, &experts, counted("n_group")?, counted("topk_group")?)?;
    Ok(Mixture {
        experts,
        groups,
        shared,
        latent_width: json.field::<HiddenSize>("moe_latent_size")?.map(|width| width.0),
    })
}

impl Network for NemotronH {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let (table, mut x) = self.decoder.embed(net)?;
        for (layer, block) in self.blocks.iter().enumerate() {
            net.enter_layer(layer, x);
            if let Block::Dense(_) = block {
                x = self.decoder.needed_rows(net, layer, x);
            }
            let h = net.rms_norm("norm", x, self.decoder.eps)?;
            let h = match block {
                Block::Mamba(mamba) => mamba.forward(net, "mixer", h)?,
                Block::Attention(attention) => attention.forward(net, "mixer", h, None, None)?,
                Block::Dense(mlp) => mlp.forward_ungated(net, "mixer", h)?,
                Block::Sparse(mixture) => mixture.forward(net, h)?,
            };
            x = net.plan.add(x, h);
        }
        self.decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let mut pattern = String::new();
        let mut biases = json!({"mlp_bias": false, "use_bias": false, "mamba_proj_bias": false});
        for block in &self.blocks {
            pattern.push(match block {
                Block::Mamba(mamba) => {
                    biases["use_bias"] = mamba.bias.into();
                    biases["mamba_proj_bias"] = mamba.bias.into();
                    mlx.set(json!({"time_step_limit": mamba2::finite_step_limits(mamba)}));
                    'M'
                }
                Block::Attention(_) => '*',
                Block::Dense(mlp) | Block::Sparse(Mixture { shared: mlp, .. }) => {
                    biases["mlp_bias"] = mlp.bias.into();
                    if let Block::Dense(_) = block { '-' } else { 'E' }
                }
            });
        }
        mlx.renames = MLX_EXPERTS;
        mlx.lacks("tied head", mlx.model.tied_head);
        mlx.set(biases);
        mlx.set(json!({"hybrid_override_pattern": pattern, "attention_bias": false}));
        Ok(())
    }
}

impl Mixture {
    fn forward(&self, net: &mut Net<'_>, x: Value) -> Recorded {
        let Self { experts, groups, shared, latent_width } = *self;
        // mlx-lm loads this router only as floats.
        let [logits] = net.project(x, [net.load_float_router("mixer.gate", x, experts.count)?]);
        let bias = net.vector("mixer.gate.e_score_correction_bias", experts.count)?;
        let router = experts.sigmoid(net, logits, Some(bias), groups);
        let product = shared.forward_ungated(net, "mixer.shared_experts", x)?;
        let Some(width) = latent_width else {
            return experts.mix_by(net, "mixer", x, router, Some(SharedExpert { product, gate: None }));
        };
        let h = net.linear("mixer.fc1_latent_proj", x, width, shared.bias)?;
        let h = experts.mix_by(net, "mixer", h, router, None)?;
        let h = net.linear("mixer.fc2_latent_proj", h, x.width, shared.bias)?;
        Ok(net.plan.add(product, h))
    }
}

const GGUF_KEYS: &[&str] = &[
    "expert_group_count",
    "expert_group_used_count",
    "expert_shared_count",
    "expert_weights_norm",
    "expert_weights_scale",
    "expert_gating_func",
    "moe_latent_size",
];

/// Within the block. The second names of the latent projections are Ollama's.
const GGUF_NAMES: gguf::Names = &[
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("o_proj", "attn_output"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("gate", "ffn_gate_inp"),
    ("gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("shared_experts.up_proj", "ffn_up_shexp"),
    ("shared_experts.down_proj", "ffn_down_shexp"),
    ("fc1_latent_proj", "ffn_latent_down"),
    ("fc1_latent_proj", "ffn_latent_in"),
    ("fc2_latent_proj", "ffn_latent_up"),
    ("fc2_latent_proj", "ffn_latent_out"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let eps = file.get("attention.layer_norm_rms_epsilon")?;
    let mut decoder = file.decoder_with(eps.map_or_else(|| file.require("attention.layer_norm_epsilon"), Ok)?)?;
    let mut tensors = (file.tensor_map(&decoder).with_names("", &[("norm", "attn_norm")]))
        .with_names("mixer.", mamba2::GGUF_NAMES)
        .with_names("mixer.", GGUF_NAMES);
    let mut blocks = Vec::new();
    for layer in 0..decoder.layers {
        blocks.push(if file.has(layer, "ssm_a") {
            Block::Mamba(mamba2::mixer_from_gguf(file, &decoder)?)
        } else if let Some(width) = file.columns(layer, "ffn_down")? {
            Block::Dense(FeedForward::new(width.0, Activation::Relu2))
        } else if let Some(width) = file.columns(layer, "ffn_down_shexp")? {
            Block::Sparse(mixture_from_gguf(file, &decoder, layer, FeedForward::new(width.0, Activation::Relu2))?)
        } else {
            let attention = file.attention(&mut decoder, Rotary::None)?;
            // The order of the rows matters only to an adapter's, since nothing is rotated.
            let llama = llama::permuted_tensors(file, &decoder, &attention);
            (tensors.fused, tensors.interleaved) = (llama.fused, llama.interleaved);
            Block::Attention(attention)
        });
    }
    Ok((Box::new(NemotronH { decoder, blocks }), tensors))
}

fn mixture_from_gguf(file: &Metadata<'_>, decoder: &Decoder, layer: usize, shared: FeedForward) -> Result<Mixture> {
    let renormalize = file.get::<Flag>("expert_weights_norm")?.is_some_and(|stated| stated.0);
    let experts = Experts { activation: shared.activation, gated: false, renormalize, ..file.experts(decoder)? };
    let groups = file.expert_groups(&experts)?;
    let latent = file.columns(layer, "ffn_latent_up")?.or(file.columns(layer, "ffn_latent_out")?);
    Ok(Mixture { experts, groups, shared, latent_width: latent.map(|width| width.0) })
}
