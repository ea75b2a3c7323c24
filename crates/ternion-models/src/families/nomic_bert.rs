//! Nomic's BERT: RoPE in place of learned positions, a gated feed-forward block, and biases only in its norms.
//!
//! Its first configs have GPT-2's names for the sizes, and transformers has since added the usual ones.

use super::bert;
use super::prelude::*;

pub const FAMILY: Family = Family {
    safetensors: folder::TensorMap {
        prefixes: &[
            ("model.layers.", "nomic_bert.encoder.layers."),
            ("model.embed_tokens.", "nomic_bert.embeddings.word_embeddings."),
            ("model.embeddings.LayerNorm.", "nomic_bert.emb_ln."),
            ("model.", "nomic_bert."),
        ],
        root: "nomic_bert.",
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm { keys: &["attention.causal"], ..GgufForm::new(&["nomic-bert"], from_gguf) }),
    ..Family::new(&["nomic_bert"], defaults, from_config)
};

fn defaults() -> Json {
    json!({"vocab_size": 30_528, "n_embd": 768, "n_inner": 3072, "n_layer": 12, "n_head": 12, "type_vocab_size": 2,
        "max_trained_positions": 2048, "layer_norm_epsilon": 1e-12, "rotary_emb_base": 1000})
}

/// The usual keys, and the older ones that stand in for them.
const OLDER_KEYS: [(&str, &str); 7] = [
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "max_trained_positions"),
    ("layer_norm_eps", "layer_norm_epsilon"),
    ("rope_theta", "rotary_emb_base"),
];

#[derive(Deserialize)]
struct Config {
    layer_norm_eps: Epsilon,
    intermediate_size: Width,
    hidden_act: HiddenAct,
    type_vocab_size: bert::TokenTypes,
}

#[derive(Debug)]
struct Nomic {
    decoder: Decoder,
    attention: Attention,
    mlp: FeedForward,
    token_types: usize,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    for switch in ["prenorm", "causal", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"] {
        config::expect(json, switch, &json!(false))?;
    }
    for bias in ["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"] {
        config::expect(json, bias, &json!(false))?;
    }
    for (key, usual) in
        [("moe_every_n_layers", json!(0)), ("rotary_emb_fraction", json!(1)), ("activation_function", json!("swiglu"))]
    {
        config::expect(json, key, &usual)?;
    }
    let with_usual = |it: Object, (usual, older): (&str, &str)| it.with_defaults(&json!({usual: json.get(older)}));
    let json = &OLDER_KEYS.into_iter().fold(json.clone(), with_usual);
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.layer_norm_eps)?;
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?;
    let mlp = FeedForward::new(config.intermediate_size.0, config.hidden_act.0);
    Ok(Box::new(Nomic { decoder, attention, mlp, token_types: config.type_vocab_size.0 }))
}

impl Network for Nomic {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn is_two_way(&self) -> bool {
        true
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Decoder { hidden_size, layers, eps, .. } = self.decoder;
        let Attention { heads, kv_heads, head_dim, .. } = self.attention;
        let (_, x) = self.decoder.embed(net)?;
        let x = bert::add_token_types(net, x, self.token_types)?;
        let mut x = net.layer_norm("model.embeddings.LayerNorm", x, eps)?;
        let rope = self.attention.rotations(net);
        for layer in 0..layers {
            net.enter_layer(layer, x);
            let widths = [heads, kv_heads, kv_heads].map(|heads| heads * head_dim);
            let qkv = net.project(x, net.load_split("attn.Wqkv", x, (1, widths), false)?);
            let h = self.attention.attend(net, "attn", qkv, rope, None)?;
            let h = net.linear("attn.out_proj", h, hidden_size, false)?;
            let h = net.plan.add(x, h);
            x = net.layer_norm("norm1", h, eps)?;

            let load = |module| net.load(module, x, self.mlp.width, false);
            let [gate, up] = net.project(x, [load("mlp.fc12")?, load("mlp.fc11")?]);
            let h = net.plan.gate(self.mlp.activation, gate, up);
            let h = net.linear("mlp.fc2", h, hidden_size, false)?;
            let h = net.plan.add(x, h);
            x = net.layer_norm("norm2", h, eps)?;
        }
        Ok(x)
    }

    fn classify(&self, net: &mut Net<'_>, x: Value, labels: usize) -> Recorded {
        bert::classify(net, bert::POOLER, x, labels)
    }
}

const GGUF_NAMES: gguf::Names = &[
    ("attn.Wqkv", "attn_qkv"),
    ("attn.out_proj", "attn_output"),
    ("norm1", "attn_output_norm"),
    ("mlp.fc11", "ffn_up"),
    ("mlp.fc12", "ffn_gate"),
    ("mlp.fc2", "ffn_down"),
    ("norm2", "layer_output_norm"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = bert::decoder_from_gguf(file)?;
    let attention = file.attention(&mut decoder, Rotary::Whole)?;
    let tensors = file.tensor_map(&decoder).with_names("", GGUF_NAMES).with_outer_names(bert::GGUF_OUTER_NAMES);
    let token_types = file.rows("token_types").unwrap_or(0);
    Ok((Box::new(Nomic { decoder, attention, mlp: file.feed_forward(&decoder)?, token_types }), tensors))
}
