//! EmbeddingGemma 2's text model: Gemma 4 looking both ways, with a projection in place of the head.
//!
//! A layer's own embedding is projected from the token's, and has no table. Vision and audio towers are not loaded.

use ternion_formats::rows::select_rows;
use ternion_plan::AttentionSpec;

use super::prelude::*;
use super::{gemma2, gemma4};

pub const FAMILY: Family = Family::new(&["embedding_gemma2_text", "embedding_gemma2"], defaults, from_config);

fn defaults() -> Json {
    let ropes = json!({"sliding_attention": {"rope_theta": 1e4}, "full_attention": {"rope_theta": 1e6}});
    json!({"vocab_size": 262_144, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256, "global_head_dim": 512,
        "num_global_key_value_heads": 1, "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6, "sliding_window": 512, "sliding_window_pattern": 6, "rope_parameters": ropes,
        "hidden_size_per_layer_input": 512, "embedding_dim": 768})
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    /// The positions that a token sees on each side.
    sliding_window: Context,
    sliding_window_pattern: Layers,
    intermediate_size: Width,
    hidden_activation: HiddenAct,
    hidden_size_per_layer_input: HeadDim,
    embedding_dim: HiddenSize,
}

#[derive(Debug)]
struct EmbeddingGemma2 {
    decoder: Decoder,
    /// That of the layers with no window, and that of the others.
    attention: [Attention; 2],
    /// Each layer's.
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
    /// Of each layer's own embedding.
    input_width: usize,
    result_width: usize,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder =
        gemma2::with_scaled_embeddings(config::decoder_with_unlike_layers(json, config.rms_norm_eps)?, None);
    let slides = |layer: usize| Ok(!(layer + 1).is_multiple_of(config.sliding_window_pattern.0));
    let mut windows = mixers::windows(json, decoder.layers, Some(config.sliding_window.0 + 1), slides)?;
    windows[decoder.layers - 1] = None;
    let global = gemma4::attention(&gemma4::global_keys(json, &windows, true)?, &mut decoder, "full_attention")?;
    let local = gemma4::attention(json, &mut decoder, "sliding_attention")?;
    Ok(Box::new(EmbeddingGemma2 {
        decoder,
        attention: [global, local].map(|attention| attention.with_bias(config.attention_bias.0)),
        windows,
        mlp: FeedForward::new(config.intermediate_size.0, config.hidden_activation.0),
        input_width: config.hidden_size_per_layer_input.0,
        result_width: config.embedding_dim.0,
    }))
}

impl Network for EmbeddingGemma2 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn is_two_way(&self) -> bool {
        true
    }

    fn state_width(&self) -> usize {
        self.result_width
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Decoder { hidden_size, layers, eps, .. } = self.decoder;
        let (_, embeddings) = self.decoder.embed(net)?;
        let projections =
            net.load("model.ple.per_layer_model_projection", embeddings, layers * self.input_width, false)?;
        let input_norm = net.norm("model.ple.per_layer_projection_norm", self.input_width, eps)?;
        let ropes = self.attention.each_ref().map(|attention| attention.rotations(net));
        let mut x = embeddings;
        for (layer, &window) in self.windows.iter().enumerate() {
            net.enter_layer(layer, x);
            let kind = usize::from(window.is_some());
            let attention = &self.attention[kind];
            let h = net.rms_norm("input_layernorm", x, eps)?;
            let qkv = attention.query_key_value(net, "self_attn", h)?;
            let spec = attention.spec(net, "self_attn", ropes[kind], window)?;
            let value_norm = Some(net.bare_norm(attention.head_dim, eps));
            let (h, _) = net.plan.attention(qkv, AttentionSpec { value_norm, ..spec });
            let h = attention.output(net, "self_attn", h)?;
            x = net.add_normed(x, "post_attention_layernorm", h, eps)?;

            let h = net.rms_norm("pre_feedforward_layernorm", x, eps)?;
            let h = self.mlp.forward(net, "mlp", h)?;
            x = net.add_normed(x, "post_feedforward_layernorm", h, eps)?;

            // Each layer projects its own, since those of all layers together would be most of the working memory.
            let rows = layer * self.input_width..(layer + 1) * self.input_width;
            let own =
                net.project_scaled(embeddings, select_rows(&projections, &[rows]), (hidden_size as f32).sqrt().recip());
            let own = net.plan.rms_norm(own, input_norm);
            let h = net.linear("ple_block.per_layer_input_gate", x, self.input_width, false)?;
            let h = net.plan.gate(self.mlp.activation, h, own);
            let h = net.linear("ple_block.per_layer_projection", h, hidden_size, false)?;
            let norm = net.norm("ple_block.post_per_layer_input_norm", hidden_size, eps)?;
            let scale = net.vector("layer_scalar", 1)?;
            x = net.plan.norm_add(h, norm, x, Some(scale));
        }
        net.leave_layers();
        let x = net.rms_norm("model.norm", x, eps)?;
        net.linear("model.embedding_projection", x, self.result_width, false)
    }
}
