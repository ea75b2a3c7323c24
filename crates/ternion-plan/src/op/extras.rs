//! What a product may take over from its neighbours on a back end that is bound by the waits between ops.

use crate::{Activation, BasisChange, Norm, Value, Weight};

/// Only fusion adds these to a [`crate::Linear`], so a back end that gains nothing from them declines such an op. Its input
/// meets the gating, then its own norm, and then the change of basis.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extras {
    /// See [`Gating`].
    pub gating: Option<Gating>,
    /// Its signs are 1 or -1, and its order moves whole runs of [`Self::RUN`] columns, and repeats none.
    pub change: Option<BasisChange>,
    /// At most one for each segment. They do not go with a change of basis.
    pub adapters: Vec<Adapter>,
}

/// Makes `activation(gate) * norm(x)` of the input `x`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gating {
    /// Applied to the gate.
    pub activation: Activation,
    /// Shaped like the input.
    pub gate: Value,
    /// Of each head.
    pub norm: Option<Norm>,
}

/// Adds `up(scales * down(input))` to a product, with its bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adapter {
    /// The index of that product's segment.
    pub segment: usize,
    /// To the inner columns.
    pub down: Weight,
    /// A factor for each of those: a vector, or a row for each of the input's.
    pub scales: Option<Value>,
    /// Back from them.
    pub up: Weight,
}

impl Extras {
    /// The columns that stay together in a change of basis.
    pub const RUN: usize = 128;

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn values(&self) -> impl Iterator<Item = Value> {
        let gating = self.gating.into_iter().flat_map(|it| [Some(it.gate), it.norm.map(|norm| norm.weight)]);
        let change = self.change.into_iter().flat_map(|it| [it.order, it.signs]);
        gating.chain(change).chain(self.adapters.iter().map(|it| it.scales)).flatten()
    }
}
