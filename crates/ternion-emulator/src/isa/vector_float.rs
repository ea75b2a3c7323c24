//! Vector instructions on floating-point numbers.

use std::f64::consts::TAU;

use super::Action;
use super::division::{double, single};
use super::float::*;
use super::lanewise::{binary, pairwise, quaternary, ternary, unary};
use super::syntax::{Place, Statement};
use super::value::{Half, Mixed};
use crate::gpu::wave::VCC;

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    [on_f32, on_f16, on_f64, conversion].iter().find_map(|decode| decode(name, s))
}

fn on_f32(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "v_add_f32" => binary(s, |a: f32, b: f32| a + b),
        "v_sub_f32" => binary(s, |a: f32, b: f32| a - b),
        "v_subrev_f32" => binary(s, |a: f32, b: f32| b - a),
        "v_mul_f32" => binary(s, |a: f32, b: f32| a * b),
        "v_mul_dx9_zero_f32" => binary(s, |a: f32, b: f32| if a == 0.0 || b == 0.0 { 0.0 } else { a * b }),
        "v_fma_f32" | "v_fmaak_f32" | "v_fmamk_f32" => ternary(s, f32::mul_add),
        "v_fmac_f32" => ternary(s.reading_destination(3)?, f32::mul_add),
        "v_min_f32" => binary(s, min),
        "v_max_f32" => binary(s, max),
        "v_min3_f32" => ternary(s, |a, b, c| min(min(a, b), c)),
        "v_max3_f32" => ternary(s, |a, b, c| max(max(a, b), c)),
        "v_minmax_f32" => ternary(s, |a, b, c| max(min(a, b), c)),
        "v_maxmin_f32" => ternary(s, |a, b, c| min(max(a, b), c)),
        "v_med3_f32" => ternary(s, median),
        "v_floor_f32" => unary(s, f32::floor),
        "v_ceil_f32" => unary(s, f32::ceil),
        "v_trunc_f32" => unary(s, f32::trunc),
        "v_rndne_f32" => unary(s, f32::round_ties_even),
        "v_fract_f32" => unary(s, |a: f32| (a - a.floor()).clamp(0.0, 1f32.next_down())),
        "v_ldexp_f32" => binary(s, ldexp),
        "v_frexp_mant_f32" => unary(s, |a: f32| frexp(a.into()).0 as f32),
        "v_frexp_exp_i32_f32" => unary(s, |a: f32| frexp(a.into()).1),
        "v_rcp_f32" | "v_rcp_iflag_f32" => unary(s, |a| transcendental(a, f32::recip)),
        "v_sqrt_f32" => unary(s, |a| transcendental(a, f32::sqrt)),
        "v_rsq_f32" => unary(s, |a| transcendental(a, |a| f64::from(a).sqrt().recip() as f32)),
        "v_exp_f32" => unary(s, |a| transcendental(a, f32::exp2)),
        "v_log_f32" => unary(s, |a| transcendental(a, f32::log2)),
        "v_sin_f32" => unary(s, |turns: f32| (f64::from(turns.fract()) * TAU).sin() as f32),
        "v_cos_f32" => unary(s, |turns: f32| (f64::from(turns.fract()) * TAU).cos() as f32),
        "v_div_scale_f32" => ternary(s, single::scale),
        "v_div_fmas_f32" => quaternary(s.with_operand(4, Place::Scalar(VCC))?, single::fused_unscale),
        "v_div_fixup_f32" => ternary(s, single::fix_up),
        "v_fma_mix_f32" => ternary(s, |Mixed(a), Mixed(b), Mixed(c)| a.mul_add(b, c)),
        "v_dot2_f32_f16" => ternary(s, dot_f16),
        "v_dot2acc_f32_f16" => ternary(s.reading_destination(3)?, dot_f16),
        "v_dot2_f32_bf16" => ternary(s, dot_bf16),
        _ => None,
    }
}

fn on_f16(name: &str, s: &mut Statement) -> Option<Action> {
    let fma = |Half(a), Half(b), Half(c)| Half(half_fma(a, b, c));
    let packed_fma = move |a: [Half; 2], b: [Half; 2], c: [Half; 2]| [fma(a[0], b[0], c[0]), fma(a[1], b[1], c[1])];
    match name {
        "v_add_f16" => binary(s, |Half(a), Half(b)| Half(a + b)),
        "v_sub_f16" => binary(s, |Half(a), Half(b)| Half(a - b)),
        "v_subrev_f16" => binary(s, |Half(a), Half(b)| Half(b - a)),
        "v_mul_f16" => binary(s, |Half(a), Half(b)| Half(a * b)),
        "v_fma_f16" | "v_fmaak_f16" | "v_fmamk_f16" => ternary(s, fma),
        "v_fmac_f16" => ternary(s.reading_destination(3)?, fma),
        "v_fma_mixlo_f16" | "v_fma_mixhi_f16" => ternary(s, |Mixed(a), Mixed(b), Mixed(c)| Half(a.mul_add(b, c))),
        "v_min_f16" => binary(s, |Half(a), Half(b)| Half(min(a, b))),
        "v_max_f16" => binary(s, |Half(a), Half(b)| Half(max(a, b))),
        "v_min3_f16" => ternary(s, |Half(a), Half(b), Half(c)| Half(min(min(a, b), c))),
        "v_max3_f16" => ternary(s, |Half(a), Half(b), Half(c)| Half(max(max(a, b), c))),
        "v_minmax_f16" => ternary(s, |Half(a), Half(b), Half(c)| Half(max(min(a, b), c))),
        "v_maxmin_f16" => ternary(s, |Half(a), Half(b), Half(c)| Half(min(max(a, b), c))),
        "v_med3_f16" => ternary(s, |Half(a), Half(b), Half(c)| Half(median(a, b, c))),
        "v_floor_f16" => unary(s, |Half(a)| Half(a.floor())),
        "v_ceil_f16" => unary(s, |Half(a)| Half(a.ceil())),
        "v_trunc_f16" => unary(s, |Half(a)| Half(a.trunc())),
        "v_rndne_f16" => unary(s, |Half(a)| Half(a.round_ties_even())),
        "v_ldexp_f16" => binary(s, |Half(a), b: i16| Half(ldexp(a, b.into()))),
        "v_rcp_f16" => unary(s, |Half(a)| Half(a.recip())),
        "v_sqrt_f16" => unary(s, |Half(a)| Half(a.sqrt())),
        "v_rsq_f16" => unary(s, |Half(a)| Half(a.sqrt().recip())),
        "v_exp_f16" => unary(s, |Half(a)| Half(a.exp2())),
        "v_log_f16" => unary(s, |Half(a)| Half(a.log2())),
        "v_div_fixup_f16" => ternary(s, |Half(a), Half(b), Half(c)| Half(single::fix_up(a, b, c))),
        "v_pack_b32_f16" => binary(s, |a: Half, b: Half| [a, b]),
        "v_pk_add_f16" => pairwise(s, |Half(a), Half(b)| Half(a + b)),
        "v_pk_mul_f16" => pairwise(s, |Half(a), Half(b)| Half(a * b)),
        "v_pk_min_f16" => pairwise(s, |Half(a), Half(b)| Half(min(a, b))),
        "v_pk_max_f16" => pairwise(s, |Half(a), Half(b)| Half(max(a, b))),
        "v_pk_fma_f16" => ternary(s, packed_fma),
        "v_pk_fmac_f16" => ternary(s.reading_destination(3)?, packed_fma),
        _ => None,
    }
}

fn on_f64(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "v_add_f64" => binary(s, |a: f64, b: f64| a + b),
        "v_mul_f64" => binary(s, |a: f64, b: f64| a * b),
        "v_fma_f64" => ternary(s, f64::mul_add),
        "v_fmac_f64" => ternary(s.reading_destination(3)?, f64::mul_add),
        "v_min_f64" => binary(s, |a: f64, b: f64| if a == b && a.is_sign_negative() { a } else { b.min(a) }),
        "v_max_f64" => binary(s, |a: f64, b: f64| if a == b && a.is_sign_positive() { a } else { b.max(a) }),
        "v_floor_f64" => unary(s, f64::floor),
        "v_ceil_f64" => unary(s, f64::ceil),
        "v_trunc_f64" => unary(s, f64::trunc),
        "v_rndne_f64" => unary(s, f64::round_ties_even),
        "v_fract_f64" => unary(s, |a: f64| (a - a.floor()).clamp(0.0, 1f64.next_down())),
        "v_ldexp_f64" => binary(s, ldexp_f64),
        "v_frexp_mant_f64" => unary(s, |a| frexp(a).0),
        "v_frexp_exp_i32_f64" => unary(s, |a| frexp(a).1),
        "v_rcp_f64" => unary(s, f64::recip),
        "v_sqrt_f64" => unary(s, f64::sqrt),
        "v_rsq_f64" => unary(s, |a: f64| a.sqrt().recip()),
        "v_div_scale_f64" => ternary(s, double::scale),
        "v_div_fmas_f64" => quaternary(s.with_operand(4, Place::Scalar(VCC))?, double::fused_unscale),
        "v_div_fixup_f64" => ternary(s, double::fix_up),
        _ => None,
    }
}

/// Conversions to integers truncate, saturate, and take NaN to zero, as Rust's do.
fn conversion(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "v_cvt_f32_i32" => unary(s, |a: i32| a as f32),
        "v_cvt_f32_u32" => unary(s, |a: u32| a as f32),
        "v_cvt_i32_f32" => unary(s, to_i32),
        "v_cvt_u32_f32" => unary(s, |a: f32| a as u32),
        "v_cvt_floor_i32_f32" => unary(s, |a: f32| to_i32(a.floor())),
        "v_cvt_nearest_i32_f32" => unary(s, |a: f32| to_i32((a + 0.5).floor())),
        "v_cvt_f32_ubyte0" => unary(s, |a: u32| f32::from(a as u8)),
        "v_cvt_f32_ubyte1" => unary(s, |a: u32| f32::from((a >> 8) as u8)),
        "v_cvt_f32_ubyte2" => unary(s, |a: u32| f32::from((a >> 16) as u8)),
        "v_cvt_f32_ubyte3" => unary(s, |a: u32| f32::from((a >> 24) as u8)),
        "v_cvt_f32_f16" => unary(s, |Half(a)| a),
        "v_cvt_f16_f32" => unary(s, Half),
        "v_cvt_pk_rtz_f16_f32" => binary(s, |a, b| narrow_toward_zero(a) | narrow_toward_zero(b) << 16),
        "v_cvt_f16_i16" => unary(s, |a: i16| Half(a.into())),
        "v_cvt_f16_u16" => unary(s, |a: u16| Half(a.into())),
        "v_cvt_i16_f16" => unary(s, |Half(a)| a as i16),
        "v_cvt_u16_f16" => unary(s, |Half(a)| a as u16),
        "v_cvt_f64_f32" => unary(s, |a: f32| f64::from(a)),
        "v_cvt_f32_f64" => unary(s, |a: f64| a as f32),
        "v_cvt_f64_i32" => unary(s, |a: i32| f64::from(a)),
        "v_cvt_f64_u32" => unary(s, |a: u32| f64::from(a)),
        "v_cvt_i32_f64" => unary(s, |a: f64| a as i32),
        "v_cvt_u32_f64" => unary(s, |a: f64| a as u32),
        _ => None,
    }
}

#[inline(always)]
fn dot_f16(a: [Half; 2], b: [Half; 2], sum: f32) -> f32 {
    a[1].0.mul_add(b[1].0, a[0].0.mul_add(b[0].0, sum))
}

#[inline(always)]
fn dot_bf16(a: [u16; 2], b: [u16; 2], sum: f32) -> f32 {
    let wide = |bits: u16| f32::from_bits(u32::from(bits) << 16);
    wide(a[1]).mul_add(wide(b[1]), wide(a[0]).mul_add(wide(b[0]), sum))
}
