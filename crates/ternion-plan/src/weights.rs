//! Weight layouts, and where their bytes come from.
//!
//! A weight stays at its source until a back end reads it, a slice at a time, into its own packing. So the process
//! never holds a second copy.

use std::fmt;
use std::sync::Arc;

use crate::{DType, Error, Result};

/// The bytes of one tensor: part of a file, a vector, or a generator.
pub trait ByteSource: Send + Sync {
    /// Fills `out` with the bytes that start at `offset`.
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()>;
}

impl ByteSource for Vec<u8> {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let bytes = self.get(offset as usize..offset as usize + out.len());
        out.copy_from_slice(bytes.ok_or_else(|| Error::Weights("a weight is shorter than its shape".into()))?);
        Ok(())
    }
}

/// How a matrix is stored at its source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Floats, row after row.
    Dense(DType),
    /// Weights of -1, 0 or 1, stored as the two-bit codes 0, 1 and 2, four to a byte along the output axis.
    /// With `R = ceil(rows / 4)`, weight `(r, c)` is in byte `(r % R) * cols + c`, at shift `2 * (r / R)`.
    /// The unused code 3 reads as 2, as it does in the format's reference.
    Ternary(TernaryScale),
}

/// The one scale of a ternary matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TernaryScale {
    /// The number stored in the checkpoint.
    pub value: f32,
    /// Whether the product is divided by `value` instead of multiplied (`invert_weight_scales`).
    pub inverted: bool,
}

impl TernaryScale {
    /// What the sum over the unscaled weights is multiplied by.
    pub fn multiplier(self) -> f32 {
        if self.inverted { self.value.recip() } else { self.value }
    }
}

impl Layout {
    /// The bytes that a `rows` by `cols` matrix takes at its source.
    pub fn bytes(self, rows: usize, cols: usize) -> u64 {
        match self {
            Self::Dense(dtype) => rows as u64 * cols as u64 * dtype.size() as u64,
            Self::Ternary(_) => rows.div_ceil(4) as u64 * cols as u64,
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(dtype) => dtype.fmt(f),
            Self::Ternary(_) => f.write_str("ternary"),
        }
    }
}

/// A weight matrix with one row per output and one column per input.
#[derive(Clone)]
pub struct Matrix {
    /// Outputs.
    pub rows: usize,
    /// Inputs.
    pub cols: usize,
    /// The meaning of `data`.
    pub layout: Layout,
    /// `layout.bytes(rows, cols)` bytes.
    pub data: Arc<dyn ByteSource>,
}

impl Matrix {
    /// Reads all of the matrix's bytes.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.layout.bytes(self.rows, self.cols) as usize];
        self.data.read_at(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// What a product does to its input first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputPrecision {
    /// Nothing, except that a back end may round it to the precision of 16-bit weights.
    Float,
    /// Quantizes each row to int8, as BitNet was trained. See [`crate::Op::Quantize`].
    Int8,
}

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
