//! Element types, and conversion between their little-endian bytes and numbers.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
    /// Quantized activations.
    I8,
    /// Token ids and indices.
    U32,
}

impl DType {
    /// The floating-point types.
    pub const FLOATS: [Self; 3] = [Self::F32, Self::F16, Self::BF16];

    /// Bytes per element.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::I8 => 1,
        }
    }

    /// Reads every element of `bytes`, exactly.
    pub fn decode(self, bytes: &[u8]) -> Vec<f64> {
        fn each<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f64) -> Vec<f64> {
            bytes.as_chunks().0.iter().map(|&element| read(element)).collect()
        }
        match self {
            Self::F32 => each(bytes, |b| f32::from_le_bytes(b).into()),
            Self::F16 => each(bytes, |b| f16::from_le_bytes(b).into()),
            Self::BF16 => each(bytes, |b| bf16::from_le_bytes(b).into()),
            Self::I8 => each(bytes, |b| i8::from_le_bytes(b).into()),
            Self::U32 => each(bytes, |b| u32::from_le_bytes(b).into()),
        }
    }

    /// Stores `numbers`, rounded to the nearest element.
    pub fn encode(self, numbers: &[f64]) -> Vec<u8> {
        fn each<const N: usize>(numbers: &[f64], write: impl Fn(f64) -> [u8; N]) -> Vec<u8> {
            numbers.iter().flat_map(|&number| write(number)).collect()
        }
        match self {
            Self::F32 => each(numbers, |n| (n as f32).to_le_bytes()),
            Self::F16 => each(numbers, |n| f16::from_f32(n as f32).to_le_bytes()),
            Self::BF16 => each(numbers, |n| bf16::from_f32(n as f32).to_le_bytes()),
            Self::I8 => each(numbers, |n| (n as i8).to_le_bytes()),
            Self::U32 => each(numbers, |n| (n as u32).to_le_bytes()),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::I8 => "i8",
            Self::U32 => "u32",
        })
    }
}
