//! Feed-forward blocks.

use ternion_plan::{Activation, Projection, Value};

use super::{Net, Recorded};

/// `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Copy, Debug)]
pub struct FeedForward {
    /// The inner width.
    pub width: usize,
    pub activation: Activation,
    /// Whether all three projections have biases.
    pub bias: bool,
    /// Multiplies the result.
    pub output_scale: f32,
}

impl FeedForward {
    pub fn new(width: usize, activation: Activation) -> Self {
        Self { width, activation, bias: false, output_scale: 1.0 }
    }

    pub fn forward(&self, net: &mut Net<'_>, block: &str, x: Value) -> Recorded {
        let (h, down) = self.gate_and_up(net, block, x)?;
        Ok(net.project_scaled(h, down, self.output_scale))
    }

    /// `down(activation(up(x)))`, for a block that has no gate.
    pub fn forward_ungated(&self, net: &mut Net<'_>, block: &str, x: Value) -> Recorded {
        let h = net.linear(&format!("{block}.up_proj"), x, self.width, self.bias)?;
        let h = net.plan.activate(self.activation, h);
        let down = net.load(&format!("{block}.down_proj"), h, x.width, self.bias)?;
        Ok(net.project_scaled(h, down, self.output_scale))
    }

    /// The block up to its last projection, and that projection.
    pub fn gate_and_up(&self, net: &mut Net<'_>, block: &str, x: Value) -> Recorded<(Value, Projection)> {
        let [gate, up, down] = net.weights.feed_forward(&net.path(block), x.width, self.width, self.bias)?;
        let [gate, up] = net.project(x, [gate, up]);
        Ok((net.plan.gate(self.activation, gate, up), down))
    }
}
