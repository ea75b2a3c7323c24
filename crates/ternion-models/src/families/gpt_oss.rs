//! gpt-oss: Mixtral with biases throughout, attention sinks, a short window in every other layer, and experts whose
//! gates are clamped.
//!
//! Transformers stores the rows of an expert's gate and up in turn, as floats or as MXFP4. mlx-lm and GGUF keep them apart.

use ternion_plan::AttentionSpec;

use super::llama;
use super::prelude::*;
use crate::layers::{RopeScaling, Yarn};

pub const FAMILY: Family = Family {
    safetensors: folder::TensorMap {
        aliases: MLX_EXPERTS,
        alternating_experts: true,
        atypical_modules: &[".router"],
        ..folder::TensorMap::USUAL
    },
    // The second is the name in Ollama's first files.
    gguf: Some(GgufForm { keys: &["attention.sliding_window"], ..GgufForm::new(&["gpt-oss", "gptoss"], from_gguf) }),
    ..Family::new(&["gpt_oss"], defaults, from_config)
};

const MLX_EXPERTS: &[(&str, &str)] = &[(".switch_mlp.", ".experts.")];
/// That of the published models, which neither mlx-lm nor GGUF has a key for.
const USUAL_ACTIVATION: Activation = Activation::ClampedSwish { limit: 7.0, slope: 1.702, offset: 1.0 };

fn defaults() -> Json {
    let rope =
        json!({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096});
    json!({"vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
        "sliding_window": 128, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 150_000.0,
        "rope_parameters": rope, "num_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0})
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    sliding_window: Option<Context>,
    swiglu_alpha: Multiplier,
    swiglu_limit: Multiplier,
}

#[derive(Debug)]
struct GptOss {
    decoder: Decoder,
    attention: Attention,
    /// Each layer's.
    windows: Vec<Option<usize>>,
    experts: Experts,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    let window = config.sliding_window.map(|window| window.0);
    let windows = mixers::windows(json, decoder.layers, window, |layer| Ok(layer % 2 == 0))?;
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?.with_bias(config.attention_bias.0);
    let activation =
        Activation::ClampedSwish { limit: config.swiglu_limit.0, slope: config.swiglu_alpha.0, offset: 1.0 };
    let experts = Experts { biased: true, ..config::experts(json, "intermediate_size", activation)? };
    Ok(Box::new(GptOss { decoder, attention, windows, experts }))
}

impl Network for GptOss {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, experts, .. } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for (layer, &window) in self.windows.iter().enumerate() {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let qkv = attention.query_key_value(net, "self_attn", h)?;
            let sinks = Some(net.vector("self_attn.sinks", attention.heads)?);
            let spec = AttentionSpec { sinks, ..attention.spec(net, "self_attn", rope, window)? };
            let (h, _) = net.plan.attention(qkv, spec);
            let h = attention.output(net, "self_attn", h)?;
            x = net.plan.add(x, h);

            let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
            let mut router = net.load_router("mlp.router", h, experts.count)?;
            router.bias = Some(net.numbers("mlp.router.bias", experts.count)?);
            let [logits] = net.project(h, [router]);
            let h = experts.mix(net, "mlp", h, logits, None)?;
            x = net.plan.add(x, h);
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.renames = MLX_EXPERTS;
        mlx.lacks("limit or slope of its gates", self.experts.activation != USUAL_ACTIVATION);
        mlx.lacks("attention without biases", !self.attention.qkv_bias);
        mlx.lacks("tied head", mlx.model.tied_head);
        mlx.layer_types(self.windows.iter().copied());
        mlx.expert_count(self.experts.count);
        mlx.attention(&self.attention, Rotary::Whole)
    }
}

/// Where there are two names, the second is in Ollama's first files.
const GGUF_NAMES: gguf::Names = &[
    ("self_attn.sinks", "attn_sinks.weight"),
    ("self_attn.sinks", "attn_sinks"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.o_proj", "attn_out"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("mlp.router", "ffn_gate_inp"),
];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let mut attention = file.attention(&mut decoder, Rotary::Whole)?;
    // Not all files say that the scaling is YaRN, or that its blend runs between whole pairs as in the published models.
    if let (Some(rope), Some(Stretch(factor))) = (&mut attention.rope, file.get("rope.scaling.factor")?)
        && file.entries.string(&file.key("rope.scaling.type"))?.is_none_or(|kind| kind == "yarn")
    {
        let truncate = file.get::<Flag>("rope.scaling.yarn_truncate")?.is_some_and(|stated| stated.0);
        rope.scaling = RopeScaling::Yarn(Yarn { truncate, ..file.yarn(factor, decoder.context)? });
    }
    let tensors = llama::tensors(file, &decoder, &attention).with_names("", GGUF_NAMES);
    let experts = Experts { activation: USUAL_ACTIVATION, biased: true, ..file.experts(&decoder)? };
    Ok((Box::new(GptOss { windows: file.windows(&decoder, 2)?, decoder, attention, experts }), tensors))
}
