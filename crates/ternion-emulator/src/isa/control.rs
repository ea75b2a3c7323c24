//! The instructions that end a block: those that change the flow, or need their own address.

use super::syntax::Statement;
use crate::gpu::wave::{DISCARD, EXEC, VCC, Wave};

pub enum Control {
    /// The offset is in bytes, from the next instruction.
    Branch {
        is_taken: fn(&Wave) -> bool,
        offset: i64,
    },
    /// Saves the next instruction's address in one pair of registers, and goes to the address in another, if any.
    Link {
        saved: usize,
        target: Option<usize>,
    },
    Always(Step),
}

#[derive(Clone, Copy)]
pub enum Step {
    To(u64),
    Barrier,
    End,
    Trap,
}

pub fn decode(mut s: Statement) -> Option<Control> {
    let branch = |s: &mut Statement, is_taken| {
        Some(Control::Branch { is_taken, offset: 4 * i64::from(s.operand()?.integer()? as i16) })
    };
    let control = match s.name.as_str() {
        "s_branch" => branch(&mut s, |_| true)?,
        "s_cbranch_scc0" => branch(&mut s, |wave| !wave.scc)?,
        "s_cbranch_scc1" => branch(&mut s, |wave| wave.scc)?,
        "s_cbranch_vccz" => branch(&mut s, |wave| wave.mask(VCC) == 0)?,
        "s_cbranch_vccnz" => branch(&mut s, |wave| wave.mask(VCC) != 0)?,
        "s_cbranch_execz" => branch(&mut s, |wave| wave.mask(EXEC) == 0)?,
        "s_cbranch_execnz" => branch(&mut s, |wave| wave.mask(EXEC) != 0)?,
        "s_getpc_b64" => Control::Link { saved: s.scalar_destination()?, target: None },
        "s_setpc_b64" => Control::Link { saved: DISCARD, target: Some(s.operand()?.sgpr()?) },
        "s_swappc_b64" => Control::Link { saved: s.scalar_destination()?, target: Some(s.operand()?.sgpr()?) },
        "s_barrier" => Control::Always(Step::Barrier),
        "s_endpgm" => Control::Always(Step::End),
        "s_trap" => s.operand().map(|_| Control::Always(Step::Trap))?,
        _ => return None,
    };
    s.is_used_up().then_some(control)
}

impl Control {
    #[inline(always)]
    pub fn step(&self, wave: &mut Wave, next: u64) -> Step {
        match *self {
            Self::Branch { is_taken, offset } if is_taken(wave) => Step::To(next.wrapping_add_signed(offset)),
            Self::Branch { .. } => Step::To(next),
            Self::Link { saved, target } => {
                let target = target.map_or(next, |register| wave.pair(register));
                wave.set_pair(saved, next);
                Step::To(target)
            }
            Self::Always(step) => step,
        }
    }
}
