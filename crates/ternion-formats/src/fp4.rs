//! The scales of four-bit floats: MXFP4's byte of exponent, and NVFP4's records. The table has the floats doubled.

/// The bytes of the bf16 scale that gives `2^(exponent - 127)` times an E2M1 float.
pub fn scale(exponent: u8) -> [u8; 2] {
    // The two smallest are subnormal.
    u16::to_le_bytes(if exponent < 2 { 0x20 << exponent } else { u16::from(exponent - 1) << 7 })
}

/// The record for `scale` times each factor times an E2M1 float.
pub fn record(scale: f32, factors: [u8; 4]) -> [u8; 8] {
    (u64::from((scale / 2.0).to_bits()) | u64::from(u32::from_le_bytes(factors)) << 32).to_le_bytes()
}
