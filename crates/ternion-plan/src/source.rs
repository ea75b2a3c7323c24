//! How a model asks for its weights.

use crate::{InputPrecision, Matrix, Result};

/// A linear layer as a checkpoint holds it.
#[derive(Clone)]
pub struct Projection {
    /// The weights.
    pub matrix: Matrix,
    /// Added to the product, after the matrix's scale.
    pub bias: Option<Vec<f32>>,
    /// How the layer was trained to see its input.
    pub precision: InputPrecision,
    /// A norm of its own, which the input passes through first.
    pub norm: Option<InputNorm>,
}

/// The RMS norm inside a [`Projection`].
#[derive(Clone, Debug, PartialEq)]
pub struct InputNorm {
    /// A factor for each column.
    pub weight: Vec<f32>,
    /// Added to the mean square.
    pub eps: f32,
}

/// Named weights. A model asks with the shape that it expects, and a mismatch is an error that names the tensor.
pub trait WeightSource {
    /// The linear layer `module` (such as `model.layers.0.mlp.up_proj`), with its bias if `biased`.
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection>;

    /// The embedding table `module` (such as `model.embed_tokens`), one row per token.
    fn embedding(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix>;

    /// The linear layer `module`, whose outputs choose or weigh experts.
    fn router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix>;

    /// The gate, up and down projections of `block` (such as `model.layers.0.mlp`), however they are stored.
    fn feed_forward(&self, block: &str, hidden: usize, inner: usize, biased: bool) -> Result<[Projection; 3]>;

    /// The gate, up and down stacks of the `count` experts in `block`, however they are stored.
    fn experts(&self, block: &str, count: usize, hidden: usize, inner: usize) -> Result<[Matrix; 3]>;

    /// The weights of the convolution `module`, as `[channel][tap]`.
    fn convolution(&self, module: &str, channels: usize, taps: usize) -> Result<Vec<f32>>;

    /// The one-dimensional tensor `name` (such as `model.norm.weight`). A norm's is what it multiplies by.
    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>>;
}
