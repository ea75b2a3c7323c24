//! Ministral 3: Mistral whose queries grow with their position, by a step at each multiple of the original context.

use super::prelude::*;
use super::{llama, mistral};

pub const FAMILY: Family = Family {
    claims: Some(|file| Ok(file.text_part()?.string("model_type")? == Some("ministral3"))),
    stop_token: Some(2),
    gguf: Some(GgufForm {
        claims: Some(|file| Ok(claims_gguf(file)? && !file.has_experts()?)),
        keys: &["attention.sliding_window", GROWTH],
        ..GgufForm::new(mistral::GGUF_ARCHITECTURES, from_gguf)
    }),
    ..Family::new(&["ministral3", "mistral3"], defaults, from_config)
};

fn defaults() -> Json {
    let rope = json!({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1});
    let own = json!({"vocab_size": 131_072, "num_hidden_layers": 34, "head_dim": 128, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262_144, "sliding_window": null, "rope_parameters": rope});
    inherit(own, mistral::defaults())
}

#[derive(Debug)]
struct Ministral3 {
    decoder: Decoder,
    attention: Attention,
    /// That of every layer.
    window: Option<usize>,
    /// Queries are multiplied by `1 + growth * ln(1 + floor(position / original_context))`.
    growth: f32,
    original_context: usize,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let (decoder, attention, window, mlp) = mistral::uniform_layers(json, Rotary::Whole)?;
    let rope = config::rope_parameters(json)?.ok_or_else(|| json.missing("rope_parameters"))?;
    Ok(Box::new(Ministral3 {
        decoder,
        attention,
        window,
        growth: rope.require::<Correction>("llama_4_scaling_beta")?.0 as f32,
        original_context: rope.require::<Context>("original_max_position_embeddings")?.0,
        mlp,
    }))
}

impl Network for Ministral3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, .. } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        let scales = net.plan.position_scales(self.growth, self.original_context, false);
        for layer in 0..decoder.layers {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let [q, k, v] = attention.query_key_value(net, "self_attn", h)?;
            let q = net.plan.multiply(q, scales);
            let h = attention.attend(net, "self_attn", [q, k, v], rope, self.window)?;
            let h = attention.output(net, "self_attn", h)?;
            x = net.plan.add(x, h);

            x = llama::feed_forward(net, decoder, layer, &self.mlp, x)?;
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.lacks("sliding window", self.window.is_some());
        mlx.attention(&self.attention, Rotary::Whole)
    }
}

const GROWTH: &str = "attention.temperature_scale";

pub fn claims_gguf(file: &Metadata<'_>) -> Result<bool> {
    Ok(file.number(GROWTH)?.is_some())
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let (decoder, attention, window) = mistral::attention_from_gguf(file, Rotary::Whole)?;
    let tensors = llama::permuted_tensors(file, &decoder, &attention);
    let original = file.get::<Context>("rope.scaling.original_context_length")?;
    let network = Ministral3 {
        growth: file.require::<Multiplier>(GROWTH)?.0,
        original_context: original.map_or_else(|| file.require("context_length"), Ok)?.0,
        mlp: file.feed_forward(&decoder)?,
        decoder,
        attention,
        window,
    };
    Ok((Box::new(network), tensors))
}
