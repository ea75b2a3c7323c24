//! Runs assembly text on one wave. Every line counts as four bytes.

mod arithmetic;
mod generations;
mod lanes;
mod matrix;
mod memory;

use crate::gpu::program::{Pause, Program};
use crate::gpu::wave::{EXEC, VGPRS, VectorRegisters, Wave};
use crate::target::Generation::{self, Gfx9, Gfx11, Gfx12};

/// A wave with every lane active, and each lane's number in v0.
fn wave(lanes: usize) -> Box<Wave> {
    let mut wave = Wave::new();
    wave.poison(lanes / 32, VectorRegisters { plain: VGPRS, accumulators: VGPRS }, 16);
    wave.set_pair(EXEC, u64::MAX >> (64 - lanes));
    set(&mut wave, 0, |lane| lane);
    wave
}

fn set(wave: &mut Wave, register: usize, value: impl Fn(u32) -> u32) {
    for lane in 0..32 * wave.halves {
        wave.vgprs[lane / 32][register][lane % 32] = value(lane as u32);
    }
}

fn get(wave: &Wave, register: usize) -> Vec<u32> {
    wave.vgprs[..wave.halves].iter().flat_map(|half| half[register]).collect()
}

fn expect(wave: &Wave, register: usize, value: impl Fn(u32) -> u32) {
    assert_eq!(get(wave, register), (0..32 * wave.halves as u32).map(value).collect::<Vec<_>>(), "v{register}");
}

fn try_run(wave: &mut Wave, assembly: &str) -> Result<Pause, String> {
    try_run_as(Gfx11, wave, assembly)
}

fn try_run_as(generation: Generation, wave: &mut Wave, assembly: &str) -> Result<Pause, String> {
    wave.pc = 0;
    Program::from_assembly(generation, assembly).run(wave)
}

fn run_as(generation: Generation, wave: &mut Wave, assembly: &str) {
    assert_eq!(try_run_as(generation, wave, assembly), Ok(Pause::Ended));
}

fn run(wave: &mut Wave, assembly: &str) {
    run_as(Gfx11, wave, assembly);
}

#[test]
fn what_is_not_known_stops_the_wave() {
    for text in [
        "v_cubeid_f32 v1, v2, v3, v4",
        "v_mul_f32_e64 v1, v2, v3 div:2",
        "v_mad_u32_u24 v1, v2, v3, v4 clamp",
        "v_add_f32_e32 v1, v2, v3, v4",
        "v_mov_b32_e32 v1, ttmp0",
        "s_sendmsg sendmsg(MSG_INTERRUPT)",
        "s_denorm_mode 12",
        "ds_add_u32 v1, v2 gds",
    ] {
        let message = try_run(&mut wave(32), &format!("s_nop 0\n{text}")).unwrap_err();
        assert_eq!(message, format!("at 0x4 (offset 0x4), `{text}`: unknown instruction, operand or modifier"));
    }
}

#[test]
fn traps_and_wild_jumps_stop_the_wave() {
    assert!(try_run(&mut wave(32), "s_trap 2").unwrap_err().contains("trapped"));
    assert!(try_run(&mut wave(32), "s_setpc_b64 s[0:1]").unwrap_err().contains("leaves the code object"));
}

#[test]
fn a_divergent_loop_ends_when_its_last_lane_does() {
    let mut wave = wave(64);
    run(
        &mut wave,
        "v_mov_b32_e32 v1, 0
         s_mov_b32 s0, 0
         v_add_nc_u32_e32 v1, s0, v1
         s_add_i32 s0, s0, 1
         v_cmpx_le_u32_e32 s0, v0
         s_cbranch_execnz 65532",
    );
    expect(&wave, 1, |lane| lane * (lane + 1) / 2);
    assert_eq!(wave.sgprs[0], 64);
}
