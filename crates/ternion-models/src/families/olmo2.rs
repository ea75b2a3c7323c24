//! OLMo 2: Llama with its norms after the blocks and not before, and a norm across all heads of the queries and of the keys.
//!
//! OLMo 3 adds a sliding window to three layers of four, and scales RoPE only in the others. GGUF calls both `olmo2`.

use super::prelude::*;
use super::{gemma2, llama, qwen3};
use crate::layers::{Rope, RopeScaling};

pub const FAMILY: Family = Family {
    stop_token: Some(50_279),
    gguf: Some(GgufForm { keys: GGUF_KEYS, ..GgufForm::new(&["olmo2", "olmo3"], from_gguf) }),
    ..Family::new(&["olmo2"], defaults, |json| from_config(json, false))
};

pub const OLMO3: Family = Family {
    model_types: &["olmo3"],
    defaults: || inherit(json!({"rope_theta": 5e5, "sliding_window": 4096}), defaults()),
    from_config: |json| from_config(json, true),
    gguf: None,
    ..FAMILY
};

/// Of so many layers of OLMo 3, the last attends to the whole context.
const USUAL_PERIOD: usize = 4;

fn defaults() -> Json {
    inherit(json!({"vocab_size": 50_304, "rms_norm_eps": 1e-5}), llama::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    sliding_window: Option<Context>,
    intermediate_size: Width,
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct Olmo {
    decoder: Decoder,
    /// With the RoPE of the layers that have no window.
    attention: Attention,
    /// That of the others, in OLMo 3.
    local_rope: Option<Rope>,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
}

fn from_config(json: &Object, is_olmo3: bool) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let window = config.sliding_window.filter(|_| is_olmo3).map(|window| window.0);
    let windows = mixers::windows(json, decoder.layers, window, |layer| Ok(!(layer + 1).is_multiple_of(USUAL_PERIOD)))?;
    let rotary = if is_olmo3 { Rotary::None } else { Rotary::Whole };
    let mut attention = config::attention(json, &mut decoder, rotary)?.with_bias(config.attention_bias.0);
    let mut local_rope = None;
    if is_olmo3 {
        let rope = |layer_type| {
            config::rope_of_layer_type(json, layer_type, "rope_theta", attention.head_dim, decoder.context)
        };
        local_rope = Some(rope("sliding_attention")?);
        let global_rope = rope("full_attention")?;
        config::extend_context(&mut decoder, &global_rope);
        attention.rope = Some(global_rope);
    }
    let mlp = FeedForward::new(config.intermediate_size.0, config.hidden_act.0);
    Ok(Box::new(Olmo { decoder, attention, local_rope, windows, mlp }))
}

impl Network for Olmo {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, .. } = self;
        let (table, mut x) = decoder.embed(net)?;
        let global_rope = attention.rotations(net);
        let local_rope = self.local_rope.as_ref().map(|rope| rope.rotations(net));
        for (layer, &window) in self.windows.iter().enumerate() {
            net.enter_layer(layer, x);
            let [q, k, v] = attention.query_key_value(net, "self_attn", x)?;
            let q = net.rms_norm("self_attn.q_norm", q, decoder.eps)?;
            let k = net.rms_norm("self_attn.k_norm", k, decoder.eps)?;
            let rope = if window.is_some() { local_rope } else { global_rope };
            let h = attention.attend(net, "self_attn", [q, k, v], rope, window)?;
            let h = attention.output(net, "self_attn", h)?;
            x = net.add_normed(x, "post_attention_layernorm", h, decoder.eps)?;

            x = decoder.needed_rows(net, layer, x);
            let h = self.mlp.forward(net, "mlp", x)?;
            x = net.add_normed(x, "post_feedforward_layernorm", h, decoder.eps)?;
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let (Some(local), Some(global)) = (&self.local_rope, &self.attention.rope) else {
            return mlx.attention(&self.attention, Rotary::Whole);
        };
        mlx.layer_types(self.windows.iter().copied());
        mlx.lacks("RoPE of the layers with a window", *local != Rope::plain(global.width, global.theta));
        mlx.full_attention_rope(global)
    }
}

const GGUF_KEYS: &[&str] =
    &["attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa", "rope.scaling.attn_factor"];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let mut attention = file.attention(&mut decoder, Rotary::Whole)?;
    // Ollama states YaRN's whole factor under this key.
    if let Some(Rope { scaling: RopeScaling::Yarn(yarn), .. }) = &mut attention.rope {
        yarn.attention_factor = file.number("rope.scaling.attn_factor")?.map_or(yarn.attention_factor, f64::from);
    }
    let windows = file.windows(&decoder, USUAL_PERIOD)?;
    let theta = file.get::<Theta>("rope.freq_base_swa")?.or(file.get("rope.freq_base")?).map_or(1e4, |theta| theta.0);
    let local_rope = windows.iter().any(Option::is_some).then(|| Rope::plain(attention.head_dim, theta));
    let tensors =
        llama::tensors(file, &decoder, &attention).with_names("", qwen3::GGUF_NAMES).with_names("", gemma2::GGUF_NAMES);
    Ok((Box::new(Olmo { mlp: file.feed_forward(&decoder)?, decoder, attention, local_rope, windows }), tensors))
}
