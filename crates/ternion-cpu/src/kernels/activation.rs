//! The nonlinearities. The longer ones are calls, so that they do not swell every kernel that has an epilogue.

use std::f32::consts::FRAC_1_SQRT_2;

use ternion_plan::{Activation, ERFC_SERIES, GELU_TANH_SERIES};

use crate::simd::{Simd, VectorMath, vectorized};

#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, x: S::Floats) -> S::Floats {
    match activation {
        Activation::Silu => {
            // Of `e^x` and `e^-x`, this is the one that cannot overflow.
            let small = s.exp(s.zero() - s.abs(x));
            s.if_less(x, s.zero(), x * small, x) / (s.splat(1.0) + small)
        }
        Activation::Sigmoid => sigmoid(s, x),
        Activation::Relu2 => {
            let positive = s.max(s.zero(), x);
            positive * positive
        }
        Activation::Gelu => gelu(s, x),
        Activation::GeluTanh => gelu_tanh(s, x),
        Activation::Tanh => tanh(s, x),
        Activation::ClampedSwish { limit, slope } => clamped_swish(s, x, limit, slope),
        Activation::ClampedPlusOne { limit } => clamped_plus_one(s, x, limit),
    }
}

#[inline(always)]
pub fn gated<S: Simd>(s: S, activation: Activation, gate: S::Floats, up: S::Floats) -> S::Floats {
    let up = if let Some(Activation::ClampedPlusOne { limit }) = activation.of_up() {
        clamped_plus_one(s, up, limit)
    } else {
        up
    };
    activate(s, activation, gate) * up
}

/// A NaN stays.
#[inline(always)]
fn at_most<S: Simd>(s: S, x: S::Floats, limit: f32) -> S::Floats {
    s.if_less(s.splat(limit), x, s.splat(limit), x)
}

#[inline(always)]
fn clamped_plus_one<S: Simd>(s: S, x: S::Floats, limit: f32) -> S::Floats {
    s.if_less(x, s.splat(-limit), s.splat(-limit), at_most(s, x, limit)) + s.splat(1.0)
}

#[inline(never)]
fn clamped_swish<S: Simd>(s: S, x: S::Floats, limit: f32, slope: f32) -> S::Floats {
    vectorized!(s, {
        let x = at_most(s, x, limit);
        x * sigmoid(s, x * s.splat(slope))
    })
}

#[inline(always)]
fn sigmoid<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let small = s.exp(s.zero() - s.abs(x));
    s.if_less(x, s.zero(), small, s.splat(1.0)) / (s.splat(1.0) + small)
}

/// The coefficients are in order of rising powers.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, coefficients: [f32; N], x: S::Floats) -> S::Floats {
    let mut sum = s.splat(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = s.mul_add(sum, x, s.splat(coefficients[power]));
    }
    sum
}

#[inline(never)]
fn gelu<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    vectorized!(s, {
        let z = s.abs(x) * s.splat(FRAC_1_SQRT_2);
        let t = s.splat(2.0) / (s.splat(2.0) + z);
        let tail = s.splat(0.5) * t * s.exp(polynomial(s, ERFC_SERIES, t) - z * z);
        x * s.if_less(x, s.zero(), tail, s.splat(1.0) - tail)
    })
}

#[inline(never)]
fn gelu_tanh<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    vectorized!(s, x * sigmoid(s, x * polynomial(s, GELU_TANH_SERIES, x * x)))
}

#[inline(never)]
fn tanh<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    vectorized!(s, {
        // Near zero, the difference would lose its digits.
        let series = x * polynomial(s, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0], x * x);
        s.if_less(s.abs(x), s.splat(0.25), series, s.mul_add(sigmoid(s, x + x), s.splat(2.0), s.splat(-1.0)))
    })
}
