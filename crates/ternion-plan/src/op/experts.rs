//! The operands of a mixture of experts.

use crate::{Activation, Norm, Value, Weight};

/// Each token's choice of experts: those with the largest logits, best first, and the lower index first among equals.
/// A NaN counts as the largest, and makes the token's shares NaN, so `chosen` always holds distinct experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// One for each expert, of which there are at most [`Self::MAX_EXPERTS`].
    pub logits: Value,
    /// Whether the softmax runs over the chosen experts alone, and not over all.
    pub renormalize: bool,
    /// Written: the experts (`U32`). Its width is how many a token takes, at most [`Self::MAX_CHOSEN`].
    pub chosen: Value,
    /// Written: their shares of the softmax, shaped like `chosen`.
    pub shares: Value,
}

impl Routing {
    /// The most experts in a layer.
    pub const MAX_EXPERTS: usize = 1024;
    /// The most experts that a token takes.
    pub const MAX_CHOSEN: usize = 32;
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
    /// A stack of experts.
    pub gate: Weight,
    /// Shaped like `gate`. A back end may decline the op if their layouts differ.
    pub up: Weight,
    /// A stack of experts, back to the width of `out`.
    pub down: Weight,
    /// Applied to the gate's products.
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
