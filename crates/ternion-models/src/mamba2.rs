//! Mamba2: no attention and no feed-forward block. Each layer is a short convolution and a selective scan, gated.

use ternion_checkpoint::RecurrenceConfig;
use ternion_plan::{Activation, Result, Rule, Value};

use crate::decoder::Decoder;

pub fn layer(net: &mut Decoder<'_>, x: Value) -> Result<Value> {
    net.residual("norm", x, |net, x| mixer(net, "mixer", x))
}

pub fn mixer(net: &mut Decoder<'_>, block: &str, x: Value) -> Result<Value> {
    let RecurrenceConfig { shape, bias, step_limits, .. } = net.config.recurrence;
    let widths = [shape.heads * shape.value_dim, shape.input_width(), shape.heads];
    let [gate, h, steps] = net.project(x, net.load_split(&format!("{block}.in_proj"), x, (1, widths), bias)?);
    let h = net.convolve(block, h)?;
    let skip = net.vector(&format!("{block}.D"), shape.heads)?;
    let h = net.scan(block, Rule::Selective { skip, step_limits }, h, steps)?;
    let h = net.plan.gate(Activation::Silu, gate, h);
    let h = net.group_norm(&format!("{block}.norm"), h, shape.key_heads)?;
    net.project_to_stream(&format!("{block}.out_proj"), h, bias)
}
