//! Llama: pre-norm attention with grouped keys and RoPE, then a gated feed-forward block.
//! Checkpoints with packed ternary projections, such as Falcon-E, differ only in their weights.

use ternion_plan::{Result, Value};

use crate::decoder::Decoder;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let x = net.residual("input_layernorm", x, attention)?;
    net.closing_residual("post_attention_layernorm", x, feed_forward)
}

pub fn attention(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let biased = net.config.attention.bias;
    let qkv = net.query_key_value(x, biased)?;
    let h = net.attend(qkv, None);
    net.project_to_stream("self_attn.o_proj", h, biased)
}

pub fn feed_forward(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    net.feed_forward("mlp", x, net.config.intermediate_size)
}
