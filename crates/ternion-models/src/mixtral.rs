//! Mixtral: Mistral with a mixture of experts for its feed-forward block.

use ternion_plan::{Result, Value};

use crate::decoder::Decoder;
use crate::mistral;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let x = net.residual("input_layernorm", x, mistral::attention)?;
    net.residual("post_attention_layernorm", x, experts)
}

fn experts(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let logits = net.route("block_sparse_moe.gate", x)?;
    net.mix_experts("block_sparse_moe", x, logits, None)
}
