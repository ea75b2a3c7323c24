use std::sync::Arc;

use super::*;
use crate::gpu::memory::MemoryMap;
use crate::gpu::wave::POISON;

/// Runs with `words` as the only allocation, its address in s[0:1], four times the lane in v1, and 128 bytes of LDS.
fn run_on(words: &mut [u32], assembly: &str) -> Result<Box<Wave>, String> {
    let mut wave = wave(32);
    let range = words.as_mut_ptr_range();
    // SAFETY: the words are borrowed for as long as the wave runs.
    wave.memory = Arc::new(unsafe { MemoryMap::new(Some(range.start as u64..range.end as u64), Vec::new()) });
    wave.set_pair(0, range.start as u64);
    wave.lds.reset(128);
    set(&mut wave, 1, |lane| 4 * lane);
    try_run(&mut wave, assembly).map(|_| wave)
}

#[test]
fn loads_and_stores_move_the_right_bytes() {
    let mut words: Vec<u32> = (0..33).map(|index| 0x8000_0080 + index).collect();
    let assembly = "global_load_b64 v[2:3], v1, s[0:1]
                    global_load_i8 v4, v1, s[0:1]
                    global_load_d16_hi_b16 v5, v1, s[0:1] offset:2
                    s_load_b64 s[2:3], s[0:1], 0x8
                    global_store_b16 v1, v0, s[0:1] offset:4";
    let wave = run_on(&mut words, assembly).unwrap();
    expect(&wave, 3, |lane| 0x8000_0081 + lane);
    expect(&wave, 4, |lane| 0xffff_ff80 + lane);
    expect(&wave, 5, |_| 0x8000_0000 | POISON & 0xffff);
    assert_eq!(wave.sgprs[2..4], [0x8000_0082, 0x8000_0083]);
    assert_eq!([words[0], words[1], words[32]], [0x8000_0080, 0x8000_0000, 0x8000_001f]);
}

#[test]
fn lds_and_scratch_are_reached_directly_and_through_their_apertures() {
    let assembly = "ds_store_b32 v1, v0
                    scratch_store_b32 off, v1, off offset:12
                    v_mov_b32_e32 v2, 4
                    ds_load_2addr_b32 v[2:3], v2 offset0:1 offset1:30
                    s_mov_b64 s[2:3], src_shared_base
                    v_dual_mov_b32 v4, v1 :: v_dual_mov_b32 v5, s3
                    flat_load_b32 v6, v[4:5]
                    s_mov_b64 s[2:3], src_private_base
                    v_dual_mov_b32 v4, 8 :: v_dual_mov_b32 v5, s3
                    flat_load_b64 v[7:8], v[4:5]";
    let wave = run_on(&mut [], assembly).unwrap();
    assert_eq!([get(&wave, 2), get(&wave, 3), get(&wave, 7)], [[2; 32], [31; 32], [POISON; 32]]);
    expect(&wave, 6, |lane| lane);
    expect(&wave, 8, |lane| 4 * lane);
}

#[test]
fn atomics_return_what_each_lane_found() {
    let mut words = [100, 0];
    let assembly = "v_dual_mov_b32 v2, 0 :: v_dual_mov_b32 v3, 9
                    global_atomic_add_u32 v4, v2, v3, s[0:1] glc
                    global_atomic_inc_u32 v2, v3, s[0:1] offset:4
                    ds_store_b32 v2, v2
                    ds_cmpstore_rtn_b32 v5, v2, v3, v0";
    let wave = run_on(&mut words, assembly).unwrap();
    expect(&wave, 4, |lane| 100 + 9 * lane);
    expect(&wave, 5, |lane| if lane == 0 { 0 } else { 9 });
    assert_eq!(words, [100 + 9 * 32, 32 % 10]);
}

#[test]
fn an_access_out_of_bounds_stops_the_wave() {
    for (assembly, complaint) in [
        ("global_load_b32 v2, v1, s[0:1] offset:1", "at offset 125 of the nearest, which has 128 bytes"),
        ("global_store_b8 v1, v2, s[0:1] offset:-1", "at offset -1 of the nearest"),
        ("global_atomic_add_u32 v1, v2, s[0:1] offset:4", "in lane 31, 4 bytes"),
        ("flat_load_b32 v2, v[4:5]", "at 0x7fdb7fdb7fdb7fdb are outside every live allocation"),
        ("s_load_b32 s2, s[0:1], 0x80", "at offset 128 of the nearest"),
        ("s_load_b32 s2, s[0:1], 0x2", "not a multiple of 4"),
        ("ds_load_b64 v[2:3], v1", "in lane 31, 8 bytes at 0x7c are outside the 128 bytes of LDS"),
        ("scratch_load_b32 v2, v1, off", "in lane 4, 4 bytes at 0x10 are outside the 16 bytes of scratch"),
    ] {
        let message = run_on(&mut [0; 32], assembly).err().expect(assembly);
        assert!(message.contains(assembly) && message.contains(complaint), "{message}");
    }
}

#[test]
fn an_inactive_lane_may_point_anywhere() {
    let wave = run_on(&mut [7; 2], "s_mov_b32 exec_lo, 3\nglobal_load_b32 v2, v1, s[0:1]").unwrap();
    expect(&wave, 2, |lane| if lane < 2 { 7 } else { POISON });
}
