//! Mistral: Llama without biases, whose attention may see only a sliding window of the latest tokens.

use ternion_plan::{Result, Value};

use crate::decoder::Decoder;
use crate::llama;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let x = net.residual("input_layernorm", x, attention)?;
    net.closing_residual("post_attention_layernorm", x, llama::feed_forward)
}

pub fn attention(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let qkv = net.query_key_value(x, false)?;
    let h = net.attend(qkv, None);
    net.project_to_stream("self_attn.o_proj", h, false)
}
