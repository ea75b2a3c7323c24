//! What a model's forward pass leaves for a draft head to use.

use ternion_plan::{Activation, Basis, Cache, LinearLayer, Norm, Value, Weight};

use super::Net;

/// A table of embeddings, with the basis that its rows are in.
#[derive(Clone)]
pub struct Embedding {
    pub table: Weight,
    pub basis: Option<Basis>,
}

impl Embedding {
    /// Those of the step's tokens.
    pub fn of_tokens(&self, net: &mut Net<'_>) -> Value {
        let x = net.plan.embed(self.table);
        self.restore(net, x)
    }

    /// Those of the tokens after them.
    pub fn of_next_tokens(&self, net: &mut Net<'_>) -> Value {
        let x = net.plan.embed_next(self.table);
        self.restore(net, x)
    }

    fn restore(&self, net: &mut Net<'_>, x: Value) -> Value {
        self.basis.clone().map_or(x, |basis| net.plan.restore_basis(x, basis))
    }
}

/// The projection to logits.
#[derive(Clone)]
pub struct Unembedding {
    pub layer: LinearLayer,
    /// The one that a tied table expects.
    pub basis: Option<Basis>,
    /// See [`super::Decoder::logit_cap`].
    pub cap: Option<f32>,
}

impl Unembedding {
    pub fn apply(&self, net: &mut Net<'_>, x: Value) -> Value {
        let x = self.basis.clone().map_or(x, |basis| net.plan.change_basis(x, basis));
        let [logits] = net.plan.project(x, [self.layer]);
        let Some(cap) = self.cap else { return logits };
        let bounded = net.plan.activate(Activation::Tanh, logits);
        net.plan.scale(bounded, cap)
    }
}

#[derive(Clone, Default)]
pub struct Trace {
    /// Whether the last layer must take every token, and not only the outputs.
    pub keeps_all_rows: bool,
    pub embedding: Option<Embedding>,
    /// The residual stream before each layer.
    pub layer_inputs: Vec<Value>,
    /// That after the last, and its norm.
    pub last: Option<(Value, Norm)>,
    /// In its place, where there are several.
    pub last_streams: Option<Value>,
    /// With no adapter.
    pub unembedding: Option<Unembedding>,
    /// The caches that a head may read: that of the last layer with no window, and that of the last with one.
    pub caches: [Option<Cache>; 2],
}
