//! Translates gfx9's and gfx12's names and cache policies to gfx11's, where the instruction does the same.

use super::syntax::Statement;
use crate::target::Generation;

/// Gives `None` for an instruction that would be mistaken for another.
pub fn translate(s: &mut Statement) -> Option<()> {
    match s.generation {
        Generation::Gfx9 => from_gfx9(s)?,
        Generation::Gfx11 => {}
        Generation::Gfx12 => from_gfx12(s),
    }
    Some(())
}

fn from_gfx12(s: &mut Statement) {
    s.modifier("scope");
    if s.modifier("th").is_some_and(|hint| hint.ends_with("_RETURN")) {
        s.set_flag("glc");
    }
    s.name = match s.name.as_str() {
        "s_add_co_i32" => "s_add_i32".into(),
        "s_sub_co_i32" => "s_sub_i32".into(),
        "s_add_co_u32" => "s_add_u32".into(),
        "s_sub_co_u32" => "s_sub_u32".into(),
        "s_add_co_ci_u32" => "s_addc_u32".into(),
        "s_sub_co_ci_u32" => "s_subb_u32".into(),
        "s_addk_co_i32" => "s_addk_i32".into(),
        "v_mad_co_u64_u32" => "v_mad_u64_u32".into(),
        "v_mad_co_i64_i32" => "v_mad_i64_i32".into(),
        // The minima and maxima that pass over a NaN, as all of gfx11's do.
        name => name.replace("_num_f", "_f"),
    };
}

fn from_gfx9(s: &mut Statement) -> Option<()> {
    // With ECC, which every MI300 has, these clear the half that gfx11's keep. The compiler then avoids them.
    if s.name.contains("_d16") && (s.name.contains("_load_") || s.name.contains("_read_")) {
        return None;
    }
    s.flag("sc1");
    s.flag("nt");
    if s.flag("sc0") {
        s.set_flag("glc");
    }
    if s.name.starts_with("ds_cmpst_") {
        // Here the value to compare with comes before the new one.
        let last = s.operands.len().checked_sub(1)?;
        s.operands.swap(last.checked_sub(1)?, last);
    }
    s.clears_high_half = !keeps_other_half(&s.name);
    s.name = match gfx9_alu_name(&s.name) {
        Some(name) => name.into(),
        None => {
            gfx9_atomic_name(&s.name).unwrap_or_else(|| s.name.split('_').map(gfx9_word).collect::<Vec<_>>().join("_"))
        }
    };
    Some(())
}

/// True for the 16-bit instructions that gfx9 gave an `op_sel`. The older ones clear their destination's high half.
fn keeps_other_half(name: &str) -> bool {
    let starts = ["v_min3_", "v_max3_", "v_med3_", "v_fma_mix"];
    let names = ["v_add_i16", "v_sub_i16", "v_mad_i16", "v_mad_u16", "v_fma_f16", "v_div_fixup_f16"];
    names.contains(&name) || starts.iter().any(|start| name.starts_with(start))
}

fn gfx9_alu_name(name: &str) -> Option<&'static str> {
    Some(match name {
        "s_flbit_i32" => "s_cls_i32",
        "s_flbit_i32_b32" => "s_clz_i32_u32",
        "s_flbit_i32_b64" => "s_clz_i32_u64",
        "v_accvgpr_read_b32" | "v_accvgpr_write_b32" | "v_accvgpr_mov_b32" => "v_mov_b32",
        "v_add_u32" => "v_add_nc_u32",
        "v_sub_u32" => "v_sub_nc_u32",
        "v_subrev_u32" => "v_subrev_nc_u32",
        "v_add_i32" => "v_add_nc_i32",
        "v_sub_i32" => "v_sub_nc_i32",
        "v_add_u16" => "v_add_nc_u16",
        "v_sub_u16" => "v_sub_nc_u16",
        "v_add_i16" => "v_add_nc_i16",
        "v_sub_i16" => "v_sub_nc_i16",
        "v_addc_co_u32" => "v_add_co_ci_u32",
        "v_subb_co_u32" => "v_sub_co_ci_u32",
        "v_subbrev_co_u32" => "v_subrev_co_ci_u32",
        "v_ffbh_u32" => "v_clz_i32_u32",
        "v_ffbl_b32" => "v_ctz_i32_b32",
        "v_ffbh_i32" => "v_cls_i32",
        "v_mad_legacy_u16" => "v_mad_u16",
        "v_mad_legacy_i16" => "v_mad_i16",
        "v_fma_legacy_f16" => "v_fma_f16",
        "v_div_fixup_legacy_f16" => "v_div_fixup_f16",
        "v_mul_legacy_f32" => "v_mul_dx9_zero_f32",
        "v_cvt_flr_i32_f32" => "v_cvt_floor_i32_f32",
        "v_cvt_rpi_i32_f32" => "v_cvt_nearest_i32_f32",
        "v_cvt_pkrtz_f16_f32" => "v_cvt_pk_rtz_f16_f32",
        "v_dot2c_f32_f16" => "v_dot2acc_f32_f16",
        _ => return None,
    })
}

/// gfx9 leaves the type out of an atomic on integers, and marks those on 64 bits with `_x2`.
fn gfx9_atomic_name(name: &str) -> Option<String> {
    let (space, operation) = name.split_once("_atomic_")?;
    let (operation, bits) = operation.strip_suffix("_x2").map_or((operation, 32), |operation| (operation, 64));
    let (operation, letter) = match operation {
        "swap" | "cmpswap" | "and" | "or" | "xor" => (operation, 'b'),
        "add" | "sub" | "inc" | "dec" => (operation, 'u'),
        "umin" | "umax" => (&operation[1..], 'u'),
        "smin" | "smax" => (&operation[1..], 'i'),
        _ => return None,
    };
    Some(format!("{space}_atomic_{operation}_{letter}{bits}"))
}

/// A part of a name, between underscores.
fn gfx9_word(word: &str) -> &str {
    match word {
        "andn1" => "and_not0",
        "andn2" => "and_not1",
        "orn1" => "or_not0",
        "orn2" => "or_not1",
        "ff1" => "ctz",
        "tru" => "t",
        "read" => "load",
        "read2" => "load_2addr",
        "read2st64" => "load_2addr_stride64",
        "write" => "store",
        "write2" => "store_2addr",
        "write2st64" => "store_2addr_stride64",
        "wrxchg" => "storexchg",
        "cmpst" => "cmpstore",
        "byte" => "b8",
        "ubyte" => "u8",
        "sbyte" => "i8",
        "short" => "b16",
        "ushort" => "u16",
        "sshort" => "i16",
        "dword" => "b32",
        "dwordx2" => "b64",
        "dwordx3" => "b96",
        "dwordx4" => "b128",
        "dwordx8" => "b256",
        "dwordx16" => "b512",
        _ => word,
    }
}
