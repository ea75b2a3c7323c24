//! Qwen3: Llama with a norm on each head of the queries and keys, before RoPE.

use ternion_plan::{Result, Value};

use crate::decoder::Decoder;
use crate::llama;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let x = net.residual("input_layernorm", x, attention)?;
    net.closing_residual("post_attention_layernorm", x, llama::feed_forward)
}

pub fn attention(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let biased = net.config.attention.bias;
    let qkv = net.query_key_value(x, biased)?;
    let norms = net.head_norms()?;
    let h = net.attend(qkv, Some(norms));
    net.project_to_stream("self_attn.o_proj", h, biased)
}
