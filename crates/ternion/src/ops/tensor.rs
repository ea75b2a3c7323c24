//! The operands and results of ops, held on the host.

use ternion_plan as plan;

use crate::{Error, Result};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
}

impl DType {
    pub(super) fn internal(self) -> plan::DType {
        match self {
            Self::F32 => plan::DType::F32,
            Self::F16 => plan::DType::F16,
            Self::BF16 => plan::DType::BF16,
        }
    }
}

/// An array of floats in row-major order. Ops work along its last axis.
///
/// ```
/// use ternion::ops::{DType, Tensor};
///
/// let rounded = Tensor::new(&[1.0, 1.001, -2.5, 0.0], &[2, 2])?.to_dtype(DType::BF16);
/// assert_eq!(rounded.shape(), [2, 2]);
/// assert_eq!(rounded.to_vec(), [1.0, 1.0, -2.5, 0.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(super) shape: Vec<usize>,
    pub(super) dtype: DType,
    pub(super) bytes: Vec<u8>,
}

impl Tensor {
    /// An `F32` tensor with at least one axis.
    pub fn new(numbers: &[f32], shape: &[usize]) -> Result<Self> {
        let count = shape.iter().try_fold(1usize, |count, &axis| count.checked_mul(axis));
        if shape.is_empty() || count != Some(numbers.len()) {
            return Err(Error::invalid(format!("{} numbers do not fill a tensor of shape {shape:?}", numbers.len())));
        }
        Ok(Self { shape: shape.to_vec(), dtype: DType::F32, bytes: bytemuck::cast_slice(numbers).to_vec() })
    }

    /// A copy with its elements rounded to `dtype`.
    pub fn to_dtype(&self, dtype: DType) -> Self {
        let bytes = dtype.internal().encode(&self.dtype.internal().decode(&self.bytes));
        Self { shape: self.shape.clone(), dtype, bytes }
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of the last axis.
    pub(super) fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// A tensor of this shape and type.
    pub(super) fn with_bytes(&self, bytes: Vec<u8>) -> Self {
        Self { shape: self.shape.clone(), dtype: self.dtype, bytes }
    }

    /// Its elements.
    pub fn to_vec(&self) -> Vec<f32> {
        self.dtype.internal().decode(&self.bytes).into_iter().map(|number| number as f32).collect()
    }
}
