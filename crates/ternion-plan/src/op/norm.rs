//! The operands of the norms, and of their gradients.

use crate::Value;

/// `x / sqrt(mean(x²) + eps) * weight`, along each row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// A vector as wide as `x`, or as one of its heads where the op allows that.
    pub weight: Value,
    /// Keeps a row of zeros finite.
    pub eps: f32,
}

/// What a row is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// Its standard deviation, once its mean has been taken off.
    Layer,
    /// Its root mean square.
    Rms,
}

/// What a norm and its gradients both start from. With `c` the row, less its mean for [`NormKind::Layer`], the
/// normalized row is `c / sqrt(mean(c²) + eps)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormInput {
    /// Which norm.
    pub kind: NormKind,
    /// Of any float type.
    pub x: Value,
    /// A vector of any float type that multiplies the normalized rows.
    pub weight: Option<Value>,
    /// Keeps a constant row finite.
    pub eps: f32,
}

/// The gradients of a norm's inputs, given that of its output. Each value may be of any float type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormVjp {
    /// What the norm was applied to.
    pub input: NormInput,
    /// The output's gradient, shaped like `x`.
    pub grad: Value,
    /// The gradient of `x`. It may be the same value as `grad`, if that is not scratch.
    pub dx: Value,
    /// The weight's gradient: the sum over the rows of `grad` times the normalized row.
    pub dweight: Option<Value>,
    /// The bias's gradient: the sum over the rows of `grad`.
    pub dbias: Option<Value>,
}
