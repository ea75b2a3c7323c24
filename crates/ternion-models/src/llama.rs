//! Llama: pre-norm attention with grouped keys and RoPE, then a gated feed-forward block.
//! Checkpoints with packed ternary projections, such as Falcon-E, differ only in their weights.

use ternion_plan::{Result, Value};

use crate::decoder::Decoder;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let h = net.rms_norm("input_layernorm", x)?;
    let h = net.attend(h)?;
    let h = net.attention_output(h)?;
    let x = net.add(x, h);

    let h = net.rms_norm("post_attention_layernorm", x)?;
    let h = net.gate_and_up(h)?;
    let h = net.down(h)?;
    Ok(net.add(x, h))
}
