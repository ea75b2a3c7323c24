//! Weights that are eight-bit floats, times a scale.
//!
//! A row is its E4M3 codes, one to a byte, and then its scales as `F32`.

use std::fmt;

/// A format in which a weight is `scale * code`, and a code is a float with four bits of exponent and three of fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fp8 {
    /// Whether there is a scale for every [`Self::BLOCK`] columns, and not one for the whole row.
    pub blocked: bool,
    /// Whether the checkpoint was made for E4M3 inputs too. A back end may then round them so, with a scale for each token.
    pub rounds_input: bool,
}

impl Fp8 {
    /// The columns under one scale of a blocked format. A row's last block may be short.
    pub const BLOCK: usize = 128;
    /// The largest magnitude of a code.
    pub const MAX: f32 = 448.0;

    /// How many scales a row has.
    pub fn scales(self, cols: usize) -> usize {
        if self.blocked { cols.div_ceil(Self::BLOCK) } else { 1 }
    }

    /// The bytes of a whole row.
    pub fn row_bytes(self, cols: usize) -> usize {
        cols + self.scales(cols) * size_of::<f32>()
    }

    /// Each run of a row's codes, with its scale. That is NaN if a code is, so that kernels need not look for those.
    pub fn runs(self, row: &[u8], cols: usize) -> impl Iterator<Item = (&[u8], f32)> {
        let (codes, scales) = row.split_at(cols);
        let runs = codes.chunks(if self.blocked { Self::BLOCK } else { cols.max(1) });
        runs.zip(scales.as_chunks().0).map(|(run, &scale)| {
            let has_nan = run.iter().fold(0, |largest, code| (code & 0x7f).max(largest)) == 0x7f;
            (run, if has_nan { f32::NAN } else { f32::from_le_bytes(scale) })
        })
    }

    /// What a code stands for. There are no infinities.
    pub fn decode(code: u8) -> f32 {
        let (exponent, fraction) = (code >> 3 & 15, code & 7);
        let magnitude = match (exponent, fraction) {
            (15, 7) => f32::NAN,
            (0, _) => f32::from(fraction) / 512.0,
            _ => f32::from(8 + fraction) * f32::from(1_u16 << exponent) / 1024.0,
        };
        if code >> 7 == 0 { magnitude } else { -magnitude }
    }

    /// The nearest code, or the even one of two. Numbers beyond the range get its end.
    pub fn encode(number: f32) -> u8 {
        if number.is_nan() {
            return 0x7f;
        }
        let magnitude = number.abs().min(Self::MAX);
        // Codes of one exponent are evenly spaced, and denormal ones are spaced like the least normal.
        let exponent = (magnitude.to_bits() >> 23).saturating_sub(120).max(1);
        let steps = (magnitude * 1024.0 / (1 << exponent) as f32).round_ties_even() as u32;
        (8 * (exponent - 1) + steps) as u8 | u8::from(number.is_sign_negative()) << 7
    }
}

impl fmt::Display for Fp8 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.blocked { "fp8/128" } else { "fp8" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_stand_for_the_numbers_of_the_standard() {
        let known = [(0x00, 0.0), (0x01, 0.001_953_125), (0x08, 0.015_625), (0x38, 1.0), (0x7e, 448.0), (0xc4, -3.0)];
        assert_eq!(known.map(|(code, _)| Fp8::decode(code)), known.map(|(_, number)| number));
        assert!(Fp8::decode(0x7f).is_nan() && Fp8::decode(0xff).is_nan());
    }

    #[test]
    fn a_number_gets_the_nearest_code_and_a_tie_the_even_one() {
        for code in 0..0x7e {
            let [low, high] = [code, code + 1].map(Fp8::decode);
            let at = |share: f32| Fp8::encode(low + share * (high - low));
            assert_eq!([0.0, 0.49, 0.5, 0.51].map(at), [code, code, code + code % 2, code + 1]);
            assert_eq!(Fp8::encode(-high), (code + 1) | 0x80);
        }
        assert_eq!([1e9, f32::NEG_INFINITY, f32::NAN].map(Fp8::encode), [0x7e, 0xfe, 0x7f]);
    }
}
