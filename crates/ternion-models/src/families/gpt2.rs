//! GPT-2: learned positions in place of RoPE, LayerNorm, biases throughout, and a feed-forward block with no gate.
//!
//! One projection gives the queries, the keys and the values. Transformers stores the layers' matrices with a row for
//! each input, and mlx-lm and GGUF store them as usual.

use super::prelude::*;

pub const FAMILY: Family = Family {
    stop_token: Some(50_256),
    safetensors: folder::TensorMap {
        prefixes: &[
            ("model.layers.", "transformer.h."),
            ("model.embed_tokens.", "transformer.wte."),
            ("model.norm.", "transformer.ln_f."),
            ("model.", "transformer."),
        ],
        mlx_prefixes: &[
            ("model.layers.", "model.h."),
            ("model.embed_tokens.", "model.wte."),
            ("model.norm.", "model.ln_f."),
        ],
        root: "transformer.",
        transposed: &[".c_attn", ".c_fc", ".c_proj"],
        buffers: &[".attn.bias", ".attn.masked_bias"],
        atypical_modules: &[".c_proj"],
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm::new(&["gpt2"], from_gguf)),
    ..Family::new(&["gpt2"], defaults, from_config)
};

fn defaults() -> Json {
    json!({"vocab_size": 50_257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "scale_attn_weights": true,
        "tie_word_embeddings": true})
}

#[derive(Deserialize)]
struct Config {
    vocab_size: VocabSize,
    n_positions: Context,
    n_embd: HiddenSize,
    n_layer: Layers,
    n_head: Heads,
    n_inner: Option<Width>,
    activation_function: HiddenAct,
    layer_norm_epsilon: Epsilon,
    scale_attn_weights: Flag,
    scale_attn_by_inverse_layer_idx: Flag,
}

#[derive(Debug)]
struct Gpt2 {
    decoder: Decoder,
    attention: Attention,
    /// Whether a layer's scores are also divided by its number, counted from one.
    scales_by_layer: bool,
    mlp_width: usize,
    activation: Activation,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let decoder = Decoder {
        vocab_size: config.vocab_size.0,
        hidden_size: config.n_embd.0,
        layers: config.n_layer.0,
        context: config.n_positions.0,
        eps: config.layer_norm_epsilon.0,
        embedding_scale: 1.0,
        logit_scale: 1.0,
        logit_cap: None,
        padding_rows: 0,
    };
    let heads = config::HeadKeys { heads: config.n_head, kv_heads: None, head_dim: None };
    let mut attention = heads.check(json, ["n_head", "n_head", "n_head", "n_embd"], decoder.hidden_size)?;
    if !config.scale_attn_weights.0 {
        attention.scale = 1.0;
    }
    Ok(Box::new(Gpt2 {
        decoder,
        attention,
        scales_by_layer: config.scale_attn_by_inverse_layer_idx.0,
        mlp_width: config.n_inner.map_or(4 * decoder.hidden_size, |width| width.0),
        activation: config.activation_function.0,
    }))
}

impl Network for Gpt2 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Decoder { hidden_size, layers, context, eps, .. } = self.decoder;
        let (table, tokens) = self.decoder.embed(net)?;
        let position_table = net.embedding("model.wpe", context, hidden_size)?;
        let positions = net.plan.embed_positions(position_table);
        let mut x = net.plan.add(tokens, positions);
        for layer in 0..layers {
            net.enter_layer(layer, x);
            let divisor = if self.scales_by_layer { layer + 1 } else { 1 };
            let attention = Attention { scale: self.attention.scale / divisor as f32, ..self.attention.clone() };
            let h = net.layer_norm("ln_1", x, eps)?;
            let qkv = net.project(h, net.load_split("attn.c_attn", h, (1, [hidden_size; 3]), true)?);
            let h = attention.attend(net, "attn", qkv, None, None)?;
            let h = net.linear("attn.c_proj", h, hidden_size, true)?;
            x = net.plan.add(x, h);

            x = self.decoder.needed_rows(net, layer, x);
            let h = net.layer_norm("ln_2", x, eps)?;
            let h = net.linear("mlp.c_fc", h, self.mlp_width, true)?;
            let h = net.plan.activate(self.activation, h);
            let h = net.linear("mlp.c_proj", h, hidden_size, true)?;
            x = net.plan.add(x, h);
        }
        net.leave_layers();
        let x = net.layer_norm("model.norm", x, eps)?;
        self.decoder.logits(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        let usual_scale = (self.attention.head_dim as f32).sqrt().recip();
        mlx.set(json!({"n_ctx": self.decoder.context}));
        mlx.lacks("scaling of scores", self.scales_by_layer || self.attention.scale != usual_scale);
        mlx.lacks("feed-forward width", self.mlp_width != 4 * self.decoder.hidden_size);
        mlx.lacks("activation", self.activation != Activation::GeluTanh);
        mlx.lacks("head of its own", !mlx.model.tied_head);
        Ok(())
    }
}

const GGUF_NAMES: gguf::Names = &[
    ("ln_1", "attn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("ln_2", "ffn_norm"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder_with(file.require("attention.layer_norm_epsilon")?)?;
    let attention = file.attention(&mut decoder, Rotary::None)?;
    if attention.heads != attention.kv_heads || attention.heads * attention.head_dim != decoder.hidden_size {
        return Err(file
            .entries
            .error(&file.key("attention.head_count"), "must count heads of keys that fill the embedding"));
    }
    let mut tensors = file.tensor_map(&decoder).with_names("", GGUF_NAMES);
    tensors.outer.push(("model.wpe".into(), "position_embd"));
    let mlp_width = file.feed_forward(&decoder)?.width;
    let activation = file.activation_or(Activation::GeluTanh)?;
    Ok((Box::new(Gpt2 { decoder, attention, scales_by_layer: false, mlp_width, activation }), tensors))
}
