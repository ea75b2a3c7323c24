//! What sets gfx9, gfx12 and the 16-bit halves of gfx11's registers apart.

use super::*;
use crate::gpu::wave::{POISON, VCC};

const fn bits(value: f32) -> u32 {
    value.to_bits()
}

/// With v1 to v3 as given, and 0xaaaa_bbbb in v4 beforehand, each leaves the expected value in v4.
fn check(generation: Generation, cases: &[(&str, [u32; 3], u32)]) {
    for &(assembly, inputs, expected) in cases {
        let mut wave = wave(generation.wave_size() as usize);
        for (register, value) in (1..).zip(inputs.into_iter().chain([0xaaaa_bbbb])) {
            set(&mut wave, register, |_| value);
        }
        run_as(generation, &mut wave, assembly);
        assert!(get(&wave, 4).iter().all(|&word| word == expected), "{assembly}: {:#x}", get(&wave, 4)[0]);
    }
}

#[test]
fn true16_operands_name_halves_of_registers() {
    let cases = [
        ("v_mov_b16_e32 v4.h, v1.l", [0x1111_2222, 0, 0], 0x2222_bbbb),
        ("v_add_nc_u16 v4.l, v1.h, v2.l op_sel:[1,0,0]", [0x0005_0001, 0x0007_0002, 0], 0xaaaa_0007),
        ("v_cvt_f32_f16_e32 v4, v1.h", [0x4200_3c00, 0, 0], bits(3.0)),
        ("v_cvt_f16_f32_e32 v4.h, v1", [bits(-2.0), 0, 0], 0xc000_bbbb),
        ("v_mul_f16_e64 v4.l, -v1.h, |v2.l|", [0x4000_0000, 0xc200, 0], 0xaaaa_c600),
        ("v_fmac_f16_e32 v3.h, v1.l, v2.l\nv_mov_b32_e32 v4, v3", [0x4000, 0x4200, 0x3c00_1234], 0x4700_1234),
        ("v_swap_b16 v4.l, v4.h", [0; 3], 0xbbbb_aaaa),
        ("v_cmp_eq_u16_e32 vcc_lo, v1.h, v2.l\nv_cndmask_b16 v4.l, 0, 1, vcc_lo", [0x7_0001, 7, 0], 0xaaaa_0001),
    ];
    check(Gfx11, &cases);
    assert!(try_run(&mut wave(32), "v_add_f32_e32 v1, v2.h, v3").is_err());
}

#[test]
fn m0_indexes_registers() {
    let cases = [
        ("s_mov_b32 m0, 2\nv_movrels_b32_e32 v4, v1", [10, 20, 30], 30),
        ("s_mov_b32 m0, 3\nv_movreld_b32_e32 v1, v2", [10, 20, 30], 20),
        ("s_mov_b32 m0, 1\nv_movrelsd_b32_e32 v3, v1", [10, 20, 30], 20),
        ("s_mov_b32 m0, 255\nv_movrels_b32_e32 v4, v1", [10, 20, 30], POISON),
        ("s_mov_b32 s5, 9\ns_mov_b32 m0, 2\ns_movrels_b32 s0, s3\nv_mov_b32_e32 v4, s0", [0; 3], 9),
        ("s_mov_b32 m0, 2\ns_movreld_b32 s3, 9\nv_mov_b32_e32 v4, s5", [0; 3], 9),
    ];
    check(Gfx11, &cases);
    let cases = [
        ("s_set_gpr_idx_on 2, gpr_idx(SRC0)\nv_mov_b32_e32 v4, v1\ns_set_gpr_idx_off", [10, 20, 30], 30),
        ("s_set_gpr_idx_on 3, gpr_idx(DST)\nv_mov_b32_e32 v1, v2\ns_set_gpr_idx_off", [10, 20, 30], 20),
    ];
    check(Gfx9, &cases);
    let beyond = try_run(&mut wave(32), "s_mov_b32 m0, 255\nv_movreld_b32_e32 v1, v2").unwrap_err();
    assert!(beyond.contains("v256 is beyond"), "{beyond}");
}

#[test]
fn gfx9s_instructions_give_known_values() {
    let cases = [
        ("v_add_u16_e32 v4, v1, v2", [0x0005_0001, 0x0007_0002, 0], 3),
        ("v_cvt_f16_f32_e32 v4, v1", [bits(-2.0), 0, 0], 0xc000),
        ("v_fma_mixlo_f16 v4, v1, v2, 0", [bits(2.0), bits(3.0), 0], 0xaaaa_4600),
        ("v_ffbh_u32_e32 v4, v1", [0x100, 0, 0], 23),
        ("v_dot4c_i32_i8_e32 v3, v1, v2\nv_mov_b32_e32 v4, v3", [0xff02_0100, 0xff03_0405, 1000], 1011),
        ("v_accvgpr_write_b32 a4, v1\nv_accvgpr_mov_b32 a1, a4\nv_accvgpr_read_b32 v4, a1", [77, 0, 0], 77),
        ("v_lshl_add_u64 v[3:4], v[1:2], 4, 0", [0x3000_0000, 1, 0], 0x13),
        ("v_pk_mul_f32 v[3:4], v[1:2], v[2:3] op_sel_hi:[1,0]", [bits(2.0), bits(3.0), bits(5.0)], bits(9.0)),
        ("v_pk_add_f32 v[3:4], v[1:2], v[2:3] neg_hi:[0,1]", [bits(2.0), bits(3.0), bits(5.0)], bits(-2.0)),
        ("v_pk_mov_b32 v[3:4], v[0:1], v[2:3] op_sel:[0,1]", [10, 20, 30], 30),
    ];
    check(Gfx9, &cases);
}

#[test]
fn sdwa_selects_bytes_and_halves() {
    let add =
        |operands, selectors| format!("v_add_u32_sdwa v4, {operands} {selectors} src0_sel:BYTE_1 src1_sel:WORD_1");
    for (assembly, expected) in [
        (add("v1, v2", "dst_sel:DWORD dst_unused:UNUSED_PAD"), 0x101),
        (add("sext(v1), v2", "dst_sel:DWORD dst_unused:UNUSED_PAD"), 1),
        (add("v1, v2", "dst_sel:WORD_1 dst_unused:UNUSED_PAD"), 0x0101_0000),
        (add("v1, v2", "dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE"), 0xaa01_bbbb),
    ] {
        check(Gfx9, &[(&assembly, [0x1122_fe44, 0x0003_0009, 0], expected)]);
    }
}

#[test]
fn gfx9_moves_values_across_all_64_lanes() {
    let mut wave = wave(64);
    set(&mut wave, 1, |lane| (lane ^ 33) * 4);
    let assembly = "ds_bpermute_b32 v2, v1, v0
                    v_mov_b32_dpp v3, v0 wave_shr:1 row_mask:0xf bank_mask:0xf
                    v_mov_b32_dpp v4, v0 row_bcast:31 row_mask:0xc bank_mask:0xf
                    v_cmpx_le_u32_e32 vcc, 40, v0";
    run_as(Gfx9, &mut wave, assembly);
    expect(&wave, 2, |lane| lane ^ 33);
    expect(&wave, 3, |lane| lane.checked_sub(1).unwrap_or(POISON));
    expect(&wave, 4, |lane| if lane < 32 { POISON } else { 31 });
    assert_eq!([wave.pair(VCC), wave.pair(EXEC)], [u64::MAX << 40; 2]);
}

#[test]
fn gfx12s_instructions_give_known_values() {
    let cases = [
        ("v_max_num_f32_e32 v4, v1, v2", [bits(f32::NAN), bits(-1.0), 0], bits(-1.0)),
        ("v_mad_co_u64_u32 v[3:4], null, v1, v2, 0", [1 << 30, 12, 0], 3),
        ("s_mov_b64 s[0:1], -1\ns_add_nc_u64 s[0:1], s[0:1], 1\nv_mov_b32_e32 v4, s1", [0; 3], 0),
        ("s_mov_b32 s0, 4.0\nv_s_rcp_f32 s0, -s0\nv_mov_b32_e32 v4, s0", [0; 3], bits(-0.25)),
    ];
    check(Gfx12, &cases);
}

#[test]
fn gfx12_pauses_at_a_barriers_wait_which_must_follow_its_signal() {
    let outcome = |assembly| {
        let mut wave = wave(32);
        wave.lds.reset(256);
        try_run_as(Gfx12, &mut wave, assembly)
    };
    assert_eq!(outcome("s_barrier_signal -1"), Ok(Pause::Ended));
    assert_eq!(outcome("s_barrier_signal -1\ns_barrier_wait 0xffff"), Ok(Pause::AtBarrier));
    assert!(outcome("s_barrier_wait 0xffff").unwrap_err().contains("must signal"));
    assert!(outcome("s_barrier_signal -1\nds_load_b32 v1, v0").unwrap_err().contains("not modelled"));
}
