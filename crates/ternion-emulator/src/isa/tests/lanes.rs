use super::*;
use crate::gpu::wave::{POISON, VCC};
use crate::isa::float::narrow;

#[test]
fn bpermute_stays_within_its_half_and_permlane64_crosses() {
    let mut wave = wave(64);
    set(&mut wave, 1, |lane| (lane ^ 33) * 4);
    run(&mut wave, "ds_bpermute_b32 v2, v1, v0\nv_permlane64_b32 v3, v0\nv_readlane_b32 s0, v0, 40");
    expect(&wave, 2, |lane| lane ^ 1);
    expect(&wave, 3, |lane| lane ^ 32);
    assert_eq!(wave.sgprs[0], 40);
}

#[test]
fn masks_have_a_bit_for_each_of_64_lanes() {
    let mut wave = wave(64);
    wave.sgprs[0] = 40;
    run(
        &mut wave,
        "v_mbcnt_lo_u32_b32 v1, -1, 0
         v_mbcnt_hi_u32_b32 v1, -1, v1
         v_cmp_le_u32_e64 s[0:1], s0, v0
         s_and_saveexec_b64 s[2:3], s[0:1]
         v_sub_co_u32 v2, vcc, v0, 48",
    );
    expect(&wave, 1, |lane| lane);
    expect(&wave, 2, |lane| if lane < 40 { POISON } else { lane.wrapping_sub(48) });
    assert_eq!([EXEC, 2, VCC].map(|register| wave.pair(register)), [u64::MAX << 40, u64::MAX, 0xff << 40]);
}

#[test]
fn fixed_patterns_take_each_lanes_value_from_the_right_lane() {
    type Source = fn(u32) -> u32;
    let cases: [(&str, Source); 11] = [
        ("v_mov_b32_dpp v1, v0 quad_perm:[2,3,0,1] row_mask:0xf bank_mask:0xf", |lane| lane ^ 2),
        ("v_mov_b32_dpp v1, v0 row_xmask:8 row_mask:0xf bank_mask:0xf", |lane| lane ^ 8),
        ("v_mov_b32_dpp v1, v0 row_shr:1 row_mask:0xf bank_mask:0xf", |l| if l % 16 == 0 { POISON } else { l - 1 }),
        ("v_mov_b32_dpp v1, v0 row_shl:1 row_mask:0xf bank_mask:0xf bound_ctrl:1", |l| (l + 1) * (l % 16 < 15) as u32),
        ("v_mov_b32_dpp v1, v0 row_share:3 row_mask:0x4 bank_mask:0x2", |l| if l / 4 == 9 { 35 } else { POISON }),
        ("v_add_nc_u32_dpp v1, v0, v0 dpp8:[7,6,5,4,3,2,1,0]", |lane| (lane ^ 7) + lane),
        ("v_permlanex16_b32 v1, v0, 0x76543210, 0xfedcba98", |lane| lane ^ 16),
        ("v_permlane16_b32 v1, v0, 0, -1", |lane| if lane % 16 < 8 { lane & 48 } else { lane | 15 }),
        ("ds_swizzle_b32 v1, v0 offset:swizzle(SWAP,16)", |lane| lane ^ 16),
        ("ds_swizzle_b32 v1, v0 offset:swizzle(BROADCAST,8,3)", |lane| lane & !7 | 3),
        ("ds_swizzle_b32 v1, v0 offset:swizzle(BITMASK_PERM,\"01pip\")", |lane| (lane & 0x27 | 8) ^ 2),
    ];
    for (assembly, source) in cases {
        let mut wave = wave(64);
        run(&mut wave, assembly);
        assert_eq!(get(&wave, 1), (0..64).map(source).collect::<Vec<_>>(), "{assembly}");
    }
}

#[test]
fn an_inactive_lane_is_no_source() {
    let mut wave = wave(32);
    run(
        &mut wave,
        "s_mov_b32 exec_lo, 0xffff
         v_permlanex16_b32 v1, v0, 0x76543210, 0xfedcba98
         v_permlanex16_b32 v2, v0, 0x76543210, 0xfedcba98 op_sel:[1,0]
         ds_swizzle_b32 v3, v0 offset:swizzle(SWAP,16)",
    );
    expect(&wave, 1, |_| POISON);
    expect(&wave, 2, |lane| if lane < 16 { lane + 16 } else { POISON });
    expect(&wave, 3, |lane| if lane < 16 { 0 } else { POISON });
}

fn a(row: u32, k: u32) -> i32 {
    (row * 7 + k * 3) as i32 % 11 - 5
}

fn b(k: u32, column: u32) -> i32 {
    (column * 5 + k * k) as i32 % 13 - 6
}

/// A from v8 on, and B from v16 on.
fn with_factors(lanes: usize, per_word: u32, encode: fn(i32) -> u32) -> Box<Wave> {
    let mut wave = wave(lanes);
    for word in 0..16 / per_word {
        let pack = |element: &dyn Fn(u32) -> i32| {
            (0..per_word).map(|index| encode(element(word * per_word + index)) << (32 / per_word * index)).sum()
        };
        set(&mut wave, 8 + word as usize, |lane| pack(&|k| a(lane % 16, k)));
        set(&mut wave, 16 + word as usize, |lane| pack(&|k| b(k, lane % 16)));
    }
    wave
}

#[test]
fn wmma_deals_the_rows_out_to_the_groups_of_lanes() {
    type Encode = fn(i32) -> u32;
    let float: Encode = |value| (value as f32).to_bits();
    let cases: [(&str, &str, u32, Encode, Encode); 3] = [
        ("f32_16x16x16_f16", "", 2, |value| narrow(value as f32), float),
        ("f32_16x16x16_bf16", "", 2, |value| (value as f32).to_bits() >> 16, float),
        ("i32_16x16x16_iu8", "neg_lo:[1,1,0]", 4, |value| value as u8 as u32, |value| value as u32),
    ];
    for (types, signs, per_word, encode, encode_sum) in cases {
        for groups in [2, 4] {
            let mut wave = with_factors(16 * groups as usize, per_word, encode);
            let c = |register: u32, lane: u32| (100 * register + lane) as i32;
            (0..8).for_each(|register| set(&mut wave, 24 + register as usize, |lane| encode_sum(c(register, lane))));
            run(&mut wave, &format!("v_wmma_{types} v[24:31], v[8:15], v[16:23], v[24:31] {signs}"));
            for register in 0..16 / groups {
                expect(&wave, 24 + register as usize, |lane| {
                    let row = register * groups + lane / 16;
                    let column = lane % 16;
                    encode_sum((0..16).map(|k| a(row, k) * b(k, column)).sum::<i32>() + c(register, lane))
                });
            }
        }
    }
}

#[test]
fn wmma_needs_every_lane_and_replicated_factors() {
    let wmma = "v_wmma_f32_16x16x16_f16 v[24:31], v[8:15], v[16:23], 0";
    let mut wave = with_factors(32, 2, |value| narrow(value as f32));
    wave.vgprs[0][23][20] ^= 1;
    assert!(try_run(&mut wave, wmma).unwrap_err().contains("v23 differs between groups"));
    wave.sgprs[EXEC] = 0xffff;
    assert!(try_run(&mut wave, wmma).unwrap_err().contains("every lane"));
}
