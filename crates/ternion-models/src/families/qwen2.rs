//! Qwen2: Llama with biases on the queries, keys and values. Its later layers may have a sliding window.

use super::llama;
use super::prelude::*;

pub const FAMILY: Family =
    Family { gguf: Some(GgufForm::new(&["qwen2"], from_gguf)), ..Family::new(&["qwen2"], defaults, from_config) };

pub fn defaults() -> Json {
    let own = json!({"vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
        "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28});
    inherit(own, llama::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    intermediate_size: Width,
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct Qwen2 {
    decoder: Decoder,
    attention: Attention,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let windows = later_windows(json, decoder.layers)?;
    let attention = Attention { qkv_bias: true, ..config::attention(json, &mut decoder, Rotary::Whole)? };
    let mlp = FeedForward::new(config.intermediate_size.0, config.hidden_act.0);
    Ok(Box::new(Qwen2 { decoder, attention, windows, mlp }))
}

/// The window, which a Qwen has only if it is switched on. Configs that leave it off state all sorts of sizes.
pub fn window(json: &Object) -> Result<Option<usize>> {
    let window = if json.is_set("use_sliding_window")? { json.field::<Context>("sliding_window")? } else { None };
    Ok(window.map(|window| window.0))
}

/// Whether `layer` is one of the first `max_window_layers`.
pub fn is_early(json: &Object, layer: usize) -> Result<bool> {
    Ok(json.field::<Size<{ Layers::MAX }, 0>>("max_window_layers")?.is_some_and(|early| layer < early.0))
}

/// Each layer's window. Despite its name, `max_window_layers` counts the layers that have none.
pub fn later_windows(json: &Object, layers: usize) -> Result<Vec<Option<usize>>> {
    mixers::windows(json, layers, window(json)?, |layer| Ok(!is_early(json, layer)?))
}

impl Network for Qwen2 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        llama::forward(net, &self.decoder, &self.attention, &self.windows, &self.mlp)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.lacks("sliding window", self.windows.iter().any(Option::is_some));
        mlx.attention(&self.attention, Rotary::Whole)?;
        mlx.lacks_head_size(&self.attention);
        Ok(())
    }
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let attention = Attention { qkv_bias: true, ..file.attention(&mut decoder, Rotary::Whole)? };
    let tensors = llama::tensors(file, &decoder, &attention);
    let windows = vec![None; decoder.layers];
    Ok((Box::new(Qwen2 { decoder, attention, windows, mlp: file.feed_forward(&decoder)? }), tensors))
}
