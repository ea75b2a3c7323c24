//! Qwen3.5, with or without experts: Qwen3-Next with a projection for each input of the gated delta rule.
//! Its RoPE has three position axes for images. For text they are equal, which is plain RoPE.

use ternion_checkpoint::Mixer;
use ternion_plan::{Result, Value};

use crate::decoder::Decoder;
use crate::{qwen2_moe, qwen3_next};

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let mixer = if net.layer.mixer == Mixer::Recurrence { linear_attention } else { qwen3_next::attention };
    let x = net.residual("input_layernorm", x, mixer)?;
    net.closing_residual("post_attention_layernorm", x, qwen2_moe::feed_forward)
}

fn linear_attention(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let shape = net.config.recurrence.shape;
    let qkv = net.load("linear_attn.in_proj_qkv", x, shape.input_width(), false)?;
    let gate = net.load("linear_attn.in_proj_z", x, shape.heads * shape.value_dim, false)?;
    let beta = net.load("linear_attn.in_proj_b", x, shape.heads, false)?;
    let steps = net.load("linear_attn.in_proj_a", x, shape.heads, false)?;
    qwen3_next::gated_delta(net, x, [qkv, gate, beta, steps])
}
