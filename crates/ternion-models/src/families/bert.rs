//! BERT: an encoder with learned positions and token types, biases throughout, and a LayerNorm after each residual add.
//!
//! GGUF has RoBERTa and XLM-R under this architecture too, without the positions that they never use.

use ternion_formats::rows::select;
use ternion_plan::AttentionSpec;

use super::prelude::*;

pub const FAMILY: Family = Family {
    safetensors: folder::TensorMap {
        prefixes: &[
            ("model.layers.", "bert.encoder.layer."),
            ("model.embed_tokens.", "bert.embeddings.word_embeddings."),
            ("model.", "bert."),
        ],
        root: "bert.",
        // TensorFlow's names, which the first checkpoints kept.
        aliases: &[("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")],
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm { keys: &["attention.causal"], ..GgufForm::new(&["bert"], from_gguf) }),
    ..Family::new(&["bert"], defaults, |json| Ok(Box::new(read(json, 0, POOLER)?)))
};

/// The two projections of its classifier.
pub const POOLER: [&str; 2] = ["model.pooler.dense", "classifier"];

pub fn defaults() -> Json {
    json!({"vocab_size": 30_522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2,
        "layer_norm_eps": 1e-12})
}

pub type TokenTypes = Size<{ 1 << 10 }, 0>;

#[derive(Deserialize)]
struct Config {
    layer_norm_eps: Epsilon,
    intermediate_size: Width,
    hidden_act: HiddenAct,
    type_vocab_size: TokenTypes,
}

#[derive(Debug)]
pub struct Bert {
    /// Its context leaves out the unused positions.
    pub decoder: Decoder,
    pub attention: Attention,
    mlp: FeedForward,
    token_types: usize,
    /// The rows of the table of positions that come before the first token's.
    unused_positions: usize,
    classifier: [&'static str; 2],
}

pub fn read(json: &Object, unused_positions: usize, classifier: [&'static str; 2]) -> Result<Bert> {
    config::expect(json, "position_embedding_type", &json!("absolute"))?;
    config::expect(json, "is_decoder", &json!(false))?;
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.layer_norm_eps)?;
    if decoder.context <= unused_positions {
        return Err(json.error("max_position_embeddings", "leaves no position after that of the padding"));
    }
    decoder.context -= unused_positions;
    let attention = config::attention(json, &mut decoder, Rotary::None)?;
    let mlp = FeedForward::new(config.intermediate_size.0, config.hidden_act.0);
    Ok(Bert { decoder, attention, mlp, token_types: config.type_vocab_size.0, unused_positions, classifier })
}

impl Network for Bert {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn is_two_way(&self) -> bool {
        true
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        self.forward_with(net, ATTENTION, None)
    }

    fn classify(&self, net: &mut Net<'_>, x: Value, labels: usize) -> Recorded {
        classify(net, self.classifier, x, labels)
    }
}

/// The projections to the queries, the keys, the values and the output, and then the norm.
const ATTENTION: [&str; 5] = [
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
];

impl Bert {
    /// Also the pass of a relative with other names for [`ATTENTION`], and perhaps a bias on its scores.
    pub fn forward_with(&self, net: &mut Net<'_>, names: [&str; 5], relative_bias: Option<Value>) -> Recorded {
        let Decoder { hidden_size, layers, context, eps, .. } = self.decoder;
        let (_, x) = self.decoder.embed(net)?;
        let x = add_token_types(net, x, self.token_types)?;
        let rows = self.unused_positions..self.unused_positions + context;
        let table = net.load_table("model.embeddings.position_embeddings", rows.end, hidden_size)?;
        let table = net.plan.matrix(select(&table, &[rows]));
        let positions = net.plan.embed_positions(table);
        let x = net.plan.add(x, positions);
        let mut x = net.layer_norm("model.embeddings.LayerNorm", x, eps)?;

        let [query, key, value, output, norm] = names;
        let [queries, keys] = [self.attention.heads, self.attention.kv_heads].map(|it| it * self.attention.head_dim);
        for layer in 0..layers {
            net.enter_layer(layer, x);
            let qkv =
                [net.load(query, x, queries, true)?, net.load(key, x, keys, true)?, net.load(value, x, keys, true)?];
            let qkv = net.project(x, qkv);
            let spec = AttentionSpec { relative_bias, ..self.attention.spec(net, "", None, None)? };
            let (h, _) = net.plan.attention(qkv, spec);
            let h = net.linear(output, h, hidden_size, true)?;
            let h = net.plan.add(x, h);
            x = net.layer_norm(norm, h, eps)?;

            let h = net.linear("intermediate.dense", x, self.mlp.width, true)?;
            let h = net.plan.activate(self.mlp.activation, h);
            let h = net.linear("output.dense", h, hidden_size, true)?;
            let h = net.plan.add(x, h);
            x = net.layer_norm("output.LayerNorm", h, eps)?;
        }
        Ok(x)
    }
}

/// The embeddings `x`, plus those of their tokens' types, of which there are `count`.
pub fn add_token_types(net: &mut Net<'_>, x: Value, count: usize) -> Recorded {
    if count == 0 {
        return Ok(x);
    }
    let table = net.load_table("model.embeddings.token_type_embeddings", count, x.width)?;
    // A row for each text of a pair. With one type, both have that.
    let second = usize::from(count > 1);
    let table = net.plan.matrix(select(&table, &[0..1, second..second + 1]));
    let types = net.plan.embed_token_types(table);
    Ok(net.plan.add(x, types))
}

/// The first token's state, through `dense`, tanh and `output`.
pub fn classify(net: &mut Net<'_>, [dense, output]: [&str; 2], x: Value, labels: usize) -> Recorded {
    let first = net.plan.pool(Pooling::First, x);
    let h = net.linear(dense, first, x.width, true)?;
    let h = net.plan.activate(Activation::Tanh, h);
    net.linear(output, h, labels, true)
}

pub const GGUF_OUTER_NAMES: gguf::Names = &[
    ("model.embeddings.token_type_embeddings", "token_types"),
    ("model.embeddings.position_embeddings", "position_embd"),
    ("model.embeddings.LayerNorm", "token_embd_norm"),
    (POOLER[0], "cls"),
    (POOLER[1], "cls.output"),
];

const GGUF_NAMES: gguf::Names = &[
    (ATTENTION[0], "attn_q"),
    (ATTENTION[1], "attn_k"),
    (ATTENTION[2], "attn_v"),
    (ATTENTION[3], "attn_output"),
    (ATTENTION[4], "attn_output_norm"),
    ("intermediate.dense", "ffn_up"),
    ("output.dense", "ffn_down"),
    ("output.LayerNorm", "layer_output_norm"),
];

/// The sizes of an encoder with LayerNorm.
pub fn decoder_from_gguf(file: &Metadata<'_>) -> Result<Decoder> {
    config::expect(file.entries, &file.key("attention.causal"), &json!(false))?;
    // The converter takes ModernBERT's `norm_eps` for that of an RMSNorm.
    file.get("attention.layer_norm_epsilon")?.map_or_else(|| file.decoder(), |eps| file.decoder_with(eps))
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    if file.rows("cls.output").is_some() && file.rows("cls").is_none() {
        let problem =
            "this reranker's converter dropped its pooler, without which its scores are wrong; use its safetensors";
        return Err(ternion_formats::Error::file(file.entries.path(), problem));
    }
    let mut decoder = decoder_from_gguf(file)?;
    let attention = file.attention(&mut decoder, Rotary::None)?;
    let mut tensors = file.tensor_map(&decoder).with_names("", GGUF_NAMES).with_outer_names(GGUF_OUTER_NAMES);
    tensors.fused.push(Metadata::fused_qkv(&attention, attention.heads * attention.head_dim));
    let mlp = FeedForward { activation: file.activation_or(Activation::Gelu)?, ..file.feed_forward(&decoder)? };
    let token_types = file.rows("token_types").unwrap_or(0);
    Ok((Box::new(Bert { decoder, attention, mlp, token_types, unused_positions: 0, classifier: POOLER }), tensors))
}
