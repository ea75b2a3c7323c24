//! BitNet b1.58: Llama with one more norm inside each block, before its output projection, so that the input of
//! every ternary product has been normalized.

use ternion_plan::{Result, Value};

use crate::decoder::Decoder;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let h = net.rms_norm("input_layernorm", x)?;
    let h = net.attend(h)?;
    let h = net.rms_norm("self_attn.attn_sub_norm", h)?;
    let h = net.attention_output(h)?;
    let x = net.add(x, h);

    let h = net.rms_norm("post_attention_layernorm", x)?;
    let h = net.gate_and_up(h)?;
    let h = net.rms_norm("mlp.ffn_sub_norm", h)?;
    let h = net.down(h)?;
    Ok(net.add(x, h))
}
