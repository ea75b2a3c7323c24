//! The scalar ALU. The floating-point instructions are those that gfx11.5 and gfx12 add.

use super::Action;
use super::float::{half_fma, max, min, narrow_toward_zero, transcendental, widen};
use super::integer::{add_carrying, leading_sign_bits, signed_product, sub_borrowing, unsigned_product};
use super::syntax::Statement;
use super::uniform::{binary, bitwise, general, logical, sign_extend_immediate, test, unary, with_scc};
use super::value::{Half, Value};

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    [integer, bits, float].iter().find_map(|decode| decode(name, s))
}

fn integer(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "s_mov_b32" => unary(s, |a: u32| a),
        "s_mov_b64" => unary(s, |a: u64| a),
        "s_movk_i32" => unary(s, |a: i16| i32::from(a)),
        "s_cselect_b32" => with_scc(s, |a: u32, b: u32, scc| (if scc { a } else { b }, scc)),
        "s_cselect_b64" => with_scc(s, |a: u64, b: u64, scc| (if scc { a } else { b }, scc)),
        "s_cmov_b32" => integer("s_cselect_b32", s.reading_destination(2)?),
        "s_cmov_b64" => integer("s_cselect_b64", s.reading_destination(2)?),
        "s_cmovk_i32" => integer("s_cmov_b32", sign_extend_immediate(s)?),
        "s_add_u32" => with_scc(s, |a, b, _| add_carrying(a, b, false)),
        "s_sub_u32" => with_scc(s, |a, b, _| sub_borrowing(a, b, false)),
        "s_addc_u32" => with_scc(s, add_carrying),
        "s_subb_u32" => with_scc(s, sub_borrowing),
        "s_add_i32" => with_scc(s, |a: i32, b: i32, _| a.overflowing_add(b)),
        "s_sub_i32" => with_scc(s, |a: i32, b: i32, _| a.overflowing_sub(b)),
        "s_addk_i32" => integer("s_add_i32", sign_extend_immediate(s)?.reading_destination(1)?),
        "s_add_nc_u64" => binary(s, u64::wrapping_add),
        "s_sub_nc_u64" => binary(s, u64::wrapping_sub),
        "s_mul_u64" => binary(s, u64::wrapping_mul),
        "s_lshl1_add_u32" => shift_and_add(s, 1),
        "s_lshl2_add_u32" => shift_and_add(s, 2),
        "s_lshl3_add_u32" => shift_and_add(s, 3),
        "s_lshl4_add_u32" => shift_and_add(s, 4),
        "s_mul_i32" => binary(s, u32::wrapping_mul),
        "s_mulk_i32" => integer("s_mul_i32", sign_extend_immediate(s)?.reading_destination(1)?),
        "s_mul_hi_u32" => binary(s, |a, b| (unsigned_product(a, b) >> 32) as u32),
        "s_mul_hi_i32" => binary(s, |a, b| (signed_product(a, b) >> 32) as i32),
        "s_min_u32" => with_scc(s, |a: u32, b: u32, _| (a.min(b), a < b)),
        "s_min_i32" => with_scc(s, |a: i32, b: i32, _| (a.min(b), a < b)),
        "s_max_u32" => with_scc(s, |a: u32, b: u32, _| (a.max(b), a >= b)),
        "s_max_i32" => with_scc(s, |a: i32, b: i32, _| (a.max(b), a >= b)),
        "s_abs_i32" => logical(s, |a: i32, ()| a.wrapping_abs()),
        "s_absdiff_i32" => logical(s, |a: i32, b: i32| a.wrapping_sub(b).wrapping_abs()),
        "s_sext_i32_i8" => unary(s, |a: u32| i32::from(a as i8)),
        "s_sext_i32_i16" => unary(s, |a: u32| i32::from(a as i16)),
        _ => None,
    }
}

fn bits(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "s_not_b32" => logical(s, |a: u32, ()| !a),
        "s_not_b64" => logical(s, |a: u64, ()| !a),
        "s_lshl_b32" => logical(s, u32::wrapping_shl),
        "s_lshl_b64" => logical(s, u64::wrapping_shl),
        "s_lshr_b32" => logical(s, u32::wrapping_shr),
        "s_lshr_b64" => logical(s, u64::wrapping_shr),
        "s_ashr_i32" => logical(s, i32::wrapping_shr),
        "s_ashr_i64" => logical(s, i64::wrapping_shr),
        "s_bfe_u32" => logical(s, |a: u32, field: u32| low_bits(a.wrapping_shr(field).into(), field, false) as u32),
        "s_bfe_i32" => logical(s, |a: i32, field: u32| low_bits(a.wrapping_shr(field) as u64, field, true) as u32),
        "s_bfe_u64" => logical(s, |a: u64, field: u32| low_bits(a.wrapping_shr(field), field, false)),
        "s_bfe_i64" => logical(s, |a: i64, field: u32| low_bits(a.wrapping_shr(field) as u64, field, true)),
        "s_bfm_b32" => binary(s, |a: u32, b: u32| (1u32.wrapping_shl(a) - 1).wrapping_shl(b)),
        "s_bfm_b64" => binary(s, |a: u32, b: u32| (1u64.wrapping_shl(a) - 1).wrapping_shl(b)),
        "s_brev_b32" => unary(s, u32::reverse_bits),
        "s_brev_b64" => unary(s, u64::reverse_bits),
        "s_bcnt0_i32_b32" => logical(s, |a: u32, ()| a.count_zeros()),
        "s_bcnt0_i32_b64" => logical(s, |a: u64, ()| a.count_zeros()),
        "s_bcnt1_i32_b32" => logical(s, |a: u32, ()| a.count_ones()),
        "s_bcnt1_i32_b64" => logical(s, |a: u64, ()| a.count_ones()),
        "s_ctz_i32_b32" => unary(s, |a: u32| if a == 0 { u32::MAX } else { a.trailing_zeros() }),
        "s_ctz_i32_b64" => unary(s, |a: u64| if a == 0 { u32::MAX } else { a.trailing_zeros() }),
        "s_clz_i32_u32" => unary(s, |a: u32| if a == 0 { u32::MAX } else { a.leading_zeros() }),
        "s_clz_i32_u64" => unary(s, |a: u64| if a == 0 { u32::MAX } else { a.leading_zeros() }),
        "s_cls_i32" => unary(s, leading_sign_bits),
        "s_bitset0_b32" => binary(s.reading_destination(1)?, |a: u32, bit: u32| a & !1u32.wrapping_shl(bit)),
        "s_bitset1_b32" => binary(s.reading_destination(1)?, |a: u32, bit: u32| a | 1u32.wrapping_shl(bit)),
        "s_bitset0_b64" => binary(s.reading_destination(1)?, |a: u64, bit: u32| a & !1u64.wrapping_shl(bit)),
        "s_bitset1_b64" => binary(s.reading_destination(1)?, |a: u64, bit: u32| a | 1u64.wrapping_shl(bit)),
        "s_bitcmp0_b32" => test(s, |a: u32, bit: u32| a.wrapping_shr(bit) & 1 == 0),
        "s_bitcmp1_b32" => test(s, |a: u32, bit: u32| a.wrapping_shr(bit) & 1 == 1),
        "s_bitcmp0_b64" => test(s, |a: u64, bit: u32| a.wrapping_shr(bit) & 1 == 0),
        "s_bitcmp1_b64" => test(s, |a: u64, bit: u32| a.wrapping_shr(bit) & 1 == 1),
        "s_pack_ll_b32_b16" => binary(s, |a: u32, b: u32| a & 0xffff | b << 16),
        "s_pack_lh_b32_b16" => binary(s, |a: u32, b: u32| a & 0xffff | b & !0xffff),
        "s_pack_hl_b32_b16" => binary(s, |a: u32, b: u32| a >> 16 | b << 16),
        "s_pack_hh_b32_b16" => binary(s, |a: u32, b: u32| a >> 16 | b & !0xffff),
        _ if name.ends_with("_b32") => boolean::<u32>(name.strip_suffix("_b32")?, s),
        _ => boolean::<u64>(name.strip_suffix("_b64")?, s),
    }
}

fn boolean<T: Value>(name: &str, s: &mut Statement) -> Option<Action> {
    let saves_exec = name.ends_with("_saveexec");
    match name.trim_end_matches("_saveexec") {
        "s_and" => bitwise::<T>(s, saves_exec, |a, b| a & b),
        "s_or" => bitwise::<T>(s, saves_exec, |a, b| a | b),
        "s_xor" => bitwise::<T>(s, saves_exec, |a, b| a ^ b),
        "s_nand" => bitwise::<T>(s, saves_exec, |a, b| !(a & b)),
        "s_nor" => bitwise::<T>(s, saves_exec, |a, b| !(a | b)),
        "s_xnor" => bitwise::<T>(s, saves_exec, |a, b| !(a ^ b)),
        "s_and_not0" => bitwise::<T>(s, saves_exec, |a, b| !a & b),
        "s_and_not1" => bitwise::<T>(s, saves_exec, |a, b| a & !b),
        "s_or_not0" => bitwise::<T>(s, saves_exec, |a, b| !a | b),
        "s_or_not1" => bitwise::<T>(s, saves_exec, |a, b| a | !b),
        _ => None,
    }
}

fn float(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "s_add_f32" => binary(s, |a: f32, b: f32| a + b),
        "s_sub_f32" => binary(s, |a: f32, b: f32| a - b),
        "s_mul_f32" => binary(s, |a: f32, b: f32| a * b),
        "s_min_f32" => binary(s, min),
        "s_max_f32" => binary(s, max),
        "s_fmaak_f32" | "s_fmamk_f32" => general(s, |a: f32, b, c, scc| (a.mul_add(b, c), scc)),
        "s_fmac_f32" => float("s_fmaak_f32", s.reading_destination(3)?),
        "s_floor_f32" => unary(s, f32::floor),
        "s_ceil_f32" => unary(s, f32::ceil),
        "s_trunc_f32" => unary(s, f32::trunc),
        "s_rndne_f32" => unary(s, f32::round_ties_even),
        "s_cvt_f32_i32" => unary(s, |a: i32| a as f32),
        "s_cvt_f32_u32" => unary(s, |a: u32| a as f32),
        "s_cvt_i32_f32" => unary(s, |a: f32| a as i32),
        "s_cvt_u32_f32" => unary(s, |a: f32| a as u32),
        "s_cvt_f16_f32" => unary(s, Half),
        "s_cvt_f32_f16" => unary(s, |Half(a)| a),
        "s_cvt_hi_f32_f16" => unary(s, |a: u32| widen(a >> 16)),
        "s_cvt_pk_rtz_f16_f32" => binary(s, |a, b| narrow_toward_zero(a) | narrow_toward_zero(b) << 16),
        // gfx12 runs these on the vector unit, but on scalar registers and whatever EXEC is.
        "v_s_exp_f32" => transcend(s, f32::exp2),
        "v_s_log_f32" => transcend(s, f32::log2),
        "v_s_rcp_f32" => transcend(s, f32::recip),
        "v_s_sqrt_f32" => transcend(s, f32::sqrt),
        "v_s_rsq_f32" => transcend(s, |a| f64::from(a).sqrt().recip() as f32),
        "s_add_f16" => binary(s, |Half(a), Half(b)| Half(a + b)),
        "s_sub_f16" => binary(s, |Half(a), Half(b)| Half(a - b)),
        "s_mul_f16" => binary(s, |Half(a), Half(b)| Half(a * b)),
        "s_min_f16" => binary(s, |Half(a), Half(b)| Half(min(a, b))),
        "s_max_f16" => binary(s, |Half(a), Half(b)| Half(max(a, b))),
        "s_fmac_f16" => {
            general(s.reading_destination(3)?, |Half(a), Half(b), Half(c), scc| (Half(half_fma(a, b, c)), scc))
        }
        _ => None,
    }
}

/// Unlike a true scalar instruction, it takes the modifiers of the sign.
fn transcend(s: &mut Statement, function: fn(f32) -> f32) -> Option<Action> {
    let operand = s.operands.get_mut(1)?;
    let is_absolute = std::mem::take(&mut operand.absolute);
    let is_negated = std::mem::take(&mut operand.negate);
    unary(s, move |a: f32| {
        let a = if is_absolute { a.abs() } else { a };
        transcendental(if is_negated { -a } else { a }, function)
    })
}

/// The low bits of `value`, as many as bits 16 to 22 of `field` say.
fn low_bits(value: u64, field: u32, signed: bool) -> u64 {
    match 64u32.saturating_sub(field >> 16 & 127) {
        64 => 0,
        unused if signed => ((value << unused) as i64 >> unused) as u64,
        unused => value << unused >> unused,
    }
}

fn shift_and_add(s: &mut Statement, shift: u32) -> Option<Action> {
    with_scc(s, move |a: u32, b: u32, _| {
        let sum = (u64::from(a) << shift) + u64::from(b);
        (sum as u32, sum >> 32 != 0)
    })
}
