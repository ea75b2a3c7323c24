//! GGUF's tensor types: their numbers, names and block sizes.

use std::fmt;

/// How a tensor's weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "these are the names that files and users go by")]
pub enum Type {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
    I2_S,
    TQ1_0,
    TQ2_0,
    Q1_0,
    Q2_0,
    /// Older files have blocks of 128 under the same number.
    Q2_0_G128,
    PQ2_0,
    PTQ1_0,
    /// These two are only for the tables of draft heads.
    I32,
    I64,
}

/// Each type's number, and the weights and the bytes of its blocks. Of two with one number, the first is the usual one.
const TYPES: [(Type, u32, usize, usize); 34] = [
    (Type::F32, 0, 1, 4),
    (Type::F16, 1, 1, 2),
    (Type::BF16, 30, 1, 2),
    (Type::Q4_0, 2, 32, 18),
    (Type::Q4_1, 3, 32, 20),
    (Type::Q5_0, 6, 32, 22),
    (Type::Q5_1, 7, 32, 24),
    (Type::Q8_0, 8, 32, 34),
    (Type::Q2_K, 10, 256, 84),
    (Type::Q3_K, 11, 256, 110),
    (Type::Q4_K, 12, 256, 144),
    (Type::Q5_K, 13, 256, 176),
    (Type::Q6_K, 14, 256, 210),
    (Type::IQ1_S, 19, 256, 50),
    (Type::IQ1_M, 29, 256, 56),
    (Type::IQ2_XXS, 16, 256, 66),
    (Type::IQ2_XS, 17, 256, 74),
    (Type::IQ2_S, 22, 256, 82),
    (Type::IQ3_XXS, 18, 256, 98),
    (Type::IQ3_S, 21, 256, 110),
    (Type::IQ4_NL, 20, 32, 18),
    (Type::IQ4_XS, 23, 256, 136),
    (Type::MXFP4, 39, 32, 17),
    (Type::NVFP4, 40, 64, 36),
    (Type::I2_S, 36, 128, 32),
    (Type::TQ1_0, 34, 256, 54),
    (Type::TQ2_0, 35, 256, 66),
    (Type::Q1_0, 41, 128, 18),
    (Type::Q2_0, 42, 64, 18),
    (Type::Q2_0_G128, 42, 128, 34),
    (Type::PQ2_0, 142, 128, 34),
    (Type::PTQ1_0, 143, 128, 28),
    (Type::I32, 26, 1, 4),
    (Type::I64, 27, 1, 8),
];

const UNSUPPORTED: [(u32, &str); 7] =
    [(9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (28, "F64"), (38, "TL1"), (43, "F8_E4M3")];

/// After the codes of an `I2_S` tensor: its one f32 scale, and padding.
const I2_S_TRAILER_BYTES: u64 = 32;

impl Type {
    /// The type with this number, or else what to call it. BitNet's own engine has TL2 in the place of MXFP4.
    pub fn of(number: u32, in_bitnet: bool) -> Result<Self, String> {
        match TYPES.iter().find(|entry| entry.1 == number) {
            Some((Self::MXFP4, ..)) if in_bitnet => Err("TL2".into()),
            Some(entry) => Ok(entry.0),
            None => Err(match UNSUPPORTED.iter().find(|entry| entry.0 == number) {
                Some(entry) => entry.1.into(),
                None => format!("of an unknown type, number {number}"),
            }),
        }
    }

    /// The weights and the bytes of a block.
    pub fn block(self) -> (usize, usize) {
        let (_, _, weights, bytes) = TYPES[self as usize];
        (weights, bytes)
    }

    /// The size of a tensor, unless its shape is not whole blocks. Only `I2_S` has blocks that run on across rows.
    pub fn bytes(self, shape: &[usize]) -> Option<u64> {
        let (weights, bytes) = self.block();
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?;
        let (run, trailer) = if self == Self::I2_S { (count, I2_S_TRAILER_BYTES) } else { (*shape.last()?, 0) };
        run.is_multiple_of(weights)
            .then(|| ((count / weights) as u64).checked_mul(bytes as u64)?.checked_add(trailer))?
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(if *self == Self::Q2_0_G128 { &Self::Q2_0 } else { self }, f)
    }
}

#[test]
fn the_table_is_in_the_order_of_the_types() {
    assert!(TYPES.iter().enumerate().all(|(index, entry)| entry.0 as usize == index));
}
