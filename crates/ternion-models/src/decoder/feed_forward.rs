//! The parts of gated feed-forward blocks, and of mixtures of them.

use ternion_checkpoint::ExpertsConfig;
use ternion_plan::{Experts, InputPrecision, Projection, Result, SharedExpert, Value};

use super::Decoder;

impl Decoder<'_> {
    /// `down(activation(gate(x)) * up(x))`.
    pub fn feed_forward(&mut self, block: &str, x: Value, inner: usize) -> Result<Value> {
        let (h, down) = self.gate_and_up(block, x, inner)?;
        Ok(self.apply_to_stream(h, down))
    }

    /// A feed-forward block up to its last projection, and that projection.
    pub fn gate_and_up(&mut self, block: &str, x: Value, inner: usize) -> Result<(Value, Projection)> {
        let [gate, up, down] = self.weights.feed_forward(&self.path(block), x.width, inner, self.config.mlp_bias)?;
        let [gate, up] = self.project(x, [gate, up]);
        Ok((self.plan.gate(self.config.activation, gate, up), down))
    }

    /// A projection to a logit for each of `experts`.
    pub fn load_router(&self, module: &str, x: Value, experts: usize) -> Result<Projection> {
        let matrix = self.weights.router(&self.path(module), experts, x.width)?;
        Ok(Projection { matrix, bias: None, precision: InputPrecision::Float, norm: None })
    }

    pub fn route(&mut self, module: &str, x: Value) -> Result<Value> {
        let [logits] = self.project(x, [self.load_router(module, x, self.config.experts.count)?]);
        Ok(logits)
    }

    /// The mixture of the experts of `block` that `logits` chooses, plus `shared`.
    pub fn mix_experts(&mut self, block: &str, x: Value, logits: Value, shared: Option<SharedExpert>) -> Result<Value> {
        let ExpertsConfig { count, chosen, width, normalized, .. } = self.config.experts;
        let stacks = self.weights.experts(&self.path(block), count, x.width, width)?;
        let [gate, up, down] = stacks.map(|stack| self.plan.matrix(stack));
        let (down, activation) = (down.scaled(self.config.multipliers.residual), self.config.activation);
        let experts = Experts { gate, up, down, activation, per_token: chosen, renormalize: normalized };
        Ok(self.plan.moe(x, logits, experts, shared))
    }
}
