//! BitNet b1.58: Llama with one more norm inside each block, before its output projection, so that the input of every
//! ternary matmul has been normalized. The gate is squared ReLU.
//!
//! The 1bitLLM models have the same graph with SiLU, under Llama's `model_type` and defaults.

use ternion_formats::packing::LinearClass;

use super::llama;
use super::prelude::*;

pub const FAMILY: Family = Family {
    stop_token: Some(128_001),
    safetensors: SAFETENSORS,
    // mlx-lm's block replaces BitNet's own, and mlx-lm then always multiplies by the scales.
    ternary: Some(|declared| declared.mlx.as_ref().map(|_| LinearClass::AutoBitLinear)),
    gguf: Some(GgufForm { repair, ..GgufForm::new(&["bitnet", "bitnet-25", "bitnet-b1.58"], from_gguf) }),
    ..Family::new(&["bitnet"], defaults, from_config)
};

pub const ONE_BIT_LLM: Family = Family {
    claims: Some(|file| Ok(file.strings("architectures")?.is_some_and(|names| names.contains(&"BitnetForCausalLM")))),
    stop_token: llama::FAMILY.stop_token,
    safetensors: SAFETENSORS,
    // Their own code rounds the weights, so no block says so.
    ternary: Some(|_| Some(LinearClass::Online)),
    ..Family::new(&["llama"], llama::defaults, from_config)
};

const SAFETENSORS: folder::TensorMap = folder::TensorMap {
    aliases: &[(".attn_sub_norm.", ".inner_attn_ln."), (".ffn_sub_norm.", ".ffn_layernorm.")],
    ..folder::TensorMap::USUAL
};

fn defaults() -> Json {
    let own = json!({"vocab_size": 128_256, "hidden_size": 2560, "intermediate_size": 6912, "num_hidden_layers": 30,
        "num_attention_heads": 20, "num_key_value_heads": 5, "rms_norm_eps": 1e-5, "hidden_act": "relu2",
        "rope_theta": 5e5});
    inherit(own, llama::defaults())
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Epsilon,
    attention_bias: Flag,
    intermediate_size: Width,
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct BitNet {
    decoder: Decoder,
    attention: Attention,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mlp = FeedForward::new(config.intermediate_size.0, config.hidden_act.0);
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    mixers::expect_all_attend(json, decoder.layers, None)?;
    let attention = config::attention(json, &mut decoder, Rotary::Whole)?.with_bias(config.attention_bias.0);
    Ok(Box::new(BitNet { decoder, attention, mlp }))
}

impl Network for BitNet {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, mlp } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for layer in 0..decoder.layers {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let qkv = attention.query_key_value(net, "self_attn", h)?;
            let h = attention.attend(net, "self_attn", qkv, rope, None)?;
            let h = net.rms_norm("self_attn.attn_sub_norm", h, decoder.eps)?;
            let h = attention.output(net, "self_attn", h)?;
            x = net.plan.add(x, h);

            x = decoder.needed_rows(net, layer, x);
            let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
            let (h, down) = mlp.gate_and_up(net, "mlp", h)?;
            let h = net.rms_norm("mlp.ffn_sub_norm", h, decoder.eps)?;
            let [h] = net.project(h, [down]);
            x = net.plan.add(x, h);
        }
        decoder.head(net, table, x)
    }
}

const GGUF_NAMES: gguf::Names = &[("self_attn.attn_sub_norm", "attn_sub_norm"), ("mlp.ffn_sub_norm", "ffn_sub_norm")];

/// llama.cpp's `bitnet` is the 1bitLLM models. The other names are from Microsoft's converter.
fn is_from_microsoft(architecture: &str) -> bool {
    architecture != "bitnet"
}

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    let mut decoder = file.decoder()?;
    let mut mlp = file.feed_forward(&decoder)?;
    if is_from_microsoft(file.architecture) && file.get::<HiddenAct>("hidden_activation")?.is_none() {
        let name = file.architecture;
        tracing::info!("the file names no activation; using squared ReLU, which `{name}` was trained with");
        mlp.activation = Activation::Relu2;
    }
    let attention = file.attention(&mut decoder, Rotary::Whole)?;
    let tensors = llama::tensors(file, &decoder, &attention).with_names("", GGUF_NAMES);
    Ok((Box::new(BitNet { decoder, attention, mlp }), gguf::TensorMap { has_int8_inputs: true, ..tensors }))
}

/// Corrects the text side of what Microsoft's converter writes for BitNet b1.58 2B4T.
fn repair(metadata: &Object, id_of: &dyn Fn(&str) -> Option<u32>, text: &mut gguf::Conventions<'_>) -> Result<()> {
    const TURN_END: &str = "<|eot_id|>";
    /// Only the converter's template has this label. The model never saw it, and does not stop after it.
    const WRONG_LABEL: &str = "BITNETAssistant";
    /// The layout of the model's own `tokenizer_config.json`.
    const TEMPLATE: &str = "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}\
                            <|eot_id|>{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}";

    if !text.is_byte_level || !metadata.string(crate::gguf::ARCHITECTURE)?.is_some_and(is_from_microsoft) {
        return Ok(());
    }
    if text.pre_tokenizer.is_none() {
        tracing::info!("this BitNet file names no pre-tokenizer; using Llama 3's");
        text.pre_tokenizer = Some("llama-bpe");
    }
    if let Some(id) = id_of(TURN_END).filter(|id| !text.stop_tokens.contains(id)) {
        tracing::info!("this BitNet file lacks the stop token that ends a turn; adding {TURN_END}, id {id}");
        text.stop_tokens.push(id);
    }
    if matches!(text.chat_template, Ok(Some(source)) if source.contains(WRONG_LABEL)) {
        tracing::info!("this BitNet file has the wrong chat template; using the one that the model was trained with");
        text.chat_template = Ok(Some(TEMPLATE));
    }
    Ok(())
}
