//! Qwen3: Qwen2 with an RMSNorm on each head of the queries and keys, before RoPE, in place of their biases.

use super::prelude::*;
use super::{llama, qwen2};

pub const FAMILY: Family = Family {
    gguf: Some(GgufForm::new(&["qwen3"], from_gguf)),
    reranker: Some([RERANKER_PROMPT, "Given a web search query, retrieve relevant passages that answer the query"]),
    ..Family::new(&["qwen3"], defaults, from_config)
};

/// The language model of Qwen3-VL, which differs only where it is given an image.
pub const BESIDE_TOWER: Family = Family {
    // `convert` writes it as Qwen3 if its tower is missing.
    claims: Some(|json| Ok(json.string("model_type")? != Some("qwen3"))),
    gguf: Some(GgufForm::new(&["qwen3vl"], from_gguf)),
    ..Family::new(&["qwen3", "qwen3_vl", "qwen3_vl_text"], beside_tower_defaults, from_config)
};

fn beside_tower_defaults() -> Json {
    inherit(json!({"rope_theta": 5e5, "max_position_embeddings": 128_000}), defaults())
}

/// What Qwen3-Reranker was trained on, as its model card gives it.
const RERANKER_PROMPT: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query \
    and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: {prompt}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n";

fn defaults() -> Json {
    inherit(json!({"head_dim": 128}), qwen2::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    intermediate_size: Width,
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct Qwen3 {
    decoder: Decoder,
    attention: Attention,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let windows = qwen2::later_windows(json, decoder.layers)?;
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?;
    let attention = attention.with_bias(config.attention_bias.0).with_head_norms(decoder.eps);
    let mlp = FeedForward::new(config.intermediate_size.0, config.hidden_act.0);
    Ok(Box::new(Qwen3 { decoder, attention, windows, mlp }))
}

impl Network for Qwen3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        llama::forward(net, &self.decoder, &self.attention, &self.windows, &self.mlp)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.lacks("sliding window", self.windows.iter().any(Option::is_some));
        mlx.lacks("attention biases", self.attention.qkv_bias);
        mlx.attention(&self.attention, Rotary::Whole)
    }
}

pub const GGUF_NAMES: gguf::Names = &[("self_attn.q_norm", "attn_q_norm"), ("self_attn.k_norm", "attn_k_norm")];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let attention = file.attention(&mut decoder, Rotary::Whole)?.with_head_norms(decoder.eps);
    let tensors = llama::tensors(file, &decoder, &attention).with_names("", GGUF_NAMES);
    let windows = vec![None; decoder.layers];
    Ok((Box::new(Qwen3 { decoder, attention, windows, mlp: file.feed_forward(&decoder)? }), tensors))
}
