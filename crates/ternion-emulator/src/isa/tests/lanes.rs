use super::*;
use crate::gpu::wave::{POISON, VCC};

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
