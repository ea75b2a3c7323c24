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
    /// gfx12 splits a barrier in two: a wave signals that it has arrived, and later waits for the others' signals.
    Barrier {
        signals: bool,
        waits: bool,
    },
    Always(Step),
}

#[derive(Clone, Copy)]
pub enum Step {
    To(u64),
    Barrier,
    End,
    Fault(&'static str),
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
        "s_barrier" => Control::Barrier { signals: true, waits: true },
        "s_barrier_signal" => workgroups_barrier(&mut s).map(|()| Control::Barrier { signals: true, waits: false })?,
        "s_barrier_wait" => workgroups_barrier(&mut s).map(|()| Control::Barrier { signals: false, waits: true })?,
        "s_endpgm" => Control::Always(Step::End),
        "s_trap" => s.operand().map(|_| Control::Always(Step::Fault("the kernel trapped")))?,
        _ => return None,
    };
    s.is_used_up().then_some(control)
}

/// Takes a barrier's number. The workgroup's is -1, and the others belong to trap handlers.
fn workgroups_barrier(s: &mut Statement) -> Option<()> {
    (s.operand()?.integer()? as i16 == -1).then_some(())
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
            Self::Barrier { signals, waits } => {
                wave.barriers_signalled += u32::from(signals);
                if wave.barriers_signalled != wave.barriers_passed + 1 {
                    return Step::Fault("the wave must signal each barrier once, and then wait for it");
                }
                wave.barriers_passed += u32::from(waits);
                if waits { Step::Barrier } else { Step::To(next) }
            }
            Self::Always(step) => step,
        }
    }
}
