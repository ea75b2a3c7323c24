//! Internal to Ternion.
mod dtype;
mod error;
mod kind;
mod weights;
pub use dtype::DType;
pub use error::{Error, Result};
pub use kind::BackendKind;
pub use weights::{ByteSource, InputPrecision, Layout, Matrix, Projection, TernaryScale, WeightSource};
/// The gate's nonlinearity in a feed-forward block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// `max(x, 0)²`.
    Relu2,
}
