//! Makes a scalar instruction of a function of its operands' values.

use super::syntax::{Place, Statement};
use super::value::{Kind, Value};
use super::{Action, Shared, action};
use crate::gpu::wave::{DISCARD, EXEC, Wave};

/// The second operand of the `k` instructions is printed as its 16 bits.
pub fn sign_extend_immediate(s: &mut Statement) -> Option<&mut Statement> {
    let immediate = s.operands.get_mut(1)?;
    immediate.place = Place::Integer((immediate.integer()? as i16).into());
    Some(s)
}

/// What a scalar instruction reads.
#[derive(Clone, Copy)]
pub enum Scalar {
    Register(usize),
    Constant(u64),
}

impl Scalar {
    pub fn take(s: &mut Statement, kind: Kind) -> Option<Self> {
        if kind == Kind::Absent {
            return Some(Self::Constant(0));
        }
        let operand = s.operand().filter(|operand| !operand.negate && !operand.absolute)?;
        operand.sgpr().map(Self::Register).or_else(|| kind.constant(operand.place).map(Self::Constant))
    }

    #[inline(always)]
    pub fn read<T: Value>(self, wave: &Wave) -> T {
        T::from_register(match self {
            Self::Register(register) if T::KIND.is_wide() => wave.pair(register),
            Self::Register(register) => wave.sgprs[register].into(),
            Self::Constant(bits) => bits,
        })
    }
}

#[inline(always)]
fn write<T: Value>(wave: &mut Wave, register: usize, value: T) {
    if T::KIND.is_wide() {
        wave.set_pair(register, value.to_register());
    } else {
        wave.sgprs[register] = value.to_register() as u32;
    }
}

/// `function` takes the sources and SCC, and gives the result and the new SCC.
pub fn general<A: Value, B: Value, C: Value, R: Value>(
    s: &mut Statement,
    function: impl Fn(A, B, C, bool) -> (R, bool) + Shared,
) -> Option<Action> {
    let destination = if R::KIND == Kind::Absent { DISCARD } else { s.scalar_destination()? };
    let a = Scalar::take(s, A::KIND)?;
    let b = Scalar::take(s, B::KIND)?;
    let c = Scalar::take(s, C::KIND)?;
    action(move |wave| {
        let (result, scc) = function(a.read(wave), b.read(wave), c.read(wave), wave.scc);
        write(wave, destination, result);
        wave.scc = scc;
        Ok(())
    })
}

pub fn with_scc<A: Value, B: Value, R: Value>(
    s: &mut Statement,
    function: impl Fn(A, B, bool) -> (R, bool) + Shared,
) -> Option<Action> {
    general(s, move |a, b, (), scc| function(a, b, scc))
}

/// Leaves SCC alone.
pub fn unary<A: Value, R: Value>(s: &mut Statement, function: impl Fn(A) -> R + Shared) -> Option<Action> {
    with_scc(s, move |a, (), scc| (function(a), scc))
}

/// Leaves SCC alone.
pub fn binary<A: Value, B: Value, R: Value>(
    s: &mut Statement,
    function: impl Fn(A, B) -> R + Shared,
) -> Option<Action> {
    with_scc(s, move |a, b, scc| (function(a, b), scc))
}

/// Sets SCC if the result is not zero.
pub fn logical<A: Value, B: Value, R: Value>(
    s: &mut Statement,
    function: impl Fn(A, B) -> R + Shared,
) -> Option<Action> {
    with_scc(s, move |a, b, _| {
        let result = function(a, b);
        (result, result.to_register() != 0)
    })
}

/// Writes only SCC.
pub fn test<A: Value, B: Value>(s: &mut Statement, function: impl Fn(A, B) -> bool + Shared) -> Option<Action> {
    with_scc(s, move |a, b, _| ((), function(a, b)))
}

/// The `saveexec` forms take EXEC as the second operand, replace it, and save what it was.
pub fn bitwise<T: Value>(
    s: &mut Statement,
    saves_exec: bool,
    function: impl Fn(u64, u64) -> u64 + Shared,
) -> Option<Action> {
    let function = move |a: T, b: T| T::from_register(function(a.to_register(), b.to_register()));
    if !saves_exec {
        return logical(s, function);
    }
    let saved = s.scalar_destination()?;
    let source = Scalar::take(s, T::KIND)?;
    action(move |wave| {
        let before = Scalar::Register(EXEC).read(wave);
        let after = function(source.read(wave), before);
        write(wave, saved, before);
        write(wave, EXEC, after);
        wave.scc = after.to_register() != 0;
        Ok(())
    })
}
