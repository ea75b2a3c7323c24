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
}

/// Named weights. A model asks with the shape that it expects, and a mismatch is an error that names the tensor.
pub trait WeightSource {
    /// The linear layer `module` (such as `model.layers.0.mlp.up_proj`), with its bias if `biased`.
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection>;

    /// The embedding table `module` (such as `model.embed_tokens`), one row per token.
    fn embedding(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix>;

    /// The one-dimensional tensor `name` (such as `model.norm.weight`).
    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>>;
}
