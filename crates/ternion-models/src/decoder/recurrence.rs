//! The parts that Mamba2 and the gated delta rule share.

use ternion_checkpoint::RecurrenceConfig;
use ternion_plan::{Result, Rule, Value};

use super::Decoder;

impl Decoder<'_> {
    /// The causal convolution of `block`, and SiLU.
    pub fn convolve(&mut self, block: &str, x: Value) -> Result<Value> {
        let RecurrenceConfig { taps, convolution_bias, .. } = self.config.recurrence;
        let weights = self.weights.convolution(&self.path(&format!("{block}.conv1d")), x.width, taps)?;
        let bias = convolution_bias.then(|| self.numbers(&format!("{block}.conv1d.bias"), x.width)).transpose()?;
        Ok(self.plan.convolve(x, &weights, bias))
    }

    /// The recurrence of `block`, whose states decay by `exp(-exp(A_log) * softplus(steps + dt_bias))` a token.
    pub fn scan(&mut self, block: &str, rule: Rule, x: Value, steps: Value) -> Result<Value> {
        let step_bias = self.vector(&format!("{block}.dt_bias"), steps.width)?;
        let rates = self.numbers(&format!("{block}.A_log"), steps.width)?.iter().map(|log| -log.exp()).collect();
        let rates = self.plan.vector(rates);
        Ok(self.plan.scan(self.config.recurrence.shape, rule, [x, steps, step_bias, rates]))
    }

    /// Normalizes each of `groups` parts of `x` by itself, with a weight for every column.
    pub fn group_norm(&mut self, module: &str, x: Value, groups: usize) -> Result<Value> {
        if groups == 1 {
            return self.rms_norm(module, x);
        }
        let unweighted = self.plan.norm(vec![1.0; x.width / groups], self.config.rms_norm_eps);
        let (h, weight) = (self.plan.rms_norm(x, unweighted), self.vector(&format!("{module}.weight"), x.width)?);
        Ok(self.plan.weigh(h, weight))
    }
}
