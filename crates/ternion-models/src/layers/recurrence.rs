//! Mixers that carry a state of fixed size from token to token: Mamba2, the gated delta rule and short convolutions.

use ternion_plan::{Activation, Projection, Rule, ScanShape, Value};

use super::{Net, Recorded};

/// A short convolution and a selective scan, gated and then normalized.
#[derive(Clone, Copy, Debug)]
pub struct Mamba2 {
    /// Mamba2's groups are the key heads, and its state size is their width.
    pub shape: ScanShape,
    /// The tokens that the convolution sees.
    pub taps: usize,
    pub convolution_bias: bool,
    /// Whether the two projections have biases.
    pub bias: bool,
    /// The least and the greatest time step.
    pub step_limits: [f32; 2],
    /// That of the norm.
    pub eps: f32,
    /// Multiplies the result.
    pub output_scale: f32,
}

impl Mamba2 {
    /// One with no biases, and no limit to its time steps.
    pub fn new(shape: ScanShape, taps: usize, eps: f32) -> Self {
        let step_limits = [0.0, f32::INFINITY];
        Self { shape, taps, convolution_bias: false, bias: false, step_limits, eps, output_scale: 1.0 }
    }

    pub fn forward(&self, net: &mut Net<'_>, block: &str, x: Value) -> Recorded {
        let Self { shape, bias, step_limits, .. } = *self;
        let widths = [shape.heads * shape.value_dim, shape.input_width(), shape.heads];
        let [gate, h, steps] = net.project(x, net.load_split(&format!("{block}.in_proj"), x, (1, widths), bias)?);
        let h = convolve(net, block, h, self.taps, self.convolution_bias)?;
        let skip = net.vector(&format!("{block}.D"), shape.heads)?;
        let h = scan(net, block, shape, Rule::Selective { skip, step_limits }, h, steps)?;
        let h = net.plan.gate(Activation::Silu, gate, h);
        let h = net.group_norm(&format!("{block}.norm"), h, shape.key_heads, self.eps)?;
        let output = net.load(&format!("{block}.out_proj"), h, x.width, bias)?;
        Ok(net.project_scaled(h, output, self.output_scale))
    }
}

/// A short convolution and the gated delta rule, normalized head by head and then gated.
#[derive(Clone, Copy, Debug)]
pub struct GatedDelta {
    pub shape: ScanShape,
    /// The tokens that the convolution sees.
    pub taps: usize,
    /// That of the norm.
    pub eps: f32,
    /// That of the gate.
    pub activation: Activation,
}

impl GatedDelta {
    /// `inputs` project `x` to the queries, keys and values side by side, to the gate, to beta, and to the time steps.
    pub fn forward(&self, net: &mut Net<'_>, block: &str, x: Value, inputs: [Projection; 4]) -> Recorded {
        let [qkv, gate, beta, steps] = net.project(x, inputs);
        let qkv = convolve(net, block, qkv, self.taps, false)?;
        let h = scan(net, block, self.shape, Rule::GatedDelta { beta }, qkv, steps)?;
        let norm = net.norm(&format!("{block}.norm"), self.shape.value_dim, self.eps)?;
        let h = net.plan.rms_norm(h, norm);
        let h = net.plan.gate(self.activation, gate, h);
        let [out] = net.project(h, [net.load(&format!("{block}.out_proj"), h, x.width, false)?]);
        Ok(out)
    }
}

/// `out(c * convolution(b * x))`, where one projection gives `b`, `c` and `x`.
#[derive(Clone, Copy, Debug)]
pub struct ShortConvolution {
    /// The tokens that it sees.
    pub taps: usize,
    /// Whether it and the two projections have biases.
    pub bias: bool,
}

impl ShortConvolution {
    pub fn forward(&self, net: &mut Net<'_>, block: &str, x: Value) -> Recorded {
        let [b, c, h] = net.project(x, net.load_split(&format!("{block}.in_proj"), x, (1, [x.width; 3]), self.bias)?);
        let h = net.plan.multiply(h, b);
        let weights = net.convolution(&format!("{block}.conv"), x.width, self.taps)?;
        let bias = self.bias.then(|| net.numbers(&format!("{block}.conv.bias"), x.width)).transpose()?;
        let h = net.plan.convolve(h, &weights, bias, false);
        let h = net.plan.multiply(h, c);
        net.linear(&format!("{block}.out_proj"), h, x.width, self.bias)
    }
}

/// The causal convolution of `block`, and SiLU.
fn convolve(net: &mut Net<'_>, block: &str, x: Value, taps: usize, biased: bool) -> Recorded {
    let weights = net.convolution(&format!("{block}.conv1d"), x.width, taps)?;
    let bias = biased.then(|| net.numbers(&format!("{block}.conv1d.bias"), x.width)).transpose()?;
    Ok(net.plan.convolve(x, &weights, bias, true))
}

/// The recurrence of `block`, whose states decay by `exp(-exp(A_log) * softplus(steps + dt_bias))` a token.
fn scan(net: &mut Net<'_>, block: &str, shape: ScanShape, rule: Rule, x: Value, steps: Value) -> Recorded {
    let step_bias = net.vector(&format!("{block}.dt_bias"), steps.width)?;
    let rates = net.numbers(&format!("{block}.A_log"), steps.width)?.iter().map(|log| -log.exp()).collect();
    let rates = net.plan.vector(rates);
    Ok(net.plan.scan(shape, rule, [x, steps, step_bias, rates]))
}
