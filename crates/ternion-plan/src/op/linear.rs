//! The operands of products with weights.

use crate::{Activation, Extras, InputPrecision, Layout, Norm, Value, Weight};

/// One of the products that share a [`Linear`]'s input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    /// The matrix, with its own scale.
    pub weight: Weight,
    /// A vector added to the scaled product. A stack of experts has theirs end to end.
    pub bias: Option<Value>,
}

/// What a [`Linear`] does with its products.
#[derive(Clone, Debug, PartialEq)]
pub enum Epilogue {
    /// Stores each segment's in its own value.
    Store(Vec<Value>),
    /// Stores `activation(first) * second`. There are two segments of one shape.
    Gate {
        /// Applied to the first segment.
        activation: Activation,
        /// The result.
        out: Value,
    },
    /// Stores `activation(product)`. There is one segment.
    Activate {
        /// Applied to it.
        activation: Activation,
        /// The result.
        out: Value,
    },
    /// Stores `residual + product`. There is one segment.
    Residual {
        /// The stream that the product joins.
        residual: Value,
        /// The result.
        out: Value,
    },
}

/// Products of one input with up to [`Linear::MAX_SEGMENTS`] matrices, and the ops merged around them.
/// Over ternary weights this is `bitlinear_matmul`.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    /// The input, of any float type.
    pub x: Value,
    /// Applied to the input first.
    pub norm: Option<Norm>,
    /// Applied after the norm.
    pub precision: InputPrecision,
    /// The products. Their layouts are alike: see [`Layout::is_like`].
    pub segments: Vec<Segment>,
    /// What becomes of them.
    pub epilogue: Epilogue,
    /// What else it has taken over.
    pub extras: Extras,
}

impl Linear {
    /// Enough for queries, keys, values and a gate.
    pub const MAX_SEGMENTS: usize = 4;

    /// `x` times `weight`, with nothing merged around it.
    pub fn bare(x: Value, weight: Weight, out: Value) -> Self {
        Self::new(x, InputPrecision::Float, vec![Segment { weight, bias: None }], Epilogue::Store(vec![out]))
    }

    /// With nothing merged before it.
    pub fn new(x: Value, precision: InputPrecision, segments: Vec<Segment>, epilogue: Epilogue) -> Self {
        Self { x, norm: None, precision, segments, epilogue, extras: Extras::default() }
    }

    /// The layout that the segments share, apart from their scales.
    pub fn layout(&self) -> Layout {
        self.segments[0].weight.layout
    }

    /// The values written.
    pub fn outputs(&self) -> &[Value] {
        match &self.epilogue {
            Epilogue::Store(outs) => outs,
            Epilogue::Gate { out, .. } | Epilogue::Activate { out, .. } | Epilogue::Residual { out, .. } => {
                std::slice::from_ref(out)
            }
        }
    }
}
