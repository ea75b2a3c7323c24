//! Floating-point helpers. They select rather than branch, so that loops over lanes vectorize.

/// The value of the f16 in the low bits.
#[inline(always)]
pub fn widen(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    let rebias = if magnitude >= 0x7c00 { 255 - 31 } else { 127 - 15 };
    let wide = if magnitude < 0x400 { subnormal } else { (magnitude << 13) + (rebias << 23) };
    f32::from_bits(wide | (bits & 0x8000) << 16)
}

/// The bits of the nearest f16, with ties to even.
#[inline(always)]
pub fn narrow(value: f32) -> u32 {
    let magnitude = value.abs().to_bits();
    // Beside 0.5, an f32's last place is a subnormal f16's, so the addition does the rounding.
    let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = (magnitude + 0xfff + (magnitude >> 13 & 1)).wrapping_sub((127 - 15) << 23) >> 13;
    let number = if magnitude < (127 - 14) << 23 { subnormal } else { normal.min(0x7c00) };
    (if value.is_nan() { 0x7e00 | magnitude >> 13 & 0x3ff } else { number }) | value.to_bits() >> 16 & 0x8000
}

/// The bits of the nearest f16 that is no larger in magnitude.
#[inline(always)]
pub fn narrow_toward_zero(value: f32) -> u32 {
    let nearest = narrow(value);
    nearest - u32::from(widen(nearest).abs() > value.abs())
}

/// A fused multiply-add of f16 values, rounded to odd so that narrowing it is as good as rounding once.
#[inline(always)]
pub fn half_fma(a: f32, b: f32, c: f32) -> f32 {
    let exact = f64::from(a) * f64::from(b) + f64::from(c);
    let nearest = exact as f32;
    let is_inexact = exact.is_finite() && f64::from(nearest) != exact;
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > exact.abs());
    f32::from_bits(truncated | u32::from(is_inexact))
}

/// Passes over a NaN, and puts +0 above -0.
#[inline(always)]
pub fn max(a: f32, b: f32) -> f32 {
    if a == b { f32::from_bits(a.to_bits() & b.to_bits()) } else { a.max(b) }
}

#[inline(always)]
pub fn min(a: f32, b: f32) -> f32 {
    if a == b { f32::from_bits(a.to_bits() | b.to_bits()) } else { a.min(b) }
}

#[inline(always)]
pub fn median(a: f32, b: f32, c: f32) -> f32 {
    if a.is_nan() || b.is_nan() || c.is_nan() { min(min(a, b), c) } else { max(min(a, b), min(max(a, b), c)) }
}

/// The transcendental unit takes and gives no denormals, whatever the mode.
#[inline(always)]
pub fn transcendental(value: f32, function: impl Fn(f32) -> f32) -> f32 {
    let flush = |value: f32| if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value };
    flush(function(flush(value)))
}

/// For exponents from -1022 to 1023.
#[inline(always)]
pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[inline(always)]
pub fn ldexp(value: f32, exponent: i32) -> f32 {
    (f64::from(value) * power_of_two(exponent.clamp(-400, 400))) as f32
}

pub fn ldexp_f64(value: f64, exponent: i32) -> f64 {
    // The largest step comes last, so that only it can round to a denormal.
    let last = exponent.clamp(-1022, 1023);
    let middle = (exponent - last).clamp(-1022, 1023);
    value * power_of_two((exponent - last - middle).clamp(-1022, 1023)) * power_of_two(middle) * power_of_two(last)
}

/// A mantissa from 0.5 up to 1, and its exponent. Zeros, infinities and NaNs stay as they are.
pub fn frexp(value: f64) -> (f64, i32) {
    if value == 0.0 || !value.is_finite() {
        return (value, 0);
    }
    let boost = if value.is_subnormal() { 64 } else { 0 };
    let bits = (value * power_of_two(boost)).to_bits();
    (f64::from_bits(bits & !(0x7ff << 52) | 1022 << 52), (bits >> 52 & 0x7ff) as i32 - 1022 - boost)
}

/// As `as i32` does, which is not vectorized.
#[inline(always)]
pub fn to_i32(value: f32) -> i32 {
    const LARGEST: f32 = 2_147_483_520.0;
    let bounded = if value.is_nan() { 0.0 } else { value.clamp(i32::MIN as f32, LARGEST) };
    // SAFETY: it is finite and within range.
    let truncated = unsafe { bounded.to_int_unchecked() };
    if value > LARGEST { i32::MAX } else { truncated }
}
