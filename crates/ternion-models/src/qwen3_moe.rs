//! Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one.

use ternion_plan::{Result, Value};

use crate::decoder::Decoder;
use crate::{qwen2_moe, qwen3};

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let x = net.residual("input_layernorm", x, qwen3::attention)?;
    net.closing_residual("post_attention_layernorm", x, qwen2_moe::feed_forward)
}
