//! Products with packed matrices, and the ops merged around them.
//!
//! [`input`] prepares the activations once. [`gemv`] or [`gemm`] then drives one register [`tile`] over the weights,
//! which a [`mod@format`] decodes, unless [`lut`], [`paired`] or `amx` is faster. [`affine`] weights have an input and a
//! tile of their own. [`output`] finishes each sum. With experts, the tokens are a step's [`picks`].
//!
//! Integer sums are exact and float sums take their columns in order, so a token's result does not depend on what else
//! is in its step. The exception is a product that may round its input: see [`MOST_UNROUNDED_TOKENS`].

mod affine;
#[cfg(target_arch = "x86_64")]
mod amx;
mod format;
mod gemm;
mod gemv;
mod input;
mod lut;
mod output;
mod paired;
mod picks;
mod streams;
mod tile;
mod unshifted;
mod woven;

use ternion_plan::{Epilogue, Error, InputPrecision, Linear, Result, RowClass, Segment, Value, Weight};

pub use affine::rounding_of_input;
pub use input::InputRows;
pub use output::{Factor, Merge, Outputs};
pub use picks::Picks;
pub use streams::{leads_of_op, leads_of_outputs};

use self::format::{Bf16, Bf16ByBf16, E4m3, F16, F32, Format, Math, TernaryByFloat, TernaryByInt8};
use self::input::{Coding, Input};
use super::Context;
use super::row::Normalizer;
use crate::pool::Pool;
use crate::simd::Simd;
use crate::weights::{Encoding, MatrixShape};
use crate::workspace::Workspace;

/// With more tokens, a processor that multiplies bf16 numbers rounds the input of such weights to that type, if it may. That doubles
/// its speed at the least.
const MOST_UNROUNDED_TOKENS: usize = 64;

/// The kernel for a full step of the class. A short step may run `gemm` where this says `lut`, and so may
/// unusual codes where it says `paired`. A short step of affine weights does without `tiles`.
pub fn name<S: Simd>(s: S, weight: Weight, int8: bool, class: RowClass) -> Option<String> {
    let shape = MatrixShape::of(weight).ok()?;
    let weights = match shape.encoding {
        Encoding::F32 => "f32",
        Encoding::F16 => "f16",
        Encoding::Bf16 => "bf16",
        Encoding::Fp8(_) => "fp8",
        Encoding::Ternary if int8 => "ternary",
        Encoding::Ternary => "ternary_float",
        Encoding::Affine(_) if int8 => return None,
        Encoding::Affine(affine) => &affine::name(affine),
    };
    let is_affine = matches!(shape.encoding, Encoding::Affine(_));
    Some(match class {
        #[cfg(target_arch = "x86_64")]
        RowClass::Many if s.amx().is_some() && (is_affine || int8 && shape.encoding == Encoding::Ternary) => {
            format!("{weights}_tiles")
        }
        _ if is_affine => weights.to_owned(),
        RowClass::One | RowClass::Few => format!("{weights}_gemv"),
        RowClass::Many if int8 && lut::suits::<S>(shape) => format!("{weights}_lut"),
        RowClass::Many if int8 && shape.encoding == Encoding::Ternary && s.has_idle_adders() => {
            format!("{weights}_paired")
        }
        RowClass::Many => format!("{weights}_gemm"),
    })
}

pub fn matmul<S: Simd>(cx: Context<'_, S>, x: Value, weight: Weight, out: Value) -> Result<()> {
    let outputs = Outputs::new(&cx, &[Segment { weight, bias: None }], &[out], Merge::Nothing)?;
    let source = InputRows { may_round: cx.may_round, ..InputRows::read(cx.frame, x)? };
    multiply(cx.simd, cx.pool, cx.workspace, source, &outputs)
}

pub fn linear<S: Simd>(cx: Context<'_, S>, linear: &Linear) -> Result<()> {
    let merge = match linear.epilogue {
        Epilogue::Store(_) => Merge::Nothing,
        Epilogue::Gate { activation, .. } => Merge::Gate(activation),
        Epilogue::Activate { activation, .. } => Merge::Activate(activation),
        Epilogue::Residual { residual, .. } => Merge::Residual(cx.frame.read(residual)?),
    };
    let outputs = Outputs::new(&cx, &linear.segments, linear.outputs(), merge)?;
    let source = InputRows {
        norm: linear.norm.map(|norm| Normalizer::read(cx.frame, norm)).transpose()?,
        quantize: linear.precision == InputPrecision::Int8,
        may_round: cx.may_round,
        ..InputRows::read(cx.frame, linear.x)?
    };
    multiply(cx.simd, cx.pool, cx.workspace, source, &outputs)
}

pub fn multiply<S: Simd>(
    s: S,
    pool: &mut Pool,
    workspace: &mut Workspace,
    source: InputRows<'_>,
    outputs: &Outputs<'_>,
) -> Result<()> {
    let shape = outputs.shape();
    if shape.cols != source.width {
        return Err(Error::Invalid(format!("a matrix of {} columns meets rows of {}", shape.cols, source.width)));
    }
    if source.tokens() == 0 {
        return Ok(());
    }
    let may_round = source.may_round && !source.is_int8() && source.tokens() > MOST_UNROUNDED_TOKENS;
    let rounds = may_round && s.has_bf16_products() && shape.encoding == Encoding::Bf16;
    #[cfg(target_arch = "x86_64")]
    if let Some(amx) = s.amx() {
        match shape.encoding {
            Encoding::Bf16 if rounds => {
                return amx::unscaled::multiply::<Bf16ByBf16>(amx, pool, workspace, (source, Coding::Bf16), outputs);
            }
            Encoding::Ternary if source.is_int8() && RowClass::of(source.tokens()) == RowClass::Many => {
                return amx::unscaled::multiply::<TernaryByInt8>(amx, pool, workspace, (source, Coding::Int8), outputs);
            }
            Encoding::Affine(format) if amx::affine::suits(outputs) => {
                return amx::affine::multiply(amx, pool, workspace, source, format, outputs);
            }
            Encoding::F32
            | Encoding::F16
            | Encoding::Bf16
            | Encoding::Ternary
            | Encoding::Affine(_)
            | Encoding::Fp8(_) => {}
        }
    }
    if rounds {
        let input = &Input::prepare(s, pool, workspace, source, Coding::Bf16)?;
        return gemm::multiply::<S, Bf16ByBf16>(s, pool, input, outputs);
    }
    let multiply = match shape.encoding {
        Encoding::F32 => multiply_as::<S, F32>,
        Encoding::F16 => multiply_as::<S, F16>,
        Encoding::Bf16 => multiply_as::<S, Bf16>,
        Encoding::Fp8(_) => multiply_as::<S, E4m3>,
        Encoding::Ternary if source.is_int8() => multiply_as::<S, TernaryByInt8>,
        Encoding::Ternary => multiply_as::<S, TernaryByFloat>,
        Encoding::Affine(format) => return affine::multiply(s, pool, workspace, source, format, outputs),
    };
    multiply(s, pool, workspace, source, outputs)
}

/// Like [`multiply`] and with the same bits, for those tokens and panels of one dense product that are wanted.
pub fn multiply_some<S: Simd>(
    s: S,
    pool: &mut Pool,
    workspace: &mut Workspace,
    source: InputRows<'_>,
    outputs: &Outputs<'_>,
    is_wanted: impl Fn(usize, usize) -> bool + Sync,
) -> Result<()> {
    let multiply = match outputs.shape().encoding {
        Encoding::F32 => gemv::multiply_some::<S, F32>,
        Encoding::F16 => gemv::multiply_some::<S, F16>,
        Encoding::Bf16 => gemv::multiply_some::<S, Bf16>,
        Encoding::Ternary | Encoding::Affine(_) | Encoding::Fp8(_) => {
            return Err(Error::Invalid("the matrix is not dense".into()));
        }
    };
    let input = &Input::prepare(s, pool, workspace, source, Coding::Float)?;
    multiply(s, pool, input, outputs, &is_wanted);
    Ok(())
}

fn multiply_as<S: Simd, F: Format>(
    s: S,
    pool: &mut Pool,
    workspace: &mut Workspace,
    source: InputRows<'_>,
    outputs: &Outputs<'_>,
) -> Result<()> {
    let class = RowClass::of(outputs.token_counts().max().unwrap_or(0));
    // Quantizing gives no code of -128, which would overflow as the spare code would.
    if F::Math::INTEGER
        && class == RowClass::Many
        && s.has_idle_adders()
        && source.quantize
        && !outputs.has_spare_code()
    {
        let input = &Input::prepare(s, pool, workspace, source, Coding::Capped)?;
        return paired::multiply(s, pool, input, outputs);
    }
    let input =
        &Input::prepare(s, pool, workspace, source, if F::Math::INTEGER { Coding::Int8 } else { Coding::Float })?;
    if class != RowClass::Many {
        gemv::multiply::<S, F>(s, pool, input, outputs);
        return Ok(());
    }
    match F::Math::INTEGER.then(|| lut::task_panels::<S>(pool.threads(), input.tokens(), outputs)).flatten() {
        Some(task_panels) => lut::multiply(s, pool, input, outputs, task_panels),
        None => gemm::multiply::<S, F>(s, pool, input, outputs),
    }
}
