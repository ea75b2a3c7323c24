//! Moves whose register numbers have M0 added to them, which is how an array in registers is indexed.

use std::mem::MaybeUninit;

use super::source::Source;
use super::syntax::Statement;
use super::uniform::Scalar;
use super::value::Kind;
use super::{Action, action};
use crate::gpu::wave::{M0, POISON, VCC};

/// The operands that M0 is added to.
#[derive(Clone, Copy)]
pub struct Indexed {
    source: bool,
    destination: bool,
}

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    match name {
        "v_movrels_b32" => vector_move(s, Indexed { source: true, destination: false }, u32::MAX),
        "v_movreld_b32" => vector_move(s, Indexed { source: false, destination: true }, u32::MAX),
        "v_movrelsd_b32" => vector_move(s, Indexed { source: true, destination: true }, u32::MAX),
        "s_movrels_b32" => scalar_move(s, Indexed { source: true, destination: false }, 1),
        "s_movrels_b64" => scalar_move(s, Indexed { source: true, destination: false }, 2),
        "s_movreld_b32" => scalar_move(s, Indexed { source: false, destination: true }, 1),
        "s_movreld_b64" => scalar_move(s, Indexed { source: false, destination: true }, 2),
        _ => None,
    }
}

/// gfx9's `s_set_gpr_idx_on`. It puts an index in the low byte of M0, which then applies to plain vector instructions.
pub fn start_indexing(mut s: Statement) -> Option<(Indexed, Action)> {
    let (indexed, mode) = if s.flag("gpr_idx(SRC0)") {
        (Indexed { source: true, destination: false }, 1)
    } else {
        s.flag("gpr_idx(DST)").then_some((Indexed { source: false, destination: true }, 8))?
    };
    let index = Scalar::take(&mut s, Kind::Bits32)?;
    let set_index = action(move |wave| {
        wave.sgprs[M0] = wave.sgprs[M0] & !0xf0ff | mode << 12 | index.read::<u32>(wave) & 0xff;
        Ok(())
    })?;
    s.is_used_up().then_some((indexed, set_index))
}

/// An instruction after `s_set_gpr_idx_on`. The compiler puts only moves there.
pub fn decode_indexed(mut s: Statement, indexed: Indexed) -> Option<Action> {
    if s.name != "v_mov_b32" {
        return None;
    }
    vector_move(&mut s, indexed, 0xff).filter(|_| s.is_used_up())
}

/// A read past the wave's registers gives poison, since the compiler may make one whose result it does not use.
fn vector_move(s: &mut Statement, indexed: Indexed, index_mask: u32) -> Option<Action> {
    let destination = s.vgpr()?;
    let operand = s.operand()?;
    let first = if indexed.source { Some(operand.vgpr()?) } else { None };
    let source = Source::plain(operand.place, Kind::Bits32)?;
    action(move |wave| {
        let index = (wave.sgprs[M0] & index_mask) as usize;
        let destination = if indexed.destination { destination + index } else { destination };
        if destination >= wave.allocated_vgprs {
            return Err(format!("v{destination} is beyond the wave's {} registers", wave.allocated_vgprs).into());
        }
        for half in 0..wave.halves {
            let values = match first {
                Some(first) if first + index < wave.allocated_vgprs => wave.vgprs[half][first + index],
                Some(_) => [POISON; 32],
                None => *source.read(wave, half, 0, &mut MaybeUninit::uninit()),
            };
            wave.write(half, destination, &values);
        }
        Ok(())
    })
}

fn scalar_move(s: &mut Statement, indexed: Indexed, words: usize) -> Option<Action> {
    let destination = s.operand()?.sgpr()?;
    let source = Scalar::take(s, if words == 2 { Kind::Bits64 } else { Kind::Bits32 })?;
    action(move |wave| {
        let index = wave.sgprs[M0] as usize;
        let value: u64 = match source {
            Scalar::Register(first) if indexed.source && first + index + words <= VCC => wave.pair(first + index),
            Scalar::Register(_) if indexed.source => u64::from(POISON) << 32 | u64::from(POISON),
            Scalar::Register(_) | Scalar::Constant(_) => source.read(wave),
        };
        if indexed.destination && destination + index + words > VCC {
            return Err(format!("s{} is beyond the scalar registers", destination + index).into());
        }
        let destination = if indexed.destination { destination + index } else { destination };
        wave.sgprs[destination..][..words].copy_from_slice(&[value as u32, (value >> 32) as u32][..words]);
        Ok(())
    })
}
