//! The operands of a mixture of experts.

use crate::{Activation, Epilogue, Linear, Norm, Segment, Value};

/// What turns a router's logits into its experts' shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoreFunction {
    /// The softmax over all experts.
    Softmax,
    /// The sigmoid of each.
    Sigmoid,
}

/// Each token's choice of experts: those that rank highest, best first, and the lower index first among equals.
/// A NaN ranks highest, so `chosen` always holds distinct experts. A chosen NaN logit gives a NaN share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// One for each expert, of which there are at most [`Self::MAX_EXPERTS`].
    pub logits: Value,
    /// What the experts are ranked by, if not by their logits. It is shaped like them.
    pub ranking: Option<Value>,
    /// A vector with a number for each expert. If set, they are ranked by that plus the sigmoid of what they would be ranked by.
    pub bias: Option<Value>,
    /// What gives the shares.
    pub score: ScoreFunction,
    /// Whether the chosen experts' shares are divided by their sum.
    pub renormalize: bool,
    /// A vector with a factor for each expert, which then multiplies its share.
    pub factors: Option<Value>,
    /// Written: the experts (`U32`). Its width is how many a token takes, at most [`Self::MAX_CHOSEN`].
    pub chosen: Value,
    /// Written: their shares, shaped like `chosen`.
    pub shares: Value,
}

impl Routing {
    /// The most experts in a layer.
    pub const MAX_EXPERTS: usize = 1024;
    /// The most experts that a token takes.
    pub const MAX_CHOSEN: usize = 32;
    /// Added to a sum of sigmoids before it divides them, since they may all be zero.
    pub const LEAST_TOTAL: f32 = 1e-20;

    /// Ranks by the logits, and takes their softmax.
    pub fn softmax(logits: Value, renormalize: bool, chosen: Value, shares: Value) -> Self {
        Self {
            logits,
            ranking: None,
            bias: None,
            score: ScoreFunction::Softmax,
            renormalize,
            factors: None,
            chosen,
            shares,
        }
    }
}

/// Limits a token to the experts of its best groups. The others' scores become minus infinity, unless they are NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    /// Equal runs of experts, each of at least two.
    pub count: usize,
    /// How many of them stay. The lower index goes first among equals.
    pub kept: usize,
    /// Whether a group counts as the `F32` sum of its two largest scores, and not as its largest. NaN is left out.
    pub sums_best_two: bool,
}

/// What an expert that every token takes has made of it. Being dense, it runs as ordinary products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedExpert {
    /// Shaped like the mixture's output.
    pub product: Value,
    /// One logit for each token, whose sigmoid multiplies `product`.
    pub gate: Option<Value>,
}

/// `residual + shared + Σ share * down(activation(gate(x)) * up(x))`, summed over each token's chosen experts.
///
/// `hidden`, `products` and the values that `routing` writes are room to work in: a kernel may leave anything there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moe {
    /// The input.
    pub x: Value,
    /// Applied to the input first.
    pub norm: Option<Norm>,
    /// The choice of experts.
    pub routing: Routing,
    /// Shaped like `up`. A back end may decline the op if their layouts differ.
    pub gate: Option<Segment>,
    /// A stack of experts.
    pub up: Segment,
    /// A stack of experts, back to the width of `out`.
    pub down: Segment,
    /// Applied to the gate's products, or with no gate to those of `up`.
    pub activation: Activation,
    /// Added to the sum.
    pub shared: Option<SharedExpert>,
    /// The stream that the sum joins.
    pub residual: Option<Value>,
    /// Room for the input of `down`, for each chosen expert of each token.
    pub hidden: Value,
    /// Room for its output, likewise.
    pub products: Value,
    /// The result.
    pub out: Value,
}

impl Moe {
    /// What each chosen expert does to give its part of `hidden`.
    pub fn first_product(&self) -> Linear {
        let Self { activation, hidden: out, .. } = *self;
        let epilogue = if self.gate.is_some() {
            Epilogue::Gate { activation, out }
        } else {
            Epilogue::Activate { activation, out }
        };
        let segments = self.gate.into_iter().chain([self.up]).collect();
        Linear { norm: self.norm, segments, epilogue, ..Linear::bare(self.x, self.up.weight, out) }
    }

    /// What it then does to give its part of `out`.
    pub fn second_product(&self, out: Value) -> Linear {
        Linear { segments: vec![self.down], ..Linear::bare(self.hidden, self.down.weight, out) }
    }
}
