//! MiniMax M2: Mixtral with a norm across all heads of the queries and of the keys, partial RoPE, and experts that are chosen by a
//! sigmoid and a bias.

use super::prelude::*;
use super::{llama, mixtral, qwen3};

pub const FAMILY: Family = Family {
    stop_token: Some(200_020),
    safetensors: mixtral::FAMILY.safetensors,
    gguf: Some(GgufForm { keys: &["expert_gating_func"], ..GgufForm::new(&["minimax-m2"], from_gguf) }),
    ..Family::new(&["minimax_m2"], defaults, from_config)
};

/// The first release, and mlx-lm's copies of it, have the `model_type` of an earlier model.
pub const FIRST_RELEASE: Family = Family {
    model_types: &["minimax"],
    claims: Some(|file| Ok(file.strings("architectures")?.is_some_and(|it| it.contains(&"MiniMaxM2ForCausalLM")))),
    gguf: None,
    ..FAMILY
};

fn defaults() -> Json {
    json!({"vocab_size": 200_064, "hidden_size": 3072, "intermediate_size": 1536, "num_hidden_layers": 62,
        "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196_608,
        "rms_norm_eps": 1e-6, "num_experts": 256, "num_experts_per_tok": 8, "rope_theta": 5e6})
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    head_dim: HeadDim,
    rotary_dim: Option<HeadDim>,
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct MiniMax {
    decoder: Decoder,
    attention: Attention,
    experts: Experts,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let usual =
        [("use_qk_norm", json!(true)), ("scoring_func", json!("sigmoid")), ("shared_intermediate_size", json!(0))];
    usual.iter().try_for_each(|(key, usual)| config::expect(json, key, usual))?;
    let turned = config.rotary_dim.unwrap_or(config.head_dim).0 as f64 / config.head_dim.0 as f64;
    let json = &json.clone().with_defaults(&json!({"partial_rotary_factor": turned}));
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let attention = config::attention(json, &mut decoder, Rotary::Partial)?;
    let experts = config::experts(json, "intermediate_size", config.hidden_act.0)?;
    Ok(Box::new(MiniMax { decoder, attention, experts }))
}

impl Network for MiniMax {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, experts } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for layer in 0..decoder.layers {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let [q, k, v] = attention.query_key_value(net, "self_attn", h)?;
            let q = net.rms_norm("self_attn.q_norm", q, decoder.eps)?;
            let k = net.rms_norm("self_attn.k_norm", k, decoder.eps)?;
            let h = attention.attend(net, "self_attn", [q, k, v], rope, None)?;
            let h = attention.output(net, "self_attn", h)?;
            x = net.plan.add(x, h);

            let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
            let logits = experts.route(net, "block_sparse_moe.gate", h)?;
            let bias = net.vector("block_sparse_moe.e_score_correction_bias", experts.count)?;
            let router = experts.sigmoid(net, logits, Some(bias), None);
            let h = experts.mix_by(net, "block_sparse_moe", h, router, None)?;
            x = net.plan.add(x, h);
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let turned = self.attention.rope.as_ref().map(|rope| rope.width);
        mlx.set(json!({"rotary_dim": turned, "shared_intermediate_size": 0}));
        mlx.expert_count(self.experts.count);
        mlx.lacks_rope_scaling(&self.attention);
        mlx.attention(&self.attention, Rotary::Partial)
    }
}

const GGUF_NAMES: gguf::Names = &[("gate", "ffn_gate_inp"), ("e_score_correction_bias", "exp_probs_b.bias")];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let attention = file.attention(&mut decoder, Rotary::Partial)?;
    let tensors = llama::tensors(file, &decoder, &attention).with_names("", qwen3::GGUF_NAMES);
    let network = MiniMax { experts: file.experts(&decoder)?, decoder, attention };
    Ok((Box::new(network), tensors.with_names("block_sparse_moe.", GGUF_NAMES)))
}
