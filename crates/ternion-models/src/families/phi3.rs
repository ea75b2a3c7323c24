//! Phi-3 and Phi-4: Mistral with one projection for the queries, keys and values, and one for the gate and the up.
//!
//! RoPE may turn only part of a head, and may be LongRoPE. As in transformers, a sequence that outgrows the original
//! context takes the long frequencies for all of its tokens.

use super::prelude::*;
use super::{llama, mistral};

pub const FAMILY: Family = Family {
    stop_token: Some(32_000),
    safetensors: SAFETENSORS,
    gguf: Some(GgufForm {
        keys: &["attention.sliding_window", "rope.scaling.attn_factor"],
        repair: |_, _, text| {
            text.strips_after_markers = !text.is_byte_level;
            Ok(())
        },
        ..GgufForm::new(&["phi3"], from_gguf)
    }),
    ..Family::new(&["phi3"], defaults, from_config)
};

pub const SAFETENSORS: folder::TensorMap = folder::TensorMap {
    fused_feed_forward: Some(folder::FusedFeedForward {
        block: "mlp",
        split: "mlp",
        gate_up: "gate_up_proj",
        down: "down_proj",
    }),
    ..folder::TensorMap::USUAL
};

fn defaults() -> Json {
    let own = json!({"vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096});
    inherit(own, llama::defaults())
}

#[derive(Debug)]
struct Phi3 {
    decoder: Decoder,
    attention: Attention,
    /// That of every layer.
    window: Option<usize>,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let (decoder, attention, window, mlp) = mistral::uniform_layers(json, Rotary::Partial)?;
    Ok(Box::new(Phi3 { decoder, attention, window, mlp }))
}

impl Network for Phi3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, .. } = self;
        let widths = [attention.heads, attention.kv_heads, attention.kv_heads].map(|heads| heads * attention.head_dim);
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for layer in 0..decoder.layers {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let qkv = net.project(h, net.load_split("self_attn.qkv_proj", h, (1, widths), false)?);
            let h = attention.attend(net, "self_attn", qkv, rope, self.window)?;
            let h = attention.output(net, "self_attn", h)?;
            x = net.plan.add(x, h);

            x = llama::feed_forward(net, decoder, layer, &self.mlp, x)?;
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.keeps_fused = true;
        mlx.lacks("sliding window", self.window.is_some_and(|window| window < self.decoder.context));
        mlx.lacks_head_size(&self.attention);
        mlx.attention(&self.attention, Rotary::Partial)
    }
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let (decoder, attention, window) = mistral::attention_from_gguf(file, Rotary::Partial)?;
    let tensors = file
        .tensor_map(&decoder)
        .with_names("", llama::GGUF_NAMES)
        .with_names("", &[("self_attn.qkv_proj", "attn_qkv")]);
    let network = Phi3 { mlp: file.feed_forward(&decoder)?, decoder, attention, window };
    Ok((Box::new(network), gguf::TensorMap { has_gate_within_up: true, ..tensors }))
}
