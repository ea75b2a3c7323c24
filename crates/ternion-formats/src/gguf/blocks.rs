//! GGUF's quantized blocks, rearranged as affine rows. No weight changes.

use std::sync::Arc;

use half::f16;
use ternion_plan::{Affine, ByteSource, DType, Form, Lattice, Table};

use super::lattices;
use super::types::Type;
use crate::codes::write_stream;
use crate::{fp4, lazy};

/// The most weights in a block.
pub const LARGEST: usize = 256;

/// What a block holds, as far as its type has these.
pub struct QuantBlock {
    pub codes: [u8; LARGEST],
    /// The bytes of each stored scale, and of its bias.
    terms: [[[u8; 2]; 2]; LARGEST / 32],
    /// Or the block's part of the records.
    factors: [u8; LARGEST / 16],
    /// That of the matrix which the next block belongs to. Only NVFP4 has one.
    matrix_scale: f32,
}

/// The format that `dtype` becomes, unless it is a float or has one scale for the whole tensor.
pub fn format(dtype: Type) -> Option<Affine> {
    let plain = |bits, group| Affine::plain(bits, group, DType::F16);
    Some(match dtype {
        Type::F32 | Type::F16 | Type::BF16 | Type::I2_S | Type::I32 | Type::I64 => return None,
        Type::Q4_0 => Affine::centred(4),
        Type::Q5_0 => Affine::centred(5),
        Type::Q8_0 => Affine::centred(8),
        Type::Q4_1 => plain(4, 32),
        Type::Q5_1 => plain(5, 32),
        Type::Q2_K => Affine::nested(2),
        Type::Q3_K => Affine::nested(3),
        Type::Q4_K => Affine::nested(4),
        Type::Q5_K => Affine::nested(5),
        Type::Q6_K => Affine::nested(6),
        Type::IQ4_NL => Affine::IQ4_NL,
        Type::IQ4_XS => Affine::IQ4_XS,
        Type::MXFP4 => Affine::MXFP4,
        Type::NVFP4 => Affine::NVFP4,
        Type::IQ1_S => Affine::lattice(Lattice::Iq1S),
        Type::IQ1_M => Affine::lattice(Lattice::Iq1M),
        Type::IQ2_XXS => Affine::lattice(Lattice::Iq2Xxs),
        Type::IQ2_XS => Affine::lattice(Lattice::Iq2Xs),
        Type::IQ2_S => Affine::lattice(Lattice::Iq2S),
        Type::IQ3_XXS => Affine::lattice(Lattice::Iq3Xxs),
        Type::IQ3_S => Affine::lattice(Lattice::Iq3S),
        Type::Q1_0 => plain(1, 128),
        Type::TQ1_0 | Type::TQ2_0 | Type::Q2_0_G128 | Type::PQ2_0 | Type::PTQ1_0 => plain(2, 128),
        Type::Q2_0 => plain(2, 64),
    })
}

/// `blocks` as `affine`, which is the format of `dtype`. They are a stack of matrices, each of which has one of `scales` if there are any.
pub fn as_rows(
    blocks: Arc<dyn ByteSource>,
    dtype: Type,
    affine: Affine,
    [rows, cols]: [usize; 2],
    scales: Vec<f32>,
) -> Arc<dyn ByteSource> {
    let ((weights, block_bytes), row_bytes) = (dtype.block(), affine.row_bytes(cols));
    let stored_bytes = cols / weights * block_bytes;
    let [code_bytes, scale_bytes, _, factor_bytes] = affine.row_parts(LARGEST).map(|bytes| bytes * weights / LARGEST);
    lazy::by_rows(row_bytes, move |first, out| {
        let (mut stored, mut block) = (vec![0; out.len() / row_bytes * stored_bytes], QuantBlock::EMPTY);
        blocks.read_at(first * stored_bytes as u64, &mut stored)?;
        for (number, (stored, row)) in
            (first as usize..).zip(stored.chunks(stored_bytes).zip(out.chunks_mut(row_bytes)))
        {
            block.matrix_scale = scales.get(number / rows).copied().unwrap_or(1.0);
            let [codes, scales, biases, factors] = affine.split_row_mut(row, cols);
            factors[cols / weights * factor_bytes..].fill(0);
            for (index, (bytes, codes)) in stored.chunks(block_bytes).zip(codes.chunks_mut(code_bytes)).enumerate() {
                let factors = &mut factors[index * factor_bytes..][..factor_bytes];
                if let Form::Lattice(lattice) = affine.form {
                    lattices::rearrange(lattice, bytes, codes, factors);
                    continue;
                }
                block.read(dtype, bytes);
                write_stream(&block.codes[..weights], affine.bits, codes);
                for (at, [scale, bias]) in (index * scale_bytes..).step_by(2).zip(&block.terms[..scale_bytes / 2]) {
                    scales[at..][..2].copy_from_slice(scale);
                    biases[at..][..2].copy_from_slice(bias);
                }
                factors.copy_from_slice(&block.factors[..factor_bytes]);
            }
        }
        Ok(())
    })
}

impl QuantBlock {
    pub const EMPTY: Self = Self { codes: [0; _], terms: [[[0; 2]; 2]; _], factors: [0; _], matrix_scale: 1.0 };

    /// The first scale, of a type whose scales are f16.
    pub fn scale(&self) -> f32 {
        f16::from_le_bytes(self.terms[0][0]).into()
    }

    /// Takes the place of what it held. `bytes` is one block of `dtype`, which has no lattice.
    pub fn read(&mut self, dtype: Type, bytes: &[u8]) {
        let Self { codes, terms, factors, matrix_scale } = self;
        let half = |at: usize| f16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let pair = |scale: f16, bias: f16| [scale.to_le_bytes(), bias.to_le_bytes()];
        // The code `zero` stands for a weight of zero.
        let centred = |scale: f16, zero: u8| pair(scale, f16::from_f32(-f32::from(zero) * scale.to_f32()));
        match dtype {
            Type::F32 | Type::F16 | Type::BF16 | Type::I32 | Type::I64 => {}
            Type::IQ1_S | Type::IQ1_M | Type::IQ2_XXS | Type::IQ2_XS | Type::IQ2_S | Type::IQ3_XXS | Type::IQ3_S => {}
            Type::Q4_0 => {
                factors[..2].copy_from_slice(&bytes[..2]);
                plane::<4, 16, 0>(&bytes[2..], codes);
            }
            Type::IQ4_NL => {
                terms[0] = centred(half(0), Table::NonLinear.zero());
                plane::<4, 16, 0>(&bytes[2..], codes);
            }
            Type::Q4_1 => {
                terms[0] = pair(half(0), half(2));
                plane::<4, 16, 0>(&bytes[4..], codes);
            }
            Type::Q5_0 | Type::Q5_1 => {
                if dtype == Type::Q5_0 {
                    factors[..2].copy_from_slice(&bytes[..2]);
                } else {
                    terms[0] = pair(half(0), half(2));
                }
                let (high, low) = bytes[bytes.len() - 20..].split_at(4);
                plane::<4, 16, 0>(low, codes);
                plane::<1, 1, 4>(high, codes);
            }
            Type::Q8_0 => {
                factors[..2].copy_from_slice(&bytes[..2]);
                codes.iter_mut().zip(&bytes[2..]).for_each(|(code, signed)| *code = signed ^ 0x80);
            }
            Type::Q2_K => {
                terms[0] = pair(half(80), -half(82));
                factors.copy_from_slice(&bytes[..16]);
                plane::<2, 32, 0>(&bytes[16..80], codes);
            }
            Type::Q3_K => {
                terms[0] = centred(half(108), 4);
                plane::<4, 8, 0>(&bytes[96..104], factors);
                plane::<2, 4, 4>(&bytes[104..108], factors);
                factors.iter_mut().for_each(|factor| *factor = factor.wrapping_sub(32));
                plane::<2, 32, 0>(&bytes[32..96], codes);
                plane::<1, 32, 2>(&bytes[..32], codes);
            }
            Type::Q4_K | Type::Q5_K => {
                terms[0] = pair(half(0), -half(2));
                // Four groups have their six bits in a byte. The others' are its top two, above a half of another byte.
                for (group, of_bias) in (0..4).flat_map(|group| [(group, 0), (group, 1)]) {
                    let byte = bytes[4 + 4 * of_bias + group];
                    let rest = bytes[12 + group] >> (4 * of_bias);
                    factors[2 * group + of_bias] = byte & 63;
                    factors[8 + 2 * group + of_bias] = byte >> 6 << 4 | rest & 15;
                }
                let (high, low) = bytes[16..].split_at(bytes.len() - 16 - 128);
                plane::<4, 32, 0>(low, codes);
                plane::<1, 32, 4>(high, codes);
            }
            Type::Q6_K => {
                terms[0] = centred(half(208), 32);
                factors.copy_from_slice(&bytes[192..208]);
                plane::<4, 64, 0>(&bytes[..128], codes);
                plane::<2, 32, 4>(&bytes[128..192], codes);
            }
            Type::IQ4_XS => {
                let mut raised = [0; 8];
                plane::<4, 1, 0>(&bytes[4..8], &mut raised);
                plane::<2, 1, 4>(&bytes[2..4], &mut raised);
                for (record, &four) in factors.chunks_mut(8).zip(raised.as_chunks::<4>().0) {
                    record[..4].copy_from_slice(&half(0).to_f32().to_le_bytes());
                    record[4..].copy_from_slice(&four.map(|factor| factor.wrapping_sub(32)));
                }
                plane::<4, 16, 0>(&bytes[8..], codes);
            }
            Type::MXFP4 => {
                factors[..2].copy_from_slice(&fp4::scale(bytes[0]));
                plane::<4, 16, 0>(&bytes[1..], codes);
            }
            Type::NVFP4 => {
                // Its factors have no sign, and what would be NaN stands for zero.
                let of_groups = std::array::from_fn(|at| if bytes[at] & 0x7f == 0x7f { 0 } else { bytes[at] & 0x7f });
                factors[..8].copy_from_slice(&fp4::record(*matrix_scale, of_groups));
                plane::<4, 8, 0>(&bytes[4..], codes);
            }
            Type::I2_S => {
                for (codes, shift) in codes.as_chunks_mut::<32>().0.iter_mut().zip([6, 4, 2, 0]) {
                    codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte >> shift & 3);
                }
            }
            Type::TQ1_0 => {
                terms[..2].fill(centred(half(52), 1));
                base_three(&bytes[..32], &mut codes[..160]);
                base_three(&bytes[32..48], &mut codes[160..240]);
                base_three(&bytes[48..52], &mut codes[240..]);
            }
            Type::TQ2_0 => {
                terms[..2].fill(centred(half(64), 1));
                plane::<2, 32, 0>(&bytes[..64], codes);
            }
            Type::Q1_0 => {
                terms[0] = pair(half(0) + half(0), -half(0));
                plane::<1, 1, 0>(&bytes[2..], codes);
            }
            Type::PTQ1_0 => {
                terms[0] = centred(half(26), 1);
                base_three(&bytes[..16], &mut codes[..80]);
                base_three(&bytes[16..24], &mut codes[80..120]);
                base_three(&bytes[24..26], &mut codes[120..128]);
            }
            Type::Q2_0 | Type::Q2_0_G128 | Type::PQ2_0 => {
                terms[0] = centred(half(0), 1);
                plane::<2, 1, 0>(&bytes[2..], codes);
            }
        }
    }
}

/// Reads `WIDTH` bits of each code, which belong at bit `PLACE`, above what has been read already. Every `RUN` bytes
/// hold consecutive runs of `RUN` codes, the first in their lowest bits.
#[inline(always)]
fn plane<const WIDTH: usize, const RUN: usize, const PLACE: usize>(bytes: &[u8], codes: &mut [u8]) {
    for (bytes, runs) in
        bytes.as_chunks::<RUN>().0.iter().zip(codes.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / WIDTH))
    {
        for (index, run) in runs.iter_mut().enumerate() {
            let bits = bytes.map(|byte| (byte >> (index * WIDTH) & ((1 << WIDTH) - 1)) << PLACE);
            *run = std::array::from_fn(|at| if PLACE == 0 { bits[at] } else { run[at] | bits[at] });
        }
    }
}

/// Each byte is a fraction of 256, whose digits belong to consecutive runs of codes.
fn base_three(bytes: &[u8], codes: &mut [u8]) {
    for (run, power) in codes.chunks_mut(bytes.len()).zip([1, 3, 9, 27, 81]) {
        run.iter_mut()
            .zip(bytes)
            .for_each(|(code, byte)| *code = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8);
    }
}
