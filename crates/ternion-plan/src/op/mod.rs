//! The ops. Every back end has the basic ones; each fused one has a fallback written in them.
//!
//! Values are `F32` and an output shares no memory with an input of its op, unless a field says otherwise.

mod attention;
mod basic;
mod experts;
mod extras;
mod fused;
mod latent;
mod linear;
mod mask;
mod names;
mod norm;
mod operands;
mod penalties;
mod recurrent;
mod rowwise;
mod scoring;
mod selection;

pub use attention::{Attention, Batch, BiasLayout, Cache, CacheType, NewKv, Store};
pub use basic::{Activation, BasicOp, BasisChange, ERFC_SERIES, FROM_SAMPLED, GELU_TANH_SERIES, Operator, Pooling};
pub use experts::{ExpertGroups, Moe, Routing, ScoreFunction, SharedExpert};
pub use extras::{Adapter, Extras, Gating};
pub use fused::FusedOp;
pub use latent::{LatentAppend, LatentAttention};
pub use linear::{Epilogue, Linear, Segment};
pub use mask::Mask;
pub use norm::{Norm, NormInput, NormKind, NormVjp};
pub use operands::Operands;
pub use penalties::{Penalize, PenaltyRow, TokenRecord};
pub use recurrent::{Convolution, NO_SLOT, Rule, Scan, ScanShape, State};
pub use rowwise::Rowwise;
pub use scoring::{LogProb, Query};
pub use selection::{Select, Selection};

/// One step of a plan.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "ops are made once, and most are of the larger kind")]
pub enum Op {
    /// A back end must have a kernel for it.
    Basic(BasicOp),
    /// A back end may decline it, and then runs its [fallback](crate::fallback).
    Fused(FusedOp),
}

impl Op {
    /// Whether a back end that declines it runs its [parts](crate::parts), which may be fused themselves.
    pub fn has_parts(&self) -> bool {
        matches!(self, Self::Fused(FusedOp::LatentAppend(_) | FusedOp::LatentAttention(_)))
    }

    /// Whether it has a form that only a back end which asks for it is given: with a narrowed result, or with [`Extras`].
    pub fn is_by_request(&self) -> bool {
        self.narrowed_result().is_some() || matches!(self, Self::Fused(FusedOp::Linear(it)) if !it.extras.is_empty())
    }
}

impl From<BasicOp> for Op {
    fn from(op: BasicOp) -> Self {
        Self::Basic(op)
    }
}

impl From<FusedOp> for Op {
    fn from(op: FusedOp) -> Self {
        Self::Fused(op)
    }
}
