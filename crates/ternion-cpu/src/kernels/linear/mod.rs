//! Products with packed matrices, and the ops merged around them.
//!
//! [`input`] prepares the activations once. [`gemv`] or [`gemm`] then drives one register [`tile`] over the weights,
//! which a [`mod@format`] decodes, unless [`lut`] is faster. [`output`] finishes each sum. Integer sums are exact and
//! float sums take their columns in order, so a token's result does not depend on what else is in its step.

mod format;
mod gemm;
mod gemv;
mod input;
mod lut;
mod output;
mod tile;

use ternion_plan::{DType, Error, Finish, InputPrecision, Linear, Result, RowClass, Segment, Value, Weight};

pub use tile::PREFETCH_LINES;

use self::format::{Bf16, F16, F32, Format, Math, TernaryByFloat, TernaryByInt8};
use self::input::{Input, Source};
use self::output::{Merge, Outputs};
use super::Context;
use super::row::{Normalizer, Numbers};
use crate::simd::Simd;
use crate::weights::{Encoding, Shape};

/// The kernel for a full step of the class. A short step may run `gemm` where this says `lut`.
pub fn name<S: Simd>(weight: Weight, int8: bool, class: RowClass) -> Option<String> {
    let shape = Shape::new(weight.layout, weight.rows, weight.cols).ok()?;
    let weights = match shape.encoding {
        Encoding::F32 => "f32",
        Encoding::F16 => "f16",
        Encoding::Bf16 => "bf16",
        Encoding::Ternary if int8 => "ternary",
        Encoding::Ternary => "ternary_float",
    };
    Some(match class {
        RowClass::One | RowClass::Few => format!("{weights}_gemv"),
        RowClass::Many if int8 && lut::suits::<S>(shape) => format!("{weights}_lut"),
        RowClass::Many => format!("{weights}_gemm"),
    })
}

pub fn matmul<S: Simd>(cx: Context<'_, S>, x: Value, weight: Weight, out: Value) -> Result<()> {
    let outputs = Outputs::new(&cx, &[Segment { weight, bias: None }], &[out], Merge::Nothing)?;
    let (numbers, tokens) = (Numbers::read(cx.frame, x)?, cx.frame.rows(x));
    let source = Source { numbers, tokens, width: x.width, norm: None, quantize: false };
    multiply(cx, source, x.dtype == DType::I8, &outputs)
}

pub fn linear<S: Simd>(cx: Context<'_, S>, linear: &Linear) -> Result<()> {
    let merge = match linear.finish {
        Finish::Store(_) => Merge::Nothing,
        Finish::Gate { activation, .. } => Merge::Gate(activation),
        Finish::Residual { residual, .. } => Merge::Residual(cx.frame.read(residual)?),
    };
    let outputs = Outputs::new(&cx, &linear.segments, linear.outputs(), merge)?;
    let source = Source {
        numbers: Numbers::read(cx.frame, linear.x)?,
        tokens: cx.frame.rows(linear.x),
        width: linear.x.width,
        norm: linear.norm.map(|norm| Normalizer::read(cx.frame, norm)).transpose()?,
        quantize: linear.precision == InputPrecision::Int8,
    };
    multiply(cx, source, source.quantize, &outputs)
}

fn multiply<S: Simd>(cx: Context<'_, S>, source: Source<'_>, int8: bool, outputs: &Outputs<'_>) -> Result<()> {
    let shape = outputs.shape();
    if shape.cols != source.width {
        return Err(Error::Invalid(format!("a matrix of {} columns meets rows of {}", shape.cols, source.width)));
    }
    match shape.encoding {
        _ if source.tokens == 0 => Ok(()),
        Encoding::F32 => multiply_as::<S, F32>(cx, source, outputs),
        Encoding::F16 => multiply_as::<S, F16>(cx, source, outputs),
        Encoding::Bf16 => multiply_as::<S, Bf16>(cx, source, outputs),
        Encoding::Ternary if int8 => multiply_as::<S, TernaryByInt8>(cx, source, outputs),
        Encoding::Ternary => multiply_as::<S, TernaryByFloat>(cx, source, outputs),
    }
}

fn multiply_as<S: Simd, F: Format>(cx: Context<'_, S>, source: Source<'_>, outputs: &Outputs<'_>) -> Result<()> {
    let input = &Input::prepare::<S, F::Math>(cx.simd, cx.pool, cx.workspace, source)?;
    match RowClass::of(source.tokens) {
        RowClass::One | RowClass::Few => {
            gemv::multiply::<S, F>(cx.simd, cx.pool, input, outputs);
            Ok(())
        }
        RowClass::Many if F::Math::INTEGER && lut::pays::<S>(cx.pool.threads(), source.tokens, outputs) => {
            lut::multiply(cx.simd, cx.pool, input, outputs)
        }
        RowClass::Many => gemm::multiply::<S, F>(cx.simd, cx.pool, input, outputs),
    }
}
