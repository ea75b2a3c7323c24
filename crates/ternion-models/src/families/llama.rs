//! Llama: pre-norm attention with grouped keys and RoPE, then a gated feed-forward block.
//!
//! Checkpoints with packed ternary projections, such as Falcon-E, differ only in their weights. In GGUF the rows of the
//! queries and keys are permuted, so that the elements which RoPE pairs are neighbours.

use super::prelude::*;

pub const FAMILY: Family = Family {
    stop_token: Some(2),
    gguf: Some(GgufForm::new(&["llama"], from_gguf)),
    ..Family::new(&["llama"], defaults, from_config)
};

/// The language model of SmolVLM and Idefics 3.
pub const BESIDE_TOWER: Family = Family {
    // `convert` writes it as Llama if its tower is missing.
    claims: Some(|json| Ok(json.string("model_type")? != Some("llama"))),
    model_types: &["llama", "idefics3", "smolvlm"],
    // mlx-vlm keeps the head within the language model.
    safetensors: folder::TensorMap { aliases: &[("lm_head.", "language_model.lm_head.")], ..folder::TensorMap::USUAL },
    from_config: |json| {
        config::expect(json, "model_type", &json!("llama"))?;
        from_config(json)
    },
    gguf: None,
    ..FAMILY
};

pub fn defaults() -> Json {
    json!({"vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4})
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    intermediate_size: Width,
    hidden_act: HiddenAct,
    mlp_bias: Flag,
}

#[derive(Debug)]
struct Llama {
    decoder: Decoder,
    attention: Attention,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    mixers::expect_all_attend(json, decoder.layers, None)?;
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?.with_bias(config.attention_bias.0);
    let mlp = FeedForward::new(config.intermediate_size.0, config.hidden_act.0);
    Ok(Box::new(Llama { decoder, attention, mlp: FeedForward { bias: config.mlp_bias.0, ..mlp } }))
}

impl Network for Llama {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        forward(net, &self.decoder, &self.attention, &vec![None; self.decoder.layers], &self.mlp)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.set(json!({"mlp_bias": self.mlp.bias}));
        mlx.attention(&self.attention, Rotary::Whole)
    }
}

/// Also the pass of the families that differ only within these blocks. `windows` has an entry for each layer.
pub fn forward(
    net: &mut Net<'_>,
    decoder: &Decoder,
    attention: &Attention,
    windows: &[Option<usize>],
    mlp: &FeedForward,
) -> Recorded {
    let (table, mut x) = decoder.embed(net)?;
    let rope = attention.rotations(net);
    for (layer, &window) in windows.iter().enumerate() {
        net.enter_layer(layer, x);
        let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
        let h = attention.forward(net, "self_attn", h, rope, window)?;
        x = net.plan.add(x, h);

        x = feed_forward(net, decoder, layer, mlp, x)?;
        x = net.with_deep_features(layer, x)?;
    }
    decoder.head(net, table, x)
}

/// The second half of a layer, from the residual stream to the residual stream.
pub fn feed_forward(net: &mut Net<'_>, decoder: &Decoder, layer: usize, mlp: &FeedForward, x: Value) -> Recorded {
    let x = decoder.needed_rows(net, layer, x);
    let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
    let h = mlp.forward(net, "mlp", h)?;
    Ok(net.plan.add(x, h))
}

pub const GGUF_NAMES: gguf::Names = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp", "ffn"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let attention = file.attention(&mut decoder, Rotary::Whole)?;
    let tensors = permuted_tensors(file, &decoder, &attention);
    Ok((Box::new(Llama { decoder, attention, mlp: file.feed_forward(&decoder)? }), tensors))
}

/// Llama's names, for a relative whose queries and keys are not permuted.
pub fn tensors(file: &Metadata<'_>, decoder: &Decoder, attention: &Attention) -> gguf::TensorMap {
    let fused = vec![Metadata::fused_qkv(attention, attention.heads * attention.head_dim)];
    gguf::TensorMap { fused, ..file.tensor_map(decoder).with_names("", GGUF_NAMES) }
}

pub fn permuted_tensors(file: &Metadata<'_>, decoder: &Decoder, attention: &Attention) -> gguf::TensorMap {
    let interleaved = vec![("attn_q", attention.head_dim), ("attn_k", attention.head_dim)];
    gguf::TensorMap { interleaved, ..tensors(file, decoder, attention) }
}
