//! Vector instructions on integers and bits.

use super::Action;
use super::integer::*;
use super::lanewise::{binary, pairwise, ternary, unary};
use super::syntax::{Place, Statement};
use super::value::Lane;
use crate::gpu::wave::VCC;

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    bits(name, s).or_else(|| arithmetic(name, s)).or_else(|| narrow(name, s))
}

fn bits(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "v_mov_b32" => unary(s, |a: u32| a),
        "v_mov_b64" => unary(s, |a: u64| a),
        "v_not_b32" => unary(s, |a: u32| !a),
        "v_and_b32" => binary(s, |a: u32, b: u32| a & b),
        "v_or_b32" => binary(s, |a: u32, b: u32| a | b),
        "v_xor_b32" => binary(s, |a: u32, b: u32| a ^ b),
        "v_xnor_b32" => binary(s, |a: u32, b: u32| !(a ^ b)),
        "v_or3_b32" => ternary(s, |a: u32, b: u32, c: u32| a | b | c),
        "v_xor3_b32" => ternary(s, |a: u32, b: u32, c: u32| a ^ b ^ c),
        "v_and_or_b32" => ternary(s, |a: u32, b: u32, c: u32| a & b | c),
        "v_cndmask_b32" if s.operands.len() == 3 => bits(name, s.with_operand(3, Place::Scalar(VCC))?),
        "v_cndmask_b32" => ternary(s, |a: u32, b: u32, c: bool| if c { b } else { a }),
        "v_lshlrev_b32" => binary(s, |a: u32, b: u32| b.wrapping_shl(a)),
        "v_lshrrev_b32" => binary(s, |a: u32, b: u32| b.wrapping_shr(a)),
        "v_ashrrev_i32" => binary(s, |a: u32, b: i32| b.wrapping_shr(a)),
        "v_lshlrev_b64" => binary(s, |a: u32, b: u64| b.wrapping_shl(a)),
        "v_lshrrev_b64" => binary(s, |a: u32, b: u64| b.wrapping_shr(a)),
        "v_ashrrev_i64" => binary(s, |a: u32, b: i64| b.wrapping_shr(a)),
        "v_lshl_or_b32" => ternary(s, |a: u32, b: u32, c: u32| a.wrapping_shl(b) | c),
        "v_alignbit_b32" => ternary(s, |a: u32, b: u32, c: u16| (join(a, b) >> (c & 31)) as u32),
        "v_alignbyte_b32" => ternary(s, |a: u32, b: u32, c: u16| (join(a, b) >> (8 * (c & 3))) as u32),
        "v_bfe_u32" => ternary(s, |a: u32, b: u32, c: u32| a.wrapping_shr(b) & ones(c)),
        "v_bfe_i32" => ternary(s, |a: i32, b: u32, c: u32| sign_extend(a.wrapping_shr(b), c & 31)),
        "v_bfi_b32" => ternary(s, |a: u32, b: u32, c: u32| a & b | !a & c),
        "v_bfm_b32" => binary(s, |a: u32, b: u32| ones(a).wrapping_shl(b)),
        "v_bfrev_b32" => unary(s, u32::reverse_bits),
        "v_perm_b32" => ternary(s, permute_bytes),
        "v_clz_i32_u32" => unary(s, |a: u32| if a == 0 { u32::MAX } else { a.leading_zeros() }),
        "v_ctz_i32_b32" => unary(s, |a: u32| if a == 0 { u32::MAX } else { a.trailing_zeros() }),
        "v_cls_i32" => unary(s, leading_sign_bits),
        "v_bcnt_u32_b32" => binary(s, |a: u32, b: u32| b.wrapping_add(a.count_ones())),
        "v_mbcnt_lo_u32_b32" => ternary(s, |a: u32, b: u32, Lane(lane)| b.wrapping_add(count_below(a, lane))),
        "v_mbcnt_hi_u32_b32" => {
            ternary(s, |a: u32, b: u32, Lane(lane)| b.wrapping_add(count_below(a, lane.max(32) - 32)))
        }
        _ => None,
    }
}

fn arithmetic(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "v_add_nc_u32" if s.flag("clamp") => binary(s, u32::saturating_add),
        "v_sub_nc_u32" if s.flag("clamp") => binary(s, u32::saturating_sub),
        "v_subrev_nc_u32" if s.flag("clamp") => binary(s, |a: u32, b: u32| b.saturating_sub(a)),
        "v_add_nc_i32" if s.flag("clamp") => binary(s, i32::saturating_add),
        "v_sub_nc_i32" if s.flag("clamp") => binary(s, i32::saturating_sub),
        "v_add_nc_u32" | "v_add_nc_i32" => binary(s, u32::wrapping_add),
        "v_sub_nc_u32" | "v_sub_nc_i32" => binary(s, u32::wrapping_sub),
        "v_subrev_nc_u32" => binary(s, |a: u32, b: u32| b.wrapping_sub(a)),
        "v_add_co_u32" => binary(s, |a: u32, b: u32| add_carrying(a, b, false)),
        "v_sub_co_u32" => binary(s, |a: u32, b: u32| sub_borrowing(a, b, false)),
        "v_subrev_co_u32" => binary(s, |a: u32, b: u32| sub_borrowing(b, a, false)),
        "v_add_co_ci_u32" => ternary(s, add_carrying),
        "v_sub_co_ci_u32" => ternary(s, sub_borrowing),
        "v_subrev_co_ci_u32" => ternary(s, |a: u32, b: u32, c: bool| sub_borrowing(b, a, c)),
        "v_add3_u32" => ternary(s, |a: u32, b: u32, c: u32| a.wrapping_add(b).wrapping_add(c)),
        "v_xad_u32" => ternary(s, |a: u32, b: u32, c: u32| (a ^ b).wrapping_add(c)),
        "v_lshl_add_u32" => ternary(s, |a: u32, b: u32, c: u32| a.wrapping_shl(b).wrapping_add(c)),
        "v_lshl_add_u64" => ternary(s, |a: u64, b: u32, c: u64| (a << (b & 7)).wrapping_add(c)),
        "v_add_lshl_u32" => ternary(s, |a: u32, b: u32, c: u32| a.wrapping_add(b).wrapping_shl(c)),
        "v_sad_u32" => ternary(s, |a: u32, b: u32, c: u32| a.abs_diff(b).wrapping_add(c)),
        "v_mul_lo_u32" => binary(s, u32::wrapping_mul),
        "v_mul_hi_u32" => binary(s, |a: u32, b: u32| (unsigned_product(a, b) >> 32) as u32),
        "v_mul_hi_i32" => binary(s, |a: i32, b: i32| (signed_product(a, b) >> 32) as i32),
        "v_mul_u32_u24" => binary(s, |a: u32, b: u32| u24(a).wrapping_mul(u24(b))),
        "v_mul_i32_i24" => binary(s, |a: i32, b: i32| i24(a).wrapping_mul(i24(b))),
        "v_mul_hi_u32_u24" => binary(s, |a: u32, b: u32| (unsigned_product(u24(a), u24(b)) >> 32) as u32),
        "v_mul_hi_i32_i24" => binary(s, |a: i32, b: i32| (signed_product(i24(a), i24(b)) >> 32) as i32),
        "v_mad_u32_u24" => ternary(s, |a: u32, b: u32, c: u32| u24(a).wrapping_mul(u24(b)).wrapping_add(c)),
        "v_mad_i32_i24" => ternary(s, |a: i32, b: i32, c: i32| i24(a).wrapping_mul(i24(b)).wrapping_add(c)),
        "v_mad_u64_u32" => ternary(s, |a: u32, b: u32, c: u64| with_carry(unsigned_product(a, b).wrapping_add(c), c)),
        "v_mad_i64_i32" => ternary(s, |a: i32, b: i32, c: i64| with_sign(signed_product(a, b), c)),
        "v_min_u32" => binary(s, u32::min),
        "v_max_u32" => binary(s, u32::max),
        "v_min_i32" => binary(s, i32::min),
        "v_max_i32" => binary(s, i32::max),
        "v_min3_u32" => ternary(s, |a: u32, b: u32, c: u32| a.min(b).min(c)),
        "v_max3_u32" => ternary(s, |a: u32, b: u32, c: u32| a.max(b).max(c)),
        "v_min3_i32" => ternary(s, |a: i32, b: i32, c: i32| a.min(b).min(c)),
        "v_max3_i32" => ternary(s, |a: i32, b: i32, c: i32| a.max(b).max(c)),
        "v_minmax_u32" => ternary(s, |a: u32, b: u32, c: u32| a.min(b).max(c)),
        "v_maxmin_u32" => ternary(s, |a: u32, b: u32, c: u32| a.max(b).min(c)),
        "v_minmax_i32" => ternary(s, |a: i32, b: i32, c: i32| a.min(b).max(c)),
        "v_maxmin_i32" => ternary(s, |a: i32, b: i32, c: i32| a.max(b).min(c)),
        "v_med3_u32" => ternary(s, median::<u32>),
        "v_med3_i32" => ternary(s, median::<i32>),
        "v_dot4_u32_u8" => ternary(s, |a, b, c| dot::<8>(a, b, c, [false; 4])),
        "v_dot8_u32_u4" => ternary(s, |a, b, c| dot::<4>(a, b, c, [false; 4])),
        "v_dot4_i32_i8" => ternary(s, |a, b, c| dot::<8>(a, b, c, [true; 4])),
        "v_dot8_i32_i4" => ternary(s, |a, b, c| dot::<4>(a, b, c, [true; 4])),
        "v_dot4c_i32_i8" => arithmetic("v_dot4_i32_i8", s.reading_destination(3)?),
        "v_dot8c_i32_i4" => arithmetic("v_dot8_i32_i4", s.reading_destination(3)?),
        "v_dot4_i32_iu8" => mixed_sign_dot::<8>(s),
        "v_dot8_i32_iu4" => mixed_sign_dot::<4>(s),
        _ => None,
    }
}

fn narrow(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "v_mov_b16" => unary(s, |a: u16| a),
        "v_not_b16" => unary(s, |a: u16| !a),
        "v_and_b16" => binary(s, |a: u16, b: u16| a & b),
        "v_or_b16" => binary(s, |a: u16, b: u16| a | b),
        "v_xor_b16" => binary(s, |a: u16, b: u16| a ^ b),
        "v_cndmask_b16" => ternary(s, |a: u16, b: u16, c: bool| if c { b } else { a }),
        "v_lshlrev_b16" => binary(s, |a: u16, b: u16| b << (a & 15)),
        "v_lshrrev_b16" => binary(s, |a: u16, b: u16| b >> (a & 15)),
        "v_ashrrev_i16" => binary(s, |a: u16, b: i16| b >> (a & 15)),
        "v_add_nc_u16" if s.flag("clamp") => binary(s, u16::saturating_add),
        "v_sub_nc_u16" if s.flag("clamp") => binary(s, u16::saturating_sub),
        "v_add_nc_u16" | "v_add_nc_i16" => binary(s, u16::wrapping_add),
        "v_sub_nc_u16" | "v_sub_nc_i16" => binary(s, u16::wrapping_sub),
        "v_subrev_u16" => binary(s, |a: u16, b: u16| b.wrapping_sub(a)),
        "v_mul_lo_u16" => binary(s, u16::wrapping_mul),
        "v_mad_u16" | "v_mad_i16" => ternary(s, mad16),
        "v_mad_u32_u16" => ternary(s, |a: u16, b: u16, c: u32| c.wrapping_add(u32::from(a) * u32::from(b))),
        "v_mad_i32_i16" => ternary(s, |a: i16, b: i16, c: i32| c.wrapping_add(i32::from(a) * i32::from(b))),
        "v_min_u16" => binary(s, u16::min),
        "v_max_u16" => binary(s, u16::max),
        "v_min_i16" => binary(s, i16::min),
        "v_max_i16" => binary(s, i16::max),
        "v_min3_u16" => ternary(s, |a: u16, b: u16, c: u16| a.min(b).min(c)),
        "v_max3_u16" => ternary(s, |a: u16, b: u16, c: u16| a.max(b).max(c)),
        "v_min3_i16" => ternary(s, |a: i16, b: i16, c: i16| a.min(b).min(c)),
        "v_max3_i16" => ternary(s, |a: i16, b: i16, c: i16| a.max(b).max(c)),
        "v_med3_u16" => ternary(s, median::<u16>),
        "v_med3_i16" => ternary(s, median::<i16>),
        "v_cvt_u32_u16" => unary(s, |a: u16| u32::from(a)),
        "v_cvt_i32_i16" => unary(s, |a: i16| i32::from(a)),
        "v_cvt_pk_u16_u32" => binary(s, |a: u32, b: u32| [a.min(0xffff) as u16, b.min(0xffff) as u16]),
        "v_cvt_pk_i16_i32" => binary(s, |a: i32, b: i32| [a, b].map(|value| value.clamp(-0x8000, 0x7fff) as i16)),
        "v_pk_add_u16" | "v_pk_add_i16" => pairwise(s, u16::wrapping_add),
        "v_pk_sub_u16" | "v_pk_sub_i16" => pairwise(s, u16::wrapping_sub),
        "v_pk_mul_lo_u16" => pairwise(s, u16::wrapping_mul),
        "v_pk_mad_u16" | "v_pk_mad_i16" => {
            ternary(s, |a: [u16; 2], b: [u16; 2], c: [u16; 2]| [mad16(a[0], b[0], c[0]), mad16(a[1], b[1], c[1])])
        }
        "v_pk_lshlrev_b16" => pairwise(s, |a: u16, b: u16| b << (a & 15)),
        "v_pk_lshrrev_b16" => pairwise(s, |a: u16, b: u16| b >> (a & 15)),
        "v_pk_ashrrev_i16" => pairwise(s, |a: i16, b: i16| b >> (a & 15)),
        "v_pk_min_u16" => pairwise(s, u16::min),
        "v_pk_max_u16" => pairwise(s, u16::max),
        "v_pk_min_i16" => pairwise(s, i16::min),
        "v_pk_max_i16" => pairwise(s, i16::max),
        _ => None,
    }
}

/// `neg_lo` says which of the two operands are signed.
fn mixed_sign_dot<const BITS: u32>(s: &mut Statement) -> Option<Action> {
    let signed = s.bits_or("neg_lo", false);
    ternary(s, move |a, b, c| dot::<BITS>(a, b, c, signed))
}
