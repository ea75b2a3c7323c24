use super::*;
use crate::isa::float::{narrow, widen};

const fn bits(value: f32) -> u32 {
    value.to_bits()
}

#[test]
fn vector_instructions_give_known_values() {
    // With v1 to v3 as given, and 0xaaaa_bbbb in v4 beforehand.
    let cases = [
        ("v_subrev_nc_u32_e32 v4, v1, v2", [5, 3, 0], -2i32 as u32),
        ("v_sub_nc_u32_e64 v4, v1, v2 clamp", [3, 5, 0], 0),
        ("v_ashrrev_i32_e32 v4, 36, v1", [0x8000_0000, 0, 0], 0xf800_0000),
        ("v_bfe_i32 v4, v1, 8, 8", [0x8000, 0, 0], -128i32 as u32),
        ("v_alignbit_b32 v4, v1, v2, 8", [0x11, 0x2233_4455, 0], 0x1122_3344),
        ("v_perm_b32 v4, v1, v2, 0xc0d0701", [0x7766_5544, 0x3322_1100, 0], 0x00ff_7711),
        ("v_perm_b32 v4, v1, v2, 0xb0a0908", [0x8000_0000, 0x0000_8000, 0], 0xff00_00ff),
        ("v_mul_i32_i24_e32 v4, v1, v2", [0x12ff_ffff, 7, 0], -7i32 as u32),
        ("v_med3_i32 v4, v1, v2, v3", [9, -4i32 as u32, 2], 2),
        ("v_dot4_i32_iu8 v4, v1, v2, v3 neg_lo:[0,1,0]", [0xff02_0100, 0xff03_0405, 1000], 1000 - 255 + 6 + 4),
        ("v_dot4_i32_iu8 v4, v1, v2, v3 neg_lo:[1,1,0]", [0xff02_0100, 0xff03_0405, 1000], 1000 + 1 + 6 + 4),
        ("v_add_nc_u16 v4, v1, v2 op_sel:[1,0,1]", [0x0005_0001, 0x0007_0002, 0], 0x0007_bbbb),
        ("v_pk_sub_i16 v4, v1, 1 op_sel_hi:[1,0]", [0x0005_0000, 0, 0], 0x0004_ffff),
        ("v_fma_f32 v4, -v1, |v2|, 0.5", [bits(2.0), bits(-3.0), 0], bits(-5.5)),
        ("v_fmamk_f32 v4, v1, 0x40400000, v2", [bits(2.0), bits(1.0), 0], bits(7.0)),
        ("v_add_f32_e64 v4, v1, v2 clamp", [bits(0.75), bits(0.5), 0], bits(1.0)),
        ("v_max_f32_e32 v4, v1, v2", [bits(f32::NAN), bits(-1.0), 0], bits(-1.0)),
        ("v_max_f32_e32 v4, v1, v2", [bits(-0.0), 0, 0], 0),
        ("v_rndne_f32_e32 v4, v1", [bits(2.5), 0, 0], bits(2.0)),
        ("v_exp_f32_e32 v4, v1", [bits(-130.0), 0, 0], 0),
        ("v_ldexp_f32 v4, v1, v2", [bits(1.0), -149i32 as u32, 0], 1),
        ("v_frexp_exp_i32_f32_e32 v4, v1", [bits(8.0), 0, 0], 4),
        ("v_cvt_i32_f32_e32 v4, v1", [bits(3e9), 0, 0], i32::MAX as u32),
        ("v_cvt_i32_f32_e32 v4, v1", [bits(f32::NAN), 0, 0], 0),
        ("v_cvt_f16_f32_e32 v4, v1", [bits(65520.0), 0, 0], 0xaaaa_7c00),
        ("v_cvt_pk_rtz_f16_f32_e32 v4, v1, v2", [bits(65520.0), bits(-1.0009), 0], 0xbc00_7bff),
        ("v_mul_f16_e64 v4, -v1, 2.0", [0x3e00, 0, 0], 0xaaaa_c200),
        ("v_pk_fma_f16 v4, v1, v2, 1.0 op_sel_hi:[1,1,0] neg_hi:[1,0,0]", [0x4000_4000, 0x4200_4400, 0], 0xc500_4880),
        (
            "v_fma_mix_f32 v4, v1, -v2, v3 op_sel:[1,0,0] op_sel_hi:[1,1,0]",
            [0x4000_0000, 0x4200, bits(1.0)],
            bits(-5.0),
        ),
        ("v_fma_mixhi_f16 v4, v1, v2, 0", [bits(2.0), bits(3.0), 0], 0x4600_bbbb),
        ("v_dot2_f32_f16 v4, v1, v2, 1.0", [0x4000_4000, 0x4200_4400, 0], bits(15.0)),
        ("v_cmp_class_f32_e64 s0, v1, 0x90\nv_cndmask_b32_e64 v4, 0, 1, s0", [0x8000_0001, 0, 0], 1),
        ("v_cmp_class_f32_e64 s0, v1, 0x90\nv_cndmask_b32_e64 v4, 0, 1, s0", [bits(1.0), 0, 0], 0),
        ("v_cmp_ngt_f32_e64 s0, v1, v2\nv_cndmask_b32_e64 v4, 0, 1, s0", [bits(f32::NAN), 0, 0], 1),
        ("v_mad_i64_i32 v[3:4], null, v1, v2, -1", [1 << 30, -8i32 as u32, 0], -3i32 as u32),
        ("v_add_f64 v[3:4], -v[1:2], 0x40080000", [0, 0x3ff0_0000, 0], 0x4000_0000),
        ("v_dual_mov_b32 v1, v2 :: v_dual_add_nc_u32 v4, v1, v3", [1, 20, 300], 301),
    ];
    for (assembly, inputs, expected) in cases {
        let mut wave = wave(32);
        for (register, value) in (1..).zip(inputs.into_iter().chain([0xaaaa_bbbb])) {
            set(&mut wave, register, |_| value);
        }
        run(&mut wave, assembly);
        assert_eq!(get(&wave, 4), [expected; 32], "{assembly}");
    }
}

#[test]
fn scalar_instructions_give_known_values() {
    // With s0 and s1 as given, and SCC set beforehand.
    let cases = [
        ("s_add_i32 s0, s0, s1", [i32::MAX as u32, 1], 1 << 31, true),
        ("s_addc_u32 s0, s0, s1", [u32::MAX, 0], 0, true),
        ("s_subb_u32 s0, s0, s1", [5, 4], 0, false),
        ("s_addk_i32 s0, 0xfffe", [5, 0], 3, false),
        ("s_cmpk_lt_i32 s0, 0xffff", [0, 0], 0, false),
        ("s_cmpk_lt_u32 s0, 0xffff", [0, 0], 0, true),
        ("s_bfe_i32 s0, s0, 0x40004", [0xe0, 0], -2i32 as u32, true),
        ("s_lshr_b64 s[0:1], s[0:1], 36", [0, 0x70], 7, true),
        ("s_and_not1_b32 s0, s0, s1", [6, 7], 0, false),
        ("s_bitset1_b32 s0, 4", [1, 0], 17, true),
        ("s_and_saveexec_b32 s0, s1", [0, 0], u32::MAX, false),
        ("s_fmac_f32 s0, s1, 4.0", [bits(1.0), bits(2.0)], bits(9.0), true),
    ];
    for (assembly, inputs, result, scc) in cases {
        let mut wave = wave(32);
        wave.sgprs[..2].copy_from_slice(&inputs);
        wave.scc = true;
        run(&mut wave, assembly);
        assert_eq!((wave.sgprs[0], wave.scc), (result, scc), "{assembly}");
    }
}

#[test]
fn every_f16_widens_exactly_and_ties_round_to_even() {
    assert_eq!([1, 0x3c00, 0xfbff, 0x7c00].map(widen), [2f32.powi(-24), 1.0, -65504.0, f32::INFINITY]);
    for half in 0..0x7bff {
        let middle = (widen(half) + widen(half + 1)) / 2.0;
        let rounded = [widen(half), middle.next_down(), middle, middle.next_up()].map(narrow);
        assert_eq!(rounded, [half, half, half + half % 2, half + 1]);
    }
    assert!(widen(narrow(f32::NAN)).is_nan());
}

#[test]
fn the_compilers_division_is_correctly_rounded_over_the_whole_range() {
    let program = Program::from_assembly(
        Gfx11,
        "v_div_scale_f32 v3, null, v2, v2, v1
         v_rcp_f32_e32 v4, v3
         v_fma_f32 v5, -v3, v4, 1.0
         v_fmac_f32_e32 v4, v5, v4
         v_div_scale_f32 v5, vcc_lo, v1, v2, v1
         v_mul_f32_e32 v6, v5, v4
         v_fma_f32 v7, -v3, v6, v5
         v_fmac_f32_e32 v6, v7, v4
         v_fma_f32 v3, -v3, v6, v5
         v_div_fmas_f32 v3, v3, v4, v6
         v_div_fixup_f32 v3, v3, v2, v1",
    );
    let special = [0.0, -0.0, 1.0, f32::INFINITY, f32::NAN, f32::MAX, f32::MIN_POSITIVE, 1e-45].map(bits);
    let scramble = |seed: u32| (seed.wrapping_mul(0x9e37_79b9).rotate_left(13) ^ seed).wrapping_mul(0x85eb_ca6b);
    let mut wave = wave(64);
    for round in 0..4000 {
        set(&mut wave, 1, |lane| if round == 0 { special[lane as usize / 8] } else { scramble(round * 128 + lane) });
        set(
            &mut wave,
            2,
            |lane| if round == 0 { special[lane as usize % 8] } else { scramble(round * 128 + 64 + lane) },
        );
        program.run(&mut wave).unwrap();
        let [numerators, denominators, quotients] = [1, 2, 3].map(|register| get(&wave, register));
        for lane in 0..64 {
            let [n, d, q] = [numerators[lane], denominators[lane], quotients[lane]].map(f32::from_bits);
            assert!(bits(q) == bits(n / d) || q.is_nan() && (n / d).is_nan(), "{n:e} / {d:e} gave {q:e}");
        }
    }
}
