//! Data-parallel primitives: modifiers with which a vector instruction takes its first source from other lanes.

use super::cross_lane::{gather, gather_across, only, with_source};
use super::syntax::{Place, Statement, integer};
use super::{Action, action};
use crate::gpu::wave::{EXEC, Lanes, SHUFFLED, each_lane};

pub struct Dpp {
    source: usize,
    /// The lane of the wave that each lane reads, a half at a time.
    from: [Lanes; 2],
    /// The lanes that have such a source.
    has_source: [u32; 2],
    /// Whether any lane's source is in the other half, which only gfx9 allows.
    crosses_halves: bool,
    /// The lanes that the row and bank masks leave on.
    enabled: [u32; 2],
    fetches_inactive: bool,
    /// Whether a lane with no source reads zero, rather than sitting the instruction out.
    zeroes_missing: bool,
}

/// For each lane of a wave of 64, the lane that it reads.
type Sources = [Option<usize>; 64];

/// Takes the DPP modifiers, if there are any, and points the instruction at the register that they will fill.
pub fn take(s: &mut Statement) -> Option<Option<Dpp>> {
    let (sources, zeroes_missing, enabled): (Sources, _, _) = if let Some(lanes) = s.list("dpp8") {
        (each_lane(|lane| Some(lane & !7 | lanes[lane % 8])), true, [u32::MAX; 2])
    } else if let Some(rows) = s.modifier("row_mask") {
        let rows = integer(&rows)?;
        let banks = s.number_or("bank_mask", 15)?;
        let enabled = masks(|lane| rows >> (lane / 16) & banks >> (lane / 4 % 4) & 1 == 1);
        (row_pattern(s).or_else(|| wave_pattern(s))?, s.flag("bound_ctrl"), enabled)
    } else {
        return Some(None);
    };
    // EXEC is borrowed to switch lanes off, so the instruction must not write it. Only one word is moved.
    if s.name.starts_with("v_cmpx") || s.name.ends_with("64") {
        return None;
    }
    let first_source = usize::from(!s.name.starts_with("v_cmp"));
    let operand = s.operands.iter_mut().skip(first_source).find(|operand| operand.containing_vgpr().is_some())?;
    let source = operand.containing_vgpr()?;
    operand.place = Place::Vector(SHUFFLED);
    Some(Some(Dpp {
        source,
        from: [0, 32].map(|first| each_lane(|lane| sources[first + lane].unwrap_or(0) as u32)),
        has_source: masks(|lane| sources[lane].is_some()),
        crosses_halves: (0..64).any(|lane| sources[lane].is_some_and(|source| source / 32 != lane / 32)),
        enabled,
        fetches_inactive: s.flag("fi"),
        zeroes_missing,
    }))
}

/// The lanes that are chosen, a half at a time.
fn masks(is_chosen: impl Fn(usize) -> bool) -> [u32; 2] {
    [0, 32].map(|first| (0..32).fold(0, |mask, lane| mask | u32::from(is_chosen(first + lane)) << lane))
}

/// gfx9's patterns, which reach beyond a row of 16.
fn wave_pattern(s: &mut Statement) -> Option<Sources> {
    type Pattern = fn(usize) -> Option<usize>;
    let name = ["wave_shl", "wave_shr", "wave_rol", "wave_ror", "row_bcast"].into_iter().find(|name| s.has(name))?;
    let pattern: Pattern = match (name, s.number_or(name, 0)?) {
        ("wave_shl", 1) => |lane| (lane < 63).then_some(lane + 1),
        ("wave_shr", 1) => |lane| lane.checked_sub(1),
        ("wave_rol", 1) => |lane| Some((lane + 1) % 64),
        ("wave_ror", 1) => |lane| Some((lane + 63) % 64),
        ("row_bcast", 15) => |lane| (lane & !15).checked_sub(1),
        ("row_bcast", 31) => |lane| (lane >= 32).then_some(31),
        _ => return None,
    };
    Some(each_lane(pattern))
}

/// The patterns within a row of 16. A shift takes some lanes' sources out of the row.
fn row_pattern(s: &mut Statement) -> Option<Sources> {
    if let Some(lanes) = s.list("quad_perm") {
        return Some(each_lane(|lane| Some(lane & !3 | lanes[lane % 4])));
    }
    type Pattern = fn(i64, i64) -> i64;
    let patterns: [(&str, Pattern); 8] = [
        ("row_shl", |lane, count| lane + count),
        ("row_shr", |lane, count| lane - count),
        ("row_ror", |lane, count| (lane - count) & 15),
        ("row_mirror", |lane, _| lane ^ 15),
        ("row_half_mirror", |lane, _| lane ^ 7),
        ("row_share", |_, shared| shared),
        ("row_newbcast", |_, shared| shared),
        ("row_xmask", |lane, mask| lane ^ mask),
    ];
    let (argument, pattern) = patterns.into_iter().find_map(|(name, pattern)| Some((s.modifier(name)?, pattern)))?;
    let argument = if argument.is_empty() { 0 } else { integer(&argument)? };
    Some(each_lane(|lane| {
        let within_row = pattern(lane as i64 % 16, argument);
        (0..16).contains(&within_row).then_some(lane & !15 | within_row as usize)
    }))
}

impl Dpp {
    pub fn around(self, instruction: Action) -> Option<Action> {
        action(
            #[inline(always)]
            move |wave| {
                let exec = wave.pair(EXEC);
                let mut remaining = [u32::MAX; 2];
                for (half, remaining) in remaining.iter_mut().enumerate().take(wave.halves) {
                    let from = &self.from[half];
                    let (values, is_readable) = if self.crosses_halves {
                        let is_active = |mask, lane: usize| mask | (exec >> from[lane] & 1) << lane;
                        (gather_across(wave, self.source, from), (0..32).fold(0, is_active) as u32)
                    } else {
                        let readable = if self.fetches_inactive { u32::MAX } else { wave.exec(half) };
                        (gather(&wave.vgprs[half][self.source], from, readable), with_source(from, readable))
                    };
                    wave.vgprs[half][SHUFFLED] = only(self.has_source[half], &values);
                    let takes_part = if self.zeroes_missing { u32::MAX } else { self.has_source[half] & is_readable };
                    *remaining = self.enabled[half] & takes_part;
                }
                wave.set_pair(EXEC, exec & (u64::from(remaining[1]) << 32 | u64::from(remaining[0])));
                let result = instruction(wave);
                wave.set_pair(EXEC, exec);
                result
            },
        )
    }
}
