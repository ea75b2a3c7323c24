//! Recording mixtures of experts.

use super::Builder;
use crate::{
    Activation, BasicOp, DType, ExpertGroups, ExpertStacks, FusedOp, Moe, Role, Routing, ScoreFunction, Segment,
    SharedExpert, Value,
};

/// How a layer chooses its experts. See [`Routing`].
#[derive(Clone, Copy)]
pub struct Router {
    /// One for each expert.
    pub logits: Value,
    /// What they are ranked by, if not by those.
    pub ranking: Option<Value>,
    /// See [`Routing::bias`].
    pub bias: Option<Value>,
    /// What gives their shares. A factor on all of them is one on the down projection.
    pub score: ScoreFunction,
    /// How many a token takes.
    pub per_token: usize,
    /// Whether their shares add up to one.
    pub renormalize: bool,
    /// A vector with a factor for each one's share.
    pub factors: Option<Value>,
}

/// Experts whose weights belong to the plan, so that they can be applied any number of times.
#[derive(Clone, Copy)]
pub struct ExpertLayers {
    gate: Option<Segment>,
    up: Segment,
    down: Segment,
    activation: Activation,
}

impl Builder {
    /// Adds experts to the plan, with their results multiplied by `factor`.
    pub fn experts(&mut self, stacks: ExpertStacks, activation: Activation, factor: f32) -> ExpertLayers {
        ExpertLayers {
            gate: stacks.gate.map(|gate| self.segment(gate.matrix, gate.biases, 1.0)),
            up: self.segment(stacks.up.matrix, stacks.up.biases, 1.0),
            down: self.segment(stacks.down.matrix, stacks.down.biases, factor),
            activation,
        }
    }

    /// The mixture of the `experts` that `router` chooses for each token of `x`, plus `shared`.
    pub fn moe(&mut self, x: Value, router: Router, experts: ExpertLayers, shared: Option<SharedExpert>) -> Value {
        let ExpertLayers { gate, up, down, activation } = experts;
        assert!(gate.iter().chain([&up, &down]).all(|it| it.weight.experts == router.logits.width));
        assert!(gate.iter().chain([&up]).all(|it| (it.weight.rows, it.weight.cols) == (down.weight.cols, x.width)));
        let routing = self.routing(router);
        let [hidden, products] = [up, down].map(|it| self.graph.scratch(x, router.per_token * it.weight.rows));
        self.record(x, down.weight.rows, |out| {
            FusedOp::Moe(Moe {
                x,
                norm: None,
                routing,
                gate,
                up,
                down,
                activation,
                shared,
                residual: None,
                hidden,
                products,
                out,
            })
        })
    }

    /// A ranking by `scores` in which only the experts of a token's best groups can be chosen.
    pub fn keep_groups(&mut self, scores: Value, groups: ExpertGroups) -> Value {
        assert!(scores.width.is_multiple_of(groups.count) && scores.width >= 2 * groups.count);
        self.record(scores, scores.width, |out| BasicOp::KeepGroups { x: scores, groups, out })
    }

    fn routing(&mut self, Router { logits, ranking, bias, score, per_token, renormalize, factors }: Router) -> Routing {
        assert!(logits.width <= Routing::MAX_EXPERTS);
        assert!(ranking.into_iter().chain(bias).chain(factors).all(|value| value.width == logits.width));
        assert!((1..=logits.width.min(Routing::MAX_CHOSEN)).contains(&per_token));
        let chosen = self.graph.value(Role::Scratch, logits.rows, per_token, DType::U32);
        Routing {
            logits,
            ranking,
            bias,
            score,
            renormalize,
            factors,
            chosen,
            shares: self.graph.scratch(logits, per_token),
        }
    }
}
