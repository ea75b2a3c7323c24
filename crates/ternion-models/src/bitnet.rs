//! BitNet b1.58: Llama with one more norm inside each block, before its output projection, so that the input of
//! every ternary product has been normalized. The 1bitLLM models have the same graph, with SiLU.

use ternion_plan::{Result, Value};

use crate::decoder::Decoder;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let x = net.residual("input_layernorm", x, attention)?;
    net.closing_residual("post_attention_layernorm", x, feed_forward)
}

fn attention(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let biased = net.config.attention.bias;
    let qkv = net.query_key_value(x, biased)?;
    let h = net.attend(qkv, None);
    let h = net.rms_norm("self_attn.attn_sub_norm", h)?;
    net.project_to_stream("self_attn.o_proj", h, biased)
}

fn feed_forward(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let (h, down) = net.gate_and_up("mlp", x, net.config.intermediate_size)?;
    let h = net.rms_norm("mlp.ffn_sub_norm", h)?;
    Ok(net.apply_to_stream(h, down))
}
