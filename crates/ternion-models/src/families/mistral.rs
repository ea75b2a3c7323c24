//! Mistral: Llama without biases, whose attention may see only a sliding window of the latest tokens.
//!
//! Ministral has the window in only the layers that its config lists. GGUF calls most of these models `llama`. Mistral 3
//! puts one of them beside a vision tower, which is not loaded.

use super::prelude::*;
use super::{llama, ministral3};

pub const FAMILY: Family = Family {
    stop_token: Some(2),
    gguf: Some(GgufForm { claims: Some(claims_gguf), keys: GGUF_KEYS, ..GgufForm::new(GGUF_ARCHITECTURES, from_gguf) }),
    ..Family::new(&["mistral", "ministral", "mistral3"], defaults, from_config)
};

pub fn defaults() -> Json {
    let own = json!({"intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "sliding_window": 4096});
    inherit(own, llama::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    sliding_window: Option<Context>,
    intermediate_size: Width,
    hidden_act: HiddenAct,
}

/// The decoder, attention, the window of all layers and their feed-forward block, in a family that has Mistral's keys.
pub fn uniform_layers(json: &Object, rotary: Rotary) -> Result<(Decoder, Attention, Option<usize>, FeedForward)> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let window = config.sliding_window.map(|window| window.0);
    mixers::expect_all_attend(json, decoder.layers, window)?;
    let attention = config::attention(json, &mut decoder, rotary)?;
    Ok((decoder, attention, window, FeedForward::new(config.intermediate_size.0, config.hidden_act.0)))
}

#[derive(Debug)]
struct Mistral {
    decoder: Decoder,
    attention: Attention,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    json.typed("model_type", "`mistral`, `ministral` or `ministral3`", |name| {
        matches!(name.as_str()?, "mistral" | "ministral").then_some(())
    })?;
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let window = config.sliding_window.map(|window| window.0);
    let windows = mixers::windows(json, decoder.layers, window, |_| Ok(true))?;
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?;
    let mlp = FeedForward::new(config.intermediate_size.0, config.hidden_act.0);
    Ok(Box::new(Mistral { decoder, attention, windows, mlp }))
}

impl Network for Mistral {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        llama::forward(net, &self.decoder, &self.attention, &self.windows, &self.mlp)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.attention(&self.attention, Rotary::Whole)?;
        // mlx-lm takes the list, and so the window, only if some layer has no window.
        let attends_fully = self.windows.contains(&None);
        let kinds = self.windows.iter().map(|window| window.map_or("full_attention", |_| "sliding_attention"));
        mlx.set(json!({"layer_types": attends_fully.then(|| Vec::from_iter(kinds))}));
        mlx.lacks("sliding window", !attends_fully);
        Ok(())
    }
}

pub const GGUF_ARCHITECTURES: &[&str] = &["llama", "mistral3"];
pub const GGUF_KEYS: &[&str] = &[WINDOW];
const WINDOW: &str = "attention.sliding_window";

/// A `llama` file with no window runs as Llama.
fn claims_gguf(file: &Metadata<'_>) -> Result<bool> {
    let is_another = file.has_experts()? || ministral3::claims_gguf(file)?;
    Ok(!is_another && (file.architecture != "llama" || file.get::<Context>(WINDOW)?.is_some()))
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let (decoder, attention, window) = attention_from_gguf(file, Rotary::Whole)?;
    let tensors = llama::permuted_tensors(file, &decoder, &attention);
    let windows = vec![window; decoder.layers];
    Ok((Box::new(Mistral { decoder, attention, windows, mlp: file.feed_forward(&decoder)? }), tensors))
}

/// The decoder, its attention, and the window of all its layers.
pub fn attention_from_gguf(file: &Metadata<'_>, rotary: Rotary) -> Result<(Decoder, Attention, Option<usize>)> {
    let mut decoder = file.decoder()?;
    let attention = file.attention(&mut decoder, rotary)?;
    Ok((decoder, attention, file.get::<Context>(WINDOW)?.map(|window| window.0)))
}
