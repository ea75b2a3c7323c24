//! The three instructions around the Newton steps of an IEEE division.
//!
//! `scale` moves the operands away from the ends of the range, and raises a flag if that changes the quotient.
//! `fused_unscale` is the last step, and undoes the change. `fix_up` deals with zeros, infinities and NaNs.

macro_rules! division {
    ($module:ident, $float:ty, scale: $scale:expr, large_gap: $large_gap:expr, tiny: $tiny:expr) => {
        pub mod $module {
            const SCALE: $float = (1u128 << ($scale / 2)) as $float * (1u128 << ($scale / 2)) as $float;
            const FRACTION_BITS: u32 = <$float>::MANTISSA_DIGITS - 1;
            /// An exponent this far below the denominator's leaves less than half the smallest denormal.
            const UNDERFLOW_GAP: i32 = <$float>::MIN_EXP - FRACTION_BITS as i32 - 2;

            #[inline(always)]
            fn exponent(value: $float) -> i32 {
                (value.abs().to_bits() >> FRACTION_BITS) as i32
            }

            /// `value` is the numerator or the denominator.
            #[inline(always)]
            pub fn scale(value: $float, denominator: $float, numerator: $float) -> ($float, bool) {
                let only = |operand: $float, factor: $float| if value == operand { factor } else { 1.0 };
                let has_denormal_reciprocal = denominator.abs() > <$float>::MIN_POSITIVE.recip();
                let has_denormal_quotient = (numerator / denominator).abs() < <$float>::MIN_POSITIVE;
                let (factor, changes_quotient) = if numerator == 0.0 || denominator == 0.0 {
                    (<$float>::NAN, false)
                } else if exponent(numerator) - exponent(denominator) >= $large_gap {
                    (only(denominator, SCALE), true)
                } else if exponent(denominator) == 0 {
                    (SCALE, false)
                } else if has_denormal_reciprocal && has_denormal_quotient {
                    (only(denominator, SCALE.recip()), true)
                } else if has_denormal_reciprocal {
                    (SCALE.recip(), false)
                } else if has_denormal_quotient {
                    (only(numerator, SCALE), true)
                } else {
                    (if exponent(numerator) <= $tiny { SCALE } else { 1.0 }, false)
                };
                (value * factor, changes_quotient)
            }

            /// A scaled quotient is still on its own side of one, which tells the way back.
            #[inline(always)]
            pub fn fused_unscale(a: $float, b: $float, quotient: $float, is_scaled: bool) -> $float {
                let factor = if quotient.abs() >= 2.0 { SCALE } else { SCALE.recip() };
                // In f64, so that a denormal f32 is not first rounded to 24 bits.
                let unscaled = f64::from(a).mul_add(b.into(), quotient.into()) * f64::from(factor);
                if is_scaled { unscaled as $float } else { a.mul_add(b, quotient) }
            }

            #[inline(always)]
            pub fn fix_up(quotient: $float, denominator: $float, numerator: $float) -> $float {
                let is_ordinary = |value: $float| value.is_finite() && value != 0.0;
                let plain = numerator / denominator;
                if !is_ordinary(numerator) || !is_ordinary(denominator) {
                    plain
                } else if exponent(numerator) - exponent(denominator) < UNDERFLOW_GAP {
                    <$float>::copysign(0.0, plain)
                } else {
                    (if quotient.is_finite() { quotient } else { <$float>::INFINITY }).copysign(plain)
                }
            }
        }
    };
}

division!(single, f32, scale: 64, large_gap: 96, tiny: 23);
division!(double, f64, scale: 128, large_gap: 768, tiny: 53);
