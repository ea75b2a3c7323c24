//! GLM-4: Llama with a further norm after each block, biases on the queries, keys and values, and one projection for the
//! gate and the up.
//!
//! RoPE turns half of each head, and pairs neighbours. The rows of the queries and keys are reordered as they load, so that
//! the usual kernels serve.

use ternion_formats::rows::with_pairs_apart;

use super::prelude::*;
use super::{llama, phi3};

pub const FAMILY: Family = Family {
    stop_token: Some(151_329),
    safetensors: phi3::SAFETENSORS,
    gguf: Some(GgufForm { repair, ..GgufForm::new(&["glm4"], from_gguf) }),
    ..Family::new(&["glm4"], defaults, from_config)
};

fn defaults() -> Json {
    let own = json!({"vocab_size": 151_552, "intermediate_size": 13_696, "num_hidden_layers": 40,
        "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131_072, "rms_norm_eps": 1.5625e-7,
        "attention_bias": true, "partial_rotary_factor": 0.5});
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
struct Glm4 {
    decoder: Decoder,
    attention: Attention,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let mut decoder = config::decoder(json, config.rms_norm_eps)?;
    mixers::expect_all_attend(json, decoder.layers, None)?;
    let attention =
        Attention { qkv_bias: config.attention_bias.0, ..config::attention(json, &mut decoder, Rotary::Partial)? };
    Ok(Box::new(Glm4 { decoder, attention, mlp: FeedForward::new(config.intermediate_size.0, config.hidden_act.0) }))
}

impl Network for Glm4 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, mlp } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        let turned = rope.map_or(0, |rope| rope.width);
        for layer in 0..decoder.layers {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let q = attention.load_query(net, "self_attn", h)?;
            let [k, v] = attention.load_key_value(net, "self_attn", h)?;
            let [q, k] = [q, k].map(|projection| with_pairs_apart(&projection, attention.head_dim, turned));
            let qkv = net.project(h, [q, k, v]);
            let h = attention.attend(net, "self_attn", qkv, rope, None)?;
            let h = attention.output(net, "self_attn", h)?;
            x = net.add_normed(x, "post_self_attn_layernorm", h, decoder.eps)?;

            x = decoder.needed_rows(net, layer, x);
            let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
            let h = mlp.forward(net, "mlp", h)?;
            x = net.add_normed(x, "post_mlp_layernorm", h, decoder.eps)?;
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.keeps_fused = true;
        mlx.lacks("tied head", mlx.model.tied_head);
        mlx.lacks_rope_scaling(&self.attention);
        mlx.attention(&self.attention, Rotary::Partial)
    }
}

const GGUF_NAMES: gguf::Names =
    &[("post_self_attn_layernorm", "post_attention_norm"), ("post_mlp_layernorm", "post_ffw_norm")];

fn from_gguf(file: &Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)> {
    // Those that also see images have their pairs apart already.
    let sections = file.key("rope.dimension_sections");
    if file.entries.mentions(&sections) {
        return Err(file.entries.error(&sections, "shows that this is GLM-4V, which is not supported"));
    }
    let mut decoder = file.decoder()?;
    let attention = file.attention(&mut decoder, Rotary::Partial)?;
    let tensors = llama::tensors(file, &decoder, &attention).with_names("", GGUF_NAMES);
    let network = Glm4 { mlp: file.feed_forward(&decoder)?, decoder, attention };
    Ok((Box::new(network), gguf::TensorMap { has_gate_within_up: true, ..tensors }))
}

/// A reply ends where the next turn starts, and files name at most one of those markers.
pub fn repair(_: &Object, id_of: &dyn Fn(&str) -> Option<u32>, text: &mut gguf::Conventions<'_>) -> Result<()> {
    text.stop_tokens.extend(["<|user|>", "<|observation|>"].into_iter().filter_map(id_of));
    Ok(())
}
