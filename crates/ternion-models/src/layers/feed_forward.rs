//! Gated feed-forward blocks, and mixtures of them.

use ternion_plan::{Activation, Projection, Router, ScoreFunction, SharedExpert, Value};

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

    /// The block up to its last projection, and that projection.
    pub fn gate_and_up(&self, net: &mut Net<'_>, block: &str, x: Value) -> Recorded<(Value, Projection)> {
        let [gate, up, down] = net.weights.feed_forward(&net.path(block), x.width, self.width, self.bias)?;
        let [gate, up] = net.project(x, [gate, up]);
        Ok((net.plan.gate(self.activation, gate, up), down))
    }
}

/// Feed-forward blocks, of which a softmax router picks a few for each token.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: usize,
    /// How many of them each token uses.
    pub per_token: usize,
    /// The inner width of each.
    pub width: usize,
    pub activation: Activation,
    /// Whether the chosen experts' probabilities are rescaled to sum to one.
    pub renormalize: bool,
    /// Multiplies each one's result.
    pub output_scale: f32,
}

impl Experts {
    /// Experts whose shares are renormalized.
    pub fn new(count: usize, per_token: usize, width: usize, activation: Activation) -> Self {
        Self { count, per_token, width, activation, renormalize: true, output_scale: 1.0 }
    }

    /// A logit for each expert.
    pub fn route(&self, net: &mut Net<'_>, router: &str, x: Value) -> Recorded {
        let [logits] = net.project(x, [net.load_router(router, x, self.count)?]);
        Ok(logits)
    }

    /// The mixture of the experts of `block` that `logits` chooses, plus `shared`.
    pub fn mix(
        &self,
        net: &mut Net<'_>,
        block: &str,
        x: Value,
        logits: Value,
        shared: Option<SharedExpert>,
    ) -> Recorded {
        let Self { count, per_token, width, activation, renormalize, output_scale } = *self;
        let stacks = net.weights.experts(&net.path(block), count, x.width, width)?;
        let [gate, up, down] = stacks.map(|stack| net.plan.matrix(stack));
        let down = down.scaled(output_scale);
        let router = Router { logits, ranking: None, score: ScoreFunction::Softmax, per_token, renormalize };
        Ok(net.plan.moe(x, router, ternion_plan::Experts { gate, up, down, activation }, shared))
    }
}
