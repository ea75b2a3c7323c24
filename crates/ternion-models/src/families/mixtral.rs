//! Mixtral: Mistral with a mixture of experts for its feed-forward block.
//!
//! Transformers 4 stores each expert as `w1`, `w3` and `w2`. Version 5 stacks them, and calls the block `mlp`.

use super::prelude::*;
use super::{llama, mistral};

pub const FAMILY: Family = Family {
    stop_token: Some(2),
    safetensors: folder::TensorMap {
        aliases: &[(".block_sparse_moe.", ".mlp.")],
        expert_parts: Some(["w1", "w3", "w2"]),
        atypical_modules: &[".w2"],
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm {
        claims: Some(|file| file.has_experts()),
        keys: mistral::GGUF_KEYS,
        ..GgufForm::new(mistral::GGUF_ARCHITECTURES, from_gguf)
    }),
    ..Family::new(&["mixtral"], defaults, from_config)
};

fn defaults() -> Json {
    let own = json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null, "num_experts": 8,
        "num_experts_per_tok": 2});
    inherit(own, mistral::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    sliding_window: Option<Context>,
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct Mixtral {
    decoder: Decoder,
    attention: Attention,
    /// That of every layer.
    window: Option<usize>,
    experts: Experts,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let window = config.sliding_window.map(|window| window.0);
    mixers::expect_all_attend(json, decoder.layers, window)?;
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?;
    let experts = config::experts(json, "intermediate_size", config.hidden_act.0)?;
    Ok(Box::new(Mixtral { decoder, attention, window, experts }))
}

impl Network for Mixtral {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, window, experts } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for layer in 0..decoder.layers {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let h = attention.forward(net, "self_attn", h, rope, *window)?;
            x = net.plan.add(x, h);

            let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
            let logits = experts.route(net, "block_sparse_moe.gate", h)?;
            let h = experts.mix(net, "block_sparse_moe", h, logits, None)?;
            x = net.plan.add(x, h);
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.lacks("sliding window", self.window.is_some());
        mlx.lacks_rope_scaling(&self.attention);
        mlx.attention(&self.attention, Rotary::Whole)?;
        mlx.lacks_head_size(&self.attention);
        mlx.expert_count(self.experts.count);
        Ok(())
    }
}

const GGUF_NAMES: gguf::Names = &[("block_sparse_moe.gate", "ffn_gate_inp")];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let (decoder, attention, window) = mistral::attention_from_gguf(file, Rotary::Whole)?;
    let tensors = llama::permuted_tensors(file, &decoder, &attention).with_names("", GGUF_NAMES);
    Ok((Box::new(Mixtral { decoder, attention, window, experts: file.experts(&decoder)? }), tensors))
}
