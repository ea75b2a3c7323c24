//! Qwen2: Llama with biases on the queries, keys and values. Its later layers may have a sliding window.

use ternion_plan::{Result, Value};

use crate::decoder::Decoder;
use crate::llama;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let x = net.residual("input_layernorm", x, attention)?;
    net.closing_residual("post_attention_layernorm", x, llama::feed_forward)
}

fn attention(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let qkv = net.query_key_value(x, true)?;
    let h = net.attend(qkv, None);
    net.project_to_stream("self_attn.o_proj", h, false)
}
