//! Mistral: Llama without biases, whose attention may see only a sliding window of the latest tokens.
//!
//! Ministral has the window in only the layers that its config lists. GGUF calls most of these models `llama`.

use super::llama;
use super::prelude::*;

pub const FAMILY: Family = Family {
    stop_token: Some(2),
    gguf: Some(GgufForm { claims: Some(claims_gguf), keys: GGUF_KEYS, ..GgufForm::new(GGUF_ARCHITECTURES, from_gguf) }),
    ..Family::new(&["mistral", "ministral"], defaults, from_config)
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

#[derive(Debug)]
struct Mistral {
    decoder: Decoder,
    attention: Attention,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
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
pub const GGUF_KEYS: &[&str] = &[WINDOW, TEMPERATURE_SCALE];
const WINDOW: &str = "attention.sliding_window";
const TEMPERATURE_SCALE: &str = "attention.temperature_scale";

/// A `llama` file with no window runs as Llama.
fn claims_gguf(file: &Metadata<'_>) -> Result<bool> {
    Ok(!file.has_experts()? && (file.architecture != "llama" || file.get::<Context>(WINDOW)?.is_some()))
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let (decoder, attention, window) = attention_from_gguf(file)?;
    let tensors = llama::permuted_tensors(file, &decoder, &attention);
    let windows = vec![window; decoder.layers];
    Ok((Box::new(Mistral { decoder, attention, windows, mlp: file.feed_forward(&decoder)? }), tensors))
}

/// The decoder, its attention, and the window of all its layers.
pub fn attention_from_gguf(file: &Metadata<'_>) -> Result<(Decoder, Attention, Option<usize>)> {
    let mut decoder = file.decoder()?;
    let stated_context = decoder.context;
    let attention = file.attention(&mut decoder, Rotary::Whole)?;
    // Ministral 3 scales its queries by 1 + scale * ln(1 + floor(position / original context)), which is 1 up to there.
    if file.get::<Json>(TEMPERATURE_SCALE)?.is_some() {
        let original = file.get::<Context>("rope.scaling.original_context_length")?;
        let original = original.map_or(stated_context, |original| original.0);
        if original < decoder.context {
            let key = file.key(TEMPERATURE_SCALE);
            tracing::warn!("the context is held to {original} tokens, since `{key}` is not supported beyond them");
            decoder.context = original;
        }
    }
    Ok((decoder, attention, file.get::<Context>(WINDOW)?.map(|window| window.0)))
}
