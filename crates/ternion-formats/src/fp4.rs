//! The scales of MXFP4, which GGUF and MLX both store as a byte of exponent.

use half::bf16;
use ternion_plan::Table;

/// The bytes of the scale and the bias that give `2^(exponent - 127)` times an E2M1 float. The table has them doubled.
pub fn terms(exponent: u8) -> [[u8; 2]; 2] {
    // The two smallest are subnormal.
    let scale = bf16::from_bits(if exponent < 2 { 0x20 << exponent } else { u16::from(exponent - 1) << 7 });
    [scale, bf16::from_f32(-scale.to_f32() * f32::from(Table::Fp4.zero()))].map(bf16::to_le_bytes)
}
