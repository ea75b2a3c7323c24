//! Arithmetic on one row, which several kernels share.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use ternion_plan::{DType, Error, Norm, Result, Value};

use crate::disjoint::Disjoint;
use crate::frame::Frame;
use crate::simd::{LANES, Simd, VectorMath, padded, store_lanes, vectorized};

/// Row `index` of a matrix.
#[inline(always)]
pub fn row<T>(matrix: &[T], width: usize, index: usize) -> &[T] {
    &matrix[index * width..][..width]
}

/// A value of any numeric type.
#[derive(Clone, Copy)]
pub enum Numbers<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
    I8(&'a [i8]),
}

impl<'a> Numbers<'a> {
    pub fn read(frame: &Frame<'a>, value: Value) -> Result<Self> {
        let bytes: &[u8] = frame.read(value)?;
        match value.dtype {
            DType::F32 => Ok(Self::F32(cast_slice(bytes))),
            DType::F16 => Ok(Self::F16(cast_slice(bytes))),
            DType::BF16 => Ok(Self::Bf16(cast_slice(bytes))),
            DType::I8 => Ok(Self::I8(cast_slice(bytes))),
            DType::U32 => Err(Error::Invalid(format!("value {} holds indices where numbers are needed", value.id))),
        }
    }

    pub fn len(self) -> usize {
        match self {
            Self::F32(x) => x.len(),
            Self::F16(x) => x.len(),
            Self::Bf16(x) => x.len(),
            Self::I8(x) => x.len(),
        }
    }

    /// Converts row `index`, which is as wide as `out`.
    pub fn widen<S: Simd>(self, s: S, index: usize, out: &mut [f32]) {
        let width = out.len();
        match self {
            Self::F32(x) => out.copy_from_slice(row(x, width, index)),
            Self::F16(x) => widen_f16(s, row(x, width, index), out),
            Self::Bf16(x) => out.iter_mut().zip(row(x, width, index)).for_each(|(out, x)| *out = x.to_f32()),
            Self::I8(x) => out.iter_mut().zip(row(x, width, index)).for_each(|(out, &x)| *out = x.into()),
        }
    }
}

/// An output of any float type, whose rows several threads write.
pub struct FloatRows<'a> {
    bytes: Disjoint<'a, u8>,
    value: Value,
}

/// One row of [`FloatRows`].
pub enum FloatRow<'a> {
    F32(&'a mut [f32]),
    F16(&'a mut [f16]),
    Bf16(&'a mut [bf16]),
}

impl<'a> FloatRows<'a> {
    pub fn write(frame: &Frame<'a>, value: Value) -> Result<Self> {
        if !DType::FLOATS.contains(&value.dtype) {
            return Err(Error::Invalid(format!("value {} holds {} where floats are written", value.id, value.dtype)));
        }
        Ok(Self { bytes: Disjoint::new(frame.write(value)?), value })
    }

    /// # Safety
    /// No other loan of this row may be in use at the same time.
    pub unsafe fn row(&self, index: usize) -> FloatRow<'_> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { self.bytes.part(index * self.value.row_bytes(), self.value.row_bytes()) };
        match self.value.dtype {
            DType::F32 => FloatRow::F32(cast_slice_mut(bytes)),
            DType::F16 => FloatRow::F16(cast_slice_mut(bytes)),
            DType::BF16 => FloatRow::Bf16(cast_slice_mut(bytes)),
            DType::I8 | DType::U32 => unreachable!("`write` takes only floats"),
        }
    }
}

impl FloatRow<'_> {
    /// What it holds now.
    pub fn numbers(&self) -> Numbers<'_> {
        match self {
            Self::F32(x) => Numbers::F32(x),
            Self::F16(x) => Numbers::F16(x),
            Self::Bf16(x) => Numbers::Bf16(x),
        }
    }

    /// Rounds `x` into it.
    pub fn store<S: Simd>(self, s: S, x: &[f32]) {
        vectorized!(
            s,
            match self {
                Self::F32(out) => out.copy_from_slice(x),
                Self::F16(out) => {
                    for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
                        store_lanes(s.narrow_f16(s.load(x)), out);
                    }
                }
                Self::Bf16(out) => out.iter_mut().zip(x).for_each(|(out, &x)| *out = bf16::from_f32(x)),
            }
        )
    }
}

pub fn widen_f16<S: Simd>(s: S, x: &[f16], out: &mut [f32]) {
    vectorized!(s, {
        for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
            s.store(s.widen_f16(&padded(x, f16::ZERO)), out);
        }
    })
}

#[inline(always)]
pub fn mean_product<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = s.zero();
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        sums = s.mul_add(s.load(a), s.load(b), sums);
    }
    s.sum(sums) / a.len() as f32
}

/// A [`Norm`] with its weights at hand.
#[derive(Clone, Copy)]
pub struct Normalizer<'a> {
    weight: &'a [f32],
    eps: f32,
}

impl<'a> Normalizer<'a> {
    pub fn read(frame: &Frame<'a>, norm: Norm) -> Result<Self> {
        Ok(Self { weight: frame.read(norm.weight)?, eps: norm.eps })
    }

    /// Normalizes each part of `x` that is as wide as the weights.
    pub fn apply<S: Simd>(self, s: S, x: &mut [f32]) {
        vectorized!(s, {
            for x in x.chunks_mut(self.weight.len().max(1)) {
                let scale = s.splat((mean_product(s, x, x) + self.eps).sqrt().recip());
                for (x, weight) in x.chunks_mut(LANES).zip(self.weight.chunks(LANES)) {
                    s.store(s.load(x) * scale * s.load(weight), x);
                }
            }
        })
    }
}

/// Does [`ternion_plan::BasicOp::Quantize`] to one row, and returns its step.
pub fn quantize<S: Simd>(s: S, x: &[f32], codes: &mut [i8]) -> f32 {
    vectorized!(s, {
        let mut top = s.splat(1e-5);
        let mut zero_or_nan = s.zero();
        for x in x.chunks(LANES) {
            top = s.max(s.abs(s.load(x)), top);
            zero_or_nan = s.mul_add(s.load(x), s.zero(), zero_or_nan);
        }
        let scale = 127.0 / s.largest(top);
        for (x, codes) in x.chunks(LANES).zip(codes.chunks_mut(LANES)) {
            store_lanes(s.narrow_i8(s.load(x) * s.splat(scale)), codes);
        }
        scale.recip() + s.sum(zero_or_nan)
    })
}
