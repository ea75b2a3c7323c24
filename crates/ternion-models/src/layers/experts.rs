//! Mixtures of experts.

use ternion_plan::{Activation, ExpertGroups, ExpertLayers, ExpertShape, Router, ScoreFunction, SharedExpert, Value};

use super::{Net, Recorded};

/// Feed-forward blocks, of which a router picks a few for each token.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: usize,
    /// How many of them each token uses.
    pub per_token: usize,
    /// The inner width of each.
    pub width: usize,
    pub activation: Activation,
    pub gated: bool,
    /// Whether their projections have biases.
    pub biased: bool,
    /// Whether the chosen experts' probabilities are rescaled to sum to one.
    pub renormalize: bool,
    /// Multiplies each one's result.
    pub output_scale: f32,
}

impl Experts {
    /// Gated experts whose shares are renormalized.
    pub fn new(count: usize, per_token: usize, width: usize, activation: Activation) -> Self {
        Self { count, per_token, width, activation, gated: true, biased: false, renormalize: true, output_scale: 1.0 }
    }

    /// A logit for each expert.
    pub fn route(&self, net: &mut Net<'_>, router: &str, x: Value) -> Recorded {
        let [logits] = net.project(x, [net.load_router(router, x, self.count)?]);
        Ok(logits)
    }

    /// Chooses by the softmax of `logits`.
    pub fn softmax(&self, logits: Value) -> Router {
        let Self { per_token, renormalize, .. } = *self;
        Router {
            logits,
            ranking: None,
            bias: None,
            score: ScoreFunction::Softmax,
            per_token,
            renormalize,
            factors: None,
        }
    }

    /// Takes the sigmoids of `logits` as shares, and chooses by those plus any `bias`, within any best `groups`.
    pub fn sigmoid(
        &self,
        net: &mut Net<'_>,
        logits: Value,
        bias: Option<Value>,
        groups: Option<ExpertGroups>,
    ) -> Router {
        let plain = Router { score: ScoreFunction::Sigmoid, ..self.softmax(logits) };
        let Some(groups) = groups else { return Router { bias, ..plain } };
        let scores = net.plan.activate(Activation::Sigmoid, logits);
        let scores = bias.map_or(scores, |bias| net.plan.add(scores, bias));
        Router { ranking: Some(net.plan.keep_groups(scores, groups)), ..plain }
    }

    /// The mixture of the experts of `block` that the softmax of `logits` chooses, plus `shared`.
    pub fn mix(
        &self,
        net: &mut Net<'_>,
        block: &str,
        x: Value,
        logits: Value,
        shared: Option<SharedExpert>,
    ) -> Recorded {
        self.mix_by(net, block, x, self.softmax(logits), shared)
    }

    /// Likewise with any router.
    pub fn mix_by(
        &self,
        net: &mut Net<'_>,
        block: &str,
        x: Value,
        router: Router,
        shared: Option<SharedExpert>,
    ) -> Recorded {
        let experts = self.load(net, block, x.width)?;
        Ok(net.plan.moe(x, router, experts, shared))
    }

    /// Those of `block`, whose input is `hidden` wide.
    pub fn load(&self, net: &mut Net<'_>, block: &str, hidden: usize) -> Recorded<ExpertLayers> {
        let Self { count, width, gated, biased, .. } = *self;
        let stacks =
            net.weights.experts(&net.path(block), ExpertShape { count, hidden, inner: width, gated, biased })?;
        Ok(net.plan.experts(stacks, self.activation, self.output_scale))
    }
}
