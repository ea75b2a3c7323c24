//! Qwen3-Next: Qwen2-MoE's experts, after the gated delta rule in most layers and gated attention in the rest.

use ternion_checkpoint::{AttentionConfig, Mixer, select_rows};
use ternion_plan::{Activation, Projection, Result, Rule, ScanShape, Value};

use crate::decoder::Decoder;
use crate::qwen2_moe;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let mixer = if net.layer.mixer == Mixer::Recurrence { linear_attention } else { attention };
    let x = net.residual("input_layernorm", x, mixer)?;
    net.closing_residual("post_attention_layernorm", x, qwen2_moe::feed_forward)
}

/// Qwen3's attention, times a sigmoid whose logits follow each head's query.
pub fn attention(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let AttentionConfig { heads, head_dim, bias, .. } = net.config.attention;
    let [q, gate] = net.load_split("self_attn.q_proj", x, (heads, [head_dim; 2]), bias)?;
    let [k, v] = net.load_key_value(x, bias)?;
    let [q, k, v, gate] = net.project(x, [q, k, v, gate]);
    let norms = net.head_norms()?;
    let h = net.attend([q, k, v], Some(norms));
    let h = net.plan.gate(Activation::Sigmoid, gate, h);
    net.project_to_stream("self_attn.o_proj", h, bias)
}

/// The inputs are stored key head by key head, each with the value heads that share it.
fn linear_attention(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    let ScanShape { heads, key_heads, key_dim, value_dim, .. } = net.config.recurrence.shape;
    let sharing = heads / key_heads;
    let widths = [key_dim, key_dim, sharing * value_dim, sharing * value_dim];
    let (whole, [q, k, v, gate]) = net.load_parts("linear_attn.in_proj_qkvz", x, (key_heads, widths), false)?;
    let [qkv, gate] = [[q, k, v].concat(), gate].map(|rows| select_rows(&whole, &rows));
    let [beta, steps] = net.load_split("linear_attn.in_proj_ba", x, (key_heads, [sharing; 2]), false)?;
    gated_delta(net, x, [qkv, gate, beta, steps])
}

pub fn gated_delta(net: &mut Decoder<'_>, x: Value, inputs: [Projection; 4]) -> Result<Value> {
    let [qkv, gate, beta, steps] = net.project(x, inputs);
    let qkv = net.convolve("linear_attn", qkv)?;
    let h = net.scan("linear_attn", Rule::GatedDelta { beta }, qkv, steps)?;
    let norm = net.norm("linear_attn.norm", net.config.recurrence.shape.value_dim)?;
    let h = net.plan.rms_norm(h, norm);
    let h = net.plan.gate(Activation::Silu, gate, h);
    net.project_to_stream("linear_attn.out_proj", h, false)
}
