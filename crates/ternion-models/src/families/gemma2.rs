//! Gemma 2: Llama with a norm on both sides of each block, GELU, soft caps on the scores and the logits, and a sliding
//! window in every other layer.
//!
//! Its norms multiply by one more than their weights, except in GGUF, which stores the sum. The embeddings are multiplied
//! by the root of the hidden size, and the tied head is not.

use super::llama;
use super::prelude::*;

pub const FAMILY: Family = Family {
    stop_token: Some(1),
    safetensors: SAFETENSORS,
    gguf: Some(GgufForm {
        keys: &["attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"],
        ..GgufForm::new(&["gemma2"], from_gguf)
    }),
    ..Family::new(&["gemma2"], defaults, from_config)
};

pub const SAFETENSORS: folder::TensorMap = folder::TensorMap {
    centred_norms: Some(folder::CentredNorms { is_one: is_norm, are_in: |_| true }),
    ..folder::TensorMap::USUAL
};

pub fn defaults() -> Json {
    json!({"vocab_size": 256_000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192, "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "rope_theta": 1e4,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0})
}

fn is_norm(name: &str) -> bool {
    name.ends_with("norm.weight")
}

/// The keys that Gemma 3 has too.
#[derive(Deserialize)]
pub struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    query_pre_attn_scalar: Multiplier,
    pub sliding_window: Option<Context>,
    intermediate_size: Width,
    hidden_activation: HiddenAct,
    final_logit_softcapping: Option<Multiplier>,
}

impl Config {
    pub fn read(&self, json: &Object, rotary: Rotary) -> Result<(Decoder, Attention, FeedForward)> {
        let logit_cap = self.final_logit_softcapping.map(|cap| cap.0);
        let mut decoder = with_scaled_embeddings(config::decoder(json, self.rms_norm_eps)?, logit_cap);
        let attention = config::attention(json, &mut decoder, rotary)?.with_bias(self.attention_bias.0);
        let attention = Attention { scale: self.query_pre_attn_scalar.0.sqrt().recip(), ..attention };
        Ok((decoder, attention, FeedForward::new(self.intermediate_size.0, self.hidden_activation.0)))
    }
}

pub fn with_scaled_embeddings(decoder: Decoder, logit_cap: Option<f32>) -> Decoder {
    Decoder { embedding_scale: (decoder.hidden_size as f32).sqrt(), logit_cap, ..decoder }
}

#[derive(Debug)]
struct Gemma2 {
    decoder: Decoder,
    attention: Attention,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    config::expect(json, "use_bidirectional_attention", &json!(false))?;
    let config: Config = json.parse()?;
    let (decoder, attention, mlp) = config.read(json, Rotary::Whole)?;
    let soft_cap = json.field::<Multiplier>("attn_logit_softcapping")?.map(|cap| cap.0);
    let window = config.sliding_window.map(|window| window.0);
    let windows = mixers::windows(json, decoder.layers, window, |layer| Ok(layer % 2 == 0))?;
    Ok(Box::new(Gemma2 { decoder, attention: Attention { soft_cap, ..attention }, windows, mlp }))
}

impl Network for Gemma2 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let rope = self.attention.rotations(net);
        forward(net, &self.decoder, &self.attention, [rope; 2], &self.windows, &self.mlp)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        export(mlx, &self.attention, &self.mlp);
        mlx.lacks("sliding window", self.windows.iter().any(Option::is_some));
        mlx.lacks("uncapped scores or logits", self.attention.soft_cap.and(self.decoder.logit_cap).is_none());
        mlx.lacks_rope_scaling(&self.attention);
        mlx.attention(&self.attention, Rotary::Whole)
    }
}

/// Also Gemma 3's pass. The first rotations are for the layers that have no window.
pub fn forward(
    net: &mut Net<'_>,
    decoder: &Decoder,
    attention: &Attention,
    [global_rope, local_rope]: [Option<Value>; 2],
    windows: &[Option<usize>],
    mlp: &FeedForward,
) -> Recorded {
    let (table, mut x) = decoder.embed(net)?;
    for (layer, &window) in windows.iter().enumerate() {
        net.enter_layer(layer, x);
        let rope = if window.is_some() { local_rope } else { global_rope };
        let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
        let h = attention.forward(net, "self_attn", h, rope, window)?;
        x = net.add_normed(x, "post_attention_layernorm", h, decoder.eps)?;

        x = decoder.needed_rows(net, layer, x);
        let h = net.rms_norm("pre_feedforward_layernorm", x, decoder.eps)?;
        let h = mlp.forward(net, "mlp", h)?;
        x = net.add_normed(x, "post_feedforward_layernorm", h, decoder.eps)?;
    }
    decoder.head(net, table, x)
}

/// What holds for Gemma 3 too.
pub fn export(mlx: &mut Export<'_>, attention: &Attention, mlp: &FeedForward) {
    mlx.centred_norms = Some(is_norm);
    mlx.activation = Activation::GeluTanh;
    mlx.lacks("activation", mlp.activation != Activation::GeluTanh);
    mlx.lacks("attention biases", attention.qkv_bias);
}

pub const GGUF_NAMES: gguf::Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = with_scaled_embeddings(file.decoder()?, file.number("final_logit_softcapping")?);
    let attention = attention_from_gguf(file, &mut decoder, 46)?;
    let tensors = llama::tensors(file, &decoder, &attention).with_names("", GGUF_NAMES);
    // The first files state no window.
    let window = file.get::<Context>("attention.sliding_window")?.map_or(4096, |window| window.0);
    let network = Gemma2 {
        attention: Attention { soft_cap: file.number("attn_logit_softcapping")?, ..attention },
        windows: (0..decoder.layers).map(|layer| (layer % 2 == 0).then_some(window)).collect(),
        mlp: FeedForward { activation: file.activation_or(Activation::GeluTanh)?, ..file.feed_forward(&decoder)? },
        decoder,
    };
    Ok((Box::new(network), tensors))
}

/// GGUF lacks `query_pre_attn_scalar`. It is a head's width in every model but the 27B, which is known by its layers.
pub fn attention_from_gguf(file: &Metadata<'_>, decoder: &mut Decoder, layers_of_27b: usize) -> Result<Attention> {
    let mut attention = file.attention(decoder, Rotary::Whole)?;
    if decoder.layers == layers_of_27b {
        attention.scale = (attention.heads as f32 / decoder.hidden_size as f32).sqrt();
    }
    Ok(attention)
}
