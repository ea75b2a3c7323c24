//! Instructions that move values between lanes.

use super::syntax::{Part, Statement, integer};
use super::uniform::Scalar;
use super::value::Kind;
use super::{Action, action};
use crate::gpu::wave::{EXEC, Lanes, Wave, each_lane, lanes_of};
use crate::simd::{permute, select, sign_mask};
use crate::target::Generation;

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "v_readlane_b32" => read_lane(s),
        "v_readfirstlane_b32" => read_first_lane(s),
        "v_writelane_b32" => write_lane(s),
        "v_swap_b32" => swap(s),
        "v_swap_b16" => swap_parts(s),
        "v_permlane16_b32" => permute_rows(s, 0),
        "v_permlanex16_b32" => permute_rows(s, 16),
        "v_permlane64_b32" => swap_halves(s),
        "ds_bpermute_b32" => pull(s),
        "ds_permute_b32" => push(s),
        "ds_swizzle_b32" => swizzle(s),
        _ => None,
    }
}

/// Each lane gets the value of the lane `from` names, modulo 32, or zero if that one is not `readable`.
#[inline(always)]
pub fn gather(values: &Lanes, from: &Lanes, readable: u32) -> Lanes {
    permute(&only(readable, values), from)
}

/// As `gather`, from all the lanes of a wave of 64.
#[inline(always)]
pub fn gather_across(wave: &Wave, register: usize, from: &Lanes) -> Lanes {
    let low = gather(&wave.vgprs[0][register], from, wave.exec(0));
    let high = gather(&wave.vgprs[1][register], from, wave.exec(1));
    select(sign_mask(&each_lane(|lane| from[lane] << 26)), &high, &low)
}

/// Zeroes the lanes that are not in `mask`.
#[inline(always)]
pub fn only(mask: u32, values: &Lanes) -> Lanes {
    if mask == u32::MAX { *values } else { select(mask, values, &[0; 32]) }
}

/// The lanes whose source is `readable`.
#[inline(always)]
pub fn with_source(from: &Lanes, readable: u32) -> u32 {
    if readable == u32::MAX {
        return u32::MAX;
    }
    (0..32).fold(0, |mask, lane| mask | (readable >> (from[lane] % 32) & 1) << lane)
}

fn read_lane(s: &mut Statement) -> Option<Action> {
    let destination = s.scalar_destination()?;
    let source = s.vgpr()?;
    let lane = Scalar::take(s, Kind::Bits32)?;
    action(move |wave| {
        let lane = lane.read::<u32>(wave) as usize % (32 * wave.halves);
        wave.sgprs[destination] = wave.vgprs[lane / 32][source][lane % 32];
        Ok(())
    })
}

fn read_first_lane(s: &mut Statement) -> Option<Action> {
    let destination = s.scalar_destination()?;
    let source = s.vgpr()?;
    action(move |wave| {
        let lane = wave.mask(EXEC).trailing_zeros() as usize % 64;
        wave.sgprs[destination] = wave.vgprs[lane / 32][source][lane % 32];
        Ok(())
    })
}

fn write_lane(s: &mut Statement) -> Option<Action> {
    let destination = s.vgpr()?;
    let value = Scalar::take(s, Kind::Bits32)?;
    let lane = Scalar::take(s, Kind::Bits32)?;
    action(move |wave| {
        let lane = lane.read::<u32>(wave) as usize % (32 * wave.halves);
        wave.vgprs[lane / 32][destination][lane % 32] = value.read(wave);
        Ok(())
    })
}

fn swap(s: &mut Statement) -> Option<Action> {
    let a = s.vgpr()?;
    let b = s.vgpr()?;
    action(
        #[inline(always)]
        move |wave| {
            for half in 0..wave.halves {
                let old_a = wave.vgprs[half][a];
                let old_b = wave.vgprs[half][b];
                wave.write(half, a, &old_b);
                wave.write(half, b, &old_a);
            }
            Ok(())
        },
    )
}

/// Exchanges two 16-bit halves, which may be of one register.
fn swap_parts(s: &mut Statement) -> Option<Action> {
    let mut take = || {
        let operand = s.operand()?;
        Some((operand.containing_vgpr()?, if operand.part == Part::High { 16 } else { 0 }))
    };
    let parts = [take()?, take()?];
    action(move |wave| {
        for half in 0..wave.halves {
            let values = parts.map(|(register, shift)| wave.vgprs[half][register].map(|word| word >> shift & 0xffff));
            for ((register, shift), values) in parts.into_iter().zip(values.iter().rev()) {
                let old = &wave.vgprs[half][register];
                let merged = each_lane(|lane| old[lane] & !(0xffff << shift) | values[lane] << shift);
                wave.write(half, register, &merged);
            }
        }
        Ok(())
    })
}

/// Two scalars hold a lane of the row, or of the other row, for each of a row's 16 lanes.
fn permute_rows(s: &mut Statement, other_row: u32) -> Option<Action> {
    let destination = s.vgpr()?;
    let source = s.vgpr()?;
    let selectors = [Scalar::take(s, Kind::Bits32)?, Scalar::take(s, Kind::Bits32)?];
    let [fetches_inactive, zeroes_missing, ..] = s.bits_or("op_sel", false);
    action(
        #[inline(always)]
        move |wave| {
            let selectors = select(0xff00_ff00, &[selectors[1].read(wave); 32], &[selectors[0].read(wave); 32]);
            let from = each_lane(|lane| (lane as u32 & 16 ^ other_row) | selectors[lane] >> (lane % 8 * 4) & 15);
            for half in 0..wave.halves {
                let readable = if fetches_inactive { u32::MAX } else { wave.exec(half) };
                let written = if zeroes_missing { u32::MAX } else { with_source(&from, readable) };
                let registers = &wave.vgprs[half];
                let values = select(written, &gather(&registers[source], &from, readable), &registers[destination]);
                wave.write(half, destination, &values);
            }
            Ok(())
        },
    )
}

/// Does nothing in a wave of 32.
fn swap_halves(s: &mut Statement) -> Option<Action> {
    let destination = s.vgpr()?;
    let source = s.vgpr()?;
    action(
        #[inline(always)]
        move |wave| {
            if wave.halves == 2 {
                let low = wave.vgprs[0][source];
                let high = wave.vgprs[1][source];
                wave.write(0, destination, &high);
                wave.write(1, destination, &low);
            }
            Ok(())
        },
    )
}

/// The operands of `ds_permute` and `ds_bpermute`.
struct Permutation {
    destination: usize,
    address: usize,
    source: usize,
    offset: u32,
    /// In a wave of 64, gfx11 permutes each half by itself.
    crosses_halves: bool,
}

impl Permutation {
    fn take(s: &mut Statement) -> Option<Self> {
        Some(Self {
            destination: s.vgpr()?,
            address: s.vgpr()?,
            source: s.vgpr()?,
            offset: s.number_or("offset", 0)? as u32,
            crosses_halves: s.generation != Generation::Gfx11,
        })
    }

    /// The lanes of the wave that one half's byte addresses name.
    #[inline(always)]
    fn addressed_lanes(&self, wave: &Wave, half: usize) -> Lanes {
        let addresses = &wave.vgprs[half][self.address];
        let (first, last) = if self.crosses_halves { (0, 32 * wave.halves as u32 - 1) } else { (32 * half as u32, 31) };
        each_lane(|lane| first + ((addresses[lane].wrapping_add(self.offset) / 4) & last))
    }
}

fn pull(s: &mut Statement) -> Option<Action> {
    let permutation = Permutation::take(s)?;
    action(
        #[inline(always)]
        move |wave| {
            let mut values = [[0; 32]; 2];
            for (half, values) in values.iter_mut().enumerate().take(wave.halves) {
                *values = gather_across(wave, permutation.source, &permutation.addressed_lanes(wave, half));
            }
            for (half, values) in values.iter().enumerate().take(wave.halves) {
                wave.write(half, permutation.destination, values);
            }
            Ok(())
        },
    )
}

fn push(s: &mut Statement) -> Option<Action> {
    let permutation = Permutation::take(s)?;
    action(
        #[inline(always)]
        move |wave| {
            let mut values = [[0; 32]; 2];
            for half in 0..wave.halves {
                let to = permutation.addressed_lanes(wave, half);
                for lane in lanes_of(wave.exec(half)) {
                    values.as_flattened_mut()[to[lane] as usize] = wave.vgprs[half][permutation.source][lane];
                }
            }
            for (half, values) in values.iter().enumerate().take(wave.halves) {
                wave.write(half, permutation.destination, values);
            }
            Ok(())
        },
    )
}

fn swizzle(s: &mut Statement) -> Option<Action> {
    let destination = s.vgpr()?;
    let source = s.vgpr()?;
    let from = s.modifier("offset").map_or(Some([0; 32]), |pattern| swizzle_pattern(&pattern))?;
    action(
        #[inline(always)]
        move |wave| {
            for half in 0..wave.halves {
                wave.write(half, destination, &gather(&wave.vgprs[half][source], &from, wave.exec(half)));
            }
            Ok(())
        },
    )
}

fn swizzle_pattern(text: &str) -> Option<Lanes> {
    let (mode, arguments) = text.strip_prefix("swizzle(")?.strip_suffix(')')?.split_once(',')?;
    let numbers: Vec<u32> = arguments.split(',').filter_map(|number| Some(integer(number)? as u32)).collect();
    let bits_that_are = |codes: &str| {
        arguments.trim_matches('"').chars().fold(0, |bits, code| bits << 1 | u32::from(codes.contains(code)))
    };
    let (kept, flipped) = match (mode, numbers.as_slice()) {
        ("QUAD_PERM", [_, _, _, _]) => return Some(each_lane(|lane| lane as u32 & !3 | numbers[lane % 4])),
        ("SWAP", &[size]) => (31, size),
        ("REVERSE", &[size]) => (31, size - 1),
        ("BROADCAST", &[size, lane]) => (32 - size, lane),
        // For each bit of the lane's number: set it to 0 or 1, preserve it, or invert it.
        ("BITMASK_PERM", []) => (bits_that_are("pi"), bits_that_are("1i")),
        _ => return None,
    };
    Some(each_lane(|lane| lane as u32 & kept ^ flipped))
}
