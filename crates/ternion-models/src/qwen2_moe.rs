//! Qwen2-MoE: Qwen2 with a mixture of experts, beside a shared one that each token takes a share of.

use ternion_plan::{Result, SharedExpert, Value};

use crate::decoder::Decoder;
use crate::llama;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let x = net.residual("input_layernorm", x, attention)?;
    net.closing_residual("post_attention_layernorm", x, feed_forward)
}

fn attention(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let qkv = net.query_key_value(x, net.config.attention.bias)?;
    let h = net.attend(qkv, None);
    net.project_to_stream("self_attn.o_proj", h, false)
}

pub fn feed_forward(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let experts = net.config.experts;
    if !net.layer.sparse {
        return llama::feed_forward(net, x);
    }
    if experts.shared_width == 0 {
        let logits = net.route("mlp.gate", x)?;
        return net.mix_experts("mlp", x, logits, None);
    }
    let routers = [net.load_router("mlp.gate", x, experts.count)?, net.load_router("mlp.shared_expert_gate", x, 1)?];
    let [logits, shared_logit] = net.project(x, routers);
    let product = net.feed_forward("mlp.shared_expert", x, experts.shared_width)?;
    net.mix_experts("mlp", x, logits, Some(SharedExpert { product, gate: Some(shared_logit) }))
}
