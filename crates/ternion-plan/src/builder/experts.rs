//! Recording mixtures of experts: as one fused op, or in parts for experts that are not plain gated blocks.

use super::Builder;
use crate::{
    Activation, BasicOp, DType, ExpertGroups, FusedOp, Moe, Role, Routing, ScoreFunction, SharedExpert, Value, Weight,
};

/// How a layer chooses its experts. See [`Routing`].
#[derive(Clone, Copy)]
pub struct Router {
    /// One for each expert.
    pub logits: Value,
    /// What they are ranked by, if not by those.
    pub ranking: Option<Value>,
    /// What gives their shares. A factor on all of them is one on the down projection.
    pub score: ScoreFunction,
    /// How many a token takes.
    pub per_token: usize,
    /// Whether their shares add up to one.
    pub renormalize: bool,
}

/// One layer's routed experts, from [`Builder::matrix`]. See [`Moe`].
#[derive(Clone, Copy)]
pub struct Experts {
    /// The projections that are activated.
    pub gate: Weight,
    /// The projections that those multiply.
    pub up: Weight,
    /// The projections back to the residual stream.
    pub down: Weight,
    /// The gate's nonlinearity.
    pub activation: Activation,
}

impl Builder {
    /// The mixture of the experts that `router` chooses for each token of `x`, plus `shared`.
    pub fn moe(&mut self, x: Value, router: Router, experts: Experts, shared: Option<SharedExpert>) -> Value {
        let Experts { gate, up, down, activation } = experts;
        assert!([gate, up, down].iter().all(|weight| weight.experts == router.logits.width));
        assert!([gate, up].iter().all(|weight| (weight.rows, weight.cols) == (down.cols, x.width)));
        let routing = self.routing(router);
        let [hidden, products] = [gate.rows, down.rows].map(|each| self.graph.scratch(x, router.per_token * each));
        self.record(x, down.rows, |out| {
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

    /// Chooses the experts for [`Self::project_chosen`] and [`Self::mix`].
    pub fn route(&mut self, router: Router) -> Routing {
        let routing = self.routing(router);
        self.ops.push(BasicOp::Route(routing).into());
        routing
    }

    /// Applies each chosen expert of `weight`, to `x` or to its own part of `x`. `biases` is a vector of all of theirs.
    pub fn project_chosen(&mut self, x: Value, routing: Routing, weight: Weight, biases: Option<Value>) -> Value {
        let chosen = routing.chosen;
        assert!(
            weight.experts == routing.logits.width && [1, chosen.width].map(|n| n * weight.cols).contains(&x.width)
        );
        let x = self.record(x, chosen.width * weight.rows, |out| BasicOp::IndexedMatMul { x, weight, chosen, out });
        let Some(biases) = biases else { return x };
        assert_eq!(biases.width, weight.experts * weight.rows);
        self.record(x, x.width, |out| BasicOp::AddExpertBias { x, biases, chosen, out })
    }

    /// The sum of the chosen experts' parts of `x`, each times its share.
    pub fn mix(&mut self, x: Value, routing: Routing) -> Value {
        let shares = routing.shares;
        self.record(x, x.width / shares.width, |out| BasicOp::WeightedSum { x, shares, out })
    }

    fn routing(&mut self, Router { logits, ranking, score, per_token, renormalize }: Router) -> Routing {
        assert!(logits.width <= Routing::MAX_EXPERTS && ranking.is_none_or(|ranking| ranking.width == logits.width));
        assert!((1..=logits.width.min(Routing::MAX_CHOSEN)).contains(&per_token));
        let chosen = self.graph.value(Role::Scratch, logits.rows, per_token, DType::U32);
        Routing { logits, ranking, score, renormalize, chosen, shares: self.graph.scratch(logits, per_token) }
    }
}
