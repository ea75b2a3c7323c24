//! Weight layouts, and where their bytes come from.
//!
//! A weight stays at its source until a back end reads it, a slice at a time, into its own packing. So the process
//! never holds a second copy.

use std::fmt;
use std::sync::Arc;

use crate::{Affine, DType, Error, Fp8, Result};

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
    /// Unsigned codes, each standing for `scale * code + bias`.
    Affine(Affine),
    /// Eight-bit floats, each times a scale.
    Fp8(Fp8),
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
            Self::Affine(affine) => rows as u64 * affine.row_bytes(cols) as u64,
            Self::Fp8(fp8) => rows as u64 * fp8.row_bytes(cols) as u64,
        }
    }

    /// Whether one kernel reads both: they differ in no more than a whole matrix's scale.
    pub fn is_like(self, other: Self) -> bool {
        self == other || matches!((self, other), (Self::Ternary(_), Self::Ternary(_)))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(dtype) => dtype.fmt(f),
            Self::Ternary(_) => f.write_str("ternary"),
            Self::Affine(affine) => affine.fmt(f),
            Self::Fp8(fp8) => fp8.fmt(f),
        }
    }
}

/// A weight matrix with one row per output and one column per input, or a stack of them.
#[derive(Clone)]
pub struct Matrix {
    /// The matrices in the stack, which is one unless they are experts. Ternary experts have an affine layout.
    pub experts: usize,
    /// Outputs, of each.
    pub rows: usize,
    /// Inputs.
    pub cols: usize,
    /// The meaning of `data`.
    pub layout: Layout,
    /// `layout.bytes(rows, cols)` bytes for each expert in turn.
    pub data: Arc<dyn ByteSource>,
}

impl Matrix {
    /// A single matrix.
    pub fn new(rows: usize, cols: usize, layout: Layout, data: Arc<dyn ByteSource>) -> Self {
        Self { experts: 1, rows, cols, layout, data }
    }

    /// Reads all of the matrix's bytes.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.experts * self.layout.bytes(self.rows, self.cols) as usize];
        self.data.read_at(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// What a product does to its input first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputPrecision {
    /// Nothing, except that a back end may round it to the precision of 16-bit weights. Over affine weights it may
    /// round both sides to `F16`, or the input to int8 with a scale for every 32 columns. Over FP8 weights it may round
    /// both sides to `F16`, or the input as [`Fp8::rounds_input`] says.
    Float,
    /// Quantizes each row to int8, as BitNet was trained. See [`crate::BasicOp::Quantize`].
    Int8,
}
