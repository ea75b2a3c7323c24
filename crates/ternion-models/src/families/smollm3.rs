//! SmolLM3: Llama with no RoPE in every fourth layer. Those layers may have a sliding window.

use super::llama;
use super::prelude::*;

pub const FAMILY: Family = Family {
    stop_token: Some(128_001),
    gguf: Some(GgufForm::new(&["smollm3"], from_gguf)),
    ..Family::new(&["smollm3"], defaults, from_config)
};

/// Of so many layers, the last has no RoPE.
const USUAL_PERIOD: usize = 4;

fn defaults() -> Json {
    let own = json!({"vocab_size": 128_256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
        "num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6, "tie_word_embeddings": true,
        "no_rope_layer_interval": USUAL_PERIOD});
    inherit(own, llama::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    use_sliding_window: Flag,
    sliding_window: Option<Context>,
    intermediate_size: Width,
    hidden_act: HiddenAct,
    mlp_bias: Flag,
}

#[derive(Debug)]
struct SmolLm3 {
    decoder: Decoder,
    attention: Attention,
    /// These two have an entry for each layer.
    has_rope: Vec<bool>,
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    // Despite its name, the list has a one where a layer has RoPE.
    let has_rope = match mixers::nonzero(json, "no_rope_layers", decoder.layers)? {
        Some(listed) => listed,
        None => mixers::periodic(decoder.layers, json.require::<Layers>("no_rope_layer_interval")?.0),
    };
    let window = config.sliding_window.filter(|_| config.use_sliding_window.0).map(|window| window.0);
    let windows = mixers::windows(json, decoder.layers, window, |layer| Ok(!has_rope[layer]))?;
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?.with_bias(config.attention_bias.0);
    let mlp =
        FeedForward { bias: config.mlp_bias.0, ..FeedForward::new(config.intermediate_size.0, config.hidden_act.0) };
    Ok(Box::new(SmolLm3 { decoder, attention, has_rope, windows, mlp }))
}

impl Network for SmolLm3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, .. } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for (layer, (&has_rope, &window)) in self.has_rope.iter().zip(&self.windows).enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let h = attention.forward(net, "self_attn", h, rope.filter(|_| has_rope), window)?;
            x = net.plan.add(x, h);

            x = llama::feed_forward(net, decoder, layer, &self.mlp, x)?;
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.set(json!({"mlp_bias": self.mlp.bias}));
        mlx.layer_types(self.windows.iter().copied());
        mlx.attention(&self.attention, Rotary::Whole)
    }
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let attention = file.attention(&mut decoder, Rotary::Whole)?;
    let tensors = llama::permuted_tensors(file, &decoder, &attention);
    let has_rope = mixers::periodic(decoder.layers, USUAL_PERIOD);
    let windows = vec![None; decoder.layers];
    Ok((Box::new(SmolLm3 { mlp: file.feed_forward(&decoder)?, decoder, attention, has_rope, windows }), tensors))
}
