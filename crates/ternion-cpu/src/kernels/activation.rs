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
        Activation::Gelu => gelu(s, [x])[0],
        Activation::GeluTanh => gelu_tanh(s, [x])[0],
        Activation::Tanh => tanh(s, x),
        Activation::ClampedSwish { limit, slope, .. } => clamped_swish(s, x, limit, slope),
        Activation::Clamped { limit, offset } => clamped(s, x, limit, offset),
        Activation::CappedSwish { limit, .. } => capped_swish(s, x, limit),
        Activation::Capped { limit } => capped(s, x, limit),
    }
}

/// The same for several vectors. GELU is a long chain of instructions, so theirs go in step.
#[inline(always)]
pub fn activate_all<S: Simd, const N: usize>(s: S, activation: Activation, mut x: [S::Floats; N]) -> [S::Floats; N] {
    if activation == Activation::Gelu {
        return gelu(s, x);
    }
    if activation == Activation::GeluTanh {
        return gelu_tanh(s, x);
    }
    for x in &mut x {
        *x = activate(s, activation, *x);
    }
    x
}

/// What a gate with this activation multiplies.
#[inline(always)]
pub fn gated_side<S: Simd>(s: S, activation: Activation, up: S::Floats) -> S::Floats {
    if let Some(Activation::Clamped { limit, offset }) = activation.of_up() {
        clamped(s, up, limit, offset)
    } else if let Some(Activation::Capped { limit }) = activation.of_up() {
        capped(s, up, limit)
    } else {
        up
    }
}

#[inline(always)]
pub fn gated<S: Simd>(s: S, activation: Activation, gate: S::Floats, up: S::Floats) -> S::Floats {
    activate(s, activation, gate) * gated_side(s, activation, up)
}

/// A NaN stays.
#[inline(always)]
fn at_most<S: Simd>(s: S, x: S::Floats, limit: f32) -> S::Floats {
    s.if_less(s.splat(limit), x, s.splat(limit), x)
}

#[inline(always)]
fn clamped<S: Simd>(s: S, x: S::Floats, limit: f32, offset: f32) -> S::Floats {
    s.if_less(x, s.splat(-limit), s.splat(-limit), at_most(s, x, limit)) + s.splat(offset)
}

#[inline(never)]
fn clamped_swish<S: Simd>(s: S, x: S::Floats, limit: f32, slope: f32) -> S::Floats {
    vectorized!(s, {
        let x = at_most(s, x, limit);
        x * sigmoid(s, x * s.splat(slope))
    })
}

#[inline(never)]
fn capped<S: Simd>(s: S, x: S::Floats, limit: f32) -> S::Floats {
    vectorized!(s, tanh(s, x * s.splat(limit.recip())) * s.splat(limit))
}

#[inline(never)]
fn capped_swish<S: Simd>(s: S, x: S::Floats, limit: f32) -> S::Floats {
    vectorized!(s, capped(s, x, limit) * sigmoid(s, x))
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
fn gelu<S: Simd, const N: usize>(s: S, mut x: [S::Floats; N]) -> [S::Floats; N] {
    vectorized!(s, {
        let (mut z, mut t, mut exponents) = (x, x, [s.splat(ERFC_SERIES[ERFC_SERIES.len() - 1]); N]);
        for i in 0..N {
            z[i] = s.abs(x[i]) * s.splat(FRAC_1_SQRT_2);
            t[i] = s.splat(2.0) / (s.splat(2.0) + z[i]);
        }
        for power in (0..ERFC_SERIES.len() - 1).rev() {
            for i in 0..N {
                exponents[i] = s.mul_add(exponents[i], t[i], s.splat(ERFC_SERIES[power]));
            }
        }
        for i in 0..N {
            exponents[i] = exponents[i] - z[i] * z[i];
        }
        let powers = s.exps(exponents);
        for i in 0..N {
            let tail = s.splat(0.5) * t[i] * powers[i];
            x[i] = x[i] * s.if_less(x[i], s.zero(), tail, s.splat(1.0) - tail);
        }
        x
    })
}

#[inline(never)]
fn gelu_tanh<S: Simd, const N: usize>(s: S, mut x: [S::Floats; N]) -> [S::Floats; N] {
    vectorized!(s, {
        for x in &mut x {
            *x = *x * sigmoid(s, *x * polynomial(s, GELU_TANH_SERIES, *x * *x));
        }
        x
    })
}

#[inline(never)]
fn tanh<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    vectorized!(s, {
        // Near zero, the difference would lose its digits.
        let series = x * polynomial(s, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0], x * x);
        s.if_less(s.abs(x), s.splat(0.25), series, s.mul_add(sigmoid(s, x + x), s.splat(2.0), s.splat(-1.0)))
    })
}
