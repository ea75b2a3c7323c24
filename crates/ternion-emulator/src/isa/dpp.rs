//! Data-parallel primitives: modifiers with which a vector instruction takes its first source from other lanes.

use super::cross_lane::{gather, only, with_source};
use super::syntax::{Place, Statement, integer};
use super::{Action, action};
use crate::gpu::wave::{EXEC, Lanes, SHUFFLED, each_lane};

pub struct Dpp {
    source: usize,
    from: Lanes,
    /// The lanes whose source is within their row.
    in_row: u32,
    /// The lanes that the row and bank masks leave on, a half at a time.
    enabled: [u32; 2],
    fetches_inactive: bool,
    /// Whether a lane with no source reads zero, rather than sitting the instruction out.
    zeroes_missing: bool,
}

/// Takes the DPP modifiers, if there are any, and points the instruction at the register that they will fill.
pub fn take(s: &mut Statement) -> Option<Option<Dpp>> {
    let (within_row, zeroes_missing, enabled) = if let Some(lanes) = s.list("dpp8") {
        (each_lane(|lane| (lane & 8 | lanes[lane % 8]) as i64), true, [u32::MAX; 2])
    } else if let Some(rows) = s.modifier("row_mask") {
        let rows = integer(&rows)?;
        let banks = s.number_or("bank_mask", 15)?;
        let is_enabled = |lane: usize| (rows >> (lane / 16) & banks >> (lane / 4 % 4) & 1) as u32;
        let enabled = [0, 32].map(|first| (0..32).fold(0, |mask, lane| mask | is_enabled(first + lane) << lane));
        (row_pattern(s)?, s.flag("bound_ctrl"), enabled)
    } else {
        return Some(None);
    };
    // EXEC is borrowed to switch lanes off, so the instruction must not write it.
    if s.name.starts_with("v_cmpx") {
        return None;
    }
    let first_source = usize::from(!s.name.starts_with("v_cmp"));
    let operand = s.operands.iter_mut().skip(first_source).find(|operand| operand.vgpr().is_some())?;
    let source = operand.vgpr()?;
    operand.place = Place::Vector(SHUFFLED);
    Some(Some(Dpp {
        source,
        from: each_lane(|lane| lane as u32 & 16 | within_row[lane] as u32 & 15),
        in_row: (0..32).fold(0, |mask, lane| mask | u32::from((0..16).contains(&within_row[lane])) << lane),
        enabled,
        fetches_inactive: s.flag("fi"),
        zeroes_missing,
    }))
}

/// Each lane's source, counted from the start of its row of 16. A shift takes some out of the row.
fn row_pattern(s: &mut Statement) -> Option<[i64; 32]> {
    if let Some(lanes) = s.list("quad_perm") {
        return Some(each_lane(|lane| (lane & 12 | lanes[lane % 4]) as i64));
    }
    type Pattern = fn(i64, i64) -> i64;
    let patterns: [(&str, Pattern); 7] = [
        ("row_shl", |lane, count| lane + count),
        ("row_shr", |lane, count| lane - count),
        ("row_ror", |lane, count| (lane - count) & 15),
        ("row_mirror", |lane, _| lane ^ 15),
        ("row_half_mirror", |lane, _| lane ^ 7),
        ("row_share", |_, shared| shared),
        ("row_xmask", |lane, mask| lane ^ mask),
    ];
    let (argument, pattern) = patterns.into_iter().find_map(|(name, pattern)| Some((s.modifier(name)?, pattern)))?;
    let argument = if argument.is_empty() { 0 } else { integer(&argument)? };
    Some(each_lane(|lane| pattern(lane as i64 % 16, argument)))
}

impl Dpp {
    pub fn around(self, instruction: Action) -> Option<Action> {
        action(
            #[inline(always)]
            move |wave| {
                let exec = wave.pair(EXEC);
                for half in 0..wave.halves {
                    let readable = if self.fetches_inactive { u32::MAX } else { wave.exec(half) };
                    let values = gather(&wave.vgprs[half][self.source], &self.from, readable);
                    wave.vgprs[half][SHUFFLED] = only(self.in_row, &values);
                    wave.sgprs[EXEC + half] &= self.enabled[half];
                    if !self.zeroes_missing {
                        wave.sgprs[EXEC + half] &= self.in_row & with_source(&self.from, readable);
                    }
                }
                let result = instruction(wave);
                wave.set_pair(EXEC, exec);
                result
            },
        )
    }
}
