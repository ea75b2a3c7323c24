//! ModernBERT: an encoder with RoPE, a gated feed-forward block, and a LayerNorm before each block but the first.
//!
//! Most layers see only a window around each token, and have a RoPE of their own.

use super::prelude::*;
use super::{bert, gemma3};
use crate::layers::Rope;

pub const FAMILY: Family = Family {
    safetensors: folder::TensorMap {
        prefixes: &[("model.embed_tokens.", "model.embeddings.tok_embeddings."), ("model.norm.", "model.final_norm.")],
        ..folder::TensorMap::USUAL
    },
    gguf: Some(GgufForm {
        keys: &[
            "attention.causal",
            "attention.sliding_window",
            "attention.sliding_window_pattern",
            "classifier.pooling_type",
            "rope.freq_base_swa",
        ],
        ..GgufForm::new(&["modern-bert"], from_gguf)
    }),
    ..Family::new(&["modernbert"], defaults, from_config)
};

/// Of so many layers, the first has no window.
const USUAL_PERIOD: usize = 3;

fn defaults() -> Json {
    json!({"vocab_size": 50_368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22,
        "num_attention_heads": 12, "hidden_activation": "gelu", "max_position_embeddings": 8192, "norm_eps": 1e-5,
        "global_attn_every_n_layers": USUAL_PERIOD, "local_attention": 128, "global_rope_theta": 160_000,
        "local_rope_theta": 10_000, "classifier_pooling": "cls", "classifier_activation": "gelu"})
}

#[derive(Deserialize)]
struct Config {
    norm_eps: Epsilon,
    norm_bias: Flag,
    attention_bias: Flag,
    local_attention: Context,
    intermediate_size: Width,
    hidden_activation: HiddenAct,
    mlp_bias: Flag,
    classifier_activation: HiddenAct,
    classifier_bias: Flag,
}

#[derive(Debug)]
struct ModernBert {
    decoder: Decoder,
    norm_bias: bool,
    /// With the RoPE of the layers that have no window.
    attention: Attention,
    local_rope: Rope,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
    classifier: Classifier,
}

#[derive(Debug)]
struct Classifier {
    pooling: Pooling,
    activation: Activation,
    /// Of its first projection.
    bias: bool,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    config::expect(json, "rope_scaling", &json!({}))?;
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.norm_eps)?;
    let heads = config::attention(json, &mut decoder, Rotary::None)?.with_bias(config.attention_bias.0);
    let slides = |layer: usize| Ok(!layer.is_multiple_of(json.require::<Layers>("global_attn_every_n_layers")?.0));
    let windows =
        mixers::windows(json, decoder.layers, Some(gemma3::two_way_window(config.local_attention.0)), slides)?;
    let rope = |layer_type, key| config::rope_of_layer_type(json, layer_type, key, heads.head_dim, decoder.context);
    let local_rope = rope("sliding_attention", "local_rope_theta")?;
    let pooling = json.typed("classifier_pooling", "`cls` or `mean`", |name| match name.as_str()? {
        "cls" => Some(Pooling::First),
        "mean" => Some(Pooling::Mean),
        _ => None,
    })?;
    Ok(Box::new(ModernBert {
        decoder,
        norm_bias: config.norm_bias.0,
        attention: Attention { rope: Some(rope("full_attention", "global_rope_theta")?), ..heads },
        local_rope,
        windows,
        mlp: FeedForward {
            bias: config.mlp_bias.0,
            ..FeedForward::new(config.intermediate_size.0, config.hidden_activation.0)
        },
        classifier: Classifier {
            pooling: pooling.unwrap_or(Pooling::First),
            activation: config.classifier_activation.0,
            bias: config.classifier_bias.0,
        },
    }))
}

impl ModernBert {
    fn norm(&self, net: &mut Net<'_>, module: &str, x: Value) -> Recorded {
        net.layer_norm_with(module, x, self.decoder.eps, self.norm_bias)
    }
}

impl Network for ModernBert {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn is_two_way(&self) -> bool {
        true
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Attention { hidden_size, heads, kv_heads, head_dim, qkv_bias, output_bias, .. } = self.attention;
        let (_, x) = self.decoder.embed(net)?;
        let mut x = self.norm(net, "model.embeddings.norm", x)?;
        let ropes = [self.attention.rotations(net), Some(self.local_rope.rotations(net))];
        for (layer, &window) in self.windows.iter().enumerate() {
            net.enter_layer(layer, x);
            let h = if layer == 0 { x } else { self.norm(net, "attn_norm", x)? };
            let widths = [heads, kv_heads, kv_heads].map(|heads| heads * head_dim);
            let qkv = net.project(h, net.load_split("attn.Wqkv", h, (1, widths), qkv_bias)?);
            let h = self.attention.attend(net, "attn", qkv, ropes[usize::from(window.is_some())], window)?;
            let h = net.linear("attn.Wo", h, hidden_size, output_bias)?;
            x = net.plan.add(x, h);

            let h = self.norm(net, "mlp_norm", x)?;
            let [gate, up] = net.project(h, net.load_split("mlp.Wi", h, (1, [self.mlp.width; 2]), self.mlp.bias)?);
            let h = net.plan.gate(self.mlp.activation, gate, up);
            let h = net.linear("mlp.Wo", h, hidden_size, self.mlp.bias)?;
            x = net.plan.add(x, h);
        }
        net.leave_layers();
        self.norm(net, "model.norm", x)
    }

    fn classify(&self, net: &mut Net<'_>, x: Value, labels: usize) -> Recorded {
        let h = net.plan.pool(self.classifier.pooling, x);
        let h = net.linear("head.dense", h, x.width, self.classifier.bias)?;
        let h = net.plan.activate(self.classifier.activation, h);
        let h = self.norm(net, "head.norm", h)?;
        net.linear("classifier", h, labels, true)
    }
}

const GGUF_OUTER_NAMES: gguf::Names = &[
    ("model.embeddings.norm", "token_embd_norm"),
    ("head.dense", "cls"),
    ("head.norm", "cls.norm"),
    ("classifier", "cls.output"),
];

const GGUF_NAMES: gguf::Names = &[
    ("attn_norm", "attn_norm"),
    ("attn.Wqkv", "attn_qkv"),
    ("attn.Wo", "attn_output"),
    ("mlp_norm", "ffn_norm"),
    ("mlp.Wi", "ffn_up"),
    ("mlp.Wo", "ffn_down"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = bert::decoder_from_gguf(file)?;
    let attention = file.attention(&mut decoder, Rotary::Whole)?;
    let window = gemma3::two_way_window(file.require::<Context>("attention.sliding_window")?.0);
    let period = file.get::<Layers>("attention.sliding_window_pattern")?.map_or(USUAL_PERIOD, |period| period.0);
    // Files from before this key are of rerankers that take the mean.
    let takes_first = file.get::<Size<2>>("classifier.pooling_type")?.is_some_and(|kind| kind.0 == 2);
    let network = ModernBert {
        decoder,
        norm_bias: file.has_bias("token_embd_norm"),
        local_rope: gemma3::local_rope_from_gguf(file, attention.head_dim)?,
        attention,
        windows: (0..decoder.layers).map(|layer| (!layer.is_multiple_of(period)).then_some(window)).collect(),
        mlp: FeedForward { activation: file.activation_or(Activation::Gelu)?, ..file.feed_forward(&decoder)? },
        classifier: Classifier {
            pooling: if takes_first { Pooling::First } else { Pooling::Mean },
            activation: Activation::Gelu,
            bias: file.has_bias("cls"),
        },
    };
    let tensors = file.tensor_map(&decoder).with_names("", GGUF_NAMES).with_outer_names(GGUF_OUTER_NAMES);
    Ok((Box::new(network), tensors))
}
