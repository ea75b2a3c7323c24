//! Granite 4: GraniteMoe with Mamba2 in place of attention in most layers, and a shared expert. The attention may
//! have no position encoding, and the shared expert may be the only one.

use ternion_checkpoint::Mixer;
use ternion_plan::{Result, SharedExpert, Value};

use crate::decoder::Decoder;
use crate::{llama, mamba2};

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let x = net.residual("input_layernorm", x, mixer)?;
    net.closing_residual("post_attention_layernorm", x, feed_forward)
}

fn mixer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    match net.layer.mixer {
        Mixer::Recurrence => mamba2::mixer(net, "mamba", x),
        Mixer::Attention | Mixer::Window(_) => llama::attention(net, x),
    }
}

fn feed_forward(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    if !net.layer.sparse {
        return net.feed_forward("shared_mlp", x, net.config.intermediate_size);
    }
    let logits = net.route("block_sparse_moe.router.layer", x)?;
    let shared = match net.config.experts.shared_width {
        0 => None,
        width => Some(SharedExpert { product: net.feed_forward("shared_mlp", x, width)?, gate: None }),
    };
    net.mix_experts("block_sparse_moe", x, logits, shared)
}
